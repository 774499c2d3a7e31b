/* The keys and values of all of a model's sessions, in pages (Kwon and others, 2023).
 *
 * A *cell* holds one token's keys and values, and a *page* is a run of cells. A session has a list of pages, so one
 * recorded step serves any sessions of any lengths. A page that is full is *sealed*: it never changes again, and is
 * known by its tokens and the page before it, so that another session with the same beginning can share it. A sealed
 * page that no session uses keeps its contents until its memory is needed. */
#ifndef TN_LLM_CACHE_H
#define TN_LLM_CACHE_H

#include <pthread.h>

#include "base/containers.h"
#include "tinsmith.h"

enum { TN_PAGE_CELLS = 32 };

typedef struct tn_page_list {
  int32_t *at;
  int count, capacity;
} tn_page_list;

typedef struct tn_cache {
  int64_t layers, cell_width;
  tin_dtype dtype;
  const char *device;
  bool on_host;
  tin_tensor **cells; /* (cells, cell_width) for each layer */
  tin_jit *reader;    /* which holds on to those tensors, and must forget them when they go */
  int64_t losses;     /* how often all contents were lost */

  pthread_mutex_t lock; /* of what follows. A session may end on any thread, also during a feed */
  struct tn_page *pages;
  int n_pages;
  uint64_t clock;
} tn_cache;

/* Appends pages to `list` until it has room for `length` tokens. That may enlarge the tensors in `cells`. */
tin_status tn_cache_extend(tn_cache *cache, tn_page_list *list, int64_t length);
/* Gives up all but the first `count` pages. */
void tn_cache_shorten(tn_cache *cache, tn_page_list *list, int count);
/* Appends sealed pages that hold the next of a session's `length` tokens, to a list of sealed pages. Only sequences of
 * one `family`, 0 or 1, share pages. */
tin_status tn_cache_share(tn_cache *cache, tn_page_list *list, const int64_t *tokens, int64_t length, int family);
/* Seals the pages that the first `length` tokens fill. */
void tn_cache_seal(tn_cache *cache, tn_page_list *list, const int64_t *tokens, int64_t length, int family);
bool tn_cache_is_sealed(tn_cache *cache, int page);
/* Drops all contents, as after a step that failed halfway. */
void tn_cache_lose(tn_cache *cache);
void tn_cache_free(tn_cache *cache);

#endif

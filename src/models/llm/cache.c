#include "models/llm/cache.h"

#include <string.h>

enum { FIRST_PAGES = 128, MAX_PAGES = 1 << 25, N_FAMILIES = 2 };

typedef struct tn_page {
  int users;
  uint64_t seal;      /* a number that no other contents ever had, or 0 while it is not sealed */
  uint64_t follows;   /* the seal of the page before it, or for a first page its family */
  uint64_t last_used; /* 0 if it has nothing worth keeping */
  int64_t tokens[TN_PAGE_CELLS];
} tn_page;

static uint64_t tick(tn_cache *cache) { return N_FAMILIES + cache->clock++; }

static void drop_user(tn_cache *cache, int number) {
  tn_page *page = &cache->pages[number];
  page->users--;
  page->last_used = page->seal ? tick(cache) : 0;
}

/* Memory. */

/* Makes each tensor hold `n_pages`, one at a time, so that little is held twice. The allocator would keep the old ones,
 * though nothing will ask for their size again. */
static tin_status enlarge_cells(tn_cache *cache, int n_pages) {
  if (!cache->cells && !(cache->cells = TN_NEW(tin_tensor *, cache->layers))) return TIN_ERR_MEMORY;
  tin_dim n_cells = (tin_dim)n_pages * TN_PAGE_CELLS;
  tin_status status = TIN_OK;
  for (int64_t i = 0; i < cache->layers && status == TIN_OK; i++) {
    tin_tensor *old = cache->cells[i];
    if (old && tin_size(old, 0) >= n_cells) continue;
    tin_jit_reset(cache->reader);
    tin_scope scope = tin_scope_begin();
    tin_tensor *larger = tin_empty(TIN_DIMS(n_cells, cache->cell_width), cache->dtype, cache->device);
    bool copied = !old || tin_assign(tin_narrow(larger, 0, 0, tin_size(old, 0)), old);
    status = copied ? tin_realize(TIN_TENSORS(larger)) : tin_error_kind();
    if (status == TIN_OK) {
      cache->cells[i] = tin_retain(larger);
      tin_release(old);
    }
    tin_scope_end(scope);
    if (old) tin_device_trim();
  }
  return status;
}

/* Makes sure that `wanted` pages have no user. The tensors double, since each size has kernels of its own. The host
 * gives them memory only where they are written, so there the pages stop a quarter above the most that sessions have
 * held. */
static tin_status make_room(tn_cache *cache, int64_t wanted) {
  pthread_mutex_lock(&cache->lock);
  for (int i = 0; i < cache->n_pages; i++) wanted += cache->pages[i].users > 0;
  pthread_mutex_unlock(&cache->lock);
  if (wanted > MAX_PAGES) return tin_fail(TIN_ERR_MEMORY, "the sessions hold too many tokens");
  int least = TN_MAX(cache->n_pages, FIRST_PAGES), n_pages = FIRST_PAGES;
  while (n_pages < TN_MAX(least, wanted)) n_pages *= 2;
  TN_TRY(enlarge_cells(cache, n_pages));
  if (cache->on_host) n_pages = (int)TN_MIN(n_pages, TN_MAX(least, wanted + wanted / 4));
  if (n_pages == cache->n_pages) return TIN_OK;

  pthread_mutex_lock(&cache->lock);
  tn_page *pages = tn_realloc(cache->pages, (size_t)n_pages, sizeof *pages);
  if (pages) {
    memset(pages + cache->n_pages, 0, (size_t)(n_pages - cache->n_pages) * sizeof *pages);
    cache->pages = pages;
    cache->n_pages = n_pages;
  }
  pthread_mutex_unlock(&cache->lock);
  return pages ? TIN_OK : TIN_ERR_MEMORY;
}

static int least_recently_used(const tn_cache *cache) {
  int best = -1;
  for (int i = 0; i < cache->n_pages && (best < 0 || cache->pages[best].last_used > 0); i++)
    if (cache->pages[i].users == 0 && (best < 0 || cache->pages[i].last_used < cache->pages[best].last_used)) best = i;
  return best;
}

tin_status tn_cache_extend(tn_cache *cache, tn_page_list *list, int64_t length) {
  int64_t count = (length + TN_PAGE_CELLS - 1) / TN_PAGE_CELLS;
  if (list->count >= count) return TIN_OK;
  TN_TRY(make_room(cache, count - list->count));
  pthread_mutex_lock(&cache->lock);
  while (list->count < count && TN_PUSH(list, least_recently_used(cache)))
    cache->pages[list->at[list->count - 1]] = (tn_page){.users = 1};
  pthread_mutex_unlock(&cache->lock);
  return list->count < count ? TIN_ERR_MEMORY : TIN_OK;
}

/* From the end, so that a page is reused before those that lead to it. */
void tn_cache_shorten(tn_cache *cache, tn_page_list *list, int count) {
  pthread_mutex_lock(&cache->lock);
  while (list->count > count) drop_user(cache, list->at[--list->count]);
  pthread_mutex_unlock(&cache->lock);
}

static void release_cells(tn_cache *cache) {
  for (int64_t i = 0; cache->cells && i < cache->layers; i++) tin_release(cache->cells[i]);
  tn_free(cache->cells);
  cache->cells = NULL;
}

void tn_cache_lose(tn_cache *cache) {
  tin_jit_reset(cache->reader);
  release_cells(cache);
  cache->losses++;
  pthread_mutex_lock(&cache->lock);
  for (int i = 0; i < cache->n_pages; i++) cache->pages[i].seal = cache->pages[i].last_used = 0;
  pthread_mutex_unlock(&cache->lock);
}

void tn_cache_free(tn_cache *cache) {
  release_cells(cache);
  tn_free(cache->pages);
}

/* Sharing. */

static uint64_t seal_before(const tn_cache *cache, const tn_page_list *list, int place, int family) {
  return place ? cache->pages[list->at[place - 1]].seal : (uint64_t)family;
}

/* The sealed page with these tokens, or -1. */
static int find(const tn_cache *cache, uint64_t follows, const int64_t *tokens) {
  for (int i = 0; i < cache->n_pages; i++) {
    const tn_page *page = &cache->pages[i];
    if (page->seal && page->follows == follows && memcmp(page->tokens, tokens, sizeof page->tokens) == 0) return i;
  }
  return -1;
}

tin_status tn_cache_share(tn_cache *cache, tn_page_list *list, const int64_t *tokens, int64_t length, int family) {
  tin_status status = TIN_OK;
  pthread_mutex_lock(&cache->lock);
  while (list->count < length / TN_PAGE_CELLS && status == TIN_OK) {
    int page =
        find(cache, seal_before(cache, list, list->count, family), tokens + (int64_t)list->count * TN_PAGE_CELLS);
    if (page < 0) break;
    if (TN_PUSH(list, page))
      cache->pages[page].users++;
    else
      status = TIN_ERR_MEMORY;
  }
  pthread_mutex_unlock(&cache->lock);
  return status;
}

void tn_cache_seal(tn_cache *cache, tn_page_list *list, const int64_t *tokens, int64_t length, int family) {
  pthread_mutex_lock(&cache->lock);
  for (int place = 0; place < length / TN_PAGE_CELLS; place++, tokens += TN_PAGE_CELLS) {
    tn_page *page = &cache->pages[list->at[place]];
    if (page->seal) continue;
    page->follows = seal_before(cache, list, place, family);
    int twin = find(cache, page->follows, tokens);
    if (twin >= 0) { /* another session got there first */
      drop_user(cache, list->at[place]);
      cache->pages[list->at[place] = twin].users++;
    } else {
      page->seal = tick(cache);
      memcpy(page->tokens, tokens, sizeof page->tokens);
    }
  }
  pthread_mutex_unlock(&cache->lock);
}

bool tn_cache_is_sealed(tn_cache *cache, int page) {
  pthread_mutex_lock(&cache->lock);
  bool is_sealed = cache->pages[page].seal != 0;
  pthread_mutex_unlock(&cache->lock);
  return is_sealed;
}

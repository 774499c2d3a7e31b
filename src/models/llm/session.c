/* Sessions. The tokens are the truth, and the cache holds a beginning of them: a feed reads whatever it lacks. So
 * sharing a prefix, rewinding, and going on after a failure are all a matter of where reading starts. */
#include <string.h>

#include "models/llm/model.h"

struct tin_llm_session {
  tin_object object;
  tin_llm *model;
  int64_t context;
  TN_LIST(int64_t) tokens;
  tn_page_list pages;
  int64_t cached; /* how many of the tokens the pages hold */
  int64_t losses; /* the cache's count when they were written */
  bool is_long;   /* which rotary frequencies they were written with */
  int64_t tokens_read;
};

static void destroy_session(void *object) {
  tin_llm_session *session = object;
  tn_cache_shorten(&session->model->cache, &session->pages, 0);
  tn_free(session->pages.at);
  tn_free(session->tokens.at);
  tin_release(session->model);
}

tin_llm_session *tin_llm_session_new(tin_llm *model, int64_t context) {
  if (!model) return tn_failure("llm_session_new"), NULL;
  if (context == TIN_NONE) context = model->settings.context;
  if (context < 1 || context > model->settings.context)
    return tn_fail(TIN_ERR_VALUE, "the context is %lld tokens, and this model's must be 1 to %lld", (long long)context,
                   (long long)model->settings.context);
  tin_llm_session *session = tin_object_new(sizeof *session, destroy_session);
  if (!session) return NULL;
  session->model = tin_retain(model);
  session->context = context;
  return session;
}

int64_t tin_llm_session_context(const tin_llm_session *session) { return session ? session->context : 0; }

int64_t tin_llm_session_length(const tin_llm_session *session) { return session ? session->tokens.count : 0; }

const int64_t *tin_llm_session_tokens(const tin_llm_session *session) { return session ? session->tokens.at : NULL; }

int64_t tin_llm_session_tokens_read(const tin_llm_session *session) { return session ? session->tokens_read : 0; }

/* Leaves at most `length` tokens in the cache. A sealed page cannot be continued from its middle, and goes whole. */
static void uncache(tin_llm_session *session, int64_t length) {
  tn_cache *cache = &session->model->cache;
  length = TN_MIN(length, session->cached);
  if (length % TN_PAGE_CELLS && tn_cache_is_sealed(cache, session->pages.at[length / TN_PAGE_CELLS]))
    length -= length % TN_PAGE_CELLS;
  tn_cache_shorten(cache, &session->pages, (int)((length + TN_PAGE_CELLS - 1) / TN_PAGE_CELLS));
  session->cached = length;
}

static void shorten(tin_llm_session *session, int64_t length) {
  session->tokens.count = (int)length;
  uncache(session, length);
}

tin_status tin_llm_rewind(tin_llm_session *session, int64_t length) {
  if (!session) return tn_failure("llm_rewind");
  pthread_mutex_lock(&session->model->turn);
  int count = session->tokens.count;
  if (length >= 0 && length <= count) shorten(session, length);
  pthread_mutex_unlock(&session->model->turn);
  if (length >= 0 && length <= count) return TIN_OK;
  return tin_fail(TIN_ERR_VALUE, "cannot rewind to %lld tokens: the session has %d", (long long)length, count);
}

/* Reading. */

/* Drops what is stale, takes what can be shared, and gets pages for the rest. The last token is always left to read. */
static tin_status prepare(tin_llm_session *s) {
  tn_cache *cache = &s->model->cache;
  bool is_long = s->model->frequencies[TN_FULL] && s->tokens.count > s->model->settings.rotaries[TN_FULL].longest_short;
  if (s->losses != cache->losses || s->is_long != is_long) uncache(s, 0);
  s->losses = cache->losses;
  s->is_long = is_long;

  if (s->tokens.count - s->cached > 1) {
    /* A page that is only begun gives way to a shared one, which has the same beginning. */
    int n_sealed = (int)(s->cached / TN_PAGE_CELLS);
    int32_t begun = s->pages.count > n_sealed ? s->pages.at[--s->pages.count] : -1;
    tin_status status = tn_cache_share(cache, &s->pages, s->tokens.at, s->tokens.count - 1, is_long);
    if (s->pages.count > n_sealed) {
      s->cached = (int64_t)s->pages.count * TN_PAGE_CELLS;
      if (begun >= 0) tn_cache_shorten(cache, &(tn_page_list){&begun, 1}, 0);
    } else if (begun >= 0) {
      s->pages.count++;
    }
    TN_TRY(status);
  }
  return tn_cache_extend(cache, &s->pages, s->tokens.count);
}

/* Reads the next `length` tokens of each session, and gives a row of scores for each. */
static tin_tensor *advance(tin_llm_session *const *sessions, int count, int64_t length) {
  tin_llm *model = sessions[0]->model;
  tn_reading readings[TN_MAX_SESSIONS] = {0};
  for (int i = 0; i < count; i++)
    readings[i] = (tn_reading){sessions[i]->tokens.at, &sessions[i]->pages, sessions[i]->cached, sessions[i]->is_long};
  tin_tensor *scores = tn_run_step(model, readings, count, length);
  if (!scores) return tn_cache_lose(&model->cache), NULL;
  for (int i = 0; i < count; i++) {
    tin_llm_session *s = sessions[i];
    s->cached += length;
    s->tokens_read += length;
    tn_cache_seal(&model->cache, &s->pages, s->tokens.at, s->cached, s->is_long);
  }
  return scores;
}

static tin_tensor *read_alone(tin_llm_session *s) {
  int64_t most = tn_longest_step(s->model);
  while (s->tokens.count - s->cached > most) {
    tin_scope scope = tin_scope_begin();
    bool advanced = advance(&s, 1, most);
    tin_scope_end(scope);
    if (!advanced) return NULL;
  }
  return advance(&s, 1, s->tokens.count - s->cached);
}

/* The scores of a feed. Those of several steps are put together on the host, which takes no kernel for each order. */
typedef struct tally {
  int n_rows;
  tin_tensor *whole;
  float *rows;
} tally;

static tin_status add_rows(tally *t, tin_tensor *scores, const int *places, int count) {
  if (!scores) return tin_error_kind();
  if (count == t->n_rows) return t->whole = scores, TIN_OK;
  size_t width = (size_t)tin_size(scores, 1);
  if (!t->rows && !(t->rows = TN_NEW(float, (size_t)t->n_rows *width))) return TIN_ERR_MEMORY;
  for (int i = 0; i < count; i++)
    TN_TRY(tin_read(tin_narrow(scores, 0, i, 1), t->rows + (size_t)places[i] * width, width * sizeof(float)));
  return TIN_OK;
}

static tin_status read_all(tin_llm_session *const *sessions, int n_sessions, tally *scores) {
  tin_llm_session *waiting[TN_MAX_SESSIONS]; /* those with one token to read */
  int places[TN_MAX_SESSIONS], n_waiting = 0;
  for (int i = 0; i < n_sessions; i++) {
    tin_llm_session *s = sessions[i];
    TN_TRY(prepare(s));
    if (s->tokens.count - s->cached > 1) {
      TN_TRY(add_rows(scores, read_alone(s), &i, 1));
    } else {
      waiting[n_waiting] = s;
      places[n_waiting++] = i;
    }
    if (n_waiting == TN_MAX_SESSIONS || (n_waiting > 0 && i == n_sessions - 1)) {
      TN_TRY(add_rows(scores, advance(waiting, n_waiting, 1), places, n_waiting));
      n_waiting = 0;
    }
  }
  return TIN_OK;
}

/* Feeding. */

static tin_status check_feed(tin_llm_session *const *sessions, int n_sessions, const int64_t *tokens, int n_tokens,
                             const int64_t *counts) {
  if (tin_is_tracing()) return tin_fail(TIN_ERR_STATE, "feed: a session cannot be fed inside a JIT or a transform");
  int64_t total = 0;
  for (int i = 0; i < n_sessions; i++) {
    const tin_llm_session *s = sessions[i];
    if (!s) return tn_failure("feed");
    if (s->model != sessions[0]->model) return tin_fail(TIN_ERR_VALUE, "feed: the sessions are of different models");
    for (int j = 0; j < i; j++)
      if (sessions[j] == s) return tin_fail(TIN_ERR_VALUE, "feed: a session comes twice");
    if (counts[i] < 1) return tin_fail(TIN_ERR_VALUE, "feed: a session must get at least one token");
    if (counts[i] > s->context - s->tokens.count)
      return tin_fail(TIN_ERR_VALUE, "feed: %lld tokens do not fit after %d in a context of %lld", (long long)counts[i],
                      s->tokens.count, (long long)s->context);
    total += counts[i];
  }
  if (!tokens || total != n_tokens)
    return tin_fail(TIN_ERR_VALUE, "feed: the counts add up to %lld tokens, but there are %d", (long long)total,
                    tokens ? n_tokens : 0);
  for (int i = 0; i < n_tokens; i++)
    if (tokens[i] < 0 || tokens[i] >= sessions[0]->model->vocabulary_size)
      return tin_fail(TIN_ERR_INDEX, "feed: token %lld is outside the vocabulary of %lld", (long long)tokens[i],
                      (long long)sessions[0]->model->vocabulary_size);
  return TIN_OK;
}

static tin_tensor *feed(tin_llm_session *const *sessions, int n_sessions, const int64_t *tokens,
                        const int64_t *counts) {
  for (int i = 0; i < n_sessions; i++)
    for (int64_t j = 0; j < counts[i]; j++)
      if (!TN_PUSH(&sessions[i]->tokens, *tokens++)) return NULL;
  tin_llm *model = sessions[0]->model;
  tally scores = {n_sessions};
  tin_status status = read_all(sessions, n_sessions, &scores);
  if (status == TIN_OK && !scores.whole)
    scores.whole = tin_from_data(scores.rows, TIN_DIMS(n_sessions, model->vocabulary_size), TIN_FLOAT32, model->device);
  tn_free(scores.rows);
  return scores.whole;
}

static tin_tensor *feed_all_or_none(tin_llm_session *const *sessions, int n_sessions, const int64_t *tokens,
                                    int n_tokens, const int64_t *counts) {
  /* The tokens may be a session's own, which move as it grows, so they are copied. The old lengths follow them. */
  int64_t *copy = TN_NEW(int64_t, (int64_t)n_tokens + n_sessions);
  if (!copy) return NULL;
  memcpy(copy, tokens, (size_t)n_tokens * sizeof *copy);
  for (int i = 0; i < n_sessions; i++) copy[n_tokens + i] = sessions[i]->tokens.count;

  tin_scope scope = tin_scope_begin();
  tin_tensor *scores = feed(sessions, n_sessions, copy, counts);
  for (int i = 0; i < n_sessions && !scores; i++) shorten(sessions[i], copy[n_tokens + i]);
  tn_free(copy);
  return tin_scope_return(scope, scores);
}

tin_tensor *tin_llm_feed_batch(tin_llm_session *const *sessions, int n_sessions, const int64_t *tokens, int n_tokens,
                               const int64_t *counts, int n_counts) {
  if (!sessions || !counts || n_sessions < 1 || n_counts != n_sessions)
    return tn_fail(TIN_ERR_VALUE, "feed: needs one or more sessions, and tokens for each");
  if (!sessions[0]) return tn_failure("feed"), NULL;
  pthread_mutex_lock(&sessions[0]->model->turn);
  bool is_valid = check_feed(sessions, n_sessions, tokens, n_tokens, counts) == TIN_OK;
  tin_tensor *scores = is_valid ? feed_all_or_none(sessions, n_sessions, tokens, n_tokens, counts) : NULL;
  pthread_mutex_unlock(&sessions[0]->model->turn);
  return scores;
}

tin_tensor *tin_llm_feed(tin_llm_session *session, const int64_t *tokens, int n_tokens) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_squeeze(tin_llm_feed_batch(&session, 1, tokens, n_tokens, TIN_INTS(n_tokens)), 0));
}

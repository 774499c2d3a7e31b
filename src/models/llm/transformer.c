/* A decoder-only transformer, as ordinary tensor code. */
#include <math.h>

#include "models/llm/model.h"

/* What the layers of one reach share. */
typedef struct outlook {
  tin_tensor *cos, *sin; /* (sessions, length, 1, pairs) */
  tin_tensor *cells;     /* (sessions, keys): where the keys and values lie; -1 past the last */
  tin_tensor *sees;      /* (sessions, length, keys); NULL for single tokens, which see all those */
} outlook;

typedef struct pass {
  const tin_llm *model;
  const tn_llm_settings *settings;
  tin_dim sessions, length;
  tin_tensor *positions, *new_cells; /* (sessions, length) */
  outlook outlooks[TN_N_REACHES];
} pass;

static tin_tensor *widen(tin_tensor *x) { return tin_cast(x, TIN_FLOAT32); }

static tin_tensor *soft_cap(tin_tensor *x, double cap) {
  return cap ? tin_mul(tin_tanh(tin_div(x, tin_float(cap))), tin_float(cap)) : x;
}

/* Leaves `x` as it is if the model has no such norm. */
static tin_tensor *normalize(const pass *p, tin_tensor *x, const tn_weight *norm) {
  if (!norm->stored) return x;
  tin_tensor *gain = widen(tn_values_of(norm, NULL));
  if (tn_has_trait(p->settings, TN_OUTER_NORMS) && !p->settings->from_gguf) gain = tin_add(gain, tin_int(1));
  x = tn_has_trait(p->settings, TN_LEARNED_POSITIONS) ? tin_layernorm(widen(x), TIN_INTS(-1), p->settings->epsilon)
                                                      : tin_nn_rms_norm(widen(x), NULL, p->settings->epsilon);
  x = tin_mul(x, gain);
  return norm->bias ? tin_add(x, widen(norm->bias)) : x;
}

/* Positions. */

static tin_tensor *cells_at(const tn_step *step, tin_tensor *positions) {
  tin_tensor *pages =
      tin_gather_ex(step->pages, 1, tin_floordiv(positions, tin_int(TN_PAGE_CELLS)), TIN_OUT_OF_RANGE_IGNORE);
  return tin_add(tin_mul(pages, tin_int(TN_PAGE_CELLS)), tin_mod(positions, tin_int(TN_PAGE_CELLS)));
}

static outlook outlook_of(const pass *p, const tn_step *step, tn_reach reach) {
  outlook o = {0};
  tin_tensor *frequencies = p->model->frequencies[reach];
  if (frequencies) {
    tin_tensor *magnitude = tin_float(p->settings->rotaries[reach].magnitude);
    tin_tensor *own = tin_embedding_ex(frequencies, step->is_long, TIN_OUT_OF_RANGE_IGNORE);
    tin_tensor *angles = tin_unsqueeze(tin_mul(widen(tin_unsqueeze(p->positions, 2)), own), 2);
    o.cos = tin_contiguous(tin_mul(tin_cos(angles), magnitude));
    o.sin = tin_contiguous(tin_mul(tin_sin(angles), magnitude));
  }

  tin_tensor *window = tin_int(reach == TN_WINDOWED ? p->settings->window : p->settings->context);
  tin_tensor *first = tin_maximum(tin_add(tin_sub(step->starts, window), tin_int(1)), tin_int(0));
  tin_tensor *keys = tin_add(first, tin_iota(step->keys[reach], TIN_INT32));
  tin_tensor *exists = tin_lt(keys, tin_add(step->starts, tin_from_dim(p->length)));
  o.cells = tin_contiguous(tin_where(exists, cells_at(step, keys), tin_int(-1)));
  if (p->length == 1) return o;
  tin_tensor *age = tin_sub(tin_unsqueeze(p->positions, 2), tin_unsqueeze(keys, 1));
  o.sees = tin_bitwise_and(tin_ge(age, tin_int(0)), tin_lt(age, window));
  return o;
}

/* Attention. */

/* (tokens, width) to (sessions, length, heads, head width). */
static tin_tensor *heads_of(const pass *p, tin_tensor *x, const tn_weight *weight, int64_t n_heads) {
  tin_tensor *features = tn_project(p->model, x, weight, NULL, p->model->dtype);
  return tin_reshape(features, TIN_DIMS(p->sessions, p->length, n_heads, p->settings->head_width));
}

static tin_tensor *rotate(const pass *p, const outlook *o, tin_tensor *x) {
  return p->model->frequencies[TN_FULL] ? tin_rotary(x, o->cos, o->sin, p->settings->pairs_side_by_side) : x;
}

/* Writes the new keys and values to the cache, and gives all of it: (cells, heads of keys and then of values, head
 * width). */
static tin_tensor *remember(const pass *p, tin_tensor *cache, tin_tensor *fresh) {
  tin_dim shape[] = {tin_dim_mul(p->sessions, p->length), tin_size(cache, 1)};
  tin_tensor *rows =
      tin_reshape(tin_cast(tin_detach(fresh), tin_dtype_of(cache)), shape, 2); /* a cache has no history */
  tin_tensor *places = tin_expand(tin_reshape(p->new_cells, TIN_DIMS(shape[0], 1)), shape, 2);
  cache = tin_assign(cache, tin_scatter_ex(cache, 0, places, rows, TIN_OUT_OF_RANGE_IGNORE));
  return tin_unflatten(cache, 1, TIN_DIMS(2 * p->settings->kv_heads, p->settings->head_width));
}

static tin_tensor *self_attention(const pass *p, int64_t number, tin_tensor *x) {
  const tn_layer *layer = &p->model->layers[number];
  const outlook *o = &p->outlooks[p->settings->reaches[number]];
  int64_t heads = p->settings->heads, kv_heads = p->settings->kv_heads;
  tin_tensor *query = rotate(p, o, normalize(p, heads_of(p, x, &layer->query, heads), &layer->query_norm));
  tin_tensor *key = rotate(p, o, normalize(p, heads_of(p, x, &layer->key, kv_heads), &layer->key_norm));
  tin_tensor *value = heads_of(p, x, &layer->value, kv_heads);
  tin_tensor *fresh = tin_contiguous(tin_cast(tin_cat(TIN_TENSORS(query, key, value), 2), p->model->dtype));
  tin_tensor *past = remember(p, p->model->cache.cells[number], tin_narrow(fresh, 2, heads, 2 * kv_heads));
  tin_tensor *keys = tin_narrow(past, 1, 0, kv_heads), *values = tin_narrow(past, 1, kv_heads, kv_heads);
  tin_tensor *mixed =
      tin_paged_attention(tin_narrow(fresh, 2, 0, heads), keys, values, o->cells, o->sees, p->settings->attention_scale,
                          p->settings->attention_cap, TIN_OUT_OF_RANGE_IGNORE);
  return tin_reshape(mixed, TIN_DIMS(tin_size(x, 0), p->settings->heads * p->settings->head_width));
}

/* Layers. */

/* The last row of each session. */
static tin_tensor *last_rows(const pass *p, tin_tensor *x) {
  return p->length == 1 ? x : tin_narrow(x, 0, tin_dim_sub(p->length, 1), 1);
}

static tin_tensor *run_layer(const pass *p, int64_t number, tin_tensor *x) {
  const tn_layer *layer = &p->model->layers[number];
  tin_scope scope = tin_scope_begin();
  tin_tensor *mixed = self_attention(p, number, normalize(p, x, &layer->attention_norm));
  if (number == p->settings->layers - 1) { /* nothing reads the other rows any more */
    x = last_rows(p, x);
    mixed = last_rows(p, mixed);
  }
  mixed = tn_project(p->model, mixed, &layer->output, NULL, TIN_FLOAT32);
  x = tin_add(x, normalize(p, mixed, &layer->after_attention_norm));
  tin_tensor *fed = tn_feed_forward(p->model, layer, normalize(p, x, &layer->feed_norm));
  return tin_scope_return(scope, tin_add(x, normalize(p, fed, &layer->after_feed_norm)));
}

/* (tokens, width) */
static tin_tensor *embed(const pass *p, tin_tensor *tokens) {
  const tin_llm *model = p->model;
  tin_tensor *x = widen(tn_values_of(&model->embeddings, tokens));
  if (tn_has_trait(p->settings, TN_OUTER_NORMS)) x = tin_mul(x, tin_float(sqrt((double)model->width)));
  if (model->position_embeddings.stored) x = tin_add(x, widen(tn_values_of(&model->position_embeddings, p->positions)));
  return tin_contiguous(tin_flatten(x, 0, 1));
}

tin_tensor *tn_transform(const tin_llm *model, const tn_step *step, tin_tensor *x, int64_t first, int64_t end) {
  const tn_llm_settings *settings = &model->settings;
  pass p = {model, settings, tin_size(step->tokens, 0), tin_size(step->tokens, 1)};
  p.positions = tin_add(step->starts, tin_iota(p.length, TIN_INT32));
  p.new_cells = tin_contiguous(cells_at(step, p.positions));
  tn_reach n_reaches = settings->window ? TN_N_REACHES : 1;
  for (tn_reach reach = 0; reach < n_reaches; reach++) p.outlooks[reach] = outlook_of(&p, step, reach);
  for (tn_reach reach = 0; reach < n_reaches; reach++)
    if (!p.new_cells || (p.length != 1 && !p.outlooks[reach].sees)) return NULL;

  if (first == 0) x = embed(&p, step->tokens);
  for (int64_t number = first; number < end && x; number++) x = run_layer(&p, number, x);
  if (end < settings->layers) return x;
  x = normalize(&p, x, &model->final_norm);
  return soft_cap(tn_project(model, x, &model->scorer, NULL, TIN_FLOAT32), settings->score_cap);
}

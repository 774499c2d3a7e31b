/* Stored values that the backward pass computes again instead of saving, such as an activation beside its argument.
 *
 * All gradients get their memory when that pass starts, while all that is saved is still there. Saving as many bytes
 * less makes up for that, and bounds the extra work. The earliest values go first, since they are wanted last, when
 * there is room. */
#include "schedule/recompute.h"

enum {
  MAX_COST = 40,
  MAX_READ_RATIO = 2,   /* as for bfloat16 values from float32 ones */
  NEGLIGIBLE_PART = 16, /* of a value's size, such as statistics */
  MIN_BYTES = 1 << 20,  /* that are worth a kernel */
};

static int64_t bytes_of(const tn_value *v) { return v->elements * tin_dtype_size(v->node->dtype); }

static bool is_saved(const tn_value *v) {
  for (int i = 0; v->is_forward && i < v->dependents.count; i++)
    if (!v->dependents.at[i]->is_forward) return true;
  return false;
}

static bool stays_as_it_is(const tn_value *v) { return !v->overwriter && !v->snapshot; }

/* Whether `v` follows cheaply from what is saved anyway, with at most `ratio` times its bytes to read. */
static bool is_cheap(const tn_scheduler *s, const tn_value *v, int ratio) {
  if (!v->stored || v->is_sink || !tn_is_elementwise(v->op) || v->cost > MAX_COST) return false;
  if (v->stamp == s->stamp || bytes_of(v) < MIN_BYTES || !stays_as_it_is(v) || !is_saved(v)) return false;
  int64_t read = 0;
  for (int i = 0; i < v->inputs.count; i++) {
    const tn_value *input = v->inputs.at[i];
    bool is_negligible = bytes_of(input) <= bytes_of(v) / NEGLIGIBLE_PART;
    if (!stays_as_it_is(input) || !(is_negligible || is_saved(input))) return false;
    read += is_negligible ? 0 : bytes_of(input);
  }
  return read <= ratio * bytes_of(v);
}

static bool recompute(tn_scheduler *s, tn_value *v) {
  tn_value *again = TN_ARENA_NEW(&s->arena, tn_value, 1);
  if (!again) return false;
  *again = *v;
  again->is_forward = again->placed = false;
  again->group = NULL;
  again->point = NULL;
  again->readers = (tn_groups){0};
  if (!(again->array = tn_new_array(s, again))) return false;
  again->array->dense = v->array->dense;
  v->snapshot = again;
  for (int i = 0; i < v->inputs.count; i++) v->inputs.at[i]->stamp = s->stamp; /* these must stay */
  return true;
}

bool tn_choose_recomputed(tn_scheduler *s) {
  int64_t wanted = 0;
  for (int i = 0; i < s->values.count; i++)
    if (s->values.at[i]->is_sink && !s->values.at[i]->is_forward) wanted += bytes_of(s->values.at[i]);
  s->stamp++;
  for (int ratio = 1; ratio <= MAX_READ_RATIO; ratio++) {
    for (int i = 0; i < s->values.count && wanted > 0; i++) {
      tn_value *v = s->values.at[i];
      if (!is_cheap(s, v, ratio)) continue;
      if (!recompute(s, v)) return false;
      wanted -= bytes_of(v);
    }
  }
  return true;
}

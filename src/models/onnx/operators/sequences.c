/* Sequences: lists of tensors, which exporters write for Python's lists. They exist only while the graph is built. */
#include "models/onnx/operator.h"

#include <inttypes.h>

enum { MOST_ITEMS = 1 << 20 };

static const tn_onnx_value *input_sequence(tn_onnx_call *c) {
  static const tn_onnx_value *const no_item;
  static const tn_onnx_value empty = {.items = &no_item};
  if (tn_onnx_has(c, 0) && c->inputs[0]->items) return c->inputs[0];
  tn_onnx_refuse(c, TIN_ERR_TYPE, "input 0 must be a sequence");
  return &empty;
}

/* The position in input `input`, from the front: below `count`, or with `may_append` up to it. */
static int read_position(tn_onnx_call *c, int input, int count, bool may_append) {
  int64_t given = tn_onnx_int_at(c, input, NULL, may_append ? count : -1), position = given < 0 ? given + count : given;
  if (position >= 0 && position < count + may_append) return (int)position;
  tn_onnx_refuse(c, TIN_ERR_INDEX, "position %" PRId64 " is out of range for %d items", given, count);
  return 0;
}

static bool construct(tn_onnx_call *c) {
  const tn_onnx_value **items, *sequence = tn_onnx_new_sequence(c->arena, c->n_inputs, &items);
  for (int i = 0; sequence && i < c->n_inputs; i++) items[i] = tn_onnx_input_value(c, i);
  return tn_onnx_give_value(c, 0, sequence);
}

static bool length(tn_onnx_call *c) {
  return tn_onnx_give_value(c, 0, tn_onnx_of_dims(c->arena, &(tin_dim){input_sequence(c)->count}, 1, 0));
}

static bool item_at(tn_onnx_call *c) {
  const tn_onnx_value *sequence = input_sequence(c);
  int position = read_position(c, 1, sequence->count, false);
  return c->failure == TIN_OK && tn_onnx_give_value(c, 0, sequence->items[position]);
}

static bool insert(tn_onnx_call *c) {
  const tn_onnx_value *old = input_sequence(c), **items,
                      *sequence = tn_onnx_new_sequence(c->arena, old->count + 1, &items);
  int position = read_position(c, 2, old->count, true);
  for (int i = 0; sequence && i <= old->count; i++)
    items[i] = i == position ? tn_onnx_input_value(c, 1) : old->items[i - (i > position)];
  return tn_onnx_give_value(c, 0, sequence);
}

static bool erase(tn_onnx_call *c) {
  const tn_onnx_value *old = input_sequence(c), **items;
  int position = read_position(c, 1, old->count, false);
  const tn_onnx_value *sequence = c->failure == TIN_OK ? tn_onnx_new_sequence(c->arena, old->count - 1, &items) : NULL;
  for (int i = 0; sequence && i < old->count - 1; i++) items[i] = old->items[i + (i >= position)];
  return tn_onnx_give_value(c, 0, sequence);
}

/* `x` with an axis of size 1 added at `axis`, or dropped from there. */
static const tn_onnx_value *with_axis(tn_onnx_call *c, const tn_onnx_value *x, int axis, bool adds) {
  tn_onnx_dims shape = {0};
  for (int i = 0; x && i <= x->rank; i++) {
    if (adds && i == axis) tn_onnx_append(&shape, 1);
    if (i < x->rank && (adds || i != axis)) tn_onnx_append(&shape, x->shape[i]);
  }
  return tn_onnx_reshape(c, x, shape);
}

static bool split_to_sequence(tn_onnx_call *c) {
  const tn_onnx_value *x = tn_onnx_input_value(c, 0), *lengths = tn_onnx_setting(c, 1, NULL), **items;
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), x->rank);
  if (c->failure != TIN_OK) return false;
  bool is_listed = lengths && lengths->rank > 0;
  tin_dim size = x->shape[axis], each = is_listed ? 1 : tn_onnx_count(c, 1, NULL, 1), start = 0;
  tin_dim count = is_listed ? lengths->count : tin_dim_floordiv(tin_dim_add(size, each - 1), each);
  if (count < 0 || count > MOST_ITEMS)
    return tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "a sequence must have a plain length of at most %d", MOST_ITEMS);
  const tn_onnx_value *sequence = tn_onnx_new_sequence(c->arena, (int)count, &items);
  for (int i = 0; sequence && i < count; i++) {
    tin_dim part = is_listed ? tn_onnx_dim_at(lengths, i) : tin_dim_min(each, tin_dim_sub(size, start));
    items[i] = tn_onnx_slice(c, x, axis, start, part, 1);
    if (!lengths && !tn_onnx_int(c, "keepdims", 1)) items[i] = with_axis(c, items[i], axis, false);
    if (!items[i]) return false;
    start = tin_dim_add(start, part);
  }
  return tn_onnx_give_value(c, 0, sequence);
}

static bool concat_from_sequence(tn_onnx_call *c) {
  const tn_onnx_value *sequence = input_sequence(c),
                      **parts = TN_ARENA_NEW(c->arena, const tn_onnx_value *, sequence->count);
  if (sequence->count == 0) return tn_onnx_refuse(c, TIN_ERR_VALUE, "the sequence is empty");
  bool stacks = tn_onnx_int(c, "new_axis", 0);
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), sequence->items[0]->rank + stacks);
  for (int i = 0; parts && i < sequence->count; i++)
    if (!(parts[i] = stacks ? with_axis(c, sequence->items[i], axis, true) : sequence->items[i])) return false;
  return parts && tn_onnx_give_value(c, 0, tn_onnx_concat(c, parts, sequence->count, axis));
}

const tn_onnx_operator tn_onnx_sequence_operators[] = {
    {"SequenceEmpty", 0, "dtype", .build = construct},
    {"SequenceConstruct", TN_ONNX_ANY_NUMBER, .build = construct},
    {"SequenceLength", 1, .build = length},
    {"SequenceAt", 2, .build = item_at},
    {"SequenceInsert", 3, .build = insert},
    {"SequenceErase", 2, .build = erase},
    {"SplitToSequence", 2, "axis keepdims", .build = split_to_sequence},
    {"ConcatFromSequence", 1, "axis new_axis", .build = concat_from_sequence},
    {0},
};

/* Rearranging by named axes: a reshape that splits the groups on the left of the arrow, a permutation, and a reshape
 * that merges the groups on its right. */
#include "ops/ops.h"

#include <ctype.h>
#include <string.h>

#define MAX_NAMES (2 * TIN_MAX_RANK)
#define UNKNOWN (-1)

typedef struct axis_name {
  const char *text; /* NULL for an axis of the ellipsis, whose number is then `length` */
  size_t length;
  int group; /* the axis of the input or the result that it is a part of */
  tin_dim size;
} axis_name;

typedef struct side {
  axis_name names[MAX_NAMES];
  int n_names, n_groups;
  bool has_ellipsis, merges_ellipsis;
} side;

static bool reject(const char *formula, const char *problem) {
  return tn_fail(TIN_ERR_VALUE, "rearrange: \"%s\" %s", formula, problem);
}

static size_t ellipsis_length(const char *text) {
  return strncmp(text, "...", 3) == 0 || strncmp(text, "\xe2\x80\xa6", 3) == 0 ? 3 : 0; /* or U+2026 */
}

static size_t name_length(const char *text) {
  size_t length = 0;
  while (tn_is_word_character(text[length]) || ((unsigned char)text[length] > 127 && !ellipsis_length(text + length)))
    length++;
  return length;
}

static void add_name(side *parsed, const char *text, size_t length, bool in_group) {
  if (parsed->n_names < MAX_NAMES)
    parsed->names[parsed->n_names++] = (axis_name){text, length, parsed->n_groups, UNKNOWN};
  parsed->n_groups += !in_group;
}

static bool read_side(const char *formula, const char *at, const char *end, int ellipsis_rank, side *parsed) {
  *parsed = (side){0};
  bool in_group = false;
  for (size_t length; at < end; at += length) {
    if ((length = ellipsis_length(at))) {
      if (parsed->has_ellipsis) return reject(formula, "has two ellipses on one side");
      parsed->has_ellipsis = true;
      parsed->merges_ellipsis = in_group;
      for (int i = 0; i < ellipsis_rank; i++) add_name(parsed, NULL, (size_t)i, in_group);
    } else if ((length = name_length(at))) {
      if (length == 1 && *at == '1')
        parsed->n_groups += !in_group;
      else
        add_name(parsed, at, length, in_group);
    } else if (*at == (in_group ? ')' : '(')) {
      parsed->n_groups += in_group;
      in_group = !in_group;
      length = 1;
    } else if (isspace((unsigned char)*at)) {
      length = 1;
    } else {
      return reject(formula, "has a misplaced bracket or other sign");
    }
  }
  if (in_group) return reject(formula, "has a bracket that is not closed");
  return parsed->n_names <= TIN_MAX_RANK || reject(formula, "has too many axes");
}

static int find_name(const side *parsed, const char *text, size_t length) {
  for (int i = 0; i < parsed->n_names; i++) {
    const axis_name *name = &parsed->names[i];
    if (name->length == length && (text && name->text ? memcmp(text, name->text, length) == 0 : text == name->text))
      return i;
  }
  return -1;
}

static bool read_formula(const char *formula, const tin_tensor *x, side *left, side *right) {
  const char *arrow = strstr(formula, "->");
  if (!arrow) return reject(formula, "needs one \"->\"");
  if (!read_side(formula, formula, arrow, 0, left)) return false;
  int ellipsis_rank = tin_rank(x) - left->n_groups;
  if (left->merges_ellipsis) return reject(formula, "cannot split an axis into an ellipsis");
  if (ellipsis_rank < 0 || (ellipsis_rank > 0 && !left->has_ellipsis))
    return tn_fail(TIN_ERR_VALUE, "rearrange: \"%s\" does not fit shape %s", formula, tn_shape_of(x).text);
  return read_side(formula, formula, arrow, ellipsis_rank, left) &&
         read_side(formula, arrow + 2, arrow + strlen(arrow), ellipsis_rank, right);
}

/* Works out the one size in each group on the left that was not given. */
static bool infer_sizes(const char *formula, const tin_tensor *x, side *left) {
  for (int group = 0; group < left->n_groups; group++) {
    tin_dim known = 1, size = tin_size(x, group);
    axis_name *open = NULL;
    for (axis_name *name = left->names; name < left->names + left->n_names; name++) {
      if (name->group != group) continue;
      if (name->size == UNKNOWN && open) return reject(formula, "leaves two sizes in one group unknown");
      if (name->size == UNKNOWN)
        open = name;
      else
        known = tin_dim_mul(known, name->size);
    }
    if (open) open->size = known == 0 ? 0 : tin_dim_floordiv(size, known);
    tin_dim total = tin_dim_mul(known, open ? open->size : 1);
    if (total == TIN_DIM_INVALID) return false;
    if (total != size)
      return tn_fail(TIN_ERR_VALUE, "rearrange: the sizes in \"%s\" do not fit axis %d of shape %s", formula, group,
                     tn_shape_of(x).text);
  }
  return true;
}

static tin_tensor *rearranged(const char *formula, tin_tensor *x, const side *left, const side *right) {
  tn_dims split = {0}, order = {0}, merged = {0};
  tn_dims_repeat(&merged, 1, right->n_groups);
  uint32_t placed = 0;
  for (const axis_name *name = right->names; name < right->names + right->n_names; name++) {
    int axis = find_name(left, name->text, name->length);
    if (axis < 0 || name->group >= merged.count) break;
    placed |= 1u << axis;
    tn_dims_push(&order, axis);
    merged.at[name->group] = tin_dim_mul(merged.at[name->group], left->names[axis].size);
  }
  if (placed != tn_axes_between(0, left->n_names) || right->n_names != left->n_names ||
      right->has_ellipsis != left->has_ellipsis)
    return tn_fail(TIN_ERR_VALUE, "rearrange: \"%s\" must have each name once on each side", formula);
  for (int axis = 0; axis < left->n_names; axis++) tn_dims_push(&split, left->names[axis].size);
  return tin_reshape(tin_permute(tin_reshape(x, TN_DIMS(split)), TN_DIMS(order)), TN_DIMS(merged));
}

tin_tensor *tin_rearrange(tin_tensor *x, const char *formula, const char *const *names, int n_names,
                          const tin_dim *sizes, int n_sizes) {
  if (!tn_check_tensor("rearrange", x) || !tn_check_list("rearrange", names, n_names) ||
      !tn_check_list("rearrange", sizes, n_sizes))
    return NULL;
  if (!formula || n_names != n_sizes)
    return tn_fail(TIN_ERR_VALUE, "rearrange: needs a formula, and a size for each name");
  side left, right;
  if (!read_formula(formula, x, &left, &right)) return NULL;
  for (int i = 0; i < n_names; i++) {
    if (!names[i]) return tn_fail(TIN_ERR_VALUE, "rearrange: name %d is NULL", i);
    int axis = find_name(&left, names[i], strlen(names[i]));
    if (axis < 0) return tn_fail(TIN_ERR_VALUE, "rearrange: \"%s\" has no axis %s", formula, names[i]);
    left.names[axis].size = sizes[i];
  }
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, infer_sizes(formula, x, &left) ? rearranged(formula, x, &left, &right) : NULL);
}

/* Order among INDEX values: proofs, comparisons, maxima, and conjunctions of conditions. */
#include "ir/sum.h"

/* Proofs. Numeric bounds forget that an axis is below its own symbolic extent. So axes are first replaced by their
 * extreme values, as expressions, which lets the extents cancel: i - n is at most (n - 1) - n. */

/* Gives the greatest or least value of an atom, or the atom itself to leave it. */
typedef tn_node *atom_limit(tn_node *atom, bool greatest);

static tn_node *extreme(tn_node *x, bool greatest, atom_limit *limit_of_atom);

static tn_node *symbolic_limit(tn_node *atom, bool greatest) {
  if (atom->op == TIN_OP_AXIS) return greatest ? tn_add_int(tn_index(atom->args[1]), -1) : tn_index(0);
  if ((atom->op != TIN_OP_MOD && atom->op != TIN_OP_FLOORDIV) || atom->src[1]->lo < 0) return atom;
  if (atom->op == TIN_OP_MOD) return greatest ? tn_add_int(atom->src[1], -1) : tn_index(0);
  tn_node *dividend = extreme(atom->src[0], greatest, symbolic_limit);
  return dividend == atom->src[0] ? atom : tn_floordiv(dividend, atom->src[1]);
}

static tn_node *numeric_limit(tn_node *atom, bool greatest) {
  return tn_range_is_finite(tn_range_of(atom)) ? tn_const_int(TIN_INDEX, greatest ? atom->hi : atom->lo) : atom;
}

/* `x` with one atom at its limit, or `x` itself if no atom has both a limit and a weight of known sign. */
static tn_node *push_one_atom(tn_node *x, bool greatest, atom_limit *limit_of_atom) {
  tn_sum sum;
  tn_sum_read(&sum, x);
  for (int i = 0; i < sum.count; i++) {
    tn_node *factors[TN_MAX_FACTORS];
    for (int j = tn_factors(sum.terms[i].monomial, factors) - 1; j >= 0; j--) {
      tn_node *atom = factors[j], *weight = tn_sum_cofactor(&sum, atom);
      if (!weight) return NULL;
      if (weight->lo < 0 && weight->hi > 0) continue;
      tn_node *limit = limit_of_atom(atom, greatest == (weight->lo >= 0));
      if (limit != atom) return tn_add(tn_sub(x, tn_mul(atom, weight)), tn_mul(limit, weight));
    }
  }
  return x;
}

/* An expression that is never below `x`, or never above it. */
static tn_node *extreme(tn_node *x, bool greatest, atom_limit *limit_of_atom) {
  if (!x || !tn_range_is_finite(tn_range_of(x)) || !tn_descend()) return x;
  tn_node *earlier = NULL;
  for (int step = 0; x && x != earlier && step < TN_MAX_TERMS; step++) {
    earlier = x;
    x = push_one_atom(x, greatest, limit_of_atom);
  }
  tn_ascend();
  return x;
}

static bool sign_is_open(const tn_node *x) { return x && x->symbolic && x->lo < 0 && x->hi >= 0; }

bool tn_is_negative(tn_node *x, bool *failed) {
  if (sign_is_open(x)) x = extreme(x, true, symbolic_limit);
  /* One atom at a time is tighter than one term at a time: n - n * m is at most 0 for positive n and m. */
  if (sign_is_open(x)) x = extreme(x, true, numeric_limit);
  *failed |= !x;
  return x && x->hi < 0;
}

/* Comparisons. Each is brought to the form `difference < 0`, and reduced in that form. */

/* For e > 0, w / e < c is w < c * e, and c < w / e is (c + 1) * e - 1 < w. */
static bool clear_division(tn_sum *difference) {
  if (difference->count != 1) return false;
  tn_term term = difference->terms[0];
  if (term.monomial->op != TIN_OP_FLOORDIV || (term.coefficient != 1 && term.coefficient != -1)) return false;
  tn_node *dividend = term.monomial->src[0], *divisor = term.monomial->src[1];
  tn_range product =
      tn_range_mul(tn_range_add(tn_range_at(difference->constant), (tn_range){0, 1}), tn_range_of(divisor));
  if (divisor->lo <= 0 || !tn_range_is_finite(product)) return false;

  int64_t constant = difference->constant;
  tn_sum_start(difference, term.coefficient < 0 ? -1 : 0);
  tn_sum_add(difference, dividend, term.coefficient);
  tn_sum_add(difference, divisor, term.coefficient < 0 ? constant + 1 : constant);
  return true;
}

/* factor * large + small is negative exactly when large is. */
static bool clear_factor(tn_sum *difference) {
  tn_sum large, small;
  if (tn_sum_split(difference, 0, &large, &small) == 1) return false;
  *difference = large;
  return true;
}

/* Terms go to the side where they are positive, so an index from data, which may be any int64, is never negated. */
static tn_node *comparison_of(const tn_sum *difference) {
  tn_sum left, right;
  tn_sum_start(&left, 0);
  tn_sum_start(&right, 0);
  for (const tn_term *term = difference->terms; term < difference->terms + difference->count; term++) {
    if (term->coefficient > 0)
      tn_sum_add(&left, term->monomial, term->coefficient);
    else
      tn_sum_add(&right, term->monomial, -term->coefficient);
  }
  if (left.count == 0)
    left.constant = difference->constant;
  else
    right.constant = -difference->constant;
  return tn_raw_binary(TIN_OP_LT, tn_sum_node(&left), tn_sum_node(&right));
}

tn_node *tn_less(tn_node *a, tn_node *b) {
  tn_sum difference;
  tn_sum_read(&difference, tn_sub(a, b));
  while (!difference.failed && (clear_factor(&difference) || clear_division(&difference))) continue;
  if (difference.failed) return NULL;

  tn_range range = tn_sum_range(&difference);
  if (range.hi < 0 || range.lo >= 0) return tn_const_int(TIN_BOOL, range.hi < 0);
  if (a->symbolic || b->symbolic) {
    bool failed = false;
    tn_node *node = tn_sum_node(&difference);
    if (tn_is_negative(node, &failed)) return tn_const_int(TIN_BOOL, true);
    if (tn_is_negative(tn_sub(tn_index(-1), node), &failed)) return tn_const_int(TIN_BOOL, false);
    if (failed) return NULL;
  }
  return comparison_of(&difference);
}

tn_node *tn_within(tn_node *x, tin_dim size) { return tn_both(tn_less(tn_index(-1), x), tn_less(x, tn_index(size))); }

/* A constant goes last, as in a sum. */
static bool goes_first(const tn_node *a, const tn_node *b) {
  if ((a->op == TIN_OP_CONST) != (b->op == TIN_OP_CONST)) return b->op == TIN_OP_CONST;
  return tn_node_precedes(a, b);
}

static tn_node *choose(tin_op op, tn_node *a, tn_node *b) {
  bool failed = false;
  tn_node *difference = tn_sub(a, b);
  if (tn_is_negative(tn_add_int(difference, -1), &failed)) return op == TIN_OP_MIN ? a : b;
  if (tn_is_negative(tn_sub(tn_index(-1), difference), &failed)) return op == TIN_OP_MIN ? b : a;
  if (failed) return NULL;
  tn_node *first = goes_first(a, b) ? a : b, *second = first == a ? b : a;
  /* Of two constant limits, bounds have shown that the outer one is the tighter. */
  if (second->op == TIN_OP_CONST && first->op == op && first->src[1]->op == TIN_OP_CONST) first = first->src[0];
  return tn_raw_binary(op, first, second);
}

tn_node *tn_max(tn_node *a, tn_node *b) { return choose(TIN_OP_MAX, a, b); }

tn_node *tn_min(tn_node *a, tn_node *b) { return choose(TIN_OP_MIN, a, b); }

/* Conjunctions. A longer one is left as it comes, so that a user's long chain of ANDs takes linear time. */

enum { MAX_CONDITIONS = 64 };

typedef struct conjunction {
  int count;
  bool impossible;
  tn_node *conditions[MAX_CONDITIONS];
} conjunction;

/* A condition of the form x < c or c < x. */
typedef struct limit {
  tn_node *x; /* NULL for any other condition */
  int64_t c;
  bool upper;
} limit;

static limit limit_of(const tn_node *condition) {
  if (condition->op != TIN_OP_LT || condition->src[0]->dtype != TIN_INDEX) return (limit){0};
  tn_node *left = condition->src[0], *right = condition->src[1];
  if (right->op == TIN_OP_CONST) return (limit){left, right->args[0], true};
  return left->op == TIN_OP_CONST ? (limit){right, left->args[0], false} : (limit){0};
}

static bool implies(const tn_node *a, const tn_node *b) {
  limit first = limit_of(a), second = limit_of(b);
  if (!first.x || first.x != second.x || first.upper != second.upper) return a == b;
  return first.upper ? first.c <= second.c : first.c >= second.c;
}

static bool excludes(const tn_node *a, const tn_node *b) {
  limit first = limit_of(a), second = limit_of(b);
  if (!first.x || first.x != second.x || first.upper == second.upper) return false;
  __int128 gap = first.upper ? (__int128)first.c - second.c : (__int128)second.c - first.c;
  return gap <= 1;
}

static void add_condition(conjunction *all, tn_node *condition) {
  all->impossible |= condition->hi == 0;
  if (condition->lo == 1) return;
  for (int i = 0; i < all->count; i++)
    if (implies(all->conditions[i], condition)) return;

  int at = 0;
  for (int i = 0; i < all->count; i++) {
    all->impossible |= excludes(all->conditions[i], condition);
    if (!implies(condition, all->conditions[i])) all->conditions[at++] = all->conditions[i];
  }
  all->count = at + 1;
  for (; at > 0 && tn_node_precedes(condition, all->conditions[at - 1]); at--)
    all->conditions[at] = all->conditions[at - 1];
  all->conditions[at] = condition;
}

static int chain_length(const tn_node *chain) {
  int length = 1;
  for (; chain->op == TIN_OP_AND && length <= MAX_CONDITIONS; chain = chain->src[0]) length++;
  return length;
}

static void add_chain(conjunction *all, tn_node *chain) {
  for (; chain->op == TIN_OP_AND; chain = chain->src[0]) add_condition(all, chain->src[1]);
  add_condition(all, chain);
}

tn_node *tn_both(tn_node *a, tn_node *b) {
  if (!a || !b) return NULL;
  if (tn_is_const(a, true) || tn_is_const(b, false)) return b;
  if (tn_is_const(b, true) || tn_is_const(a, false)) return a;
  if (chain_length(a) + chain_length(b) > MAX_CONDITIONS) return tn_raw_binary(TIN_OP_AND, a, b);

  conjunction all;
  all.count = 0;
  all.impossible = false;
  add_chain(&all, a);
  add_chain(&all, b);
  if (all.impossible || all.count == 0) return tn_const_int(TIN_BOOL, !all.impossible);
  tn_node *chain = all.conditions[0];
  for (int i = 1; i < all.count; i++) chain = tn_raw_binary(TIN_OP_AND, chain, all.conditions[i]);
  return chain;
}

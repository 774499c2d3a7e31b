/* Floor division and remainder of INDEX values.
 *
 * The two take the same steps, so that the digits of one number keep forms that recombine.c can join again:
 *
 *   1. Whole multiples of the divisor leave the dividend: (a * 8 + b) / 8 is a + b / 8.
 *   2. Bounds may settle what is left.
 *   3. A common factor goes: (a * 8 + b) / 16 is a / 2 for b in 0..7.
 *   4. Nested divisions merge: x / a / b is x / (a * b), x % (a * b) / a is x / a % b, and x % (a * b) % a is x % a. */
#include "ir/sum.h"

/* dividend = quotient * divisor + rest. If `settled`, then 0 <= rest < divisor. */
typedef struct division {
  tn_node *quotient, *rest;
  bool settled;
} division;

/* The rest is raised to be non-negative, which makes dividing it cheap, unless it is this far below. */
#define LOWEST_TO_RAISE (-((int64_t)1 << 30))

static division reduce_by_constant(tn_node *dividend, int64_t divisor) {
  tn_sum whole, quotient, rest;
  tn_sum_read(&whole, dividend);
  if (whole.failed) return (division){0};
  tn_sum_start(&quotient, tn_floor_divide(whole.constant, divisor));
  tn_sum_start(&rest, tn_floor_modulo(whole.constant, divisor));
  for (const tn_term *term = whole.terms; term < whole.terms + whole.count; term++) {
    tn_sum_add(&quotient, term->monomial, term->coefficient / divisor);
    tn_sum_add(&rest, term->monomial, term->coefficient % divisor);
  }

  tn_range range = tn_sum_range(&rest);
  int64_t carry = tn_floor_divide(range.lo, divisor);
  bool settled = tn_range_is_finite(range) && carry == tn_floor_divide(range.hi, divisor);
  if (settled || (range.lo < 0 && range.lo > LOWEST_TO_RAISE && divisor < TN_UNBOUNDED)) {
    quotient.constant += carry;
    rest.constant -= carry * divisor;
  }
  return (division){tn_sum_node(&quotient), tn_sum_node(&rest), settled};
}

static tn_term leading_term(const tn_sum *sum) {
  tn_node *factors[TN_MAX_FACTORS];
  tn_term leader = sum->terms[0];
  for (int i = 1; i < sum->count; i++)
    if (tn_factors(sum->terms[i].monomial, factors) >= tn_factors(leader.monomial, factors)) leader = sum->terms[i];
  return leader;
}

/* The terms of `x` that `leader` divides, divided by it. */
static tn_node *divide_terms(tn_node *x, tn_term leader) {
  tn_sum whole, quotient;
  tn_sum_read(&whole, x);
  tn_sum_start(&quotient, 0);
  quotient.failed = whole.failed;
  for (const tn_term *term = whole.terms; term < whole.terms + whole.count; term++) {
    tn_node *part;
    if (tn_monomial_divide(term->monomial, leader.monomial, &part))
      tn_sum_add(&quotient, part, term->coefficient / leader.coefficient);
  }
  return tn_sum_node(&quotient);
}

/* Long division of polynomials. */
static division reduce_by_symbolic(tn_node *dividend, tn_node *divisor) {
  tn_sum terms;
  tn_sum_read(&terms, divisor);
  if (terms.failed) return (division){0};
  tn_node *quotient = tn_index(0), *rest = dividend;
  for (int step = 0; step < TN_MAX_FACTORS && rest && terms.count > 0; step++) {
    tn_node *part = divide_terms(rest, leading_term(&terms));
    if (tn_is_const(part, 0)) break;
    quotient = tn_add(quotient, part);
    rest = tn_sub(rest, tn_mul(part, divisor));
  }
  return (division){quotient, rest, tn_is_const(rest, 0)};
}

static bool is_remainder(tn_node *x, tn_node *divisor, bool *failed) {
  tn_node *excess = tn_sub(x, divisor);
  if (tn_is_const(excess, -1)) return true; /* since the divisor is at least 1, whatever its bounds say */
  return tn_is_negative(excess, failed) && tn_is_negative(tn_sub(tn_index(-1), x), failed);
}

/* Steps 1 and 2. The rest is NULL after a failure. */
static division reduce(tn_node *dividend, tn_node *divisor) {
  bool constant = divisor->op == TIN_OP_CONST, failed = false;
  division d = constant ? reduce_by_constant(dividend, divisor->args[0]) : reduce_by_symbolic(dividend, divisor);
  if (!d.quotient || !d.rest) return (division){0};
  if (d.settled || (constant && !d.rest->symbolic)) return d;

  d.settled = is_remainder(d.rest, divisor, &failed);
  if (!d.settled && !constant && d.rest->lo < 0) {
    /* A flipped axis, n - 1 - i, has lost an n that it needs. */
    division borrowed = {tn_add_int(d.quotient, -1), tn_add(d.rest, divisor), true};
    if (is_remainder(borrowed.rest, divisor, &failed))
      d = borrowed;
    else if (dividend->lo >= 0)
      d = (division){tn_index(0), dividend, is_remainder(dividend, divisor, &failed)};
  }
  return failed || !d.quotient ? (division){0} : d;
}

/* `dividend` = `factor` * parts.quotient + parts.rest, settled, and the divisor is `factor` * `cofactor`. */
typedef struct factoring {
  tn_node *factor, *cofactor;
  division parts;
} factoring;

/* Sets `*quotient` if `divisor` divides `x` exactly. A failure counts as exact, with a NULL quotient. */
static bool divides(tn_node *divisor, tn_node *x, tn_node **quotient) {
  *quotient = NULL;
  if (!x) return true;
  if (tn_is_const(divisor, 0)) return false;
  division d = divisor->op == TIN_OP_CONST ? reduce_by_constant(x, divisor->args[0]) : reduce_by_symbolic(x, divisor);
  if (d.rest) *quotient = d.quotient;
  return !d.rest || tn_is_const(d.rest, 0);
}

/* As with `divides`, a failure counts as found, and shows as NULL. */
static bool try_factor(tn_node *dividend, tn_node *divisor, tn_node *factor, factoring *found) {
  *found = (factoring){factor};
  if (!factor) return true;
  if (factor == divisor || factor->lo < 0 || !divides(factor, divisor, &found->cofactor)) return false;
  if (found->cofactor && found->cofactor->lo < 0) return false;
  found->parts = reduce(dividend, factor);
  return !found->parts.rest || (found->parts.settled && !tn_is_const(found->parts.quotient, 0));
}

static bool find_constant_factor(tn_node *dividend, tn_node *divisor, int64_t multiple, factoring *found) {
  tn_sum whole, large, small;
  tn_sum_read(&whole, dividend);
  int64_t factor = tn_sum_split(&whole, multiple, &large, &small);
  if (factor == 1) return false;
  found->factor = tn_index(factor);
  found->parts = (division){tn_sum_node(&large), tn_sum_node(&small), true};
  return !found->factor || divides(found->factor, divisor, &found->cofactor);
}

/* What the axes of `dividend` are multiplied by: the strides of the shape that it flattens. */
static bool find_stride_factor(tn_node *dividend, tn_node *divisor, factoring *found) {
  tn_sum whole;
  tn_sum_read(&whole, dividend);
  for (int i = 0; i < whole.count; i++) {
    tn_node *factors[TN_MAX_FACTORS];
    int count = tn_factors(whole.terms[i].monomial, factors);
    for (int j = 0; j < count && count > 1; j++)
      if (try_factor(dividend, divisor, tn_sum_cofactor(&whole, factors[j]), found)) return true;
  }
  return false;
}

/* Step 3. */
static bool find_factor(tn_node *dividend, tn_node *divisor, factoring *found) {
  *found = (factoring){0};
  if (divisor->op == TIN_OP_CONST) return find_constant_factor(dividend, divisor, divisor->args[0], found);
  if (find_stride_factor(dividend, divisor, found)) return true;
  tn_sum terms;
  tn_sum_read(&terms, divisor);
  if (terms.count == 0 || terms.terms[0].coefficient < 2) return false;
  return find_constant_factor(dividend, divisor, terms.terms[0].coefficient, found);
}

static bool is_by_positive(const tn_node *node, tin_op op) { return node->op == op && node->src[1]->lo >= 0; }

static bool can_scale(const tn_node *x, const tn_node *scale) {
  return tn_range_is_finite(tn_range_mul(tn_range_of(x), tn_range_of(scale)));
}

/* A term of `x` that is a bare quotient, which can take the whole of `x` inside it. */
static tn_node *inner_quotient(tn_node *x, tn_node *divisor) {
  tn_sum sum;
  tn_sum_read(&sum, x);
  for (const tn_term *term = sum.terms; term < sum.terms + sum.count; term++) {
    tn_node *atom = term->monomial;
    if (term->coefficient != 1 || !is_by_positive(atom, TIN_OP_FLOORDIV)) continue;
    if (can_scale(divisor, atom->src[1]) && (x == atom || can_scale(x, atom->src[1]))) return atom;
  }
  return NULL;
}

/* Steps 3 and 4 of a quotient. */
static tn_node *divide_rest(tn_node *x, tn_node *divisor) {
  factoring common;
  if (find_factor(x, divisor, &common)) return tn_floordiv(common.parts.quotient, common.cofactor);

  tn_node *outer;
  if (is_by_positive(x, TIN_OP_MOD) && divides(divisor, x->src[1], &outer))
    return tn_mod(tn_floordiv(x->src[0], divisor), outer);

  tn_node *inner = inner_quotient(x, divisor);
  if (!inner) return tn_raw_binary(TIN_OP_FLOORDIV, x, divisor);
  tn_node *dividend = tn_add(inner->src[0], tn_mul(tn_sub(x, inner), inner->src[1]));
  return tn_floordiv(dividend, tn_mul(inner->src[1], divisor));
}

/* `x` with a term c * (y % k) changed to c * y, where `divisor` divides c * k. That leaves x % divisor as it is. */
static tn_node *without_inner_remainder(tn_node *x, tn_node *divisor) {
  tn_sum sum;
  tn_sum_read(&sum, x);
  for (const tn_term *term = sum.terms; term < sum.terms + sum.count; term++) {
    tn_node *atom = term->monomial, *multiple;
    if (!is_by_positive(atom, TIN_OP_MOD)) continue;
    tn_node *coefficient = tn_const_int(TIN_INDEX, term->coefficient);
    if (!coefficient) return NULL;
    if (!can_scale(atom->src[1], coefficient) || (x != atom && !can_scale(atom->src[0], coefficient))) continue;
    if (!divides(divisor, tn_mul(atom->src[1], coefficient), &multiple)) continue;
    return multiple ? tn_add(tn_sub(x, tn_mul(atom, coefficient)), tn_mul(atom->src[0], coefficient)) : NULL;
  }
  return x;
}

/* Steps 3 and 4 of a remainder. */
static tn_node *remainder_of_rest(tn_node *x, tn_node *divisor) {
  factoring common;
  if (find_factor(x, divisor, &common))
    return tn_add(tn_mul(tn_mod(common.parts.quotient, common.cofactor), common.factor), common.parts.rest);
  tn_node *plain = without_inner_remainder(x, divisor);
  return plain == x ? tn_raw_binary(TIN_OP_MOD, x, divisor) : tn_mod(plain, divisor);
}

static tn_node *divide(tin_op op, tn_node *a, tn_node *b) {
  if (!a || !b) return NULL;
  if (tn_is_const(b, 0)) return b;
  if (a->op == TIN_OP_CONST && b->op == TIN_OP_CONST)
    return tn_const_int(TIN_INDEX, tn_evaluate_int(op, TIN_INDEX, a->args[0], b->args[0]));
  if (b->op == TIN_OP_CONST && b->lo < 0) return tn_raw_binary(op, a, b);
  if (b->lo < 0) {
    /* The sign of the divisor is unknown, so only exact division is certain. */
    tn_node *quotient;
    if (!divides(b, a, &quotient)) return tn_raw_binary(op, a, b);
    return op == TIN_OP_FLOORDIV || !quotient ? quotient : tn_index(0);
  }

  division d = reduce(a, b);
  if (!d.rest) return NULL;
  if (d.settled) return op == TIN_OP_FLOORDIV ? d.quotient : d.rest;
  tn_node *part;
  if (tn_descend()) {
    part = op == TIN_OP_FLOORDIV ? divide_rest(d.rest, b) : remainder_of_rest(d.rest, b);
    tn_ascend();
  } else {
    part = tn_raw_binary(op, d.rest, b);
  }
  return op == TIN_OP_FLOORDIV ? tn_add(d.quotient, part) : part;
}

tn_node *tn_floordiv(tn_node *a, tn_node *b) { return divide(TIN_OP_FLOORDIV, a, b); }

tn_node *tn_mod(tn_node *a, tn_node *b) { return divide(TIN_OP_MOD, a, b); }

/* Sums and products of INDEX values: between nodes and lists of terms, and back. */
#include "ir/sum.h"

enum { MAX_DEPTH = 8 };
static int depth; /* guarded by the library's lock */

bool tn_descend(void) { return depth < MAX_DEPTH && ++depth; }

void tn_ascend(void) { depth--; }

bool tn_node_precedes(const tn_node *a, const tn_node *b) {
  if (a->op != b->op) return a->op < b->op;
  bool numbered = a->op == TIN_OP_AXIS || a->op == TIN_OP_SCALAR;
  if (numbered && a->args[0] != b->args[0]) return a->args[0] < b->args[0];
  return a->hash != b->hash ? a->hash < b->hash : a->serial < b->serial;
}

static void fail_sum(tn_sum *sum, const char *reason) {
  if (!sum->failed) tin_fail(TIN_ERR_VALUE, "a size or offset is too large: %s", reason);
  sum->failed = true;
}

static int64_t checked(tn_sum *sum, __int128 value) {
  if (value > INT64_MIN && value <= INT64_MAX) return (int64_t)value;
  fail_sum(sum, "it overflows");
  return 0;
}

void tn_sum_start(tn_sum *sum, int64_t constant) {
  sum->failed = false;
  sum->count = 0;
  sum->constant = constant;
}

static void add_term(tn_sum *sum, tn_node *monomial, int64_t coefficient) {
  int at = 0;
  while (at < sum->count && tn_node_precedes(sum->terms[at].monomial, monomial)) at++;
  tn_term *term = &sum->terms[at];
  if (at < sum->count && term->monomial == monomial) {
    term->coefficient = checked(sum, (__int128)term->coefficient + coefficient);
    if (term->coefficient == 0) memmove(term, term + 1, (size_t)(--sum->count - at) * sizeof *term);
  } else if (sum->count == TN_MAX_TERMS) {
    fail_sum(sum, "its expression has more than 64 terms");
  } else if (coefficient != 0) {
    memmove(term + 1, term, (size_t)(sum->count++ - at) * sizeof *term);
    *term = (tn_term){coefficient, monomial};
  }
}

static void add_summand(tn_sum *sum, tn_node *node, int64_t scale) {
  if (node->op == TIN_OP_CONST)
    sum->constant = checked(sum, sum->constant + (__int128)scale * node->args[0]);
  else if (node->op == TIN_OP_MUL && node->src[1]->op == TIN_OP_CONST)
    add_term(sum, node->src[0], checked(sum, (__int128)scale * node->src[1]->args[0]));
  else
    add_term(sum, node, scale);
}

void tn_sum_add(tn_sum *sum, tn_node *node, int64_t scale) {
  sum->failed |= !node;
  if (sum->failed) return;
  for (; node->op == TIN_OP_ADD; node = node->src[0]) add_summand(sum, node->src[1], scale);
  add_summand(sum, node, scale);
}

void tn_sum_read(tn_sum *sum, tn_node *node) {
  tn_sum_start(sum, 0);
  tn_sum_add(sum, node, 1);
}

tn_node *tn_sum_node(const tn_sum *sum) {
  if (sum->failed) return NULL;
  if (sum->count == 0) return tn_const_int(TIN_INDEX, sum->constant);
  tn_node *chain = NULL;
  for (int i = 0; i < sum->count; i++) {
    tn_node *term = sum->terms[i].monomial;
    int64_t coefficient = sum->terms[i].coefficient;
    if (coefficient != 1) term = tn_raw_binary(TIN_OP_MUL, term, tn_const_int(TIN_INDEX, coefficient));
    chain = i == 0 ? term : tn_raw_binary(TIN_OP_ADD, chain, term);
  }
  return sum->constant ? tn_raw_binary(TIN_OP_ADD, chain, tn_const_int(TIN_INDEX, sum->constant)) : chain;
}

tn_range tn_sum_range(const tn_sum *sum) {
  tn_range range = tn_range_at(sum->constant);
  for (const tn_term *term = sum->terms; term < sum->terms + sum->count; term++)
    range = tn_range_add(range, tn_range_mul(tn_range_of(term->monomial), tn_range_at(term->coefficient)));
  return range;
}

int tn_factors(tn_node *monomial, tn_node **factors) {
  int count = 1;
  for (tn_node *rest = monomial; rest->op == TIN_OP_MUL && count < TN_MAX_FACTORS; rest = rest->src[0]) count++;
  for (int i = count - 1; i > 0; i--, monomial = monomial->src[0]) factors[i] = monomial->src[1];
  factors[0] = monomial;
  return count;
}

static tn_node *product_of(tn_node *const *factors, int count) {
  tn_node *product = count ? factors[0] : tn_index(1);
  for (int i = 1; i < count; i++) product = tn_raw_binary(TIN_OP_MUL, product, factors[i]);
  return product;
}

static tn_node *monomial_product(tn_node *a, tn_node *b) {
  tn_node *factors[2 * TN_MAX_FACTORS];
  int count = tn_factors(a, factors);
  count += tn_factors(b, factors + count);
  if (count > TN_MAX_FACTORS)
    return tn_fail(TIN_ERR_VALUE, "a size or offset is too large: it has more than %d factors", TN_MAX_FACTORS);
  for (int i = 1; i < count; i++) {
    tn_node *factor = factors[i];
    int at = i;
    for (; at > 0 && tn_node_precedes(factor, factors[at - 1]); at--) factors[at] = factors[at - 1];
    factors[at] = factor;
  }
  return product_of(factors, count);
}

bool tn_monomial_divide(tn_node *monomial, tn_node *divisor, tn_node **quotient) {
  tn_node *factors[TN_MAX_FACTORS], *unwanted[TN_MAX_FACTORS];
  int n_factors = tn_factors(monomial, factors), n_unwanted = tn_factors(divisor, unwanted), n_kept = 0, n_found = 0;
  for (int i = 0; i < n_factors; i++) {
    if (n_found < n_unwanted && factors[i] == unwanted[n_found])
      n_found++;
    else
      factors[n_kept++] = factors[i];
  }
  if (n_found < n_unwanted) return false;
  *quotient = product_of(factors, n_kept);
  return true;
}

tn_node *tn_sum_cofactor(const tn_sum *sum, tn_node *atom) {
  tn_sum cofactor;
  tn_sum_start(&cofactor, 0);
  for (const tn_term *term = sum->terms; term < sum->terms + sum->count; term++) {
    tn_node *rest;
    if (tn_monomial_divide(term->monomial, atom, &rest)) tn_sum_add(&cofactor, rest, term->coefficient);
  }
  return tn_sum_node(&cofactor);
}

tn_node *tn_cofactor(tn_node *x, tn_node *atom) {
  tn_sum sum;
  tn_sum_read(&sum, x);
  return sum.failed || !atom ? NULL : tn_sum_cofactor(&sum, atom);
}

int64_t tn_common_factor(tn_node *x) {
  tn_sum sum;
  tn_sum_read(&sum, x);
  int64_t factor = sum.constant;
  for (int i = 0; i < sum.count; i++) factor = tn_gcd(factor, sum.terms[i].coefficient);
  return factor;
}

static int64_t magnitude(int64_t value) { return value < 0 ? -value : value; }

int64_t tn_gcd(int64_t a, int64_t b) {
  while (b != 0) {
    int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return magnitude(a);
}

static bool split_by(const tn_sum *sum, int64_t factor, tn_sum *large, tn_sum *small) {
  tn_sum_start(large, tn_floor_divide(sum->constant, factor));
  tn_sum_start(small, tn_floor_modulo(sum->constant, factor));
  for (const tn_term *term = sum->terms; term < sum->terms + sum->count; term++) {
    if (term->coefficient % factor != 0)
      small->terms[small->count++] = *term;
    else
      large->terms[large->count++] = (tn_term){term->coefficient / factor, term->monomial};
  }
  tn_range range = tn_sum_range(small);
  int64_t carry = tn_floor_divide(range.lo, factor);
  if (!tn_range_is_finite(range) || carry != tn_floor_divide(range.hi, factor)) return false;
  large->constant += carry;
  small->constant -= carry * factor;
  return true;
}

/* Terms that stay below the factor have smaller coefficients than it has. So the only candidates are the common
 * divisors of the largest few coefficients. */
int64_t tn_sum_split(const tn_sum *sum, int64_t multiple, tn_sum *large, tn_sum *small) {
  int64_t best = 1;
  for (int i = 0; i < sum->count; i++) {
    int64_t factor = multiple, threshold = magnitude(sum->terms[i].coefficient);
    for (int j = 0; j < sum->count && threshold > best; j++)
      if (magnitude(sum->terms[j].coefficient) >= threshold) factor = tn_gcd(factor, sum->terms[j].coefficient);
    if (threshold > best && factor > best && split_by(sum, factor, large, small)) best = factor;
  }
  if (best > 1) split_by(sum, best, large, small);
  return best;
}

static tn_node *add_scaled(tn_node *a, tn_node *b, int64_t scale) {
  if (!a || !b) return NULL;
  if (tn_is_const(b, 0)) return a;
  if (tn_is_const(a, 0) && scale == 1) return b;
  tn_sum sum;
  tn_sum_read(&sum, a);
  tn_sum_add(&sum, b, scale);
  return tn_sum_finish(&sum);
}

tn_node *tn_add(tn_node *a, tn_node *b) { return add_scaled(a, b, 1); }

tn_node *tn_sub(tn_node *a, tn_node *b) { return add_scaled(a, b, -1); }

/* Adds `term` times `node`. */
static void add_product(tn_sum *sum, tn_term term, tn_node *node) {
  tn_sum other;
  tn_sum_read(&other, node);
  sum->failed |= other.failed;
  tn_sum_add(sum, term.monomial, checked(sum, (__int128)term.coefficient * other.constant));
  for (int i = 0; i < other.count; i++) {
    int64_t coefficient = checked(sum, (__int128)term.coefficient * other.terms[i].coefficient);
    tn_sum_add(sum, monomial_product(term.monomial, other.terms[i].monomial), coefficient);
  }
}

tn_node *tn_mul(tn_node *a, tn_node *b) {
  if (!a || !b) return NULL;
  if (tn_is_const(b, 1)) return a;
  tn_sum left, product;
  tn_sum_read(&left, b);
  tn_sum_start(&product, 0);
  product.failed = left.failed;
  tn_sum_add(&product, a, left.constant);
  for (int i = 0; i < left.count; i++) add_product(&product, left.terms[i], a);
  return tn_sum_node(&product);
}

tn_node *tn_axis(int64_t number, tin_dim extent) {
  if (extent == 1) return tn_index(0);
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_AXIS, .n_args = 2, .args = (int64_t[]){number, extent}});
}

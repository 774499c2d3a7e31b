/* Puts digits back together: x / m * m + x % m is x, and x / m % k * m + x % m is x % (m * k).
 *
 * A reshape takes a flat index apart into digits, and the buffer's strides weigh them up again. Where the weights are
 * those of the digits, this undoes the divisions, so that a reshape of dense memory costs nothing. */
#include "ir/sum.h"

typedef enum outcome { UNCHANGED, JOINED, FAILED } outcome;

static bool is_digit(const tn_node *atom) {
  return (atom->op == TIN_OP_FLOORDIV || atom->op == TIN_OP_MOD) && atom->src[1]->lo >= 0;
}

/* Lists the different quotients and remainders that `sum` has as factors, as many as fit. */
static int list_digits(const tn_sum *sum, tn_node **digits) {
  int count = 0;
  for (int i = 0; i < sum->count; i++) {
    tn_node *factors[TN_MAX_FACTORS];
    for (int j = tn_factors(sum->terms[i].monomial, factors) - 1; j >= 0; j--) {
      bool wanted = is_digit(factors[j]) && count < TN_MAX_TERMS;
      for (int k = 0; wanted && k < count; k++) wanted = digits[k] != factors[j];
      if (wanted) digits[count++] = factors[j];
    }
  }
  return count;
}

/* Sets `*rest` to `whole` less `atom`, if `atom` is a term of it with a coefficient of 1. */
static outcome take_out(tn_node *whole, tn_node *atom, tn_node **rest) {
  tn_sum sum;
  tn_sum_read(&sum, whole);
  int count = sum.count;
  tn_sum_add(&sum, atom, -1);
  if (!sum.failed && sum.count >= count) return UNCHANGED;
  *rest = tn_sum_node(&sum);
  return *rest ? JOINED : FAILED;
}

/* low + m * high, where `low` is y % m. Each digit has been simplified in its own way, so neither need show the other's
 * dividend: the test is whether dividing one's dividend gives the other. */
static outcome join_quotient(tn_node *low, tn_node *high, tn_node **joined) {
  tn_node *dividend = low->src[0], *base = low->src[1], *rest = NULL;
  outcome found = take_out(tn_floordiv(dividend, base), high, &rest);
  if (found == JOINED) *joined = tn_sub(dividend, tn_mul(rest, base));
  if (found != UNCHANGED || high->src[1] != base) return found;
  found = take_out(tn_mod(high->src[0], base), low, &rest);
  if (found == JOINED) *joined = tn_sub(high->src[0], rest);
  return found;
}

/* low + m * (z % k) is (low + m * z) % (m * k) for any z. It is a gain if `low` joins with a part of z. */
static outcome join_remainder(tn_node *low, tn_node *high, tn_node **joined) {
  tn_node *base = low->src[1], *rest;
  tn_node *dividend = tn_add(low, tn_mul(high->src[0], base));
  outcome still_there = take_out(dividend, low, &rest);
  if (still_there != UNCHANGED) return still_there == JOINED ? UNCHANGED : FAILED;
  *joined = tn_mod(dividend, tn_mul(base, high->src[1]));
  return JOINED;
}

static outcome join_pair(tn_sum *sum, tn_node *low, tn_node *high, tn_node *low_weight, tn_node *high_weight) {
  tn_node *joined = NULL;
  outcome found = high->op == TIN_OP_MOD ? join_remainder(low, high, &joined) : join_quotient(low, high, &joined);
  if (found != JOINED) return found;
  tn_sum_add(sum, tn_mul(low, low_weight), -1);
  tn_sum_add(sum, tn_mul(high, high_weight), -1);
  tn_sum_add(sum, tn_mul(joined, low_weight), 1);
  return sum->failed ? FAILED : JOINED;
}

/* Whether a * b is safe to form. */
static bool product_fits(const tn_node *a, const tn_node *b) {
  return tn_range_is_finite(tn_range_mul(tn_range_of(a), tn_range_of(b)));
}

static outcome join_any_pair(tn_sum *sum) {
  tn_node *digits[TN_MAX_TERMS], *weights[TN_MAX_TERMS];
  int count = list_digits(sum, digits);
  if (count < 2) return UNCHANGED;
  for (int i = 0; i < count; i++)
    if (!(weights[i] = tn_sum_cofactor(sum, digits[i]))) return FAILED;

  for (int low = 0; low < count; low++) {
    if (digits[low]->op != TIN_OP_MOD || !product_fits(weights[low], digits[low]->src[1])) continue;
    tn_node *next_weight = tn_mul(weights[low], digits[low]->src[1]);
    if (!next_weight) return FAILED;
    for (int high = 0; high < count; high++) {
      if (high == low || weights[high] != next_weight) continue;
      outcome found = join_pair(sum, digits[low], digits[high], weights[low], weights[high]);
      if (found != UNCHANGED) return found;
    }
  }
  return UNCHANGED;
}

tn_node *tn_sum_finish(tn_sum *sum) {
  if (sum->failed || sum->count < 2 || !tn_descend()) return tn_sum_node(sum);
  outcome latest = JOINED;
  for (int round = 0; latest == JOINED && round < TN_MAX_TERMS; round++) latest = join_any_pair(sum);
  tn_ascend();
  return latest == FAILED ? NULL : tn_sum_node(sum);
}

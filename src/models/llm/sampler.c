/* Choosing a token. It runs on the host, where a few passes over the scores leave only a few candidates to sort. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/base.h"
#include "tinsmith.h"
#include "tinsmith/models/llm.h"
#include "tinsmith/objects.h"

struct tin_llm_sampler {
  tin_object object;
  double temperature, top_p, min_p, repetition_penalty;
  int64_t top_k;
  uint64_t state;
  pid_t drawer; /* the process that the system gave a seed, or 0 if the caller gave one */
};

typedef struct candidate {
  float score, weight; /* the second is its probability, as a share of the likeliest token's */
  int32_t token;
} candidate;

static void destroy_sampler(void *object) { (void)object; }

tin_llm_sampler *tin_llm_sampler_new(double temperature, int64_t top_k, double top_p, double min_p,
                                     double repetition_penalty, int64_t seed) {
  if (!(temperature >= 0 && temperature < INFINITY))
    return tn_fail(TIN_ERR_VALUE, "the temperature is %g, and must be 0 or more", temperature);
  if (top_k < 0) return tn_fail(TIN_ERR_VALUE, "top_k is %lld, and must be 0 or more", (long long)top_k);
  if (!(top_p > 0 && top_p <= 1))
    return tn_fail(TIN_ERR_VALUE, "top_p is %g, and must be above 0 and at most 1", top_p);
  if (!(min_p >= 0 && min_p <= 1)) return tn_fail(TIN_ERR_VALUE, "min_p is %g, and must be from 0 to 1", min_p);
  if (!(repetition_penalty > 0 && repetition_penalty < INFINITY))
    return tn_fail(TIN_ERR_VALUE, "the repetition penalty is %g, and must be above 0", repetition_penalty);
  pid_t drawer = seed == TIN_NONE ? getpid() : 0;
  if (drawer && getentropy(&seed, sizeof seed) != 0) return tn_fail(TIN_ERR_IO, "the system gave no seed");
  tin_llm_sampler *sampler = tin_object_new(sizeof *sampler, destroy_sampler);
  if (sampler)
    *sampler = (tin_llm_sampler){sampler->object,    temperature, top_p,          min_p,
                                 repetition_penalty, top_k,       (uint64_t)seed, drawer};
  return sampler;
}

/* From 0 up to 1, by SplitMix64. */
static double next_uniform(tin_llm_sampler *sampler) {
  if (sampler->drawer && sampler->drawer != getpid()) { /* a forked child is not to repeat its siblings' draws */
    sampler->drawer = getpid();
    sampler->state = (sampler->state ^ (uint64_t)sampler->drawer) * 0xbf58476d1ce4e5b9;
  }
  uint64_t bits = sampler->state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return (double)((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

/* Each token is penalized once, however often it occurs. */
static tin_status penalize(float *scores, int64_t count, const tin_llm_session *session, float penalty) {
  bool *is_done = TN_NEW(bool, count);
  if (!is_done) return TIN_ERR_MEMORY;
  for (int64_t i = 0; i < tin_llm_session_length(session); i++) {
    int64_t token = tin_llm_session_tokens(session)[i];
    if (token >= count || is_done[token]) continue;
    scores[token] = scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty;
    is_done[token] = true;
  }
  tn_free(is_done);
  return TIN_OK;
}

static int likeliest_first(const void *left, const void *right) {
  const candidate *a = left, *b = right;
  return a->score != b->score ? (a->score < b->score ? 1 : -1) : a->token - b->token;
}

/* Leaves the `most` likeliest, in order, and gives their count. */
static int64_t keep_likeliest(candidate *candidates, int64_t count, int64_t most) {
  qsort(candidates, (size_t)count, sizeof *candidates, likeliest_first);
  return TN_MIN(count, most);
}

static double total_weight(const candidate *candidates, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; i++) total += candidates[i].weight;
  return total;
}

static int64_t keep_at_least(candidate *candidates, int64_t count, double least) {
  int64_t kept = 0;
  for (int64_t i = 0; i < count; i++)
    if (candidates[i].weight >= least) candidates[kept++] = candidates[i];
  return kept;
}

/* The number of the candidate at which the weights add up to `wanted`. */
static int64_t reaching(const candidate *candidates, int64_t count, double wanted) {
  int64_t i = 0;
  while (i < count - 1 && (wanted -= candidates[i].weight) > 0) i++;
  return i;
}

static int64_t draw(tin_llm_sampler *s, const float *scores, int64_t n_scores, float peak, candidate *candidates) {
  int64_t count = 0, top_k = s->top_k ? TN_MIN(s->top_k, n_scores) : n_scores;
  float floor = -INFINITY;
  for (int64_t token = 0; token < n_scores; token++) {
    if (scores[token] <= floor) continue;
    candidates[count++] = (candidate){scores[token], .token = (int32_t)token};
    if (count < 2 * top_k) continue;
    count = keep_likeliest(candidates, count, top_k);
    floor = candidates[count - 1].score;
  }
  if (count > top_k) count = keep_likeliest(candidates, count, top_k);
  for (int64_t i = 0; i < count; i++)
    candidates[i].weight = expf((float)((candidates[i].score - peak) / s->temperature));
  if (s->top_p < 1) {
    /* Those below this weight cannot together make up what top_p leaves out, and need not be sorted. */
    double total = total_weight(candidates, count);
    count = keep_at_least(candidates, count, fmin(1, (1 - s->top_p) * total / (double)count));
    count = 1 + reaching(candidates, keep_likeliest(candidates, count, count), s->top_p * total);
  }
  count = keep_at_least(candidates, count, fmax(s->min_p, FLT_MIN));
  return candidates[reaching(candidates, count, next_uniform(s) * total_weight(candidates, count))].token;
}

static tin_status choose(tin_llm_sampler *s, float *scores, int64_t count, const tin_llm_session *session,
                         int64_t *token) {
  if (s->repetition_penalty != 1) TN_TRY(penalize(scores, count, session, (float)s->repetition_penalty));
  float peak = -INFINITY;
  for (int64_t i = 0; i < count; i++) {
    if (scores[i] <= peak) continue;
    if (isnan(scores[i])) return tin_fail(TIN_ERR_VALUE, "sample: the score of token %lld is NaN", (long long)i);
    peak = scores[ *token = i];
  }
  if (peak == -INFINITY) return tin_fail(TIN_ERR_VALUE, "sample: no token has a score above minus infinity");
  if (s->temperature == 0 || peak == INFINITY) return TIN_OK;
  candidate *candidates = TN_NEW(candidate, count);
  if (!candidates) return TIN_ERR_MEMORY;
  *token = draw(s, scores, count, peak, candidates);
  tn_free(candidates);
  return TIN_OK;
}

/* Spares a GPU the download of its scores. Gives -1 where `choose` would fail. */
static tin_status find_highest(tin_tensor *scores, int64_t *token) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *is_valid = tin_gt(tin_max(scores, TIN_ALL_AXES, TIN_DROP_DIMS), tin_float(-INFINITY));
  tin_status status = tin_item_int(tin_where(is_valid, tin_argmax(scores, 0, TIN_DROP_DIMS), tin_int(-1)), token);
  tin_scope_end(scope);
  return status;
}

tin_status tin_llm_sample(tin_llm_sampler *sampler, tin_tensor *scores, const tin_llm_session *session,
                          int64_t *token) {
  if (!sampler || !scores || !token) return tn_failure("sample");
  tin_dim count = tin_rank(scores) == 1 ? tin_size(scores, 0) : 0;
  if (tin_dim_is_symbolic(count) || count < 1 || count > INT32_MAX)
    return tin_fail(TIN_ERR_VALUE, "sample: the scores must be a vector with one for each token");
  const char *device = tin_device_of(scores);
  if (sampler->temperature == 0 && sampler->repetition_penalty == 1 && device && strncmp(device, "CUDA", 4) == 0) {
    TN_TRY(find_highest(scores, token));
    if (*token >= 0) return TIN_OK;
  }
  float *values = tn_realloc(NULL, (size_t)count, sizeof *values);
  if (!values) return TIN_ERR_MEMORY;
  tin_scope scope = tin_scope_begin();
  tin_status status = tin_read(tin_cast(scores, TIN_FLOAT32), values, (size_t)count * sizeof *values);
  tin_scope_end(scope);
  if (status == TIN_OK) status = choose(sampler, values, count, session, token);
  tn_free(values);
  return status;
}

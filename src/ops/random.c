/* Random tensors. Each device has a stream: a key and a counter, both tensors. A draw hashes the counter into a key of
 * its own, hashes its elements' positions under that key, and advances the counter by a write like any other. The bits
 * and the way they become numbers agree with tinygrad's, so a seeded program starts from the same weights. */
#include "ops/random.h"

#include "base/containers.h"
#include "ops/ops.h"
#include "tensor/journal.h"

#include <pthread.h>
#include <string.h>
#include <sys/random.h>

/* Up to this many outcomes, the 23 bits of a float32 choose among them evenly enough: each gets 128 steps or more. */
#define FEW_OUTCOMES (1 << 16)

typedef struct stream {
  const char *device;
  tin_tensor *key, *counter; /* retained uint64 scalars; a JIT holds on to these very handles */
  int number;                /* in the key */
  bool drawn;                /* since the last seed */
} stream;

/* Guarded by the library's lock. */
static struct {
  TN_LIST(stream) streams;
  bool seeded;
  uint64_t seed;
  int n_drawn;
  uint64_t n_forks; /* since the last seed */
} generator;

static _Thread_local uint64_t child_seed;
static _Thread_local const tn_example *current_example;

static tin_tensor *word64(uint64_t value) { return tin_const((tin_scalar){.i = (int64_t)value}, TIN_UINT64); }

/* The low half of the seed is the high half of the key. The stream's number and the rest of the seed make the other. */
static uint64_t stream_key(int number) {
  /* The last word of the SHA-256 of 0 to 7, each as four big-endian bytes. Further streams count on from these. */
  static const uint32_t tags[8] = {0x14b81119, 0x764f528d, 0xdb12cf1a, 0x0f79f7d3,
                                   0x900b0937, 0x3eaa7569, 0x7c0172cb, 0x28a3a23b};
  uint32_t beyond = (uint32_t)(generator.seed >> 32) * 0x9e3779b9u;
  return generator.seed << 32 | (uint32_t)(tags[number % 8] + number / 8 + beyond);
}

/* This happens once, even in the body of a loop. */
static bool restart(stream *source, int number) {
  tn_journal *journal = tn_current_journal;
  tn_current_journal = NULL;
  bool restarted = tin_assign(source->key, word64(stream_key(number))) && tin_assign(source->counter, word64(0));
  tn_current_journal = journal;
  if (restarted) source->number = number;
  return restarted;
}

/* A forked child would repeat its parent's draws. It gets a seed made of the parent's and of how many came before it.
 */
static void choose_child_seed(void) {
  tn_entry entry = tn_enter();
  tn_digest digest = {0};
  tn_digest_int(&digest, generator.seed);
  tn_digest_int(&digest, ++generator.n_forks);
  child_seed = digest.word[0];
  tn_leave(entry);
}

static tin_status reseed(int64_t seed);

static void seed_child(void) { reseed((int64_t)child_seed); }

/* Call this under the lock. The lock's own handlers are then older, so these run outside them. */
static bool watch_forks(void) {
  static bool watches;
  if (!watches) watches = pthread_atfork(choose_child_seed, NULL, seed_child) == 0;
  return watches || tn_fail(TIN_ERR_MEMORY, "out of memory for the random generator");
}

static tin_status reseed(int64_t seed) {
  tin_scope scope = tin_scope_begin();
  tn_entry entry = tn_enter();
  generator.seeded = true;
  generator.seed = seed < 0 && seed >= INT32_MIN ? (uint32_t)seed : (uint64_t)seed;
  generator.n_drawn = 0;
  generator.n_forks = 0;
  /* Streams restart now, not at their next draw, because a JIT replay draws without coming here. */
  bool restarted = watch_forks();
  for (int i = 0; i < generator.streams.count; i++) {
    generator.streams.at[i].drawn = false;
    restarted &= restart(&generator.streams.at[i], generator.streams.at[i].number);
  }
  tn_leave(entry);
  tin_scope_end(scope);
  return restarted ? TIN_OK : tn_failure("manual_seed");
}

tin_status tin_manual_seed(int64_t seed) {
  if (tn_current_journal)
    return tin_fail(TIN_ERR_STATE,
                    "manual_seed: in the body of a loop or branch this would happen once; seed before it");
  return reseed(seed);
}

static bool ensure_seed(void) {
  if (!generator.seeded && getentropy(&generator.seed, sizeof generator.seed) != 0)
    return tn_fail(TIN_ERR_IO, "the system gives no random seed; call manual_seed");
  generator.seeded = true;
  return watch_forks();
}

tin_status tin_current_seed(int64_t *seed) {
  if (!seed) return tin_fail(TIN_ERR_VALUE, "current_seed: the place for the seed is NULL");
  tn_entry entry = tn_enter();
  bool known = ensure_seed();
  *seed = (int64_t)generator.seed;
  tn_leave(entry);
  return known ? TIN_OK : tn_failure("current_seed");
}

static stream *add_stream(const char *device) {
  if (!ensure_seed()) return NULL;

  stream added = {.device = device, .number = generator.n_drawn};
  /* In memory from the start, so that each advance is carried out, and the graph behind a draw does not grow. */
  added.key = tin_from_data(&(uint64_t){stream_key(added.number)}, NULL, 0, TIN_UINT64, device);
  added.counter = tin_from_data(&(uint64_t){0}, NULL, 0, TIN_UINT64, device);
  if (!added.key || !added.counter || !TN_PUSH(&generator.streams, added)) return NULL;
  tin_retain(added.key);
  tin_retain(added.counter);
  tn_keep_versions(added.key);
  tn_keep_versions(added.counter);
  return &generator.streams.at[generator.streams.count - 1];
}

static stream *stream_of(const char *device) {
  stream *source = NULL;
  for (int i = 0; i < generator.streams.count; i++)
    if (strcmp(generator.streams.at[i].device, device) == 0) source = &generator.streams.at[i];
  if (!source && !(source = add_stream(device))) return NULL;

  if (!source->drawn) {
    if (source->number != generator.n_drawn && !restart(source, generator.n_drawn)) return NULL;
    source->drawn = true;
    generator.n_drawn++;
  }
  return source;
}

/* One hash gives two words: the low ones make the first half of the result, and the high ones the second. */
static tin_tensor *hashed_words(tin_tensor *key, tin_tensor *counter, tin_dim count) {
  tin_tensor *half = tin_from_dim(tin_dim_floordiv(tin_dim_add(count, 1), 2));
  tin_tensor *position = tn_positions(count, 0), *is_low = tin_lt(position, half);
  tin_tensor *pair = tin_cast(tin_where(is_low, position, tin_sub(position, half)), TIN_UINT64);
  tin_tensor *block = tin_bitwise_or(pair, tin_lshift(tin_add(pair, half), tin_int(32)));
  tin_tensor *hash = tin_threefry(block, tin_threefry(counter, key));
  return tin_where(is_low, tin_cast(hash, TIN_UINT32), tin_cast(tin_rshift(hash, tin_int(32)), TIN_UINT32));
}

static tin_tensor *as_word64(tin_tensor *words) { return tin_reshape(tin_bitcast(words, TIN_UINT64), NULL, 0); }

tin_tensor *tin_random_bits(tin_tensor *key, tin_tensor *counter, int64_t count) {
  if (count < 0) return tn_fail(TIN_ERR_VALUE, "random_bits: the count is %lld", (long long)count);
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, hashed_words(as_word64(key), as_word64(counter), count));
}

void tn_example_begin(tn_example *example) {
  example->outer = current_example;
  current_example = example;
}

void tn_example_end(const tn_example *example) { current_example = example->outer; }

/* Under vmap the examples take `count` steps of the counter each, one after another, as a loop over them would. */
static tin_tensor *draw_from(const stream *source, tin_dim count, const char *devices) {
  tin_tensor *start = tin_to(source->counter, devices);
  tin_tensor *steps = tin_dim_is_symbolic(count) ? tin_cast(tin_from_dim(count), TIN_UINT64) : word64((uint64_t)count);
  for (const tn_example *example = current_example; example; example = example->outer) {
    start = tin_add(start, tin_mul(example->position, steps));
    steps = tin_mul(steps, word64((uint64_t)example->count));
  }
  tin_tensor *words = hashed_words(tin_to(source->key, devices), start, count);
  return words && tin_assign(source->counter, tin_add(source->counter, steps)) ? words : NULL;
}

/* A list of devices shares the stream of its first, and so gets the numbers that this device would get alone. Only
 * the key and the counter travel, and each device hashes what it needs. */
static tin_tensor *draw_words(tin_dim count, const char *devices) {
  const char *device = tn_first_device(devices);
  if (!device) return NULL;
  tn_entry entry = tn_enter();
  stream *source = stream_of(device);
  tin_tensor *words = source ? draw_from(source, count, devices) : NULL;
  tn_leave(entry);
  return words;
}

/* Random values of an unsigned `dtype`. */
static tin_tensor *draw_bits(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  if (!tn_check_shape("rand", shape, rank)) return NULL;
  tin_dim count = tn_dims_product(shape, rank), bytes = tin_dim_mul(count, tin_dtype_size(dtype));
  tin_dim n_words = tin_dim_floordiv(tin_dim_add(bytes, 3), 4);
  if (n_words == TIN_DIM_INVALID) return NULL;
  /* A bitcast needs a last axis of a plain size. */
  tin_tensor *words = draw_words(n_words, device);
  if (tin_dim_is_symbolic(n_words)) words = tin_reshape(words, TIN_DIMS(-1, tin_dtype_size(dtype) == 8 ? 2 : 1));
  return tin_reshape(tin_narrow(tin_reshape(tin_bitcast(words, dtype), TIN_DIMS(-1)), 0, 0, count), shape, rank);
}

int tn_mantissa_bits(tin_dtype dtype) {
  switch (dtype) {
  case TIN_FLOAT64: return 52;
  case TIN_FLOAT32: return 23;
  case TIN_FLOAT16: return 10;
  case TIN_BFLOAT16: return 7;
  case TIN_FP8E4M3:
  case TIN_FP8E4M3FNUZ: return 3;
  default: return 2;
  }
}

/* Multiples of the spacing that `dtype` has between 1 and 2, so that none rounds up to 1. In the wide type. */
static tin_tensor *draw_uniform(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  int size = tin_dtype_size(dtype), kept = tn_mantissa_bits(dtype);
  tin_dtype word = size == 8 ? TIN_UINT64 : size == 4 ? TIN_UINT32 : size == 2 ? TIN_UINT16 : TIN_UINT8;
  tin_tensor *top = tin_rshift(draw_bits(shape, rank, word, device), tin_int(8 * size - kept));
  return tn_times(tin_cast(tin_cast(top, size == 8 ? TIN_INT64 : TIN_INT32), tn_wide_dtype(dtype)), ldexp(1, -kept));
}

tin_tensor *tn_box_muller(tin_tensor *turn, tin_tensor *tail) {
  tin_tensor *radius = tin_sqrt(tn_times(tin_log(tin_sub(tin_int(1), tail)), -2));
  return tin_mul(tin_cos(tn_times(turn, 2 * M_PI)), radius);
}

static tin_tensor *draw_normal(const tin_dim *shape, int rank, const char *device) {
  if (!tn_check_shape("randn", shape, rank)) return NULL;
  tn_dims two_draws = {1, {2}};
  tn_dims_extend(&two_draws, shape, rank);
  tin_tensor *both = draw_uniform(TN_DIMS(two_draws), TIN_FLOAT32, device);
  return tn_box_muller(tin_getitem(both, TIN_ITEMS(TIN_AT(0))), tin_getitem(both, TIN_ITEMS(TIN_AT(1))));
}

/* Ends `scope` with the values in memory: hashing is too dear to repeat in each kernel that reads them. */
static tin_tensor *return_drawn(tin_scope scope, tin_tensor *values, tin_dtype dtype) {
  return tin_scope_return(scope, tin_contiguous(tin_cast(values, dtype)));
}

static tin_dtype float_or_default(tin_dtype dtype) { return dtype == TIN_AUTO ? tn_default_float() : dtype; }

static bool is_concrete_float(tin_dtype dtype) { return tin_dtype_is_float(dtype) && dtype != TIN_WEAKFLOAT; }

tin_tensor *tin_rand(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  dtype = float_or_default(dtype);
  if (!is_concrete_float(dtype)) return tn_fail(TIN_ERR_VALUE, "rand: %s is no float type", tin_dtype_name(dtype));
  tin_scope scope = tin_scope_begin();
  return return_drawn(scope, draw_uniform(shape, rank, dtype, device), dtype);
}

tin_tensor *tin_randn(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  return tin_normal(shape, rank, 0, 1, dtype, device);
}

typedef tin_tensor *distribution(const tin_dim *shape, int rank, tin_dtype dtype, const char *device);

static tin_tensor *draw_like(distribution *draw, tin_tensor *x, tin_dtype dtype, const char *device) {
  tin_scope scope = tin_scope_begin();
  if (dtype == TIN_AUTO) dtype = tin_dtype_of(x);
  tin_tensor *values = draw(tin_shape(x), tin_rank(x), dtype, device ? device : tin_device_of(x));
  return tin_scope_return(scope, device ? values : tin_shard_like(values, x));
}

tin_tensor *tin_rand_like(tin_tensor *x, tin_dtype dtype, const char *device) {
  return tn_check_tensor("rand_like", x) ? draw_like(tin_rand, x, dtype, device) : NULL;
}

tin_tensor *tin_randn_like(tin_tensor *x, tin_dtype dtype, const char *device) {
  return tn_check_tensor("randn_like", x) ? draw_like(tin_randn, x, dtype, device) : NULL;
}

tin_tensor *tin_uniform(const tin_dim *shape, int rank, double low, double high, tin_dtype dtype, const char *device) {
  if (!(low < high)) return tn_fail(TIN_ERR_VALUE, "uniform: low (%g) must be below high (%g)", low, high);
  tin_scope scope = tin_scope_begin();
  if (tn_is_complex(dtype)) return tin_scope_return(scope, tn_refuse_complex("uniform", dtype));
  dtype = tn_strong_dtype(float_or_default(dtype));
  tin_dtype drawn = dtype == TIN_FLOAT64 ? dtype : tin_dtype_is_int(dtype) ? TIN_FLOAT32 : tn_default_float();
  tin_tensor *unit = draw_uniform(shape, rank, drawn, device);
  tin_tensor *offset = tn_times(unit, high - low);
  /* Rounding comes first: a cast goes towards 0, which would get twice its share, and a sum may round up to `high`. */
  return return_drawn(scope, tn_plus(tin_dtype_is_int(dtype) ? tin_floor(offset) : offset, low), dtype);
}

tin_tensor *tin_normal(const tin_dim *shape, int rank, double mean, double std, tin_dtype dtype, const char *device) {
  if (!(std >= 0)) return tn_fail(TIN_ERR_VALUE, "normal: the standard deviation is %g", std);
  dtype = float_or_default(dtype);
  if (dtype != tn_strong_dtype(dtype)) return tn_fail(TIN_ERR_VALUE, "normal: %s has no width", tin_dtype_name(dtype));
  tin_scope scope = tin_scope_begin();
  tin_tensor *standard = tin_cast(draw_normal(shape, rank, device), tn_wide_dtype(tn_part_dtype(dtype)));
  /* The two parts share the variance. */
  if (tn_is_complex(dtype)) standard = tn_times(tin_complex(standard, draw_normal(shape, rank, device)), M_SQRT1_2);
  return return_drawn(scope, tn_plus(tn_times(standard, std), mean), dtype);
}

tin_dtype tn_int_dtype_between(int64_t least, int64_t most) {
  return least < INT32_MIN || most > INT32_MAX ? TIN_INT64 : tn_default_int();
}

tin_tensor *tin_randint(const tin_dim *shape, int rank, int64_t low, int64_t high, tin_dtype dtype,
                        const char *device) {
  if (low >= high)
    return tn_fail(TIN_ERR_VALUE, "randint: low (%lld) must be below high (%lld)", (long long)low, (long long)high);
  if (dtype == TIN_AUTO) dtype = tn_int_dtype_between(low, high - 1);
  if (!tin_dtype_is_int(dtype)) return tn_fail(TIN_ERR_TYPE, "randint: %s is no integer type", tin_dtype_name(dtype));
  tin_scope scope = tin_scope_begin();
  uint64_t span = (uint64_t)high - (uint64_t)low;
  tin_tensor *offset = span <= FEW_OUTCOMES
                           ? tin_cast(tn_times(draw_uniform(shape, rank, TIN_FLOAT32, device), (double)span), TIN_INT32)
                           : tin_mod(draw_bits(shape, rank, TIN_UINT64, device), word64(span));
  return return_drawn(scope, tin_add(tin_cast(offset, TIN_UINT64), word64((uint64_t)low)), tn_strong_dtype(dtype));
}

tin_tensor *tin_randperm(tin_dim n, tin_dtype dtype, const char *device) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *keys =
      tin_dim_hi(n) <= FEW_OUTCOMES ? draw_uniform(&n, 1, TIN_FLOAT32, device) : draw_bits(&n, 1, TIN_UINT32, device);
  tin_tensor *order = tin_argsort(tin_contiguous(keys), 0, false);
  return return_drawn(scope, order, dtype == TIN_AUTO ? tn_default_int() : dtype);
}

tin_tensor *tin_dropout(tin_tensor *x, double p) {
  if (!tn_check_tensor("dropout", x)) return NULL;
  if (!(p >= 0 && p <= 1)) return tn_fail(TIN_ERR_VALUE, "dropout: p is %g, not between 0 and 1", p);
  tin_scope scope = tin_scope_begin();
  if (!tn_option(TN_OPTION_TRAINING) || p == 0) return tin_scope_return(scope, x);

  /* Dropping everything draws nothing. */
  tin_tensor *unit = p == 1 ? tin_float(0) : draw_uniform(tin_shape(x), tin_rank(x), TIN_FLOAT32, tin_device_of(x));
  tin_tensor *kept = tin_contiguous(tin_ge(unit, tin_float(p)));
  tin_tensor *scaled = tn_times(tn_widen(x), p == 1 ? 0 : 1 / (1 - p));
  return tn_return_float(scope, tin_where(kept, scaled, tin_int(0)), tin_dtype_of(x));
}

/* At least 1, so that an empty weight has a finite bound. The draw that follows checks the shape. */
static double fan(const tin_dim *shape, int first, int end) {
  double product = 1;
  for (int axis = first; shape && axis < end; axis++) product *= (double)tin_dim_hi(shape[axis]);
  return fmax(product, 1);
}

tin_tensor *tin_scaled_uniform(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  double bound = 1 / sqrt(fan(shape, 0, rank));
  return tin_uniform(shape, rank, -bound, bound, dtype, device);
}

tin_tensor *tin_glorot_uniform(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  double bound = sqrt(6 / (fan(shape, 0, TN_MIN(rank, 1)) + fan(shape, 1, rank)));
  return tin_uniform(shape, rank, -bound, bound, dtype, device);
}

static double kaiming_deviation(const tin_dim *shape, int rank, double slope) {
  return sqrt(2 / ((1 + slope * slope) * fan(shape, 1, rank)));
}

tin_tensor *tin_kaiming_uniform(const tin_dim *shape, int rank, double slope, tin_dtype dtype, const char *device) {
  double bound = sqrt(3) * kaiming_deviation(shape, rank, slope);
  return tin_uniform(shape, rank, -bound, bound, dtype, device);
}

tin_tensor *tin_kaiming_normal(const tin_dim *shape, int rank, double slope, tin_dtype dtype, const char *device) {
  return tin_normal(shape, rank, 0, kaiming_deviation(shape, rank, slope), dtype, device);
}

/* Random tensors.
 *
 * Numbers are the Threefry hash of a counter, so a seed gives the same ones on every kind of device. The counter is a
 * tensor that each draw advances, so a JIT replay draws anew. C leaves the order of arguments open: give each draw a
 * statement of its own. TIN_AUTO is the default float type unless an entry says otherwise. */
#ifndef TINSMITH_RANDOM_H
#define TINSMITH_RANDOM_H

#include "tensor.h"

/** Restarts the random numbers from `seed`. Devices get different streams, in the order in which they first draw.
 *  Without a seed, each process gets different numbers. A forked child gets a seed of its own, which follows from its
 *  parent's and from how many children that has forked since it was seeded.
 *  @python manual_seed(seed=0) */
TIN_API tin_status tin_manual_seed(int64_t seed);
/** The seed in use, with which a later run can repeat this one.
 *  @python _core.current_seed() */
TIN_API tin_status tin_current_seed(int64_t *seed);
/** `count` uint32 words that depend only on `key` and `counter`: each one uint64, or two uint32, low word first.
 *  @python random_bits(key, counter, num) */
TIN_API tin_tensor *tin_random_bits(tin_tensor *key, tin_tensor *counter, int64_t count);

/** Uniform in [0, 1). Fails with TIN_ERR_VALUE unless `dtype` is a float type.
 *  @python rand(*shape, dtype=None, device=None) */
TIN_API tin_tensor *tin_rand(const tin_dim *shape, int rank, tin_dtype dtype, const char *device);
/** Normal, with mean 0 and standard deviation 1.
 *  @python randn(*shape, dtype=None, device=None) */
TIN_API tin_tensor *tin_randn(const tin_dim *shape, int rank, tin_dtype dtype, const char *device);
/** Uniform in [0, 1), with the shape of `x`, and its dtype and device unless given.
 *  @python rand_like(self, dtype=None, device=None) */
TIN_API tin_tensor *tin_rand_like(tin_tensor *x, tin_dtype dtype, const char *device);
/** Standard normal, with the shape of `x`, and its dtype and device unless given.
 *  @python randn_like(self, dtype=None, device=None) */
TIN_API tin_tensor *tin_randn_like(tin_tensor *x, tin_dtype dtype, const char *device);
/** Uniform between `low` and `high`. Below float64, the steps are as fine as those of the default float type.
 *  @python uniform(*shape, low=0.0, high=1.0, dtype=None, device=None) */
TIN_API tin_tensor *tin_uniform(const tin_dim *shape, int rank, double low, double high, tin_dtype dtype,
                                const char *device);
/** Normal, with the given mean and standard deviation.
 *  @python normal(*shape, mean=0.0, std=1.0, dtype=None, device=None) */
TIN_API tin_tensor *tin_normal(const tin_dim *shape, int rank, double mean, double std, tin_dtype dtype,
                               const char *device);
/** Integers from `low` to `high` - 1. TIN_AUTO is the default integer type, or int64 for bounds past 32 bits.
 *  @python randint(*shape, low=0, high=10, dtype=None, device=None) */
TIN_API tin_tensor *tin_randint(const tin_dim *shape, int rank, int64_t low, int64_t high, tin_dtype dtype,
                                const char *device);
/** The integers from 0 to `n` - 1 in a random order. TIN_AUTO is the default integer type.
 *  @python randperm(n, device=None, dtype=None) -> (n, dtype, device) */
TIN_API tin_tensor *tin_randperm(tin_dim n, tin_dtype dtype, const char *device);
/** Draws `n_samples` int32 positions from each row of `weights`, a vector or a matrix, in proportion to the weights.
 *  A weight that is negative or not finite, and a row of zeros, is a fault (see tin_require).
 *  @python multinomial(self, num_samples=1, replacement=False) */
TIN_API tin_tensor *tin_multinomial(tin_tensor *weights, int64_t n_samples, bool replacement);
/** Draws one position from each row of `chances`, which sums to 1, from among the likeliest that together reach `p`.
 *  @python sample_top_p(self, p) */
TIN_API tin_tensor *tin_sample_top_p(tin_tensor *chances, double p);
/** While the option TRAINING is set, zeroes each element with probability `p` and scales the rest by 1 / (1 - p).
 *  Otherwise gives `x` itself.
 *  @python dropout(self, p=0.5) */
TIN_API tin_tensor *tin_dropout(tin_tensor *x, double p);

/* Draws from a key, which is one uint64, on its device. They use no stream, so the same arguments give the same values.
 * Each element takes the next of the key's numbers from `start` on, or two of them if it is normal. */

/** Random uint64 values from this key.
 *  @python keyed_bits(self, shape, start=0) -> (self, start, shape) */
TIN_API tin_tensor *tin_keyed_bits(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank);
/** Uniform in [0, 1), from this key.
 *  @python keyed_rand(self, shape, dtype=None, start=0) -> (self, start, shape, dtype) */
TIN_API tin_tensor *tin_keyed_rand(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank, tin_dtype dtype);
/** Standard normal, from this key.
 *  @python keyed_randn(self, shape, dtype=None, start=0) -> (self, start, shape, dtype) */
TIN_API tin_tensor *tin_keyed_randn(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank, tin_dtype dtype);
/** Exponential with the mean 1 / `rate`, from this key.
 *  @python keyed_exponential(self, shape, rate=1.0, dtype=None, start=0) -> (self, start, shape, rate, dtype) */
TIN_API tin_tensor *tin_keyed_exponential(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank, double rate,
                                          tin_dtype dtype);
/** Integers from `least` to `most`, both included, from this key. TIN_AUTO is as for tin_randint.
 *  @python keyed_randint(self, shape, least, most, dtype=None, start=0) -> (self, start, shape, least, most, dtype) */
TIN_API tin_tensor *tin_keyed_randint(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank, int64_t least,
                                      int64_t most, tin_dtype dtype);
/** multinomial from this key. It takes no more numbers than there are weights and results together.
 *  @python keyed_multinomial(self, weights, num_samples=1, replacement=False,
 *          start=0) -> (self, start, weights, num_samples, replacement) */
TIN_API tin_tensor *tin_keyed_multinomial(tin_tensor *key, tin_dim start, tin_tensor *weights, int64_t n_samples,
                                          bool replacement);

/* Initial weights. The fan-out is the first size, and the fan-in the product of the others. */

/** Uniform within 1 / sqrt(number of elements) of 0.
 *  @python scaled_uniform(*shape, dtype=None, device=None) */
TIN_API tin_tensor *tin_scaled_uniform(const tin_dim *shape, int rank, tin_dtype dtype, const char *device);
/** Uniform within sqrt(6 / (fan-in + fan-out)) of 0.
 *  @python glorot_uniform(*shape, dtype=None, device=None) */
TIN_API tin_tensor *tin_glorot_uniform(const tin_dim *shape, int rank, tin_dtype dtype, const char *device);
/** Uniform with variance 2 / ((1 + slope^2) * fan-in), for a layer before a leaky ReLU of that slope.
 *  @python kaiming_uniform(*shape, a=0.01, dtype=None, device=None) */
TIN_API tin_tensor *tin_kaiming_uniform(const tin_dim *shape, int rank, double slope, tin_dtype dtype,
                                        const char *device);
/** Normal with variance 2 / ((1 + slope^2) * fan-in), for a layer before a leaky ReLU of that slope.
 *  @python kaiming_normal(*shape, a=0.01, dtype=None, device=None) */
TIN_API tin_tensor *tin_kaiming_normal(const tin_dim *shape, int rank, double slope, tin_dtype dtype,
                                       const char *device);

#endif

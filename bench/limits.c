/* Prints what this machine's cores can do together: float32 operations a second, and bytes read from memory a second.
 * Build it with -O2 -march=native -pthread. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
typedef float vector __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef float vector __attribute__((vector_size(32)));
#else
typedef float vector __attribute__((vector_size(16)));
#endif

enum { CHAINS = 12, ROUNDS = 10000000, STREAMS = 4, TRIES = 7 };
static const size_t total_bytes = (size_t)1 << 30;

typedef struct share {
  pthread_t thread;
  vector *data;
  size_t count;
  volatile float sink; /* keeps the work from being optimised away */
} share;

static void *multiply_and_add(void *argument) {
  share *own = argument;
  vector sums[CHAINS], factor = own->data[0];
  for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i;
  for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
  }
  for (int i = 0; i < CHAINS; i++) own->sink += sums[i][0];
  return NULL;
}

static void *read_memory(void *argument) {
  share *own = argument;
  vector sum = {0};
  size_t length = own->count / STREAMS;
  for (size_t i = 0; i < length; i++)
    sum += (own->data[i] + own->data[length + i]) + (own->data[2 * length + i] + own->data[3 * length + i]);
  for (size_t lane = 0; lane < sizeof sum / sizeof(float); lane++) own->sink += sum[lane];
  return NULL;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double best_seconds(void *(*work)(void *), share *shares, int cores) {
  double best = 1e9;
  for (int try = 0; try < TRIES; try++) {
    double start = now();
    for (int i = 0; i < cores; i++) pthread_create(&shares[i].thread, NULL, work, &shares[i]);
    for (int i = 0; i < cores; i++) pthread_join(shares[i].thread, NULL);
    double seconds = now() - start;
    if (seconds < best) best = seconds;
  }
  return best;
}

int main(void) {
  cpu_set_t allowed;
  vector *data = aligned_alloc(sizeof(vector), total_bytes);
  if (!data || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
  memset(data, 0x3c, total_bytes); /* floats near 0.01 */

  int cores = CPU_COUNT(&allowed);
  static share shares[CPU_SETSIZE];
  size_t count = total_bytes / sizeof(vector) / (size_t)cores;
  for (int i = 0; i < cores; i++) shares[i] = (share){.data = data + (size_t)i * count, .count = count};
  double operations = 2.0 * cores * ROUNDS * CHAINS * sizeof(vector) / sizeof(float);
  printf("%g %g\n", operations / best_seconds(multiply_and_add, shares, cores),
         (double)total_bytes / best_seconds(read_memory, shares, cores));
  free(data);
  return 0;
}

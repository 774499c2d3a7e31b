/* Asks the CPU and the system for vector instructions, cache size and cores. */
#include "backend/cpu/host.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "backend/cpu/pool.h"
#include "base/system.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum { USUAL_CACHE = 512 << 10, LARGEST_CACHE = 2 << 20 };

/* From the narrowest vectors to the widest. */
static tn_instruction_set sets[3];
static int n_sets;

static void add_set(const char *name, int vector_bytes, int vector_registers, const char *flags) {
  tn_instruction_set *set = &sets[n_sets++];
  *set = (tn_instruction_set){.vector_bytes = vector_bytes, .vector_registers = vector_registers};
  snprintf(set->name, sizeof set->name, "%s", name);
  snprintf(set->flags, sizeof set->flags, "%s", flags);
}

/* To the latest set. The flags let the feature's helper name its instruction. */
static void add_feature(bool is_present, uint32_t feature, const char *name, const char *flags) {
  if (!is_present) return;
  tn_instruction_set *set = &sets[n_sets - 1];
  size_t length = strlen(set->name), used = strlen(set->flags);
  set->features |= feature;
  if (name) snprintf(set->name + length, sizeof set->name - length, " + %s", name);
  if (flags) snprintf(set->flags + used, sizeof set->flags - used, "%s", flags);
}

#if defined(__x86_64__)
/* A bit of CPUID's extended features, for those that not every compiler has a name for. */
static bool has_extended_feature(unsigned subleaf, int register_number, int bit) {
  unsigned r[4];
  return __get_cpuid_count(7, subleaf, r, r + 1, r + 2, r + 3) && (r[register_number] >> bit & 1);
}

static void find_sets(void) {
  enum { EAX, EBX, ECX, EDX };
  add_set("SSE2", 16, 16, "");
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return;
  add_set("AVX2", 32, 16, TN_AVX2_FLAGS);
  add_feature(true, TN_CPU_BYTE_PAIRS, NULL, NULL);
  add_feature(has_extended_feature(1, EAX, 4), TN_CPU_VNNI, "VNNI", " -DVNNI");
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq"))
    return;
  add_set("AVX-512", 64, 32, TN_AVX512_FLAGS);
  add_feature(true, TN_CPU_BYTE_PAIRS, NULL, NULL);
  add_feature(__builtin_cpu_supports("avx512vnni"), TN_CPU_VNNI, "VNNI", " -DVNNI");
  add_feature(__builtin_cpu_supports("avx512bf16"), TN_CPU_BF16_DOT, "BF16", " -DBF16_DOT");
  bool has_amx =
      has_extended_feature(0, EDX, 22) && has_extended_feature(0, EDX, 24) && has_extended_feature(0, EDX, 25);
  add_feature(has_amx && tn_request_tile_registers(), TN_CPU_AMX, "AMX", " -DAMX");
}

static bool follows_long_rows(void) { return __builtin_cpu_is("amd"); }
#else
static void find_sets(void) {
#if defined(__aarch64__)
  tn_arm_features has = tn_find_arm_features();
  add_set("NEON", 16, 32, "");
  add_feature(has.dot, TN_CPU_NEON_DOT, "dot", "-march=armv8.2-a+dotprod");
  add_feature(has.dot && has.i8mm, TN_CPU_NEON_I8MM, "i8mm", "+i8mm");
  add_feature(has.dot && has.bf16, TN_CPU_NEON_BF16, "BF16", "+bf16");
#else
  add_set("portable vectors", 16, 16, "");
#endif
}

static bool follows_long_rows(void) { return false; }
#endif

const tn_instruction_set *tn_host_instruction_set(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_sets);
  int64_t limit = tn_option(TN_OPTION_CPU_VECTOR_BITS);
  int chosen = n_sets - 1;
  while (chosen > 0 && limit > 0 && sets[chosen].vector_bytes > limit / 8) chosen--;
  return &sets[chosen];
}

bool tn_host_has(int vector_bytes, uint32_t features) {
  for (const tn_instruction_set *set = tn_host_instruction_set(), *each = sets; each <= set; each++)
    if (each->vector_bytes == vector_bytes && (each->features & features) == features) return true;
  return false;
}

int tn_host_threads(void) {
  int64_t threads = TN_MIN(tn_option(TN_OPTION_NUM_CPU_THREADS), TN_MAX_THREADS);
  return threads > 0 ? (int)threads : tn_pool_threads();
}

static int64_t private_cache_bytes(void) {
  long bytes = tn_level2_cache_bytes();
  return bytes >= USUAL_CACHE / 2 ? TN_MIN(bytes, LARGEST_CACHE) : USUAL_CACHE;
}

tn_cpu tn_host_cpu(const tn_instruction_set *set) {
  return (tn_cpu){set->vector_bytes, set->vector_registers, private_cache_bytes(),
                  tn_host_threads(), set->features,         follows_long_rows()};
}

/* Asks the CPU and the system for vector instructions, cache size and cores. */
#include "backend/cpu/host.h"

#include "backend/cpu/pool.h"
#include "base/system.h"

enum { USUAL_CACHE = 512 << 10, LARGEST_CACHE = 2 << 20 };

#if defined(__x86_64__)
#define AVX2_FLAGS "-mavx2 -mfma -mf16c -mbmi2"
#define AVX512_FLAGS AVX2_FLAGS " -mavx512f -mavx512vl -mavx512bw -mavx512dq"

const tn_instruction_set *tn_host_instruction_set(void) {
  static const tn_instruction_set sse2 = {"SSE2", 16, 16, 0, ""}, avx2 = {"AVX2", 32, 16, 0, AVX2_FLAGS};
  static const tn_instruction_set avx512 = {"AVX-512", 64, 32, 0, AVX512_FLAGS};
  static const tn_instruction_set avx512_bf16 = {"AVX-512 with BF16", 64, 32, TN_CPU_BF16_DOT,
                                                 AVX512_FLAGS " -DBF16_DOT"};
  int64_t limit = tn_option(TN_OPTION_CPU_VECTOR_BITS) > 0 ? tn_option(TN_OPTION_CPU_VECTOR_BITS) : 512;
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  bool has_avx512 =
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (!has_avx2 || limit < 256) return &sse2;
  if (!has_avx512 || limit < 512) return &avx2;
  return __builtin_cpu_supports("avx512bf16") ? &avx512_bf16 : &avx512;
}

static bool follows_long_rows(void) { return __builtin_cpu_is("amd"); }
#else
const tn_instruction_set *tn_host_instruction_set(void) {
#if defined(__aarch64__)
  static const tn_instruction_set only = {"NEON", 16, 32, 0, ""};
#else
  static const tn_instruction_set only = {"portable vectors", 16, 16, 0, ""};
#endif
  return &only;
}

static bool follows_long_rows(void) { return false; }
#endif

static int64_t private_cache_bytes(void) {
  long bytes = tn_level2_cache_bytes();
  return bytes >= USUAL_CACHE / 2 ? TN_MIN(bytes, LARGEST_CACHE) : USUAL_CACHE;
}

tn_cpu tn_host_cpu(const tn_instruction_set *set) {
  int64_t threads = TN_MIN(tn_option(TN_OPTION_NUM_CPU_THREADS), TN_MAX_THREADS);
  return (tn_cpu){set->vector_bytes,     set->vector_registers,
                  private_cache_bytes(), threads > 0 ? (int)threads : tn_count_cores(),
                  set->features,         follows_long_rows()};
}

#include "backend/cpu/named_sets.h"

#include "backend/cpu/host.h"

#define X86 "defined(__x86_64__) && !defined(_MSC_VER)"
#define HAS(feature) "__builtin_cpu_supports(\"" feature "\")"
#define HAS_AVX2 HAS("avx2") " && " HAS("fma") " && " HAS("bmi2")
#define HAS_AVX512 HAS_AVX2 " && " HAS("avx512vl") " && " HAS("avx512bw") " && " HAS("avx512dq")
#define AVX2_TARGET "avx2,fma,f16c,bmi2"
#define AVX512_TARGET AVX2_TARGET ",avx512f,avx512vl,avx512bw,avx512dq"

/* clang-format off */
#define AVX512_WITH(more) "avx512", TN_X86_64, {64, 32, 1 << 20, .features = TN_CPU_BYTE_PAIRS | (more)}
#define AVX2_WITH(more) "avx2", TN_X86_64, {32, 16, 256 << 10, .features = TN_CPU_BYTE_PAIRS | (more)}
#define NEON_WITH(more) "neon", TN_ARM64, {16, 32, 512 << 10, .features = (more)}

const tn_named_set tn_named_sets[TN_N_NAMED_SETS] = {
    {"avx512_amx", AVX512_WITH(TN_CPU_VNNI | TN_CPU_BF16_DOT | TN_CPU_AMX), TN_AVX512_FLAGS " -DVNNI -DBF16_DOT -DAMX"},
    {"avx512_bf16", AVX512_WITH(TN_CPU_VNNI | TN_CPU_BF16_DOT), TN_AVX512_FLAGS " -DVNNI -DBF16_DOT",
     X86, "AVX512 && defined(__AVX512VNNI__) && defined(__AVX512BF16__)", AVX512_TARGET ",avx512vnni,avx512bf16",
     "AVX2 AVX512 VNNI BF16_DOT", HAS_AVX512 " && " HAS("avx512vnni") " && " HAS("avx512bf16")},
    {"avx512_vnni", AVX512_WITH(TN_CPU_VNNI), TN_AVX512_FLAGS " -DVNNI",
     X86, "AVX512 && defined(__AVX512VNNI__)", AVX512_TARGET ",avx512vnni",
     "AVX2 AVX512 VNNI", HAS_AVX512 " && " HAS("avx512vnni")},
    {"avx512", AVX512_WITH(0), TN_AVX512_FLAGS, X86, "AVX512", AVX512_TARGET, "AVX2 AVX512", HAS_AVX512},
    {"avx2_vnni", AVX2_WITH(TN_CPU_VNNI), TN_AVX2_FLAGS " -DVNNI"},
    {"avx2", AVX2_WITH(0), TN_AVX2_FLAGS, X86, "AVX2", AVX2_TARGET, "AVX2", HAS_AVX2},
    {"neon_i8mm", NEON_WITH(TN_CPU_NEON_DOT | TN_CPU_NEON_I8MM | TN_CPU_NEON_BF16),
     "-march=armv8.2-a+dotprod+i8mm+bf16"},
    {"neon_dot", NEON_WITH(TN_CPU_NEON_DOT), "-march=armv8.2-a+dotprod", "NEON && defined(__ARM_FEATURE_DOTPROD)", "1"},
    {"neon", NEON_WITH(0), "", "NEON", "1"},
    {"portable", "portable", TN_ANY_ARCHITECTURE, {16, 16, 256 << 10}, "", "1", "1"},
};
/* clang-format on */

bool tn_host_runs(const tn_named_set *set) {
  return set->architecture == TN_ANY_ARCHITECTURE ||
         (set->architecture == TN_HOST_ARCHITECTURE && tn_host_has(set->cpu.vector_bytes, set->cpu.features));
}

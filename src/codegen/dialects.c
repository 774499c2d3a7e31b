/* All that differs between the languages that kernels are written in. tree.h explains the columns. */
#include "codegen/tree.h"

extern const char tn_embedded_scalars[], tn_embedded_preamble[], tn_embedded_basics[], tn_embedded_math[],
    tn_embedded_algorithms[], tn_embedded_attend[], tn_embedded_attend_paged[], tn_embedded_winograd[],
    tn_embedded_dots[], tn_embedded_amx[], tn_embedded_attend_products[], tn_embedded_sort[], tn_embedded_merges[],
    tn_embedded_launches[];

#define COMMON_TYPES                                                                                                   \
  "typedef unsigned char u8; typedef short i16; typedef unsigned short u16;\n"                                         \
  "typedef int i32; typedef unsigned u32; typedef float f32;\n"
#define C_TYPES                                                                                                        \
  COMMON_TYPES "typedef signed char i8; typedef long long i64; typedef unsigned long long u64; typedef double f64;\n"
/* A loop that is wholly unrolled, for the hand-written code of GPUs. */
#define EACH_MACRO "#define EACH(i, count) _Pragma(\"unroll\") for (i32 i = 0; i < (count); i++)\n"

const tn_syntax tn_syntaxes[] = {
    [TN_DIALECT_C] = {.preamble = {C_TYPES, tn_embedded_preamble},
                      .library = {tn_embedded_basics, tn_embedded_math, tn_embedded_scalars, tn_embedded_algorithms,
                                  tn_embedded_attend, tn_embedded_attend_paged, tn_embedded_winograd, tn_embedded_dots,
                                  tn_embedded_amx, tn_embedded_attend_products, tn_embedded_sort},
                      .entry = "void",
                      .helper = "static inline __attribute__((always_inline))",
                      .spaces = {"", "", ""},
                      .restricted = "restrict ",
                      .barrier = "",
                      .unroll = {"#pragma GCC unroll %d", "UNROLL"},
                      .math = {"__builtin_%sf", "__builtin_%s"},
                      .intrinsics = {{"min", "least"},
                                     {"memset", "__builtin_memset"},
                                     {"prefetch", "__builtin_prefetch"},
                                     {"convert", "__builtin_convertvector"}},
                      .has_pointers = true},

    [TN_DIALECT_CUDA] = {.preamble = {C_TYPES, EACH_MACRO},
                         .library = {tn_embedded_scalars, tn_embedded_merges, tn_embedded_launches},
                         .entry = "extern \"C\" __global__ void __launch_bounds__(%d%s)",
                         .helper = "static __device__ __forceinline__",
                         .spaces = {"", "", ""},
                         .restricted = "__restrict__ ",
                         .shared_array = "extern __shared__ __align__(1024) u8 %s[]",
                         .barrier = "__syncthreads()",
                         .unroll = {"#pragma unroll %d", "#pragma unroll"},
                         .math = {"%sf", "%s"},
                         .thread = "threadIdx.x",
                         .block = "blockIdx.x",
                         .intrinsics = {{"min", "min"},
                                        {"max", "max"},
                                        {"make_uint2", "make_uint2"},
                                        {"make_uint4", "make_uint4"},
                                        {"shuffle_xor", "__shfl_xor_sync"}},
                         .warp = 32,
                         .has_pointers = true},

    [TN_DIALECT_OPENCL] =
        {.preamble =
             {COMMON_TYPES "typedef char i8; typedef long i64; typedef ulong u64;\n" EACH_MACRO,
              "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\ntypedef double f64;\n#endif\n"},
         .library = {tn_embedded_scalars, tn_embedded_merges},
         .entry = "__kernel __attribute__((reqd_work_group_size(%d, 1, 1))) void",
         /* A helper that is not inlined would keep its arrays out of registers, and hide its barriers from drivers. */
         .helper = "static inline __attribute__((always_inline))",
         .spaces = {"", "__global ", "__local "},
         .restricted = "restrict ",
         .shared_array = "__local uint4 %1$s_words[%2$d]; __local u8 *%1$s = (__local u8 *)%1$s_words",
         .barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
         .unroll = {"#pragma unroll %d", "#pragma unroll"},
         .math = {"%s", "%s"},
         .thread = "get_local_id(0)",
         .block = "get_group_id(0)",
         .intrinsics = {{"min", "min"}, {"max", "max"}, {"make_uint2", "(uint2)"}, {"make_uint4", "(uint4)"}},
         /* PoCL 3.1 gives wrong results if threads part ways just before an exit that whole blocks also reach early. */
         .ends_in_barrier = true},
};

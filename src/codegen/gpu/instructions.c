/* The instructions of NVIDIA's tensor cores, which tiles.cu spells. Those for float32 and fp8 drop bits, of the
 * operands and of the sums, so they run only where TF32 is allowed. */
#include "codegen/gpu/contraction.h"

extern const char tn_embedded_tiles[];

/* `n` is the most that one instruction takes, and the cycles are a multiprocessor's. */
static const tn_matrix_instruction instructions[] = {
    {"mma", TN_GPU_MMA, TIN_FLOAT16, TIN_FLOAT32, .m = 16, .n = 8, .k = 16, .cycles = 2},
    {"mma", TN_GPU_MMA, TIN_BFLOAT16, TIN_FLOAT32, .m = 16, .n = 8, .k = 16, .cycles = 2},
    {"mma", TN_GPU_MMA, TIN_FLOAT32, TIN_FLOAT32, .m = 16, .n = 8, .k = 8, .cycles = 2},
    {"mma", TN_GPU_MMA, TIN_INT8, TIN_INT32, .m = 16, .n = 8, .k = 32, .layout = "K-major", .cycles = 2},
    {"mma", TN_GPU_MMA, TIN_UINT8, TIN_INT32, .m = 16, .n = 8, .k = 32, .layout = "K-major", .cycles = 2},
    {"wgmma", TN_GPU_WGMMA, TIN_FLOAT16, TIN_FLOAT32, .m = 64, .n = 256, .k = 16, .cycles = 128},
    {"wgmma", TN_GPU_WGMMA, TIN_BFLOAT16, TIN_FLOAT32, .m = 64, .n = 256, .k = 16, .cycles = 128},
    {"wgmma", TN_GPU_WGMMA, TIN_FLOAT32, TIN_FLOAT32, .m = 64, .n = 256, .k = 8, .layout = "K-major", .cycles = 128},
    {"wgmma", TN_GPU_WGMMA, TIN_INT8, TIN_INT32, .m = 64, .n = 256, .k = 32, .layout = "K-major", .cycles = 128},
    {"wgmma", TN_GPU_WGMMA, TIN_UINT8, TIN_INT32, .m = 64, .n = 256, .k = 32, .layout = "K-major", .cycles = 128},
    {"wgmma", TN_GPU_WGMMA | TN_GPU_FP8, TIN_FP8E4M3, TIN_FLOAT32, 64, 256, 32, "K-major", 128},
    {"wgmma", TN_GPU_WGMMA | TN_GPU_FP8, TIN_FP8E5M2, TIN_FLOAT32, 64, 256, 32, "K-major", 128},
    {0},
};

static bool is_fp8(tin_dtype dtype) { return tin_dtype_is_float(dtype) && tin_dtype_size(dtype) == 1; }

const tn_matrix_instruction *tn_gpu_instruction(const tn_gpu *gpu, tin_dtype a, tin_dtype b, tin_dtype sum) {
  uint32_t features =
      (gpu->architecture >= 80 ? TN_GPU_MMA : 0) | (gpu->architecture == 90 ? TN_GPU_WGMMA | TN_GPU_FP8 : 0);
  const tn_matrix_instruction *row = tn_quickest_instruction(instructions, features, a, b, sum, true);
  if (row && (a == TIN_FLOAT32 || tn_sums_in_steps(row)) && !gpu->allow_tf32) row = NULL;
  bool are_fp8 = is_fp8(a) && is_fp8(b); /* which float16 holds exactly */
  return !row && are_fp8 ? tn_gpu_instruction(gpu, TIN_FLOAT16, TIN_FLOAT16, sum) : row;
}

static void define_shapes(tn_writer *w, int narrowest, int widest) {
  const char *shapes = "";
  for (int columns = narrowest; columns <= widest; columns *= 2) {
    const char *list = "";
    int n = columns / 2;
    for (int i = 1; i < n; i++) list = tn_format(w, "%s X(%d)", list, i);
    DEFINE(tn_format(w, "UP_TO_%d(X)", n), "$", tn_word(w, list));
    shapes = tn_format(w, "%s DEFINE_WGMMA(%d, %d, %d, %d, %d, %d, %d, %d)", shapes, columns, n, n + 1, n + 2, n + 3,
                       n + 4, n + 5, n + 6);
  }
  DEFINE("WGMMA_SHAPES", "$", tn_word(w, shapes));
}

void tn_include_tiles(tn_writer *w, const tn_matrix_instruction *instruction, int narrowest, int widest) {
  static const char *const ptx_names[] = {
      [TIN_FLOAT16] = "f16", [TIN_BFLOAT16] = "bf16", [TIN_FLOAT32] = "tf32", [TIN_INT8] = "s8",
      [TIN_UINT8] = "u8",    [TIN_FP8E4M3] = "e4m3",  [TIN_FP8E5M2] = "e5m2"};
  tn_close_function(w);
  define_shapes(w, narrowest, widest);
  DEFINE("ELEMENT", "$", tn_word(w, tn_format(w, "\"%s\"", ptx_names[instruction->operands])));
  DEFINE("ELEMENT_BYTES", "$", tin_dtype_size(instruction->operands));
  DEFINE("IS_INTEGER", "$", instruction->sum == TIN_INT32);
  DEFINE("SUMS_IN_STEPS", "$", tn_sums_in_steps(instruction));
  DEFINE("STEP", "$", instruction->k);
  DEFINE("HAS_WGMMA", "$", tn_is_async(instruction));
  tn_include(w, tn_embedded_tiles);
}

/* The instructions of NVIDIA's tensor cores, which tiles.cu spells. Float32 operands are rounded to TF32. */
#include "codegen/gpu/contraction.h"

extern const char tn_embedded_tiles[];

/* `n` is the most that one instruction takes, and the cycles are a multiprocessor's. */
static const tn_matrix_instruction instructions[] = {
    {"mma", TN_GPU_MMA, TIN_FLOAT16, TIN_FLOAT32, .m = 16, .n = 8, .k = 16, .cycles = 2},
    {"mma", TN_GPU_MMA, TIN_BFLOAT16, TIN_FLOAT32, .m = 16, .n = 8, .k = 16, .cycles = 2},
    {"mma", TN_GPU_MMA, TIN_FLOAT32, TIN_FLOAT32, .m = 16, .n = 8, .k = 8, .cycles = 2},
    {"wgmma", TN_GPU_WGMMA, TIN_FLOAT16, TIN_FLOAT32, .m = 64, .n = 256, .k = 16, .cycles = 64},
    {"wgmma", TN_GPU_WGMMA, TIN_BFLOAT16, TIN_FLOAT32, .m = 64, .n = 256, .k = 16, .cycles = 64},
    {"wgmma", TN_GPU_WGMMA, TIN_FLOAT32, TIN_FLOAT32, .m = 64, .n = 256, .k = 8, .layout = "K-major", .cycles = 64},
    {0},
};

const tn_matrix_instruction *tn_gpu_instruction(const tn_gpu *gpu, tin_dtype a, tin_dtype b, tin_dtype sum) {
  uint32_t features = (gpu->architecture >= 80 ? TN_GPU_MMA : 0) | (gpu->architecture == 90 ? TN_GPU_WGMMA : 0);
  return a == TIN_FLOAT32 && !gpu->allow_tf32 ? NULL : tn_quickest_instruction(instructions, features, a, b, sum, true);
}

void tn_include_tiles(tn_writer *w, const tn_matrix_instruction *instruction) {
  static const char *const ptx_names[] = {[TIN_FLOAT16] = "f16", [TIN_BFLOAT16] = "bf16", [TIN_FLOAT32] = "tf32"};
  DEFINE("ELEMENT", "$", NAME("\"%s\"", ptx_names[instruction->operands]));
  DEFINE("ELEMENT_BYTES", "$", tin_dtype_size(instruction->operands));
  DEFINE("STEP", "$", instruction->k);
  DEFINE("HAS_WGMMA", "$", tn_is_async(instruction));
  ADD(TN_INCLUDE, .text = tn_embedded_tiles);
}

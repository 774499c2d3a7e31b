/* Hands plain matrix products to cuBLASLt, where it is installed.
 *
 * A contraction qualifies by its addresses: one axis each of M, N and K, at most one of batch, and aligned matrices. If
 * its store is only the sum, perhaps plus a bias and another matrix, cuBLASLt writes the result. Otherwise the sums go
 * through scratch memory to a generated pass, if they are deep enough for that to beat one fused kernel.
 *
 * cuBLASLt is column-major, so it is asked for the transposed product, b^T a^T. */
#include "backend/cuda/cuda.h"
#include "backend/cuda/libraries.h"

enum { WORKSPACE_BYTES = 32 << 20, IN_SCRATCH = -1, ABSENT = -2 };
/* Loading the library takes longer than any number of small products would save. */
static const int64_t least_flops = INT64_C(1) << 27;
static const int64_t most_sums_in_scratch = INT64_C(1) << 27;

static struct { TN_CUBLAS_FUNCTIONS(TN_FUNCTION_FIELD) } lt;

typedef struct matrix {
  int slot; /* a buffer, IN_SCRATCH or ABSENT */
  tin_dtype dtype;
  int64_t offset, rows, columns, leading, batch_stride; /* as stored, column-major, in elements */
  int transposed;
  void *layout;
} matrix;

struct tn_cublas_product {
  matrix a, b, addend, bias, result;
  int batch_axis, m_axis, n_axis, k_axis;
  void *operation;
  tn_cublas_choice choice;
  size_t workspace_offset;
};

static bool load_library(int newest_major) {
  static const char *const names[] = {TN_CUBLAS_FUNCTIONS(TN_FUNCTION_NAME)};
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static bool loaded;
  pthread_mutex_lock(&lock);
  if (!loaded) {
    void *library = tn_cuda_find_release("cublasLt", newest_major, NULL, NULL);
    loaded = library && !tn_find_functions(library, names, TN_COUNT(names), &lt);
  }
  bool is_there = loaded;
  pthread_mutex_unlock(&lock);
  return is_there;
}

/* Matching. */

static bool is_aligned(int64_t elements, tin_dtype dtype) {
  return elements * tin_dtype_size(dtype) % TN_GPU_VECTOR_BYTES == 0;
}

static bool is_plain_access(const tin_kernel *kernel, const tin_expr *access, tin_affine *address) {
  bool is_plain = access->op == TIN_OP_LOAD
                      ? access->src[1] < 0
                      : access->op == TIN_OP_STORE && access->src[2] < 0 && access->combine == TIN_OP_NONE;
  if (!is_plain) return false;
  *address = tin_kernel_affine(kernel, access->src[0]);
  return address->exact && is_aligned(address->offset, kernel->buffers[access->slot].dtype);
}

/* Reads a LOAD or STORE as a matrix whose rows are along `down` and whose columns are along `across`. */
static bool match_matrix(const tin_kernel *kernel, const tn_cublas_product *p, int expr, int down, int across,
                         matrix *found) {
  const tin_expr *access = &kernel->exprs[expr];
  tin_affine address;
  if (!is_plain_access(kernel, access, &address)) return false;
  bool transposed = address.stride[down] != 1;
  int dense = transposed ? across : down, other = transposed ? down : across;
  matrix m = {.slot = access->slot,
              .dtype = kernel->buffers[access->slot].dtype,
              .offset = address.offset,
              .rows = kernel->axes[dense].size,
              .columns = kernel->axes[other].size,
              .leading = address.stride[other],
              .batch_stride = p->batch_axis < 0 ? 0 : address.stride[p->batch_axis],
              .transposed = transposed};
  if (address.stride[dense] != 1 || m.leading < m.rows || m.leading > INT32_MAX || m.batch_stride < 0) return false;
  if (!is_aligned(m.leading, m.dtype) || !is_aligned(m.batch_stride, m.dtype)) return false;
  *found = m;
  return true;
}

/* Looks through casts between the sum's type and the result's. Leaving them out only saves a rounding. */
static int skip_casts(const tin_kernel *kernel, int expr, tin_dtype result) {
  tin_dtype wide = kernel->exprs[kernel->contraction.sum].dtype;
  while (kernel->exprs[expr].op == TIN_OP_CAST) {
    tin_dtype from = kernel->exprs[kernel->exprs[expr].src[0]].dtype;
    if (from != wide && from != result) break;
    expr = kernel->exprs[expr].src[0];
  }
  return expr;
}

static bool match_term(const tin_kernel *kernel, tn_cublas_product *p, int expr) {
  const tin_expr *load = &kernel->exprs[expr];
  tin_affine address;
  if (load->dtype != p->result.dtype || !is_plain_access(kernel, load, &address)) return false;
  if (load->axes == 1u << p->n_axis && address.stride[p->n_axis] == 1 && p->bias.slot == ABSENT) {
    p->bias = (matrix){.slot = load->slot, .dtype = load->dtype, .offset = address.offset};
    return true;
  }
  matrix addend;
  if (p->addend.slot != ABSENT || !match_matrix(kernel, p, expr, p->n_axis, p->m_axis, &addend) || addend.transposed)
    return false;
  p->addend = addend;
  return true;
}

static bool match_result(const tin_kernel *kernel, tn_cublas_product *p) {
  if (kernel->n_stores != 1 || !match_matrix(kernel, p, kernel->stores[0], p->n_axis, p->m_axis, &p->result))
    return false;
  tin_dtype dtype = p->result.dtype;
  if (p->result.transposed || (dtype != p->a.dtype && dtype != kernel->exprs[kernel->contraction.sum].dtype))
    return false;
  int value = skip_casts(kernel, kernel->exprs[kernel->stores[0]].src[1], dtype);
  while (kernel->exprs[value].op == TIN_OP_ADD) {
    int left = skip_casts(kernel, kernel->exprs[value].src[0], dtype),
        right = skip_casts(kernel, kernel->exprs[value].src[1], dtype);
    if (match_term(kernel, p, right))
      value = left;
    else if (match_term(kernel, p, left))
      value = right;
    else
      return false;
  }
  return value == kernel->contraction.sum;
}

static bool match(const tn_gpu *gpu, const tin_kernel *kernel, tn_cublas_product *p) {
  const tin_contraction *c = &kernel->contraction;
  if (kernel->kind != TIN_KERNEL_CONTRACTION || kernel->flops < least_flops || kernel->n_axes != kernel->n_kept + 1)
    return false;
  if (kernel->n_siblings) return false;
  if (__builtin_popcount(c->m) != 1 || __builtin_popcount(c->n) != 1 || __builtin_popcount(c->batch) > 1) return false;
  for (int axis = 0; axis < kernel->n_axes; axis++)
    if (kernel->axes[axis].extent >= 0 || kernel->axes[axis].size > INT32_MAX) return false;
  *p = (tn_cublas_product){.batch_axis = c->batch ? __builtin_ctz(c->batch) : -1,
                           .m_axis = __builtin_ctz(c->m),
                           .n_axis = __builtin_ctz(c->n),
                           .k_axis = kernel->n_kept,
                           .addend.slot = ABSENT,
                           .bias.slot = ABSENT};
  if (!match_matrix(kernel, p, c->b, p->n_axis, p->k_axis, &p->a) ||
      !match_matrix(kernel, p, c->a, p->k_axis, p->m_axis, &p->b))
    return false;
  tin_dtype dtype = p->a.dtype, wide = kernel->exprs[c->sum].dtype;
  if (p->b.dtype != dtype || !tin_dtype_is_float(dtype) || tin_dtype_size(dtype) < 2 ||
      wide != (dtype == TIN_FLOAT64 ? TIN_FLOAT64 : TIN_FLOAT32))
    return false;
  if (match_result(kernel, p)) return true;

  int64_t m = kernel->axes[p->m_axis].size, n = kernel->axes[p->n_axis].size;
  p->addend.slot = p->bias.slot = ABSENT;
  p->result = (matrix){.slot = IN_SCRATCH, .dtype = wide, .rows = n, .columns = m, .leading = n, .batch_stride = m * n};
  bool uses_tensor_cores = gpu->architecture >= 80 && (dtype != wide || (dtype == TIN_FLOAT32 && gpu->allow_tf32));
  if (gpu->architecture == 90 && dtype != wide) return false;
  /* Otherwise the generated kernel is slower in its main loop, and much slower on rows that straddle cache lines. */
  bool straddles = (p->a.leading | p->b.leading) * tin_dtype_size(dtype) % 128 != 0;
  int64_t least_depth = !uses_tensor_cores || straddles ? 256 : 2048;
  return kernel->axes[p->k_axis].size >= least_depth && is_aligned(n, wide) &&
         (p->batch_axis < 0 ? 1 : kernel->axes[p->batch_axis].size) * m * n <= most_sums_in_scratch;
}

/* Describing it to the library. Each function gives false if the library refuses. */

static int library_type(tin_dtype dtype) {
  if (dtype == TIN_FLOAT16) return TN_CUDA_R_16F;
  if (dtype == TIN_BFLOAT16) return TN_CUDA_R_16BF;
  return dtype == TIN_FLOAT32 ? TN_CUDA_R_32F : TN_CUDA_R_64F;
}

static bool describe_matrix(matrix *m, int32_t batch) {
  return !lt.cublasLtMatrixLayoutCreate(&m->layout, library_type(m->dtype), (uint64_t)m->rows, (uint64_t)m->columns,
                                        m->leading) &&
         !lt.cublasLtMatrixLayoutSetAttribute(m->layout, TN_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch) &&
         !lt.cublasLtMatrixLayoutSetAttribute(m->layout, TN_CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                              &m->batch_stride, sizeof m->batch_stride);
}

static bool set_bias(const tn_cublas_product *p, tn_cuda_address address) {
  return !lt.cublasLtMatmulDescSetAttribute(p->operation, TN_CUBLASLT_MATMUL_DESC_BIAS_POINTER, &address,
                                            sizeof address);
}

static bool describe_operation(const tn_gpu *gpu, tn_cublas_product *p) {
  bool is_double = p->a.dtype == TIN_FLOAT64, is_tf32 = p->a.dtype == TIN_FLOAT32 && gpu->allow_tf32;
  int compute = is_double ? TN_CUBLAS_COMPUTE_64F : is_tf32 ? TN_CUBLAS_COMPUTE_32F_FAST_TF32 : TN_CUBLAS_COMPUTE_32F;
  if (lt.cublasLtMatmulDescCreate(&p->operation, compute, is_double ? TN_CUDA_R_64F : TN_CUDA_R_32F) ||
      lt.cublasLtMatmulDescSetAttribute(p->operation, TN_CUBLASLT_MATMUL_DESC_TRANSA, &p->a.transposed, sizeof(int)) ||
      lt.cublasLtMatmulDescSetAttribute(p->operation, TN_CUBLASLT_MATMUL_DESC_TRANSB, &p->b.transposed, sizeof(int)))
    return false;
  if (p->bias.slot == ABSENT) return true;
  /* The choice of algorithm looks at how the bias is aligned, so it is shown an address that is no better than a real
   * one. */
  uint32_t epilogue = TN_CUBLASLT_EPILOGUE_BIAS;
  return !lt.cublasLtMatmulDescSetAttribute(p->operation, TN_CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue,
                                            sizeof epilogue) &&
         set_bias(p, TN_GPU_VECTOR_BYTES);
}

static const matrix *addend_of(const tn_cublas_product *p) {
  return p->addend.slot == ABSENT ? &p->result : &p->addend;
}

static bool choose_algorithm(void *handle, tn_cublas_product *p) {
  void *wishes;
  if (lt.cublasLtMatmulPreferenceCreate(&wishes)) return false;
  uint64_t workspace = WORKSPACE_BYTES;
  uint32_t alignment = TN_GPU_VECTOR_BYTES, partial_sums = TN_CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  int count = 0;
  bool ok = !lt.cublasLtMatmulPreferenceSetAttribute(wishes, TN_CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
                                                     sizeof workspace) &&
            !lt.cublasLtMatmulPreferenceSetAttribute(wishes, TN_CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                                     &partial_sums, sizeof partial_sums);
  for (int which = TN_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
       ok && which <= TN_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES; which++)
    ok = !lt.cublasLtMatmulPreferenceSetAttribute(wishes, which, &alignment, sizeof alignment);
  ok = ok && !lt.cublasLtMatmulAlgoGetHeuristic(handle, p->operation, p->a.layout, p->b.layout, addend_of(p)->layout,
                                                p->result.layout, wishes, 1, &p->choice, &count);
  lt.cublasLtMatmulPreferenceDestroy(wishes);
  return ok && count == 1 && p->choice.state == 0;
}

static bool describe(tn_cuda_device *device, const tn_gpu *gpu, const tin_kernel *kernel, tn_cublas_product *p) {
  if (!device->cublas && !device->lacks_cublas)
    device->lacks_cublas = !load_library(device->driver_major) || lt.cublasLtCreate(&device->cublas) != 0;
  int32_t batch = p->batch_axis < 0 ? 1 : (int32_t)kernel->axes[p->batch_axis].size;
  return !device->lacks_cublas && describe_operation(gpu, p) && describe_matrix(&p->a, batch) &&
         describe_matrix(&p->b, batch) && describe_matrix(&p->result, batch) &&
         (p->addend.slot == ABSENT || describe_matrix(&p->addend, batch)) && choose_algorithm(device->cublas, p);
}

void tn_cublas_free(tn_cublas_product *p) {
  if (!p) return;
  void *layouts[] = {p->a.layout, p->b.layout, p->addend.layout, p->result.layout};
  for (int i = 0; i < TN_COUNT(layouts); i++)
    if (layouts[i]) lt.cublasLtMatrixLayoutDestroy(layouts[i]);
  if (p->operation) lt.cublasLtMatmulDescDestroy(p->operation);
  tn_free(p);
}

tin_status tn_cublas_offer(tn_cuda_device *device, const tn_gpu *gpu, const tin_kernel *kernel,
                           tn_cuda_routine *routine) {
  tn_cublas_product matched;
  if (!tn_option(TN_OPTION_CUBLAS) || !match(gpu, kernel, &matched)) return TIN_OK;
  tn_cublas_product *p = TN_NEW(tn_cublas_product, 1);
  if (!p) return TIN_ERR_MEMORY;
  *p = matched;
  if (!describe(device, gpu, kernel, p)) {
    tn_cublas_free(p);
    return TIN_OK;
  }
  routine->product = p;
  routine->code = (tn_gpu_code){.n_buffers = kernel->n_buffers, .n_scalars = kernel->n_scalars};
  if (p->result.slot == IN_SCRATCH) TN_TRY(tn_gpu_generate_epilogue(gpu, kernel, &routine->code));
  p->workspace_offset = routine->code.scratch_bytes;
  routine->code.scratch_bytes += p->choice.workspace_bytes;
  return TIN_OK;
}

/* NOLINTBEGIN(performance-no-int-to-ptr): the library takes device addresses as pointers */
static void *pointer_to(const tn_cuda_arguments *arguments, const matrix *m) {
  tn_cuda_address base = m->slot == IN_SCRATCH ? arguments->scratch : arguments->words[m->slot];
  return (void *)(uintptr_t)(base + (uint64_t)(m->offset * tin_dtype_size(m->dtype)));
}

tin_status tn_cublas_launch(const tn_cuda_device *device, const tn_cuda_arguments *arguments, void *stream) {
  static const float singles[] = {0, 1};
  static const double doubles[] = {0, 1};
  const tn_cublas_product *p = arguments->routine->product;
  bool is_double = p->a.dtype == TIN_FLOAT64, adds = p->addend.slot != ABSENT;
  const void *alpha = is_double ? (const void *)&doubles[1] : &singles[1];
  const void *beta = is_double ? (const void *)&doubles[adds] : &singles[adds];
  void *workspace = p->choice.workspace_bytes ? (void *)(uintptr_t)(arguments->scratch + p->workspace_offset) : NULL;
  if (p->bias.slot != ABSENT && !set_bias(p, (uintptr_t)pointer_to(arguments, &p->bias)))
    return tin_fail(TIN_ERR_DEVICE, "cuBLASLt refused a bias; CUBLAS=0 does without the library");
  int result = lt.cublasLtMatmul(device->cublas, p->operation, alpha, pointer_to(arguments, &p->a), p->a.layout,
                                 pointer_to(arguments, &p->b), p->b.layout, beta, pointer_to(arguments, addend_of(p)),
                                 addend_of(p)->layout, pointer_to(arguments, &p->result), p->result.layout,
                                 p->choice.algorithm, workspace, p->choice.workspace_bytes, stream);
  return result ? tin_fail(TIN_ERR_DEVICE, "cuBLASLt failed with status %d; CUBLAS=0 does without it", result) : TIN_OK;
}
/* NOLINTEND(performance-no-int-to-ptr) */

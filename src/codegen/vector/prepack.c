/* Whether a contraction's constant operand is better packed once, by a kernel of its own, and how it then lies. */
#include <math.h>
#include <string.h>

#include "codegen/vector/quantized.h"

enum { SMALL_BYTES = 64 << 10 }; /* that a packed operand may grow by in any case */

/* The most that a product may cost with its operand packed, beside its plain cost. A large weight is packed unless that
 * clearly loses: if one size packed it and the next did not, it would be held twice. */
static const double SMALL_COST_RATIO = 0.97, LARGE_COST_RATIO = 1.15;

/* Whether an operand is the same in every launch. */
static bool is_constant(tn_writer *w, const tin_kernel *kernel, const tn_gemm_side *columns) {
  int operand = columns->operand;
  if (!(kernel->constant_operands & (operand == kernel->contraction.a ? 1 : 2))) return false;
  tn_nest batches = tn_nest_over(kernel, kernel->contraction.batch, -1);
  if (batches.is_symbolic || columns->nest.is_symbolic || tn_nest_over(kernel, tn_inner_axes(kernel), -1).is_symbolic)
    return false;
  const bool *reached = tn_reach(w, kernel, TN_ROOT(operand), NULL);
  for (int i = 0; i <= operand; i++)
    if (reached[i] && kernel->exprs[i].op == TIN_OP_SCALAR) return false;
  return true;
}

/* Panels of a dequantized operand, say, would take more memory and more time to read than it does. */
static bool grows(tn_writer *w, const tin_kernel *kernel, const tn_gemm *gemm) {
  const bool *reached = tn_reach(w, kernel, TN_ROOT(gemm->columns.operand), NULL);
  int64_t bytes = 0;
  for (int i = 0; i <= gemm->columns.operand; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (reached[i] && load->op == TIN_OP_LOAD)
      bytes +=
          TN_MIN(kernel->buffers[load->slot].size, tn_count_points(kernel, load->axes)) * tin_dtype_size(load->dtype);
  }
  return tn_packed_elements(kernel, gemm) * tin_dtype_size(gemm->dtype) > bytes + bytes / 2 + SMALL_BYTES;
}

tn_gemm tn_plan_prepacked(tn_writer *w, const tin_kernel *kernel) {
  tn_gemm plain = tn_choose_gemm(w, kernel), best = {.cost = INFINITY};
  for (int i = 0; i < TN_GEMM_CHOICES && plain.cost < INFINITY; i++) {
    tn_gemm gemm = tn_plan_gemm(w, kernel, i, &plain);
    if (gemm.cost >= best.cost || !is_constant(w, gemm.kernel, &gemm.columns) || grows(w, gemm.kernel, &gemm)) continue;
    bool is_large = tn_packed_elements(gemm.kernel, &gemm) * tin_dtype_size(gemm.dtype) >= 4 * (int64_t)SMALL_BYTES;
    if (gemm.cost < (is_large ? LARGE_COST_RATIO : SMALL_COST_RATIO) * plain.cost) best = gemm;
  }
  return best;
}

/* Adds the axes of a nest to the description, and notes their places in it. Returns their count. */
static int add_axes(const tin_kernel *kernel, const tn_nest *nest, const tin_affine *address, tn_packing *packing,
                    int *places) {
  int first = packing->n_batch + packing->n_columns;
  for (int i = 0; i < nest->count; i++) {
    int axis = nest->loops[i].axis;
    packing->axes[first + i] = (tn_packed_axis){kernel->axes[axis].size, nest->loops[i].block, address->stride[axis]};
    places[axis] = first + i;
  }
  return nest->count;
}

/* Whether the strides of the axes visit each of the first `size` elements once. */
static bool visits_each_once(const tn_packed_axis *axes, int count, int64_t size) {
  int64_t points = 1, covered = 1;
  for (int i = 0; i < count; i++) points *= axes[i].size;
  for (int round = 0; round < count; round++)
    for (int i = 0; i < count; i++)
      if (axes[i].stride == covered) covered *= axes[i].size;
  return covered == size && points == size;
}

/* The digest leaves out the other operand's axes and buffers, so that kernels for any number of rows share it. */
static tn_digest digest_operand(tn_writer *w, const tin_kernel *kernel, int operand, const int *places) {
  const bool *reached = tn_reach(w, kernel, TN_ROOT(operand), NULL);
  tn_digest *digests = NEW(tn_digest, operand + 1);
  for (int i = 0, n_loads = 0; i <= operand; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!reached[i]) continue;
    int64_t which = expr->op == TIN_OP_LOAD ? n_loads++ : expr->op == TIN_OP_AXIS ? places[expr->slot] : 0;
    tn_digest_bytes(&digests[i], (int64_t[]){expr->op, expr->dtype, expr->value.i, which}, 4 * sizeof(int64_t));
    for (int j = 0; j < 3; j++)
      if (expr->src[j] >= 0) tn_digest_bytes(&digests[i], &digests[expr->src[j]], sizeof(tn_digest));
  }
  return digests[operand];
}

/* Whole bytes with one scale for each column take as much room in panels as they do anyway. */
static void describe_codes(tn_writer *w, const tin_kernel *kernel, const tn_quantized_gemm *gemm) {
  const tn_gemm_side *columns = &gemm->columns.side;
  const tin_expr *load = &kernel->exprs[gemm->columns.factor.codes];
  bool is_plain = load->op == TIN_OP_LOAD && gemm->n_groups == 1 && gemm->batch == kernel->contraction.batch;
  if (!gemm->instruction || !gemm->has_panels || !is_plain || !is_constant(w, kernel, columns)) return;
  tn_packing *packing = w->phase->packing;
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  tn_nest batches = tn_nest_over(kernel, gemm->batch, -1);
  int places[TIN_MAX_AXES] = {0};
  packing->operand = columns->operand;
  packing->element_bytes = 1;
  packing->flip = gemm->columns.bias ? 0x80 : 0;
  packing->panel = columns->panel;
  packing->steps = (gemm->steps + TN_GROUP_TERMS) * TN_WORD_CODES;
  packing->bytes = (size_t)(batches.size * tn_round_up(columns->nest.size, columns->panel) * packing->steps);
  packing->n_batch = add_axes(kernel, &batches, &address, packing, places);
  packing->n_columns = add_axes(kernel, &columns->nest, &address, packing, places);
  packing->n_depth = add_axes(kernel, &gemm->depth, &address, packing, places);

  int n_axes = packing->n_batch + packing->n_columns + packing->n_depth;
  bool is_copied = address.exact && address.offset == 0 && tn_predicate_of(load) < 0 &&
                   gemm->steps * TN_WORD_CODES == gemm->depth.size;
  if (is_copied && visits_each_once(packing->axes, n_axes, kernel->buffers[load->slot].size))
    packing->source = load->slot;
  packing->digest = digest_operand(w, kernel, columns->operand, places);
  int64_t form[] = {gemm->flags, packing->flip, packing->panel, packing->n_batch, packing->n_columns};
  tn_digest_bytes(&packing->digest, form, sizeof form);
  tn_digest_bytes(&packing->digest, packing->axes, (size_t)n_axes * sizeof *packing->axes);
}

static void describe(tn_writer *w, const void *subject) {
  const tin_kernel *given = subject;
  tn_quantized_gemm quantized = tn_plan_quantized(w, given);
  if (quantized.cost < INFINITY) {
    describe_codes(w, given, &quantized);
    return;
  }
  if (given->kind != TIN_KERNEL_CONTRACTION) return;
  tn_gemm gemm = tn_plan_prepacked(w, given);
  if (gemm.cost == INFINITY) return;
  const tin_kernel *kernel = gemm.kernel;
  tn_packing *packing = w->phase->packing;
  const tin_expr *load = &kernel->exprs[gemm.columns.operand];
  tin_affine address = load->op == TIN_OP_LOAD ? tin_kernel_affine(kernel, load->src[0]) : (tin_affine){0};
  tn_nest batches = tn_nest_over(kernel, kernel->contraction.batch, -1);
  int places[TIN_MAX_AXES] = {0};
  packing->operand = gemm.columns.operand == kernel->contraction.a ? given->contraction.a : given->contraction.b;
  packing->element_bytes = tin_dtype_size(gemm.dtype);
  packing->bytes = (size_t)(tn_packed_elements(kernel, &gemm) * packing->element_bytes);
  packing->panel = gemm.columns.panel;
  packing->steps = tn_block_points(&gemm.depth, gemm.depth.count);
  packing->n_batch = add_axes(kernel, &batches, &address, packing, places);
  packing->n_columns = add_axes(kernel, &gemm.columns.nest, &address, packing, places);
  packing->n_depth = add_axes(kernel, &gemm.depth, &address, packing, places);

  int n_axes = packing->n_batch + packing->n_columns + packing->n_depth;
  bool is_plain = address.exact && address.offset == 0 && tn_predicate_of(load) < 0;
  bool is_copied = is_plain && load->dtype == gemm.dtype;
  const tin_kernel_buffer *source = is_copied ? &given->buffers[given->exprs[packing->operand].slot] : NULL;
  int64_t bytes = source ? source->size * tin_dtype_size(source->dtype) : 0;
  if (source && bytes % packing->element_bytes == 0 &&
      visits_each_once(packing->axes, n_axes, bytes / packing->element_bytes))
    packing->source = given->exprs[packing->operand].slot;

  if (!is_plain) packing->digest = digest_operand(w, kernel, gemm.columns.operand, places);
  int64_t form[] = {load->dtype, gemm.dtype, packing->panel, packing->n_batch, packing->n_columns};
  tn_digest_bytes(&packing->digest, form, sizeof form);
  tn_digest_bytes(&packing->digest, packing->axes, (size_t)n_axes * sizeof *packing->axes);
  tn_digest_bytes(&packing->digest, gemm.instruction->helper, strlen(gemm.instruction->helper));
}

tin_status tn_cpu_plan_packing(const tn_cpu *cpu, const tin_kernel *kernel, tn_packing *packing) {
  *packing = (tn_packing){.source = -1, .cpu = *cpu};
  tn_phase phase = {.packing = packing};
  tn_unit unit = {0};
  tin_status status =
      tn_write_unit(&(tn_writer){&tn_syntaxes[TN_DIALECT_C], .cpu = cpu, .phase = &phase}, describe, kernel, &unit);
  tn_unit_free(&unit);
  return status;
}

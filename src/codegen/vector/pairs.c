/* Rewrites a contraction of bfloat16 for instructions that take two steps of the depth in each 32-bit lane.
 *
 * One summed axis is halved, and each operand becomes a pair of neighbours along it, in the bits of one float32. The
 * GEMM then tiles, packs and reads pairs in place just as it does floats. */
#include "codegen/draft.h"
#include "codegen/vector/gemm.h"

enum { SHORT_AXIS = 8 };

typedef struct pairing {
  tn_draft new;
  const tin_kernel *old;
  int axis;
  int has_second; /* the condition that a pair's second step exists, or -1 if it always does */
} pairing;

static bool is_even(const tin_axis *axis) { return axis->extent < 0 && axis->size % 2 == 0; }

/* An axis along which the larger operand is dense is best, since its pairs are then in memory already. */
static int choose_axis(tn_writer *w, const tin_kernel *kernel) {
  int a = kernel->contraction.a, b = kernel->contraction.b, best = -1, most = 0;
  bool are_loads = kernel->exprs[a].op == TIN_OP_LOAD && kernel->exprs[b].op == TIN_OP_LOAD;
  bool is_a_larger = tn_count_points(kernel, kernel->exprs[a].axes) >= tn_count_points(kernel, kernel->exprs[b].axes);
  tin_affine larger = tn_main_address(w, kernel, is_a_larger ? a : b);
  tin_affine smaller = tn_main_address(w, kernel, is_a_larger ? b : a);
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++) {
    const tin_axis *about = &kernel->axes[axis];
    bool is_long = about->size >= SHORT_AXIS;
    if (!is_even(about) && !(are_loads && about->size >= 2 * SHORT_AXIS)) continue;
    int merit = 1 + is_even(about) + 2 * is_long;
    if (is_even(about) && is_long) merit += 4 * (larger.stride[axis] == 1) + 2 * (smaller.stride[axis] == 1);
    if (merit > most) best = axis, most = merit;
  }
  return best;
}

static int scaled(pairing *p, int index, int64_t scale) {
  return tn_draft_add_scaled(&p->new, tn_draft_constant(&p->new, 0), index, scale);
}

/* Half of an address at the first of a pair, or -1 if that may be odd. */
static int halve(pairing *p, int address) {
  const tin_expr *e = &p->old->exprs[address];
  if (e->op == TIN_OP_AXIS && e->slot == p->axis) return address;
  if (e->op == TIN_OP_CONST) return e->value.i % 2 ? -1 : tn_draft_constant(&p->new, e->value.i / 2);
  if (e->op == TIN_OP_ADD) {
    int a = halve(p, e->src[0]), b = halve(p, e->src[1]);
    return a < 0 || b < 0 ? -1 : tn_draft_add_scaled(&p->new, a, b, 1);
  }
  const tin_expr *factor = e->op == TIN_OP_MUL ? &p->old->exprs[e->src[1]] : NULL;
  if (!factor || factor->op != TIN_OP_CONST || factor->value.i % 2 || (e->axes >> p->axis & 1)) return -1;
  return scaled(p, e->src[0], factor->value.i / 2);
}

/* One load of both from the buffer `alias`, or -1 if they are not neighbours in memory. */
static int load_pair(pairing *p, int operand, int alias) {
  tin_expr load = p->old->exprs[operand];
  if (load.op != TIN_OP_LOAD || p->has_second >= 0 || !(p->old->exprs[load.src[0]].axes >> p->axis & 1)) return -1;
  if (load.src[1] >= 0 && (p->old->exprs[load.src[1]].axes >> p->axis & 1)) return -1;
  if (tin_kernel_affine(p->old, load.src[0]).stride[p->axis] != 1 || (load.src[0] = halve(p, load.src[0])) < 0)
    return -1;
  load.dtype = TIN_FLOAT32;
  load.slot = alias;
  return tn_draft_add(&p->new, load);
}

static int position_in_pair(pairing *p, int which) {
  return tn_draft_add_scaled(&p->new, tn_draft_constant(&p->new, which), tn_draft_axis(&p->new, p->axis), 2);
}

static int convert(pairing *p, tin_op op, tin_dtype dtype, int x) {
  return tn_draft_add(&p->new, (tin_expr){op, .dtype = dtype, .src = {x, -1, -1}});
}

/* The bits of the operand at the first or the second step of a pair, as uint32. */
static int read_half(tn_writer *w, pairing *p, int operand, int which) {
  const bool *reached = tn_reach(w, p->old, TN_ROOT(operand), NULL);
  int *moved = NEW(int, operand + 1);
  for (int i = 0; i <= operand; i++) {
    tin_expr e = p->old->exprs[i];
    moved[i] = i;
    if (!reached[i] || (i < operand && !(e.axes >> p->axis & 1))) continue;
    for (int s = 0; s < 3 && e.src[s] >= 0; s++) e.src[s] = moved[e.src[s]];
    if (i == operand && which == 1 && p->has_second >= 0)
      e.src[1] =
          e.src[1] < 0 ? p->has_second : tn_draft_binary(&p->new, TIN_OP_AND, TIN_BOOL, e.src[1], p->has_second, 0, 0);
    moved[i] = e.op == TIN_OP_AXIS ? position_in_pair(p, which) : tn_draft_add(&p->new, e);
  }
  return convert(p, TIN_OP_CAST, TIN_UINT32, convert(p, TIN_OP_BITCAST, TIN_UINT16, moved[operand]));
}

static int pair_operand(tn_writer *w, pairing *p, int operand) {
  const tin_expr *e = &p->old->exprs[operand];
  int alias = tn_draft_buffer(&p->new, TIN_FLOAT32, e->op == TIN_OP_LOAD ? p->old->buffers[e->slot].size / 2 : 0);
  int pair = load_pair(p, operand, alias);
  if (pair >= 0) return pair;
  int sixteen = tn_draft_add(&p->new, (tin_expr){TIN_OP_CONST, .dtype = TIN_UINT32, {-1, -1, -1}, .value.i = 16});
  int low = read_half(w, p, operand, 0), high = read_half(w, p, operand, 1);
  high = tn_draft_binary(&p->new, TIN_OP_SHL, TIN_UINT32, high, sixteen, 0, 0);
  return convert(p, TIN_OP_BITCAST, TIN_FLOAT32, tn_draft_binary(&p->new, TIN_OP_OR, TIN_UINT32, low, high, 0, 0));
}

static void halve_axis(pairing *p) {
  tin_axis old = p->old->axes[p->axis], *axis = &p->new.kernel->axes[p->axis];
  axis->size = tn_ceil_div(old.size, 2);
  if (is_even(&old)) return;
  int extent = old.extent >= 0 ? old.extent : tn_draft_constant(&p->new, old.size);
  p->has_second = tn_draft_binary(&p->new, TIN_OP_LT, TIN_BOOL, position_in_pair(p, 1), extent, 0, 0);
  if (old.extent < 0) return;
  int more = tn_draft_add_scaled(&p->new, tn_draft_constant(&p->new, 1), extent, 1);
  axis->extent =
      tn_draft_binary(&p->new, TIN_OP_FLOORDIV, TIN_INDEX, more, tn_draft_constant(&p->new, 2), 0, axis->size);
}

const tin_kernel *tn_pair_operands(tn_writer *w, const tin_kernel *kernel) {
  pairing p = {tn_draft_like(w, kernel), kernel, choose_axis(w, kernel), -1};
  if (p.axis < 0) return NULL;
  for (int i = 0; i < kernel->n_exprs; i++)
    if (!TN_ARENA_PUSH(&w->arena, &p.new.exprs, kernel->exprs[i])) tn_give_up(w, TIN_ERR_MEMORY);
  halve_axis(&p);
  tin_kernel *paired = p.new.kernel;
  paired->contraction.a = pair_operand(w, &p, kernel->contraction.a);
  paired->contraction.b = pair_operand(w, &p, kernel->contraction.b);
  paired->exprs = p.new.exprs.at;
  paired->n_exprs = p.new.exprs.count;
  return paired;
}

void tn_name_pair_buffers(tn_writer *w, const tin_kernel *kernel) {
  const int operands[] = {kernel->contraction.a, kernel->contraction.b};
  for (int i = 0; i < 2; i++) {
    const tin_expr *load = &kernel->exprs[operands[i]];
    w->phase->temporaries[i] = F("$[$]", w->phase->buffers, load->op == TIN_OP_LOAD ? load->slot : 0);
  }
}

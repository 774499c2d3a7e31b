/* Concatenations, which reach a kernel as nested WHEREs with a LOAD for each piece. Loading every piece under its own
 * predicate takes more instructions than memory allows time for, so branches find the address, and one load follows. */
#include "codegen/gpu/pass.h"

enum { FEWEST_PIECES = 4, MOST_PIECES = 256 };

/* For each expression, the loads among which it chooses alike for the whole packet; 0 if it does anything else. */
static int *count_pieces(tn_writer *w, const tn_packet *packet) {
  const tin_kernel *kernel = packet->lanes[0].kernel;
  uint32_t across = packet->width > 1 ? 1u << packet->axis : 0;
  int *counts = NEW(int, kernel->n_exprs);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (expr->op == TIN_OP_LOAD) counts[i] = !packet->lanes[0].values[i];
    if (expr->op != TIN_OP_WHERE || expr->dtype == TIN_INDEX || kernel->exprs[expr->src[0]].axes & across) continue;
    int a = counts[expr->src[1]], b = counts[expr->src[2]];
    if (a && b && a + b <= MOST_PIECES) counts[i] = a + b;
  }
  return counts;
}

static bool are_vectors(tn_writer *w, const tn_packet *packet, int expr) {
  const tin_kernel *kernel = packet->lanes[0].kernel;
  const tin_expr *choice = &kernel->exprs[expr];
  if (choice->op == TIN_OP_LOAD) return tn_is_contiguous(w, kernel, expr, packet->axis, packet->width);
  return are_vectors(w, packet, choice->src[1]) && are_vectors(w, packet, choice->src[2]);
}

static void find_piece(tn_writer *w, const tn_iteration *outer, int expr, tn_formula *pointer, tn_formula *exists) {
  const tin_expr *choice = &outer->kernel->exprs[expr];
  tn_iteration at = tn_iteration_copy(w, outer);
  if (choice->op == TIN_OP_LOAD) {
    DO("$ = $", pointer, tn_address_at(w, &at, choice));
    if (choice->src[1] >= 0) DO("$ = $", exists, tn_value_at(w, &at, choice->src[1]));
    return;
  }
  tn_formula *condition = tn_value_at(w, &at, choice->src[0]);
  IF ("$", condition) find_piece(w, &at, choice->src[1], pointer, exists);
  IF ("!$", condition) find_piece(w, &at, choice->src[2], pointer, exists);
}

static void load_piece(tn_writer *w, tn_packet *packet, int expr) {
  tin_dtype dtype = packet->lanes[0].kernel->exprs[expr].dtype;
  tn_type pointer_type = tn_pointer_in(TN_GLOBAL, dtype);
  pointer_type.is_const = true;
  NOTE("one piece of a join");
  VAR(piece, pointer_type, "0");
  VAR(exists, (tn_type){.name = "bool"}, "1");
  find_piece(w, &packet->lanes[0], expr, piece, exists);
  tn_formula *values[TN_MAX_LANES];
  tn_read_vector(w, TN_GLOBAL, piece, dtype, packet->width, exists, values);
  for (int lane = 0; lane < packet->width; lane++) packet->lanes[lane].values[expr] = values[lane];
}

void tn_load_joins(tn_writer *w, tn_packet *packet, tn_roots roots) {
  const tin_kernel *kernel = packet->lanes[0].kernel;
  const int *counts = count_pieces(w, packet);
  const bool *needed = NULL;
  for (int i = kernel->n_exprs - 1; i >= 0; i--) {
    if (counts[i] < FEWEST_PIECES) continue;
    if (!needed) needed = tn_reach(w, kernel, roots, packet->lanes[0].values);
    if (!needed[i] || (packet->width > 1 && !are_vectors(w, packet, i))) continue;
    load_piece(w, packet, i);
    needed = NULL;
  }
}

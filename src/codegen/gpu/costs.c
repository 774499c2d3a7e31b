/* See costs.h. */
#include "codegen/gpu/costs.h"

#include <stdlib.h>

#include "ir/node.h"

/* Nanoseconds, as tools/fit_gpu_costs.py printed them on an H200. */
static const tn_costs weights[] = {
    [TN_PERSISTENT_COSTS] = {.products = 0.24,
                             .stages = 25.1,
                             .lines = 0.132,
                             .mean_lines = 0.081,
                             .straddling = 0.505,
                             .read_lines = 0.189,
                             .tasks = 6.5,
                             .stored_bytes = 0.00672,
                             .stored_ops = 0.00206,
                             .overlapped_ops = 0.000266,
                             .overrun = 0.222,
                             .fixed_up = 0.158,
                             .split = 1.35e+03,
                             .partial_sums = 0.231,
                             .paired_stages = 20.7},
    [TN_WGMMA_COSTS] = {.products = 0.0948,
                        .mean_products = 0.0747,
                        .lone_stages = 69.6,
                        .lines = 0.867,
                        .read_lines = 0.508,
                        .split = 1.9e+03,
                        .partial_sums = 0.246},
    [TN_MMA_COSTS] = {.products = 1.07,
                      .stages = 47.1,
                      .lines = 0.179,
                      .read_lines = 0.68,
                      .tasks = 439,
                      .stored_bytes = 0.0221,
                      .stored_ops = 0.0165,
                      .split = 1.47e+03,
                      .partial_sums = 0.311},
};

bool tn_straddles(const tn_product *product, const tn_side *side) {
  if (side->packed) return false;
  const tin_expr *load = &product->kernel->exprs[side->expr];
  tin_affine address = tin_kernel_affine(product->kernel, load->src[0]);
  return address.stride[tn_last_axis(side->along_k ? &side->rows : &product->k)] * tin_dtype_size(load->dtype) %
             TN_LINE_BYTES !=
         0;
}

void tn_offer_tiling(tn_writer *w, tn_tilings *all, tn_gpu_tiling tiling, int64_t tiles) {
  int64_t k_tiles = tn_ceil_div(all->product->k.size, all->product->depth), wave = w->gpu->multiprocessors;
  int64_t splits[] = {1, wave / 2 / tiles, wave / tiles, 2 * wave / tiles, 3 * wave / tiles, 4 * wave / tiles};
  for (int i = 0, last = 0; i < (tiling.has_tails ? 1 : TN_COUNT(splits)); i++) {
    int64_t most = TN_MAX(TN_MIN(splits[i], k_tiles / 2), 1);
    tiling.parts = (int)tn_ceil_div(k_tiles, tn_ceil_div(k_tiles, most));
    if (tiling.parts > last && !TN_ARENA_PUSH(&w->arena, &all->list, tiling)) tn_give_up(w, TIN_ERR_MEMORY);
    last = TN_MAX(last, tiling.parts);
  }
}

static void measure_epilogue(tn_writer *w, tn_tilings *all) {
  const tin_kernel *kernel = all->product->kernel;
  const bool *needed = tn_reach_epilogue(w, kernel);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!needed[i] || expr->dtype == TIN_INDEX || !(expr->axes & kernel->contraction.m) ||
        !(expr->axes & kernel->contraction.n))
      continue;
    if (tn_is_access(expr))
      all->epilogue_bytes += tin_dtype_size(kernel->buffers[expr->slot].dtype);
    else
      all->epilogue_ops += TN_MIN(TN_MAX(tn_op_row(expr->op)->cost, 1), 8);
  }
}

typedef struct priced_tiling {
  tn_gpu_tiling tiling;
  tn_costs terms;
  double time;
  int number;
} priced_tiling;

static int by_time(const void *left, const void *right) {
  const priced_tiling *a = left, *b = right;
  return a->time != b->time ? (a->time > b->time) - (a->time < b->time) : a->number - b->number;
}

tn_gpu_tiling tn_cheapest_tiling(tn_writer *w, tn_tilings *all) {
  const tn_product *product = all->product;
  double results = (double)product->batch.size * (double)product->m.rows.size * (double)product->n.rows.size;
  priced_tiling *priced = NEW(priced_tiling, all->list.count);
  measure_epilogue(w, all);
  for (int i = 0; i < all->list.count; i++) {
    priced_tiling *p = &priced[i];
    *p = (priced_tiling){all->list.at[i], all->count(w, all, all->list.at[i]), .number = i};
    p->terms.split = p->tiling.parts > 1;
    p->terms.partial_sums = p->terms.split * results * p->tiling.parts / w->gpu->multiprocessors;
#define WEIGH(name) p->time += p->terms.name * weights[all->model].name;
    TN_COST_TERMS(WEIGH)
  }
  qsort(priced, (size_t)all->list.count, sizeof *priced, by_time);
  if (!w->gpu->tiling) return priced->tiling;

  const priced_tiling *chosen = &priced[TN_MIN(w->gpu->tiling, all->list.count) - 1];
  const char *text = "";
#define LIST(name) text = tn_format(w, "%s " #name "=%lld", text, (long long)chosen->terms.name);
  TN_COST_TERMS(LIST)
  NOTE("costs of model %d:%s", all->model, text);
  return chosen->tiling;
}

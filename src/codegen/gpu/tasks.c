/* See tasks.h. */
#include "codegen/gpu/tasks.h"

enum { BAND = 16, GROUP_WARPS = 4 };

int64_t tn_count_tasks(const tn_product *product, tn_gpu_tiling t) {
  return product->batch.size * tn_ceil_div(product->m.rows.size, (int64_t)t.tall * t.cluster) *
         tn_ceil_div(product->n.rows.size, t.wide) * t.parts;
}

int64_t tn_count_clusters(const tn_writer *w, const tn_product *product, tn_gpu_tiling t) {
  return TN_MIN(tn_count_tasks(product, t) * (1 + t.has_tails), w->gpu->multiprocessors / t.cluster);
}

/* The last `count` tasks have tails of `length` tiles along K, and a spare cluster takes up to `each` of them. */
typedef struct tails {
  int64_t count, each, length;
} tails;

/* The tails are short enough to be in memory when the rest is done. Sizes must be constant. */
static tails plan_tails(const tn_writer *w, const tn_product *product, tn_gpu_tiling t) {
  bool is_symbolic = product->batch.is_symbolic || product->m.rows.is_symbolic || product->n.rows.is_symbolic ||
                     product->k.is_symbolic;
  int64_t clusters = tn_count_clusters(w, product, t), count = tn_count_tasks(product, t) % clusters;
  int64_t each = tn_ceil_div(count, clusters - count);
  int64_t write = 4 + 65536 / (t.tall * t.wide); /* takes as long as so many tiles along K */
  int64_t length = (tn_ceil_div(product->k.size, product->depth) - (t.alternates ? 1 : each) * write) / (each + 1);
  return t.has_tails && !is_symbolic && count > 0 && length >= write / 2 ? (tails){count, each, length} : (tails){0};
}

int64_t tn_tail_length(const tn_writer *w, const tn_product *product, tn_gpu_tiling t) {
  return plan_tails(w, product, t).length;
}

/* A cluster's places in the rounds are numbered on from its own number. Those past the `tasks` stand for tails. */
static tn_gpu_task open_rounds(tn_writer *w, tn_product *product, tn_gpu_tiling t, tn_formula *tasks) {
  tails all = plan_tails(w, product, t);
  int64_t clusters = tn_count_clusters(w, product, t), first = tn_count_tasks(product, t) - all.count;
  OPEN_FOR(place, U32, F("$ / $", w->grid->block, t.cluster), t.has_tails ? F("$", first + all.each * clusters) : tasks,
           clusters);
  w->block->unroll = 1;
  LET(round, U32, "$ / $", place, clusters);
  if (!t.has_tails) return (tn_gpu_task){round, place};
  LET(spare, I32, "(i32)($ % $) - $", place, clusters, all.count);
  LET(task, U32, "$ < $ ? $ : $ + ($ - $) * $ + $", place, tasks, place, first, round, first / clusters,
      clusters - all.count, spare);
  IF ("$ >= $ && ($ < 0 || $ >= $)", place, tasks, spare, task, tasks) ADD(TN_BREAK);
  int64_t end = tn_ceil_div(product->k.size, product->depth), start = end - all.length;
  product->first_tile = tn_constant(w, "first_tile", I32, F("$ < $ ? 0 : $", place, tasks, start));
  product->end_tile =
      tn_constant(w, "end_tile", I32, F("$ >= $ && $ < $ ? $ : $", place, first, place, tasks, start, end));
  return (tn_gpu_task){round, task};
}

/* A tile still starts at a whole vector if it is moved back. `span` is the rows of a cluster's tiles. */
static void place_tile(tn_writer *w, tn_side *side, tn_formula *first, int span) {
  side->first = tn_constant(w, "first", I32, first);
  if (!side->rows.is_symbolic && side->rows.size % span == 0) return;
  side->own = side->first;
  side->first = tn_constant(w, "moved", I32,
                            F("min($, max(((i32)$ - $ + $) & -$, 0))", side->own, side->rows.points, side->tile,
                              TN_MAX_LANES - 1, TN_MAX_LANES));
}

/* Tasks go down a band of tiles before they go across, so that those which run together share both operands in the
 * cache. */
tn_gpu_task tn_gpu_open_tasks(tn_writer *w, tn_product *product, tn_gpu_tiling t) {
  tn_side *m = &product->m, *n = &product->n;
  int64_t band_height = BAND / t.cluster;
  LET(down, U32, "($ + $) / $", m->rows.points, t.tall * t.cluster - 1, t.tall * t.cluster);
  LET(across, U32, "($ + $) / $", n->rows.points, t.wide - 1, t.wide);
  tn_gpu_task own =
      open_rounds(w, product, t, F("$ * $ * (u32)$ * $", down, across, product->batch.points, product->n_parts));
  LET(tile, U32, "$ % ($ * $)", own.number, down, across);
  LET(band, U32, "$ / ($ * $) * $", tile, band_height, across, band_height);
  LET(height, U32, "min((u32)$, $ - $)", band_height, down, band);
  LET(within, U32, "$ % ($ * $)", tile, band_height, across);
  place_tile(w, m,
             F("(($ + $ % $) * $ + $ % $) * $", band, within, height, t.cluster, w->grid->block, t.cluster, t.tall),
             t.tall * t.cluster);
  place_tile(w, n, F("$ / $ * $", within, height, t.wide), t.wide);
  LET(matrix, U32, "$ / ($ * $)", own.number, down, across);
  product->batch_position = tn_constant(w, "batch", I32, F("$ % (u32)$", matrix, product->batch.points));
  product->part = tn_constant(w, "part", I32, F("$ / (u32)$", matrix, product->batch.points));
  tn_locate(w, &product->at, &product->batch, product->batch_position);
  if (!t.has_tails) tn_locate_part(w, product);
  return own;
}

void tn_fix_up(tn_writer *w, const tn_product *product, tn_gpu_tiling t, tn_formula *task, tn_formula *sums) {
  int warps = t.alternates ? GROUP_WARPS : 2 * GROUP_WARPS, of_warp = t.tall * t.wide / warps;
  int64_t count = plan_tails(w, product, t).count, first = tn_count_tasks(product, t) - count;
  tn_formula *states = tn_take_scratch(w, TIN_UINT64, count * t.cluster * warps);
  tn_formula *memory = tn_take_scratch(w, product->sum_type.dtype, count * t.cluster * warps * of_warp);
  IF ("(i32)$ >= $", task, first) {
    LET(pair, I32, "(($ - $) * $ + $ % $) * $ + $ / 32 % $", task, first, t.cluster, w->grid->block, t.cluster, warps,
        w->grid->thread, warps);
    IF ("!$($, $ + $, $ + $ * $)", NAME("fix_up"), sums, states, pair, memory, pair, of_warp) ADD(TN_CONTINUE);
  }
}

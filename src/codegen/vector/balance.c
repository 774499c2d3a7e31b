/* Shares a GEMM out among the threads. It takes as long as its longest thread, so blocks are tried that make the tasks
 * come out even, with the depth split or not, and with the columns packed by each task or once for all. */
#include <math.h>

#include "codegen/vector/gemm.h"

enum {
  WIDEST_BLOCK = 1024,
  MOST_SHARED_BYTES = 32 << 20, /* of packed columns, and of sums that wait for a later phase */
  BARRIER_COST = 4000,
};

/* Of moving an element between a core and the cache that all share, beside other work. */
static const double TRAFFIC_COST = 0.2;
/* A thread that is late delays the end by this part of a task. */
static const double TAIL = 0.1;

/* The blocks that a tiling comes with are the measured best on few threads, and give way only to a clear gain. */
static double least_gain(int64_t threads) { return 0.02 + 0.3 / (double)threads; }

/* The choices that this file makes. */
typedef struct sharing {
  int64_t rows, columns, n_splits; /* the first two are blocks */
  bool shares_panels;
} sharing;

typedef struct balancing {
  const tn_gemm *gemm;
  const tn_gemm_prices *prices;
  int64_t threads, batch, depth_blocks, row_unit;
} balancing;

/* The part of a side that its largest block is. */
static double part_of(int64_t block, int64_t size, int64_t unit) {
  return (double)TN_MIN(block, tn_round_up(size, unit)) / (double)tn_round_up(size, unit);
}

/* `traffic` is the cost of moving an element. */
static double longest_thread(const balancing *b, sharing s, double traffic) {
  const tn_gemm *gemm = b->gemm;
  const tn_gemm_prices *prices = b->prices;
  int64_t m = gemm->rows.nest.size, n = gemm->columns.nest.size, row_blocks = tn_ceil_div(m, s.rows);
  int64_t tasks = b->batch * tn_ceil_div(n, s.columns) * s.n_splits * row_blocks;
  int64_t rounds = tn_ceil_div(tasks, b->threads);
  double depth = (double)(b->batch * gemm->depth.size), threads = (double)b->threads;
  double of_depth = (double)tn_ceil_div(b->depth_blocks, s.n_splits) / (double)(b->depth_blocks * b->batch);
  double of_rows = part_of(s.rows, m, gemm->tile_rows), of_columns = part_of(s.columns, n, gemm->columns.panel);

  double sweep = prices->sweep + (s.n_splits == 1 ? prices->stores : 0);
  double task = of_depth * of_rows * (of_columns * sweep + prices->rows + traffic * depth * (double)m);
  bool packs = gemm->packing_time != TN_PACK_AHEAD && !s.shares_panels;
  double fetch = of_depth * of_columns * (packs * prices->columns + traffic * depth * (double)n);
  /* With one block of depth a thread keeps its panels for its next tasks. */
  bool is_aligned = tasks % b->threads == 0 && (rounds % row_blocks == 0 || row_blocks % rounds == 0);
  int64_t fetches = b->depth_blocks > 1 ? rounds : TN_MIN(rounds, tn_ceil_div(rounds, row_blocks) + !is_aligned);
  /* Stealing evens out many tasks, whose blocks at the edges are short. */
  double even = 1 / (of_depth * of_rows * of_columns * threads);
  double longest = (rounds >= 4 ? TN_MIN((double)rounds, even + 1) : (double)rounds) * task + (double)fetches * fetch;
  if (b->threads > 1) longest += TAIL * (task + (b->depth_blocks > 1 ? fetch : 0));

  if (s.shares_panels) longest += (prices->columns + 2 * TRAFFIC_COST * depth * (double)n) / threads + BARRIER_COST;
  if (s.n_splits == 1) return longest;
  double waiting = (double)(b->batch * m * n * s.n_splits);
  return longest + (prices->later_stores + waiting * (0.1 + 3 * traffic)) / threads + (traffic > 0) * BARRIER_COST;
}

static bool can_share_panels(const balancing *b, const tin_kernel *kernel) {
  const tn_gemm *gemm = b->gemm;
  bool is_symbolic = gemm->columns.nest.is_symbolic || gemm->depth.is_symbolic ||
                     tn_nest_over(kernel, kernel->contraction.batch, -1).is_symbolic;
  return gemm->packing_time == TN_PACK_IN_TASK && !gemm->streams_columns && !is_symbolic &&
         tn_packed_elements(kernel, gemm) * tin_dtype_size(gemm->dtype) <= MOST_SHARED_BYTES;
}

/* A task's sums wait in cache, unless it stores each tile as it is done. */
static int64_t most_rows(const balancing *b, const tn_cpu *cpu, sharing s) {
  int64_t room = cpu->cache_bytes / tin_dtype_size(b->gemm->dtype) / s.columns;
  if (b->gemm->streams_columns) return b->gemm->rows.block;
  if (b->depth_blocks > 1) return s.shares_panels || b->gemm->packing_time == TN_PACK_AHEAD ? room / 2 : room;
  return b->gemm->storing == TN_STORE_TRANSPOSED ? room / 4 : b->gemm->rows.nest.size;
}

/* Tries blocks of rows that make some whole rounds of tasks. */
static void try_rows(const balancing *b, const tn_cpu *cpu, sharing s, sharing *best, double *least) {
  int64_t m = b->gemm->rows.nest.size, unit = b->row_unit;
  int64_t others = b->batch * tn_ceil_div(b->gemm->columns.nest.size, s.columns) * s.n_splits;
  int64_t fewest = tn_ceil_div(m, tn_round_up(TN_MAX(most_rows(b, cpu, s), 1), unit));
  int64_t first_round = tn_ceil_div(fewest * others, b->threads);
  for (int64_t more = 0; more <= (b->gemm->streams_columns ? 0 : 15); more = 2 * more + 1) {
    int64_t count = b->gemm->streams_columns ? fewest : (first_round + more) * b->threads / others;
    s.rows = tn_round_up(tn_ceil_div(m, count), unit);
    double time = longest_thread(b, s, TRAFFIC_COST);
    if (time < *least) *least = time, *best = s;
  }
}

static sharing search(const balancing *b, const tn_cpu *cpu, const tin_kernel *kernel, sharing given) {
  const tn_gemm *gemm = b->gemm;
  int64_t n = gemm->columns.nest.size, panel = gemm->columns.panel, size = tin_dtype_size(gemm->dtype);
  int64_t fitting = cpu->cache_bytes / 2 / size / tn_block_points(&gemm->depth, gemm->depth.count);
  bool is_ahead = gemm->packing_time == TN_PACK_AHEAD, may_split = !is_ahead && b->prices->later_stores < INFINITY;
  int64_t sums = b->batch * gemm->rows.nest.size * n * size;
  int64_t most_splits = TN_MIN(TN_MIN(b->depth_blocks, 2 * b->threads), MOST_SHARED_BYTES / sums);
  sharing best = given;
  double least = (1 - least_gain(b->threads)) * longest_thread(b, given, TRAFFIC_COST);
  for (int shares = 0; shares <= can_share_panels(b, kernel); shares++) {
    int64_t widest = is_ahead || gemm->streams_columns ? given.columns : TN_MIN(fitting >> shares, WIDEST_BLOCK);
    for (int64_t columns = panel; columns <= TN_MAX(widest, panel); columns += panel) {
      if (columns != tn_even_block(n, columns, panel)) continue;
      try_rows(b, cpu, (sharing){0, columns, is_ahead ? given.n_splits : 1, shares}, &best, &least);
      for (int64_t splits = 2; may_split && splits <= most_splits; splits++)
        if (splits == tn_ceil_div(b->depth_blocks, tn_ceil_div(b->depth_blocks, splits)))
          try_rows(b, cpu, (sharing){0, columns, splits, shares}, &best, &least);
    }
  }
  return best;
}

double tn_balance(const tn_cpu *cpu, const tin_kernel *kernel, tn_gemm *gemm, const tn_gemm_prices *prices,
                  int64_t row_unit) {
  int64_t threads = (int64_t)TN_MAX(TN_MIN((prices->sweep + prices->columns) / (2 * TN_TASK_COST), cpu->threads), 1);
  balancing b = {gemm,
                 prices,
                 threads,
                 tn_count_points(kernel, kernel->contraction.batch),
                 tn_count_blocks(kernel, &gemm->depth),
                 row_unit};
  sharing chosen = {gemm->rows.block, gemm->columns.block, gemm->n_splits};
  if (threads > 1) chosen = search(&b, cpu, kernel, chosen);
  double cost = (double)threads * longest_thread(&b, chosen, 0);
  gemm->rows.block = chosen.rows;
  gemm->columns.block = chosen.columns;
  gemm->n_splits = chosen.n_splits;
  if (chosen.n_splits > 1) gemm->storing = TN_STORE_LATER;
  if (chosen.shares_panels) gemm->packing_time = TN_PACK_FIRST;
  return cost;
}

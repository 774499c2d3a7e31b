/* Finds the windows in a contraction, and chooses and prices the blocks for Winograd's method. */
#include <math.h>

#include "codegen/vector/winograd.h"
#include "ir/op_table.h"

enum {
  MIN_CHANNELS = 8,
  CHUNK_SQUARES = 32,
  SUMMED_CHUNK_SQUARES = 48,
  CHANNEL_BLOCK = 128,  /* of the image, where positions are summed */
  WEIGHT_CHANNELS = 32, /* that are taken to the points together */
  TRANSFORM_COST = 130,
};

/* Whether an index, or the difference of two that are compared, moves along `tap` by `sign` times its move along
 * `position`. */
static bool moves_together(const tin_kernel *kernel, int index, int less, int position, int tap, int sign) {
  tin_affine form = tin_kernel_affine(kernel, index),
             other = less < 0 ? (tin_affine){0} : tin_kernel_affine(kernel, less);
  if ((form.irregular | other.irregular) & (1u << position | 1u << tap)) return false;
  return form.stride[tap] - other.stride[tap] == sign * (form.stride[position] - other.stride[position]);
}

static bool slides(const tin_kernel *kernel, const bool *reached, int position, int tap, int sign) {
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *user = &kernel->exprs[i];
    if (!reached[i] || user->dtype == TIN_INDEX || user->src[0] < 0 || kernel->exprs[user->src[0]].dtype != TIN_INDEX)
      continue;
    if (!moves_together(kernel, user->src[0], tn_is_comparison(user->op) ? user->src[1] : -1, position, tap, sign))
      return false;
  }
  return true;
}

/* Takes two pairs of a position and a tap out of the sets of axes. */
static bool find_windows(const tin_kernel *kernel, const bool *reached, uint32_t *positions, uint32_t *taps,
                         tn_winograd *plan) {
  int found = 0;
  for (int position = 0; position < kernel->n_axes; position++)
    for (int choice = 0; choice < 2 * kernel->n_axes && found < 2 && (*positions >> position & 1); choice++) {
      int tap = choice / 2;
      int64_t size = kernel->axes[tap].size;
      if (!(*taps >> tap & 1) || (size != 3 && size != 5) || (found && size != plan->window)) continue;
      if (!slides(kernel, reached, position, tap, choice % 2 ? -1 : 1)) continue;
      plan->window = (int)size;
      plan->positions[found] = position;
      plan->taps[found] = tap;
      plan->flipped[found++] = choice % 2;
      *positions &= ~(1u << position);
      *taps &= ~(1u << tap);
    }
  return found == 2;
}

static bool is_channels(const tin_kernel *kernel, uint32_t axes) {
  return __builtin_popcount(axes) == 1 && tn_count_points(kernel, axes) >= MIN_CHANNELS;
}

static tn_nest nest_of(const tin_kernel *kernel, const int *axes, int count) {
  tn_nest nest = {0};
  for (int i = 0; i < count; i++) tn_add_loop(kernel, &nest, axes[i]);
  return nest;
}

static bool recognize(tn_writer *w, const tin_kernel *kernel, bool image_is_b, tn_winograd *plan) {
  const tin_contraction *about = &kernel->contraction;
  int image = image_is_b ? about->b : about->a, other = image_is_b ? about->a : about->b;
  uint32_t own = image_is_b ? about->n : about->m, outputs = image_is_b ? about->m : about->n,
           inner = tn_inner_axes(kernel);
  uint32_t images = plan->sums_positions ? inner : own, channels = plan->sums_positions ? own : inner;
  const bool *reached = tn_reach(w, kernel, TN_ROOT(image), NULL);
  if (!find_windows(kernel, reached, &images, &channels, plan)) return false;
  if (!is_channels(kernel, channels) || !is_channels(kernel, outputs)) return false;

  plan->results = TN_SQUARE + 1 - plan->window;
  plan->images = tn_nest_over(kernel, images, -1);
  plan->image = (tn_gemm_side){image, tn_nest_over(kernel, channels, -1)};
  plan->other = (tn_gemm_side){other, tn_nest_over(kernel, outputs, -1)};
  plan->squares_down = tn_ceil_div(kernel->axes[plan->positions[0]].size, plan->results);
  plan->squares_across = tn_ceil_div(kernel->axes[plan->positions[1]].size, plan->results);
  plan->n_strips = plan->images.size * plan->squares_down;
  return true;
}

/* The most rows whose tiles cover `size` with little to spare. Few kinds of tile make for short compiles. */
static int choose_tile_rows(int64_t size, int most) {
  int best = most;
  for (int rows = most - 2; rows >= 4; rows -= 2)
    if (tn_round_up(size, rows) * 21 < tn_round_up(size, best) * 20) best = rows;
  return best;
}

static void choose_blocks(const tn_cpu *cpu, tn_winograd *plan) {
  tn_gemm_side *image = &plan->image, *other = &plan->other;
  plan->lanes = cpu->vector_bytes / 4;
  plan->tile_vectors = (int)tn_even_block(tn_ceil_div(other->nest.size, plan->lanes), cpu->vector_registers / 8, 1);
  other->panel = (int64_t)plan->tile_vectors * plan->lanes;
  int most_rows = tn_most_tile_rows(cpu, plan->tile_vectors);
  int64_t panels = tn_ceil_div(other->nest.size, other->panel);
  int64_t squares = plan->sums_positions ? SUMMED_CHUNK_SQUARES : CHUNK_SQUARES;
  plan->chunk = tn_even_block(plan->n_strips, squares / plan->squares_across, 1);
  int64_t chunks = tn_ceil_div(plan->n_strips, plan->chunk);
  if (plan->sums_positions) {
    image->block = image->panel = tn_even_block(image->nest.size, CHANNEL_BLOCK, plan->lanes);
    other->block = other->panel;
    int64_t tasks = panels * tn_ceil_div(image->nest.size, image->block);
    plan->n_splits = cpu->threads == 1 ? 1 : TN_MIN(tn_ceil_div(2 * (int64_t)cpu->threads, tasks), chunks);
    plan->tile_rows = choose_tile_rows(TN_MIN(image->block, image->nest.size), most_rows);
  } else {
    image->block = image->panel = tn_round_up(image->nest.size, plan->lanes);
    int64_t shares = chunks >= 4 * (int64_t)cpu->threads || chunks % cpu->threads == 0 ? 1 : cpu->threads;
    other->block = tn_ceil_div(panels, shares) * other->panel;
    plan->tile_rows = choose_tile_rows(plan->chunk * plan->squares_across, most_rows);
  }
}

static double plan_image(tn_writer *w, const tin_kernel *kernel, tn_winograd *plan) {
  tin_kernel *widened = NEW(tin_kernel, 1);
  *widened = *kernel;
  for (int i = 0; i < 2; i++) widened->axes[plan->positions[i]].size += plan->window - 1;
  plan->pixels = nest_of(widened, plan->positions, 2);
  plan->pixels.loops[0].block = TN_SQUARE;
  plan->widened = widened;
  return tn_plan_packing(w, widened, &plan->image, &plan->pixels, TIN_FLOAT32);
}

static double plan_other(tn_writer *w, const tin_kernel *kernel, tn_winograd *plan) {
  if (plan->sums_positions) {
    plan->other_axes = nest_of(kernel, plan->positions, 2);
    plan->other_axes.loops[0].block = plan->results;
  } else {
    plan->other_axes = nest_of(kernel, (int[]){plan->image.nest.loops[0].axis, plan->taps[0], plan->taps[1]}, 3);
    plan->other_axes.loops[0].block = tn_even_block(plan->image.nest.size, WEIGHT_CHANNELS, plan->lanes);
  }
  return tn_plan_packing(w, kernel, &plan->other, &plan->other_axes, TIN_FLOAT32);
}

/* Weights that are transformed once go out to memory and come back for each chunk. Streamed ones are transformed again
 * for each. Returns the cost of the cheaper way for a vector of weights, given that of one transform. */
static double plan_weights(const tn_cpu *cpu, tn_winograd *plan, double transform) {
  double chunks = (double)tn_ceil_div(plan->n_strips, plan->chunk);
  bool is_far = TN_POINTS * plan->image.nest.size * plan->other.nest.size * 4 > cpu->cache_bytes;
  double once = transform + TN_POINTS * (is_far ? 12 + 3 * chunks : 6);
  plan->streams_weights = transform * chunks < once;
  return TN_MIN(transform * chunks, once);
}

static void price(tn_writer *w, const tin_kernel *kernel, tn_winograd *plan) {
  const tn_gemm_side *image = &plan->image, *other = &plan->other;
  double squares = (double)(plan->n_strips * plan->squares_across), channels = (double)image->nest.size;
  double outputs = (double)tn_round_up(other->nest.size, other->panel), pairs = channels * outputs / plan->lanes;
  double image_pass = squares * channels *
                      (TN_SQUARE * plan->results * plan_image(w, kernel, plan) + (double)TRANSFORM_COST / plan->lanes);
  double packing = plan_other(w, kernel, plan), taps = plan->window * plan->window,
         results = plan->results * plan->results;
  int64_t rows = plan->sums_positions ? image->block : plan->chunk * plan->squares_across;
  double fill = (double)tn_round_up(rows, plan->tile_rows) / (double)rows;
  plan->cost =
      1.2 * fill * TN_POINTS * squares * pairs + image_pass * (double)tn_ceil_div(other->nest.size, other->block);
  if (plan->sums_positions) {
    plan->cost += squares * outputs * (results * packing + (double)TRANSFORM_COST / plan->lanes) *
                  (double)tn_ceil_div(image->nest.size, image->block);
    plan->cost += pairs * (double)plan->n_splits * (TRANSFORM_COST + 20 * taps);
  } else {
    plan->cost += pairs * plan_weights(w->cpu, plan, taps * plan->lanes * packing + TRANSFORM_COST);
    plan->cost += squares * outputs / plan->lanes * (TRANSFORM_COST + 6 * results);
  }
}

tn_winograd tn_plan_winograd(tn_writer *w, const tin_kernel *kernel) {
  bool applies = tn_option(TN_OPTION_WINO) && kernel->exprs[kernel->contraction.sum].dtype == TIN_FLOAT32 &&
                 !kernel->contraction.batch;
  for (int axis = 0; axis < kernel->n_axes; axis++)
    applies &= kernel->axes[axis].extent < 0 && kernel->axes[axis].size > 0;
  for (int choice = 0; applies && choice < 4; choice++) {
    tn_winograd plan = {.sums_positions = choice & 2};
    if (!recognize(w, kernel, choice & 1, &plan)) continue;
    choose_blocks(w->cpu, &plan);
    price(w, kernel, &plan);
    return plan;
  }
  return (tn_winograd){.cost = INFINITY};
}

/* Writes a contraction by Winograd's method. Each strip of an operand is packed as (row, column, channel), and its
 * squares are taken to the 36 points. There a chunk of strips makes 36 matrix products, which are taken back. */
#include "codegen/vector/winograd.h"

/* An array of values at the points, laid out as (point, square, channel). */
typedef struct point_array {
  tn_formula *start;
  int64_t channels, stride;
} point_array;

/* The stride is kept off the multiples of a page, at which the points would share a cache set. */
static int64_t point_stride(int64_t squares, int64_t channels) { return tn_round_up(squares * channels, 32) + 16; }

static point_array declare_points(tn_writer *w, const char *name, int64_t squares, int64_t channels) {
  int64_t stride = point_stride(squares, channels);
  return (point_array){tn_take_local(w, name, F32, TN_POINTS * stride * 4), channels, stride};
}

/* Where the squares of a transform lie, in elements. */
typedef struct square_array {
  tn_formula *start;
  int side;
  int64_t down, across, next;
} square_array;

/* Calls to_points or from_points on `count` squares, which in `points` are those from `first` on. */
static void transform(tn_writer *w, const tn_winograd *plan, const char *helper, point_array points, tn_formula *first,
                      square_array squares, tn_formula *count) {
  DO("$<$, $>($, $, $, $, $, $, $, $)", helper, squares.side, ((tn_type){TIN_FLOAT32, plan->lanes}),
     F("$ + $ * $", points.start, first, points.channels), points.stride, squares.start, squares.down, squares.across,
     squares.next, count, points.channels);
}

/* Windows of weights laid out as (channel, tap, tap, output), walked backward along the taps that are flipped. */
static square_array window_squares(tn_writer *w, const tn_winograd *plan, tn_formula *start, int64_t outputs) {
  int64_t down = plan->window * outputs;
  int64_t offset = (plan->window - 1) * (plan->flipped[0] * down + plan->flipped[1] * outputs);
  return (square_array){F("$ + $", start, offset), plan->window, plan->flipped[0] ? -down : down,
                        plan->flipped[1] ? -outputs : outputs, plan->window * down};
}

/* The squares of `side` along a strip that has rows of `width` pixels. */
static square_array strip_squares(const tn_winograd *plan, tn_formula *start, int side, int64_t width,
                                  int64_t channels) {
  return (square_array){start, side, width * channels, channels, plan->results * channels};
}

typedef struct strip {
  tn_simd at;
  tn_formula *top, *square; /* its first row in the image, and its first square in the chunk */
} strip;

static strip open_strips(tn_writer *w, const tn_winograd *plan, const tn_simd *task, tn_interval chunk) {
  OPEN_FOR(number, I64, chunk.start, chunk.end, 1);
  LET(square, I64, "($ - $) * $", number, chunk.start, plan->squares_across);
  LET(top, I32, "(u64)$ % $ * $", number, plan->squares_down, plan->results);
  strip s = {tn_simd_copy(w, task), top, square};
  tn_simd_locate(w, &s.at, &plan->images, tn_constant(w, "image", I64, F("(u64)$ / $", number, plan->squares_down)));
  return s;
}

/* The strips of a chunk. Declares the count of their `squares`. */
static tn_interval find_chunk(tn_writer *w, const tn_winograd *plan, tn_formula *number, tn_formula **squares) {
  tn_interval chunk =
      tn_declare_interval(w, "strip", F("$ * $", number, plan->chunk), plan->chunk, tn_number(w, plan->n_strips));
  *squares = tn_constant(w, "squares", I64, F("($ - $) * $", chunk.end, chunk.start, plan->squares_across));
  return chunk;
}

static tn_interval find_channels(tn_writer *w, const char *name, const tn_gemm_side *side, tn_formula *block) {
  return tn_declare_interval(w, name, F("$ * $", block, side->block), side->block, tn_number(w, side->nest.size));
}

/* Room for one strip of squares of `side`, which is packed with zeros wherever the operand has ended. */
static square_array declare_stage(tn_writer *w, const tn_winograd *plan, const char *name, int side, int64_t channels) {
  int64_t width = (plan->squares_across - 1) * plan->results + side, bytes = side * width * channels * 4;
  square_array stage = strip_squares(plan, tn_take_local(w, name, F32, bytes), side, width, channels);
  DO("memset($, 0, $)", stage.start, bytes);
  return stage;
}

/* Packs some `channels` of a strip, and takes its squares to the points. */
static void take_strip(tn_writer *w, const tn_winograd *plan, const strip *s, const tn_gemm_side *side,
                       const tn_nest *pixels, square_array stage, point_array points, tn_interval channels) {
  const tin_axis *axes = s->at.first.kernel->axes;
  int down = plan->positions[0], across = plan->positions[1];
  LET(bottom, I32, "min($ + $, $)", s->top, stage.side, axes[down].size);
  tn_depth_block depth = {TIN_FLOAT32, *pixels};
  depth.box.along[down] = (tn_interval){s->top, bottom};
  depth.box.along[across] = (tn_interval){F("0"), tn_number(w, axes[across].size)};
  depth.strides[down] = tn_number(w, stage.down / stage.across);
  depth.strides[across] = F("1");
  tn_pack(w, &s->at, side, &depth, stage.start, channels);
  if ((axes[down].size - stage.side) % plan->results != 0)
    FOR (row, I64, F("$ - $", bottom, s->top), stage.side, 1) {
      DO("memset($ + $ * $, 0, $)", stage.start, row, stage.down, stage.down * 4);
    }
  transform(w, plan, "to_points", points, s->square, stage, tn_number(w, plan->squares_across));
}

static void take_image_strip(tn_writer *w, const tn_winograd *plan, const strip *s, square_array stage,
                             point_array points, tn_interval channels) {
  strip widened = {tn_simd_within(w, &s->at, plan->widened), s->top, s->square};
  for (int i = 0; i < 2; i++)
    tn_move(&widened.at.first, plan->taps[i], tn_number(w, plan->flipped[i] ? plan->window - 1 : 0));
  take_strip(w, plan, &widened, &plan->image, &plan->pixels, stage, points, channels);
}

/* At each point, `sums` (rows, panel) becomes or, if `adds`, gains `left` (rows, depth) times `right` (depth, panel).
 */
typedef struct point_product {
  point_array sums, left, right;
  tn_formula *rows, *depth, *adds;
  bool transposes_left;
  const tn_prefetch_queue *queue; /* or NULL */
} point_product;

static void multiply_points(tn_writer *w, const tn_winograd *plan, point_product p) {
  const tn_matrix_instruction *instruction = tn_choose_instruction(w->cpu, TIN_FLOAT32, 1, 1);
  int rows = plan->tile_rows;
  FOR (point, I64, 0, TN_POINTS, 1) {
    OPEN_FOR(m, I64, 0, p.rows, rows);
    tn_formula *segment = tn_declare_array(w, "segment", tn_pointer_to_const(F32), rows + 1, NULL);
    FOR (row, I32, 0, rows, 1) {
      DO("$[$] = $ + $ * $ + min($ + $, $ - 1) * $", segment, row, p.left.start, point, p.left.stride, m, row, p.rows,
         p.transposes_left ? 1 : p.left.channels);
    }
    DO("$[$] = $ + $ * $", segment, rows, p.right.start, point, p.right.stride);
    tn_formula *tile = F("$ + $ * $ + $ * $", p.sums.start, point, p.sums.stride, m, p.sums.channels);
    tn_call_microkernel(w, instruction, rows, plan->tile_vectors, (tn_type){TIN_FLOAT32, plan->lanes},
                        SERIES(segment, F("$ + $", segment, rows + 1), p.depth, p.transposes_left ? p.left.channels : 1,
                               0, tile, p.sums.channels, p.adds),
                        p.queue);
  }
}

/* The transformed weights, for the panel of outputs that starts at `n`. */
static point_array weights_at(tn_writer *w, const tn_winograd *plan, tn_formula *all, tn_formula *n) {
  int64_t stride = point_stride(plan->image.nest.size, plan->other.panel);
  return (point_array){F("$ + (u64)$ / $ * $", all, n, plan->other.panel, TN_POINTS * stride), plan->other.panel,
                       stride};
}

static const tn_loop *weight_channels(const tn_winograd *plan) { return &plan->other_axes.loops[0]; }

static tn_formula *declare_windows(tn_writer *w, const tn_winograd *plan) {
  int64_t bytes = weight_channels(plan)->block * plan->window * plan->window * plan->other.panel * 4;
  tn_formula *windows = tn_take_local(w, "windows", F32, bytes);
  if (plan->other.nest.size % plan->other.panel != 0) DO("memset($, 0, $)", windows, bytes);
  return windows;
}

/* Takes the weights of a `block` of channels and some `outputs` to the points: to the channels' own rows, or if they
 * are streamed to the first ones. Returns the channels. */
static tn_interval take_weights(tn_writer *w, const tn_winograd *plan, tn_simd *task, tn_formula *block,
                                tn_interval outputs, tn_formula *windows, point_array points) {
  tn_depth_block depth = {TIN_FLOAT32, plan->other_axes, tn_find_block(w, task, &plan->other_axes, block)};
  tn_interval channels = depth.box.along[weight_channels(plan)->axis];
  depth.strides[weight_channels(plan)->axis] = tn_number(w, plan->window * plan->window);
  depth.strides[plan->taps[0]] = tn_number(w, plan->window);
  depth.strides[plan->taps[1]] = F("1");
  tn_pack(w, task, &plan->other, &depth, windows, outputs);
  transform(w, plan, "to_points", points, plan->streams_weights ? F("0") : channels.start,
            window_squares(w, plan, windows, plan->other.panel), F("$ - $", channels.end, channels.start));
  return channels;
}

static tn_formula *write_weights_phase(tn_writer *w, const tin_kernel *kernel, const tn_winograd *plan) {
  int64_t panel = plan->other.panel, panels = tn_ceil_div(plan->other.nest.size, panel);
  int64_t blocks = tn_count_blocks(kernel, &plan->other_axes);
  tn_formula *all = tn_take_shared(w, F32, panels * TN_POINTS * point_stride(plan->image.nest.size, panel));
  tn_simd task = tn_open_phase(w, kernel, panels * blocks);
  tn_formula *windows = declare_windows(w, plan), *first = F("(u64)$ / $ * $", w->phase->task, blocks, panel);
  tn_interval outputs = tn_declare_interval(w, "output", first, panel, tn_number(w, plan->other.nest.size));
  take_weights(w, plan, &task, w->phase->task, outputs, windows, weights_at(w, plan, all, outputs.start));
  return all;
}

/* Multiplies the image by a `panel` of the task's outputs, which stop at `end`, a block of channels at a time. Each
 * block's weights are taken to the points just before, and the next block's are prefetched meanwhile. */
static void multiply_streamed(tn_writer *w, const tn_winograd *plan, tn_simd *task, point_product product,
                              tn_formula *windows, tn_prefetch_queue *queue, tn_interval panel, tn_formula *end) {
  int64_t blocks = tn_count_blocks(task->first.kernel, &plan->other_axes);
  int64_t tiles = TN_POINTS * tn_ceil_div(plan->chunk * plan->squares_across, plan->tile_rows);
  FOR (block, I64, 0, blocks, 1) {
    tn_interval channels = take_weights(w, plan, task, block, panel, windows, product.right);
    tn_depth_block next = {TIN_FLOAT32, plan->other_axes, tn_find_block(w, task, &plan->other_axes, F("$ + 1", block))};
    LET(first_next, I64, "$ + 1 < $ ? $ : $", block, blocks, panel.start, panel.end);
    tn_empty_queue(w, queue);
    tn_queue_block(w, queue, task, &plan->other, &next,
                   tn_declare_interval(w, "next", first_next, plan->other.panel, end));
    tn_start_prefetching(w, queue, tiles * weight_channels(plan)->block);
    product.left.start = F("$ + $", product.left.start, channels.start);
    product.depth = F("$ - $", channels.end, channels.start);
    product.adds = F("$ > 0", block);
    product.queue = queue;
    multiply_points(w, plan, product);
  }
}

/* Runs the epilogue on the `results` of one strip, for a panel of `outputs`. */
static void store_strip(tn_writer *w, const tn_winograd *plan, const strip *s, tn_formula *results,
                        tn_interval outputs) {
  const tin_kernel *kernel = s->at.first.kernel;
  const bool *reached = tn_reach_epilogue(w, kernel);
  int down = plan->positions[0], across = plan->positions[1], output_axis = plan->other.nest.loops[0].axis;
  tn_vector_choice by_outputs = tn_price(w->cpu, kernel, reached, tn_kept_axes(kernel), output_axis);
  tn_vector_choice by_pixels = tn_price(w->cpu, kernel, reached, tn_kept_axes(kernel), across);
  bool transposes = 2 * by_pixels.cost < by_outputs.cost;
  int lanes = transposes ? by_pixels.lanes : by_outputs.lanes;
  tn_simd at = tn_simd_along(w, &s->at, transposes ? across : output_axis, lanes);
  tn_type type = tn_simd_type(&at, TIN_FLOAT32);

  tn_formula *first =
      transposes ? tn_open_for(w, "first", I32, outputs.start, outputs.end, tn_number(w, lanes)) : outputs.start;
  OPEN_FOR(y, I32, s->top, F("min($ + $, $)", s->top, plan->results, kernel->axes[down].size), 1);
  OPEN_FOR(x, I32, 0, kernel->axes[across].size, transposes ? lanes : 1);
  tn_simd_move(w, &at, down, y);
  tn_simd_move(w, &at, across, x);
  LET(pixel, tn_pointer_to_const(F32), "$ + (($ - $) * $ + $) * $ - $", results, y, s->top,
      plan->squares_across * plan->results, x, plan->other.panel, outputs.start);
  tn_formula *square =
      transposes ? tn_simd_load_transposed(w, type, F("$ + $", pixel, first), plan->other.panel) : NULL;
  OPEN_FOR(output, I32, first, transposes ? F("min($ + $, $)", first, lanes, outputs.end) : outputs.end,
           transposes ? 1 : lanes);
  tn_simd_move(w, &at, output_axis, output);
  LET(sum, type, "$", transposes ? F("$[$ - $]", square, output, first) : F("load<$>($ + $)", type, pixel, output));
  tn_simd_set(&at, kernel->contraction.sum, sum);
  tn_simd_store(w, &at, tn_stores_of(kernel));
}

/* A task is a chunk of strips and a block of outputs. */
static void write_convolution(tn_writer *w, const tin_kernel *kernel, const tn_winograd *plan) {
  tn_formula *all_weights = plan->streams_weights ? NULL : write_weights_phase(w, kernel, plan), *windows = NULL;
  int64_t chunks = tn_ceil_div(plan->n_strips, plan->chunk), squares = plan->chunk * plan->squares_across;
  int64_t panel = plan->other.panel, width = plan->squares_across * plan->results;
  tn_simd task = tn_open_phase(w, kernel, chunks * tn_ceil_div(plan->other.nest.size, plan->other.block));
  NOTE("Winograd convolution, weights %s", plan->streams_weights ? "streamed" : "transformed first");
  square_array pixels = declare_stage(w, plan, "pixels", TN_SQUARE, plan->image.panel);
  point_product product = {.left = declare_points(w, "image", squares, plan->image.panel), .adds = F("0")};
  product.sums = declare_points(w, "sums", tn_round_up(squares, plan->tile_rows), panel);
  tn_formula *results = tn_take_local(w, "results", F32, (plan->results * width + plan->lanes) * panel * 4);
  tn_prefetch_queue queue;
  if (plan->streams_weights) {
    product.right = declare_points(w, "weights", weight_channels(plan)->block, panel);
    windows = declare_windows(w, plan);
    queue = tn_declare_queue(w);
  }
  LET(number, I64, "(u64)$ % $", w->phase->task, chunks);
  tn_interval chunk = find_chunk(w, plan, number, &product.rows),
              channels = find_channels(w, "channel", &plan->image, F("0"));
  tn_interval outputs = find_channels(w, "output", &plan->other, F("$ / $", w->phase->task, chunks));
  SCOPE {
    strip s = open_strips(w, plan, &task, chunk);
    take_image_strip(w, plan, &s, pixels, product.left, channels);
  }

  OPEN_FOR(n, I64, outputs.start, outputs.end, panel);
  tn_interval in_panel = tn_declare_interval(w, "n", n, panel, outputs.end);
  if (plan->streams_weights) {
    multiply_streamed(w, plan, &task, product, windows, &queue, in_panel, outputs.end);
  } else {
    product.right = weights_at(w, plan, all_weights, n);
    product.depth = channels.end;
    multiply_points(w, plan, product);
  }
  strip s = open_strips(w, plan, &task, chunk);
  transform(w, plan, "from_points", product.sums, s.square, strip_squares(plan, results, plan->results, width, panel),
            tn_number(w, plan->squares_across));
  store_strip(w, plan, &s, results, in_panel);
}

/* A task is a block of channels, a panel of outputs and a share of the strips. The windows that it leaves for the
 * epilogue are laid out as (split, channel, tap, tap, output). */
static void write_gradient(tn_writer *w, const tin_kernel *kernel, const tn_winograd *plan) {
  int64_t panel = plan->other.panel, panels = tn_ceil_div(plan->other.nest.size, panel);
  int64_t blocks = tn_ceil_div(plan->image.nest.size, plan->image.block),
          chunks = tn_ceil_div(plan->n_strips, plan->chunk);
  int64_t squares = plan->chunk * plan->squares_across, row = panels * panel + plan->lanes;
  tn_partials partials = {1, {kernel->contraction.sum}, .n_splits = plan->n_splits};
  tn_nest window = plan->image.nest;
  for (int i = 0; i < 2; i++) tn_add_loop(kernel, &window, plan->taps[i]);
  tn_lay_out(kernel, &partials, &plan->other.nest, 1);
  partials.split_stride = tn_lay_out(kernel, &partials, &window, row);
  partials.arrays[0] = tn_take_shared(w, F32, plan->n_splits * partials.split_stride);

  tn_simd task = tn_open_phase(w, kernel, plan->n_splits * blocks * panels);
  NOTE("Winograd gradient of the weights");
  square_array pixels = declare_stage(w, plan, "pixels", TN_SQUARE, plan->image.panel);
  square_array others = declare_stage(w, plan, "others", plan->results, panel);
  point_product product = {.left = declare_points(w, "image", squares, plan->image.panel), .transposes_left = true};
  product.right = declare_points(w, "other", squares, panel);
  product.sums = declare_points(w, "sums", tn_round_up(plan->image.block, plan->tile_rows) + plan->tile_rows, panel);
  tn_interval outputs = find_channels(w, "output", &plan->other, F("$ % $", w->phase->task, panels));
  tn_interval channels = find_channels(w, "channel", &plan->image, F("$ / $ % $", w->phase->task, panels, blocks));
  product.rows = F("$ - $", channels.end, channels.start);
  LET(split, I64, "$ / $", w->phase->task, blocks * panels);
  LET(first_chunk, I64, "$ * $ / $", split, chunks, plan->n_splits);
  FOR (number, I64, first_chunk, F("($ + 1) * $ / $", split, chunks, plan->n_splits), 1) {
    tn_interval chunk = find_chunk(w, plan, number, &product.depth);
    SCOPE {
      strip s = open_strips(w, plan, &task, chunk);
      take_image_strip(w, plan, &s, pixels, product.left, channels);
      take_strip(w, plan, &s, &plan->other, &plan->other_axes, others, product.right, outputs);
    }
    product.adds = F("$ > $", number, first_chunk);
    multiply_points(w, plan, product);
  }
  tn_formula *start = F("$ + $ * $ + $ * $ + $", partials.arrays[0], split, partials.split_stride, channels.start,
                        partials.strides[window.loops[0].axis], outputs.start);
  transform(w, plan, "from_points", product.sums, F("0"), window_squares(w, plan, start, row), product.rows);
  tn_write_finish(w, kernel, &partials);
}

void tn_write_winograd(tn_writer *w, const tin_kernel *kernel, const tn_winograd *plan) {
  (plan->sums_positions ? write_gradient : write_convolution)(w, kernel, plan);
}

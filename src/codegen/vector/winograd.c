/* Writes a contraction by Winograd's method. Each strip of an operand is packed as (row, column, channel), and its
 * squares are taken to the 36 points. There a chunk of strips makes 36 matrix products, which are taken back. */
#include "codegen/vector/winograd.h"

#include <inttypes.h>

#include "codegen/vector/fetch.h"

/* An array of values at the points, laid out as (point, square, channel). */
typedef struct point_array {
  const char *name;
  int64_t channels, stride;
} point_array;

/* The stride is kept off the multiples of a page, at which the points would share a cache set. */
static int64_t point_stride(int64_t squares, int64_t channels) { return tn_round_up(squares * channels, 32) + 16; }

static point_array declare_points(tn_writer *writer, const char *name, int64_t squares, int64_t channels) {
  int64_t stride = point_stride(squares, channels);
  return (point_array){tn_local_array(writer, "f32", name, TN_POINTS * stride * 4), channels, stride};
}

/* Where the squares of a transform lie, in elements. */
typedef struct square_array {
  const char *start;
  int64_t down, across, next;
} square_array;

static void transform(tn_writer *writer, const tn_winograd *plan, const char *direction, int side,
                      const point_array *points, const char *first, square_array squares, const char *count) {
  tn_line(writer->printer,
          "%s_points_%d_f32x%d(%s + %s * %" PRId64 ", %" PRId64 ", %s, %" PRId64 ", %" PRId64 ", %" PRId64
          ", %s, %" PRId64 ");",
          direction, side, plan->lanes, points->name, first, points->channels, points->stride, squares.start,
          squares.down, squares.across, squares.next, count, points->channels);
}

/* Windows of weights laid out as (channel, tap, tap, output), walked backward along the taps that are flipped. */
static square_array window_squares(tn_printer *printer, const tn_winograd *plan, const char *start, int64_t outputs) {
  int64_t last = plan->window - 1, down = plan->window * outputs,
          offset = last * (plan->flipped[0] * down + plan->flipped[1] * outputs);
  return (square_array){tn_format(printer, "%s + %" PRId64, start, offset), plan->flipped[0] ? -down : down,
                        plan->flipped[1] ? -outputs : outputs, plan->window * down};
}

/* Opens the loop over the strips of the chunk numbered `chunk`. `top` is a strip's first row, and `square` its first.
 */
static tn_point open_strips(const tn_point *task, const tn_winograd *plan) {
  tn_printer *printer = task->printer;
  tn_point point = tn_point_copy(task);
  tn_line(printer, "for (i64 strip = first_strip, square = 0; strip < end_strip; strip++, square += %" PRId64 ") {",
          plan->squares_across);
  tn_line(printer, "const i32 top = (u64)strip %% %" PRId64 " * %d;", plan->squares_down, plan->results);
  tn_move_to_place(&point, &plan->images, tn_let(printer, "i64", "(u64)strip / %" PRId64, plan->squares_down));
  return point;
}

static void print_chunk(tn_printer *printer, const tn_winograd *plan) {
  tn_line(printer,
          "const i64 first_strip = chunk * %" PRId64 ", end_strip = least(first_strip + %" PRId64 ", %" PRId64 ");",
          plan->chunk, plan->chunk, plan->n_strips);
  tn_line(printer, "const i64 squares = (end_strip - first_strip) * %" PRId64 ";", plan->squares_across);
}

static void print_channels(tn_printer *printer, char name, const tn_side *side, const char *block) {
  tn_line(printer, "const i64 %c0 = %s * %" PRId64 ", %c1 = least(%c0 + %" PRId64 ", %" PRId64 ");", name, block,
          side->block, name, name, side->block, side->size);
}

/* Strips of `side` rows, packed with zeros wherever the operand has ended. */
typedef struct stage {
  const char *name;
  int side;
  int64_t width, bytes;
} stage;

static stage declare_stage(tn_writer *writer, const tn_winograd *plan, const char *name, int side, int64_t channels) {
  stage array = {name, side, (plan->squares_across - 1) * plan->results + side};
  array.bytes = side * array.width * channels * 4;
  tn_local_array(writer, "f32", name, array.bytes);
  tn_line(writer->printer, "__builtin_memset(%s, 0, %" PRId64 ");", name, array.bytes);
  return array;
}

/* Packs the channels from `first` to `end` of the current strip, and takes its squares to the points. */
static void take_strip(tn_writer *writer, const tn_winograd *plan, const tn_point *strip, const tn_side *side,
                       const tn_nest *pixels, const stage *array, const point_array *points, const char *first,
                       const char *end) {
  tn_printer *printer = writer->printer;
  int down = plan->positions[0], across = plan->positions[1];
  int64_t height = printer->kernel->axes[down].size, row = array->width * side->panel;
  tn_depth_block depth = {TIN_FLOAT32, *pixels};
  depth.box.start[down] = "top";
  depth.box.end[down] = tn_let(printer, "i32", "least(top + %d, %" PRId64 ")", array->side, height);
  depth.box.start[across] = "0";
  depth.box.end[across] = tn_format(printer, "%" PRId64, printer->kernel->axes[across].size);
  depth.pitches[down] = tn_format(printer, "%" PRId64, array->width);
  depth.pitches[across] = "1";
  tn_pack(writer, strip, side, &depth, array->name, first, end);
  if ((height - array->side) % plan->results != 0)
    tn_line(printer,
            "for (i64 row = %s - top; row < %d; row++) __builtin_memset(%s + row * %" PRId64 ", 0, %" PRId64 ");",
            depth.box.end[down], array->side, array->name, row, row * 4);
  transform(writer, plan, "to", array->side, points, "square",
            (square_array){array->name, row, side->panel, plan->results * side->panel},
            tn_format(printer, "%" PRId64, plan->squares_across));
}

static void take_image_strip(tn_writer *writer, const tn_winograd *plan, const tn_point *strip, const stage *array,
                             const point_array *points) {
  const tin_kernel *kernel = writer->printer->kernel;
  tn_point point = tn_point_copy(strip);
  for (int i = 0; i < 2; i++)
    tn_point_move(&point, plan->taps[i], tn_format(writer->printer, "%d", plan->flipped[i] ? plan->window - 1 : 0));
  writer->printer->kernel = plan->widened;
  take_strip(writer, plan, &point, &plan->image, &plan->pixels, array, points, "c0", "c1");
  writer->printer->kernel = kernel;
}

/* At each point, `sums` (rows, panel) becomes or, if `adds`, gains `left` (rows, depth) times `right` (depth, panel).
 */
typedef struct point_product {
  const point_array *sums, *left, *right;
  bool turns_left;
  const char *rows, *depth, *adds;
  const char *fetching; /* the tile's last three arguments, or NULL */
} point_product;

static void multiply_points(tn_writer *writer, const tn_winograd *plan, point_product product) {
  tn_printer *printer = writer->printer;
  const point_array *sums = product.sums, *left = product.left, *right = product.right;
  int rows = plan->tile_rows, outside = printer->depth;
  tn_line(printer, "for (i64 point = 0; point < %d; point++) {", TN_POINTS);
  tn_line(printer, "for (i64 m = 0; m < %s; m += %d) {", product.rows, rows);
  tn_line(printer, "const f32 *run[%d];", rows + 1);
  tn_line(printer,
          "for (i32 row = 0; row < %d; row++) run[row] = %s + point * %" PRId64 " + least(m + row, %s - 1) * %" PRId64
          ";",
          rows, left->name, left->stride, product.rows, product.turns_left ? 1 : left->channels);
  tn_line(printer, "run[%d] = %s + point * %" PRId64 ";", rows, right->name, right->stride);
  tn_line(printer,
          "%smultiply_%d_%d_0_f32x%d(run, run + %d, %s, %" PRId64 ", 0, %s + point * %" PRId64 " + m * %" PRId64
          ", %" PRId64 ", %s, %s);",
          product.fetching ? "ahead = " : "", rows, plan->tile_vectors, plan->lanes, rows + 1, product.depth,
          product.turns_left ? left->channels : 1, sums->name, sums->stride, sums->channels, sums->channels,
          product.adds, product.fetching ? product.fetching : "0, 0, 0");
  tn_close_to(writer, outside);
}

/* The weights at the points, for the panel of outputs that starts at `n`. */
static point_array weights_at(tn_printer *printer, const tn_winograd *plan, size_t place) {
  int64_t stride = point_stride(plan->image.size, plan->other.panel);
  return (point_array){tn_format(printer, "((f32 *)(shared + %zu) + (u64)n / %" PRId64 " * %" PRId64 ")", place,
                                 plan->other.panel, TN_POINTS * stride),
                       plan->other.panel, stride};
}

static int64_t weight_channels(const tn_winograd *plan) { return plan->other_axes.loops[0].block; }

static void declare_windows(tn_writer *writer, const tn_winograd *plan) {
  int64_t bytes = weight_channels(plan) * plan->window * plan->window * plan->other.panel * 4;
  tn_local_array(writer, "f32", "windows", bytes);
  if (plan->other.size % plan->other.panel != 0)
    tn_line(writer->printer, "__builtin_memset(windows, 0, %" PRId64 ");", bytes);
}

/* Takes the weights of the channels in `box` and of the outputs from `n` to `n1` to the points, from row `first` on. */
static void take_weights(tn_writer *writer, const tn_winograd *plan, const tn_point *task, const tn_box *box,
                         const point_array *points, const char *first) {
  tn_printer *printer = writer->printer;
  int channel = plan->other_axes.loops[0].axis;
  tn_depth_block depth = {TIN_FLOAT32, plan->other_axes, *box};
  depth.pitches[channel] = tn_format(printer, "%d", plan->window * plan->window);
  depth.pitches[plan->taps[0]] = tn_format(printer, "%d", plan->window);
  depth.pitches[plan->taps[1]] = "1";
  tn_pack(writer, task, &plan->other, &depth, "windows", "n", "n1");
  transform(writer, plan, "to", plan->window, points, first,
            window_squares(printer, plan, "windows", plan->other.panel),
            tn_format(printer, "%s - %s", box->end[channel], box->start[channel]));
}

static size_t write_weights_phase(tn_writer *writer, const tn_winograd *plan) {
  tn_printer *printer = writer->printer;
  const tn_side *weights = &plan->other;
  int64_t panels = tn_ceil_div(weights->size, weights->panel),
          blocks = tn_count_blocks(printer->kernel, &plan->other_axes);
  size_t place = tn_take_shared(writer, panels * TN_POINTS * point_stride(plan->image.size, weights->panel) * 4);

  tn_point task = tn_open_phase(writer, panels * blocks);
  declare_windows(writer, plan);
  tn_line(printer, "const i64 n = (u64)task / %" PRId64 " * %" PRId64 ", n1 = least(n + %" PRId64 ", %" PRId64 ");",
          blocks, weights->panel, weights->panel, weights->size);
  tn_box box = tn_find_block(&task, &plan->other_axes, "task");
  point_array points = weights_at(printer, plan, place);
  take_weights(writer, plan, &task, &box, &points, box.start[plan->other_axes.loops[0].axis]);
  tn_close_to(writer, 0);
  return place;
}

/* Multiplies the image by the panel of outputs from `n` to `n1`, a block of channels at a time. Each block's weights
 * are taken to the points just before, and the next block's are fetched meanwhile. */
static void multiply_streamed(tn_writer *writer, const tn_winograd *plan, tn_point *task, const point_array *sums,
                              const point_array *image, const point_array *weights) {
  tn_printer *printer = writer->printer;
  const tn_side *other = &plan->other;
  int channel = plan->other_axes.loops[0].axis;
  int64_t blocks = tn_count_blocks(printer->kernel, &plan->other_axes);
  tn_line(printer, "for (i64 block = 0; block < %" PRId64 "; block++) {", blocks);
  tn_box box = tn_find_block(task, &plan->other_axes, "block");
  take_weights(writer, plan, task, &box, weights, "0");

  tn_depth_block next = {TIN_FLOAT32, plan->other_axes, tn_find_block(task, &plan->other_axes, "(block + 1)")};
  const char *first = tn_let(printer, "i64", "block + 1 < %" PRId64 " ? n : n1", blocks);
  tn_line(printer, "const void **queued = queue;");
  tn_queue_block(writer, task, other, &next, first,
                 tn_let(printer, "i64", "least(%s + %" PRId64 ", o1)", first, other->panel));
  tn_start_fetching(writer, TN_POINTS * tn_ceil_div(plan->chunk * plan->squares_across, plan->tile_rows) *
                                weight_channels(plan));
  point_array channels = *image;
  channels.name = tn_format(printer, "%s + %s", image->name, box.start[channel]);
  const char *depth = tn_format(printer, "%s - %s", box.end[channel], box.start[channel]);
  multiply_points(writer, plan,
                  (point_product){sums, &channels, weights, false, "squares", depth, "block > 0", TN_FETCHING});
  tn_line(printer, "}");
}

/* Runs the stores on one strip of `results`, for the outputs from `n` to `n1`. */
static void write_stores(tn_writer *writer, const tn_winograd *plan, const tn_point *strip) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  const bool *reached = tn_reach(printer, kernel->stores, kernel->n_stores, false);
  int down = plan->positions[0], across = plan->positions[1], output = plan->other.nest.loops[0].axis;
  tn_vector_choice by_outputs = tn_price(writer, reached, tn_kept_axes(kernel), output);
  tn_vector_choice by_pixels = tn_price(writer, reached, tn_kept_axes(kernel), across);
  bool turns = 2 * by_pixels.cost < by_outputs.cost;
  int lanes = turns ? by_pixels.lanes : by_outputs.lanes;
  int64_t panel = plan->other.panel, width = kernel->axes[across].size;

  tn_point point = tn_point_along(strip, turns ? across : output, lanes);
  const char *type = tn_lanes_type(&point, TIN_FLOAT32);
  if (turns) tn_line(printer, "for (i32 first_output = n; first_output < n1; first_output += %d) {", lanes);
  tn_line(printer, "for (i32 y = top; y < least(top + %d, %" PRId64 "); y++) {", plan->results,
          kernel->axes[down].size);
  tn_line(printer, "for (i32 x = 0; x < %" PRId64 "; x += %d) {", width, turns ? lanes : 1);
  tn_point_move(&point, down, "y");
  tn_point_move(&point, across, "x");
  tn_line(printer, "const f32 *pixel = results + ((y - top) * %" PRId64 " + x) * %" PRId64 " - n;",
          plan->squares_across * plan->results, panel);
  if (turns) {
    tn_line(printer, "%s turned[%d];", type, lanes);
    tn_line(printer, "for (i32 i = 0; i < %d; i++) turned[i] = load_%s(pixel + i * %" PRId64 " + first_output);", lanes,
            type, panel);
    tn_line(printer, "transpose_%s(turned);", type);
    tn_line(printer, "for (i32 output = first_output; output < least(first_output + %d, n1); output++) {", lanes);
  } else {
    tn_line(printer, "for (i32 output = n; output < n1; output += %d) {", lanes);
  }
  tn_point_move(&point, output, "output");
  const char *sum = turns ? "turned[output - first_output]" : tn_format(printer, "load_%s(pixel + output)", type);
  tn_point_name(&point, kernel->contraction.sum, tn_let(printer, type, "%s", sum));
  tn_point_store(&point, kernel->stores, kernel->n_stores);
}

/* A task is a chunk of strips and a block of outputs. */
static void write_convolution(tn_writer *writer, const tn_winograd *plan) {
  tn_printer *printer = writer->printer;
  size_t weights_place = plan->streams_weights ? 0 : write_weights_phase(writer, plan);
  int64_t chunks = tn_ceil_div(plan->n_strips, plan->chunk), squares = plan->chunk * plan->squares_across;
  int64_t panel = plan->other.panel, row = plan->squares_across * plan->results * panel;
  tn_point task = tn_open_phase(writer, chunks * tn_ceil_div(plan->other.size, plan->other.block));
  stage pixels = declare_stage(writer, plan, "pixels", TN_SQUARE, plan->image.panel);
  point_array image = declare_points(writer, "image", squares, plan->image.panel);
  point_array sums = declare_points(writer, "sums", tn_round_up(squares, plan->tile_rows), panel);
  tn_local_array(writer, "f32", "results", (plan->results * row + plan->lanes * panel) * 4);
  point_array weights = weights_at(printer, plan, weights_place);
  if (plan->streams_weights) {
    weights = declare_points(writer, "weights", weight_channels(plan), panel);
    declare_windows(writer, plan);
    tn_declare_queue(writer);
  }
  tn_line(printer, "const i64 chunk = (u64)task %% %" PRId64 ";", chunks);
  print_chunk(printer, plan);
  print_channels(printer, 'c', &plan->image, "0");
  print_channels(printer, 'o', &plan->other, tn_format(printer, "task / %" PRId64, chunks));
  tn_point strip = open_strips(&task, plan);
  take_image_strip(writer, plan, &strip, &pixels, &image);
  tn_line(printer, "}");

  tn_line(printer, "for (i64 n = o0; n < o1; n += %" PRId64 ") {", panel);
  tn_line(printer, "const i64 n1 = least(n + %" PRId64 ", o1);", panel);
  if (plan->streams_weights)
    multiply_streamed(writer, plan, &task, &sums, &image, &weights);
  else
    multiply_points(writer, plan, (point_product){&sums, &image, &weights, false, "squares", "c1", "0"});
  strip = open_strips(&task, plan);
  transform(writer, plan, "from", plan->results, &sums, "square",
            (square_array){"results", row, panel, plan->results * panel},
            tn_format(printer, "%" PRId64, plan->squares_across));
  write_stores(writer, plan, &strip);
  tn_close_to(writer, 0);
}

/* The windows that tasks leave for the stores are laid out as (split, channel, tap, tap, output). */
static tn_partials place_windows(tn_writer *writer, const tn_winograd *plan, int64_t outputs) {
  tn_partials partials = {1, {writer->printer->kernel->contraction.sum}, .n_splits = plan->n_splits};
  partials.strides[plan->other.nest.loops[0].axis] = 1;
  partials.strides[plan->taps[1]] = outputs;
  partials.strides[plan->taps[0]] = plan->window * outputs;
  partials.strides[plan->image.nest.loops[0].axis] = (int64_t)plan->window * plan->window * outputs;
  partials.split_stride = plan->image.size * plan->window * plan->window * outputs;
  partials.places[0] = tn_take_shared(writer, plan->n_splits * partials.split_stride * 4);
  return partials;
}

/* A task is a block of channels, a panel of outputs and a share of the strips. */
static void write_gradient(tn_writer *writer, const tn_winograd *plan) {
  tn_printer *printer = writer->printer;
  int64_t panel = plan->other.panel, panels = tn_ceil_div(plan->other.size, panel),
          squares = plan->chunk * plan->squares_across;
  int64_t blocks = tn_ceil_div(plan->image.size, plan->image.block), chunks = tn_ceil_div(plan->n_strips, plan->chunk);
  int64_t outputs = panels * panel + plan->lanes;
  tn_partials partials = place_windows(writer, plan, outputs);
  tn_point task = tn_open_phase(writer, plan->n_splits * blocks * panels);
  stage pixels = declare_stage(writer, plan, "pixels", TN_SQUARE, plan->image.panel);
  stage others = declare_stage(writer, plan, "others", plan->results, panel);
  point_array image = declare_points(writer, "image", squares, plan->image.panel),
              other = declare_points(writer, "other", squares, panel);
  point_array sums =
      declare_points(writer, "sums", tn_round_up(plan->image.block, plan->tile_rows) + plan->tile_rows, panel);
  print_channels(printer, 'o', &plan->other, tn_format(printer, "task %% %" PRId64, panels));
  print_channels(printer, 'c', &plan->image, tn_format(printer, "task / %" PRId64 " %% %" PRId64, panels, blocks));
  tn_line(printer, "const i64 split = task / %" PRId64 ", first_chunk = split * %" PRId64 " / %" PRId64 ";",
          blocks * panels, chunks, plan->n_splits);
  tn_line(printer, "for (i64 chunk = first_chunk; chunk < (split + 1) * %" PRId64 " / %" PRId64 "; chunk++) {", chunks,
          plan->n_splits);
  print_chunk(printer, plan);
  tn_point strip = open_strips(&task, plan);
  take_image_strip(writer, plan, &strip, &pixels, &image);
  take_strip(writer, plan, &strip, &plan->other, &plan->other_axes, &others, &other, "o0", "o1");
  tn_line(printer, "}");
  multiply_points(writer, plan,
                  (point_product){&sums, &image, &other, true, "c1 - c0", "squares", "chunk > first_chunk"});
  tn_line(printer, "}");
  const char *start =
      tn_format(printer, "(f32 *)(shared + %zu) + split * %" PRId64 " + c0 * %" PRId64 " + o0", partials.places[0],
                partials.split_stride, partials.strides[plan->image.nest.loops[0].axis]);
  transform(writer, plan, "from", plan->window, &sums, "0", window_squares(printer, plan, start, outputs), "c1 - c0");
  tn_close_to(writer, 0);
  tn_write_finish(writer, &partials);
}

void tn_write_winograd(tn_writer *writer, const tn_winograd *plan) {
  if (plan->sums_positions)
    write_gradient(writer, plan);
  else
    write_convolution(writer, plan);
}

/* Writes the loops that list the cache lines to fetch. Each walks memory along the axis in which it is dense. */
#include "codegen/vector/fetch.h"

#include <inttypes.h>

enum { QUEUE_LINES = 4096 };

/* The loads and stores whose lines are queued. */
typedef struct accesses {
  bool *fetched; /* for each expression */
  int count;
} accesses;

void tn_declare_queue(tn_writer *writer) {
  tn_local_array(writer, "const void *", "queue", QUEUE_LINES * sizeof(void *));
}

bool tn_is_large(const tn_writer *writer, int slot) {
  const tin_kernel_buffer *buffer = &writer->printer->kernel->buffers[slot];
  return buffer->size * tin_dtype_size(buffer->dtype) >= writer->cpu->cache_bytes / 4;
}

static bool is_worth_fetching(const tn_writer *writer, const tin_expr *access, int axis) {
  const tin_kernel *kernel = writer->printer->kernel;
  if ((access->op != TIN_OP_LOAD && access->op != TIN_OP_STORE) || !tn_is_large(writer, access->slot)) return false;
  const tin_kernel_buffer *buffer = &kernel->buffers[access->slot];
  tin_affine address = tin_kernel_affine(kernel, access->src[0]);
  return !address.irregular && address.stride[axis] == 1 && !(access->op == TIN_OP_STORE && buffer->read);
}

static accesses find_accesses(tn_writer *writer, const int *roots, int n_roots, int axis) {
  const tin_kernel *kernel = writer->printer->kernel;
  accesses found = {tn_reach(writer->printer, roots, n_roots, false)};
  for (int i = 0; found.fetched && i < kernel->n_exprs; i++)
    found.count += found.fetched[i] = found.fetched[i] && is_worth_fetching(writer, &kernel->exprs[i], axis);
  return found;
}

static void queue_point(tn_point *point, accesses found) {
  tn_printer *printer = point->printer;
  const tin_kernel *kernel = printer->kernel;
  tn_line(printer, "if (queued > queue + %d) break;", QUEUE_LINES - found.count);
  for (int i = 0; i < kernel->n_exprs; i++)
    if (found.fetched[i])
      tn_line(printer, "*queued++ = b%d + %s;", kernel->exprs[i].slot,
              tn_print_value(printer, &point->scalars, kernel->exprs[i].src[0]));
}

static void queue_places(tn_point *point, accesses found, const int *roots, int n_roots, const tn_side *side,
                         const char *first, const char *end) {
  tn_printer *printer = point->printer;
  const tin_kernel *kernel = printer->kernel;
  tn_nest nest = tn_merge_side(point, side, roots, n_roots);
  tn_open_places(point, &nest, first, end, 0);
  queue_point(point, found);
  printer->kernel = kernel;
}

/* For a side that is packed by transposed squares, and so is dense along the depth. */
static void queue_steps(tn_point *point, accesses found, const tn_side *side, const tn_depth_block *depth,
                        const char *first, const char *end) {
  tn_printer *printer = point->printer;
  const tn_nest *turned = &side->turned;
  tn_line(printer, "for (i64 place = %s; place < %s; place++) {", first, end);
  tn_move_to_place(point, &side->nest, "place");
  for (int i = 0; i < turned->count; i++) tn_point_move(point, turned->loops[i].axis, "0");
  tn_open_steps(point, depth, turned, TN_CACHE_LINE / tin_dtype_size(depth->dtype));
  tn_point_move(point, tn_last_axis(turned), "step");
  queue_point(point, found);
}

void tn_queue_block(tn_writer *writer, const tn_point *task, const tn_side *side, const tn_depth_block *depth,
                    const char *first, const char *end) {
  int axis = tn_last_axis(side->turned.count ? &side->turned : &side->nest), outside = writer->printer->depth;
  accesses found = find_accesses(writer, &side->operand, 1, axis);
  if (found.count == 0) return;
  tn_line(writer->printer, "{");
  if (side->turned.count) {
    tn_point point = tn_point_copy(task);
    queue_steps(&point, found, side, depth, first, end);
  } else {
    tn_point point = tn_point_along(task, axis, TN_CACHE_LINE / tin_dtype_size(depth->dtype));
    for (int i = 0; i < depth->nest.count; i++) tn_open_loop(&point, &depth->nest.loops[i], &depth->box);
    queue_places(&point, found, &side->operand, 1, side, first, end);
  }
  tn_close_to(writer, outside);
}

void tn_queue_stores(tn_writer *writer, const tn_point *task, const tn_side *rows, const char *row_loop,
                     const tn_side *columns, tin_dtype dtype) {
  const tin_kernel *kernel = writer->printer->kernel;
  int axis = tn_last_axis(&columns->nest), outside = writer->printer->depth;
  accesses found = find_accesses(writer, kernel->stores, kernel->n_stores, axis);
  if (found.count == 0) return;
  tn_point point = tn_point_along(task, axis, TN_CACHE_LINE / tin_dtype_size(dtype));
  tn_line(writer->printer, "%s {", row_loop);
  tn_move_to_place(&point, &rows->nest, "row");
  queue_places(&point, found, kernel->stores, kernel->n_stores, columns, "n0", "n1");
  tn_close_to(writer, outside);
}

void tn_queue_run(tn_writer *writer, const char *start, const char *length, tin_dtype dtype) {
  tn_line(writer->printer, "for (i64 at = 0; at < %s && queued < queue + %d; at += %d) *queued++ = %s + at;", length,
          QUEUE_LINES, TN_CACHE_LINE / tin_dtype_size(dtype), start);
}

void tn_start_fetching(tn_writer *writer, int64_t steps) {
  tn_line(writer->printer, "const char *ahead = (char *)queue;");
  tn_line(writer->printer, "const i64 pace = least(8, (u64)(queued - queue) * 9 / %" PRId64 " + 1);", steps);
}

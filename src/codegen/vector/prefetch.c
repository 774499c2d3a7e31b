/* Writes the loops that list the cache lines to prefetch. Each walks memory along the axis in which it is dense. */
#include "codegen/vector/pack.h"

enum { QUEUE_LINES = 4096 };

static const tn_type line_type = {TIN_VOID, .pointers = 1, .is_const = true};

tn_prefetch_queue tn_declare_queue(tn_writer *w) {
  return (tn_prefetch_queue){tn_take_local(w, "queue", line_type, QUEUE_LINES * sizeof(void *))};
}

void tn_empty_queue(tn_writer *w, tn_prefetch_queue *queue) {
  queue->end = tn_mutable(w, "queued", tn_pointer_to(line_type), queue->lines);
}

static void push(tn_writer *w, const tn_prefetch_queue *queue, tn_formula *line) {
  DO("*$ = $", queue->end, line);
  DO("$ += 1", queue->end);
}

bool tn_is_large(const tn_cpu *cpu, const tin_kernel_buffer *buffer) {
  return buffer->size * tin_dtype_size(buffer->dtype) >= cpu->cache_bytes / 4;
}

/* Those of the `reached` loads and stores that are dense along `axis` and worth prefetching. */
static tn_roots find_accesses(tn_writer *w, const tin_kernel *kernel, const bool *reached, int axis) {
  int *found = NEW(int, kernel->n_exprs), count = 0;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *access = &kernel->exprs[i];
    if (!reached[i] || !tn_is_access(access) || !tn_is_large(w->cpu, &kernel->buffers[access->slot])) continue;
    tin_affine address = tin_kernel_affine(kernel, access->src[0]);
    bool is_update = access->op == TIN_OP_STORE && kernel->buffers[access->slot].read;
    if (!address.irregular && address.stride[axis] == 1 && !is_update) found[count++] = i;
  }
  return (tn_roots){found, count};
}

static void queue_accesses(tn_writer *w, const tn_prefetch_queue *queue, tn_simd *at, tn_roots accesses) {
  IF ("$ > $ + $", queue->end, queue->lines, QUEUE_LINES - accesses.count) ADD(TN_BREAK);
  for (int i = 0; i < accesses.count; i++)
    push(w, queue, tn_address_at(w, &at->first, &at->first.kernel->exprs[accesses.at[i]]));
}

void tn_queue_block(tn_writer *w, const tn_prefetch_queue *queue, const tn_simd *task, const tn_gemm_side *side,
                    const tn_depth_block *depth, tn_interval range) {
  const tn_nest *transposed = &side->transposed;
  const bool *reached = tn_reach(w, task->first.kernel, TN_ROOT(side->operand), NULL);
  int axis = tn_last_axis(transposed->count ? transposed : &side->nest),
      line = TN_CACHE_LINE / tin_dtype_size(depth->dtype);
  tn_roots accesses = find_accesses(w, task->first.kernel, reached, axis);
  if (accesses.count == 0) return;
  tn_nest nest;
  tn_simd at = transposed->count ? tn_simd_copy(w, task) : tn_along_side(w, task, side, reached, line, &nest);
  SCOPE {
    if (transposed->count) {
      tn_simd_locate(w, &at, &side->nest, tn_open_for(w, "position", I64, range.start, range.end, F("1")));
      for (int i = 0; i < transposed->count; i++) tn_move(&at.first, transposed->loops[i].axis, F("0"));
      tn_move(&at.first, axis, tn_open_steps(w, &at, depth, transposed, line).start);
    } else {
      tn_open_depth(w, &at, depth, 0);
      tn_open_positions(w, &at, &nest, range, 0);
    }
    queue_accesses(w, queue, &at, accesses);
  }
}

void tn_queue_stores(tn_writer *w, const tn_prefetch_queue *queue, const tn_simd *task,
                     const tn_gemm_side *const *sides, const tn_interval *ranges, tin_dtype dtype,
                     tn_formula *condition) {
  const bool *reached = tn_reach_epilogue(w, task->first.kernel);
  tn_roots accesses = find_accesses(w, task->first.kernel, reached, tn_last_axis(&sides[1]->nest));
  if (accesses.count == 0) return;
  tn_nest nest;
  tn_simd at = tn_along_side(w, task, sides[1], reached, TN_CACHE_LINE / tin_dtype_size(dtype), &nest);
  FOR (row, I64, ranges[0].start, ranges[0].end, 1) {
    w->block->condition = F("$ && $", w->block->condition, condition);
    tn_simd_locate(w, &at, &sides[0]->nest, row);
    tn_open_positions(w, &at, &nest, ranges[1], 0);
    queue_accesses(w, queue, &at, accesses);
  }
}

void tn_queue_segment(tn_writer *w, const tn_prefetch_queue *queue, tn_formula *start, tn_formula *length,
                      tin_dtype dtype) {
  FOR (offset, I64, 0, length, TN_CACHE_LINE / tin_dtype_size(dtype)) {
    w->block->condition = F("$ && $ < $ + $", w->block->condition, queue->end, queue->lines, QUEUE_LINES);
    push(w, queue, F("$ + $", start, offset));
  }
}

void tn_start_prefetching(tn_writer *w, tn_prefetch_queue *queue, int64_t steps) {
  queue->next = tn_mutable(w, "next", tn_pointer_to_const(CHAR), F("($ *)$", CHAR, queue->lines));
  queue->rate = tn_constant(w, "rate", I64, F("min(8, (u64)($ - $) * 9 / $ + 1)", queue->end, queue->lines, steps));
}

/* Grids that follow symbolic sizes. A pass numbers its blocks by the points in use, and a launch starts only those. */
#include "codegen/gpu/pass.h"

static int64_t count_spans(tn_gpu_cut cut, int64_t points) { return tn_ceil_div(points * cut.times, cut.span); }

/* A launch can measure only the job's own kernel, and not one that a schedule has made of it. */
bool tn_cut_grid(tn_writer *w, const tin_kernel *kernel, const tn_nest *nest, int64_t times, int64_t span) {
  tn_gpu_pass *pass = &w->grid->code->passes.at[w->grid->code->passes.count - 1];
  if (!nest->is_symbolic || kernel != w->grid->job->kernel || pass->blocks == 0) return false;
  pass->cuts[pass->n_cuts++] = (tn_gpu_cut){nest->axes, times, span};
  return true;
}

tn_formula *tn_count_spans(tn_writer *w, const tin_kernel *kernel, const tn_nest *nest, int64_t span) {
  if (!tn_cut_grid(w, kernel, nest, 1, span)) return F("$", tn_ceil_div(nest->size, span));
  return tn_constant(w, "spans", I32, F("($ + $) / $", nest->points, span - 1, span));
}

tin_status tn_gpu_count_blocks(const tn_gpu_pass *pass, const tin_kernel *kernel, const tin_scalar *scalars,
                               unsigned *count) {
  int64_t blocks = pass->blocks;
  for (const tn_gpu_cut *cut = pass->cuts; cut < pass->cuts + pass->n_cuts; cut++) {
    int64_t points = 1;
    for (int i = 0; i < kernel->n_axes; i++) {
      const tin_axis *axis = &kernel->axes[i];
      if (cut->axes >> i & 1)
        points *= axis->extent < 0 ? axis->size : TN_MAX(tin_kernel_evaluate(kernel, axis->extent, scalars), 0);
    }
    blocks = blocks / count_spans(*cut, tn_count_points(kernel, cut->axes)) * count_spans(*cut, points);
  }
  if (blocks > INT32_MAX)
    return tin_fail(TIN_ERR_UNSUPPORTED, "%s needs more blocks than a grid can hold", pass->entry);
  *count = (unsigned)TN_MAX(blocks, 1);
  return TIN_OK;
}

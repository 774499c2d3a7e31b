/* What the GPU schedules are written with: passes, spaces of points, and runs of points that share vector accesses.
 *
 * Inside a pass the text may use `thread` and `block`, the bytes at `shared` and `scratch`, BARRIER(), and the address
 * space qualifiers GLOBAL and LOCAL. */
#ifndef TN_GPU_WRITER_H
#define TN_GPU_WRITER_H

#include "codegen/gpu/gpu.h"
#include "codegen/printer.h"

typedef struct tn_writer {
  tn_printer *printer;
  const tn_gpu *gpu;
  const tin_job *job;
  const tin_kernel *kernel; /* NULL for a named call */
  tn_gpu_code *code;
  bool ends_in_barrier;            /* the current pass */
  int8_t *zero_bits[TIN_MAX_AXES]; /* see tn_gpu_is_contiguous */
} tn_writer;

#define LINE(...) tn_line(writer->printer, __VA_ARGS__)
#define TEXT(...) tn_format(writer->printer, __VA_ARGS__)
#define LET(...) tn_let(writer->printer, __VA_ARGS__)

static inline int64_t tn_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t tn_round_up(int64_t a, int64_t b) { return tn_ceil_div(a, b) * b; }
/* The least power of two that is at least `wanted`, kept between the powers of two `least` and `most`. */
int tn_power_of_two(int64_t wanted, int least, int most);

/* Zeroed memory that lasts as long as the printer; NULL, with the text marked as failed, if there is none. */
void *tn_gpu_allocate(tn_writer *writer, size_t count, size_t size);
/* An integer as text. */
const char *tn_gpu_number(tn_writer *writer, int64_t value);
/* The usual size of a block, and the number of threads that fills the device. */
int tn_gpu_block_size(const tn_writer *writer);
int64_t tn_gpu_full_load(const tn_writer *writer);

/* From a pass with shared memory only whole blocks may return early. */
void tn_gpu_begin_pass(tn_writer *writer, int64_t blocks, int threads, int shared_bytes);
void tn_gpu_end_pass(tn_writer *writer);
/* Sets scratch memory aside, and gives a pointer to it as text that any pass may use. */
const char *tn_gpu_scratch(tn_writer *writer, tin_dtype dtype, int64_t count);

/* Some of a kernel's axes, counted through as one, with the last the fastest. */
typedef struct tn_space {
  int n_axes;
  int axes[TIN_MAX_AXES];
  uint32_t mask;
  int64_t size;      /* an upper bound if `symbolic` */
  bool symbolic;     /* the number of points is known only at launch */
  const char *count; /* that number as text, once a pass has called tn_gpu_measure */
} tn_space;

uint32_t tn_kept_axes(const tin_kernel *kernel);
uint32_t tn_inner_axes(const tin_kernel *kernel);
/* The axes in `mask`, in the kernel's order except that `last` comes last if it is among them. */
tn_space tn_space_of(const tin_kernel *kernel, uint32_t mask, int last);
/* The fastest axis, or -1 if there is none. */
int tn_space_last(const tn_space *space);
/* Sets `count`. With `leave_if_empty`, prints a return for when it is zero. */
void tn_gpu_measure(tn_writer *writer, tn_frame *frame, tn_space *space, bool leave_if_empty);
/* Moves `frame` to point number `position`. */
void tn_gpu_place(tn_writer *writer, tn_frame *frame, const tn_space *space, const char *position);
/* The reverse: the number of the point that `frame` is at. */
const char *tn_gpu_position(tn_writer *writer, tn_frame *frame, const tn_space *space);

/* The axis in `candidates` along which the loads that `roots` need, and any stores among them, move the most bytes in
 * the shortest steps; -1 if none moves along any. */
int tn_gpu_densest_axis(tn_writer *writer, const int *roots, int n_roots, uint32_t candidates);
/* Whether `width` steps of a LOAD or STORE along `axis`, from a multiple of `width`, are one aligned access. */
bool tn_gpu_is_contiguous(tn_writer *writer, int access, int axis, int width);
/* How many points along `axis` a thread should take together when it computes `roots`. */
int tn_gpu_vector_width(tn_writer *writer, const int *roots, int n_roots, int axis);

enum { TN_MAX_LANES = 8 };

/* Neighbouring points along one axis that one thread computes together. */
typedef struct tn_run {
  int axis, width;
  tn_frame lanes[TN_MAX_LANES];
  const char *valid; /* NULL if always; where it is false the lanes stand on other points, which are safe to read */
} tn_run;

/* The `width` points of `space` from `position` on. With `may_overrun`, those may lie past the end. */
tn_run tn_gpu_run(tn_writer *writer, const tn_frame *outer, const tn_space *space, const char *position, int width,
                  bool may_overrun);
/* A copy of `run` with every lane at point `position` of another space. */
tn_run tn_gpu_move_run(tn_writer *writer, const tn_run *run, const tn_space *space, const char *position);
/* Gives `to` the names that `from` has for values that vary along none of `axes`. */
void tn_gpu_share_names(const tn_writer *writer, const tn_frame *from, tn_frame *to, uint32_t axes);
/* Prints the loads that `roots` need and that can be vectors, and once for all lanes what does not vary among them. */
void tn_gpu_load(tn_writer *writer, tn_run *run, const int *roots, int n_roots);
/* Prints all that `stores` need but not the writes, so that the loads of several runs can be in flight together. */
void tn_gpu_compute(tn_writer *writer, tn_run *run, const int *stores, int n_stores);
/* Computes and writes `stores` where the run is valid. */
void tn_gpu_store(tn_writer *writer, tn_run *run, const int *stores, int n_stores);

/* Read or write `width` elements at an aligned `pointer` in the address space GLOBAL or LOCAL. A read gives zeros where
 * `gate`, which may be NULL, is false. */
void tn_gpu_read_vector(tn_writer *writer, const char *space, const char *pointer, tin_dtype dtype, int width,
                        const char *gate, const char **values);
void tn_gpu_write_vector(tn_writer *writer, const char *space, const char *pointer, tin_dtype dtype, int width,
                         const char *const *values);
/* The AND of two conditions, either of which may be NULL for true. */
const char *tn_gpu_both(tn_writer *writer, const char *a, const char *b);

/* The schedules. */
void tn_gpu_reduce(tn_writer *writer); /* REDUCE and ROWS */
void tn_gpu_contraction(tn_writer *writer);
void tn_gpu_scan(tn_writer *writer);
void tn_gpu_sort(tn_writer *writer);
void tn_gpu_scatter(tn_writer *writer);
void tn_gpu_attention(tn_writer *writer);

/* One REDUCE's partial results in scratch memory, laid out as (part, point). */
typedef struct tn_partial {
  int reduce;
  const char *memory;
} tn_partial;
/* A pass that combines the `n_parts` of each partial, whose points are in the order of `layout`, and runs the stores.
 */
void tn_gpu_finish(tn_writer *writer, const tn_space *layout, const tn_partial *partials, int n_partials, int n_parts);

#endif

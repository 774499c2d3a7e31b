/* What the GPU's schedules are written with: passes, and packets of points that share vector accesses. */
#ifndef TN_GPU_PASS_H
#define TN_GPU_PASS_H

#include "codegen/gpu/gpu.h"
#include "codegen/iteration.h"

/* The writer's `grid`: the code that it is making, and the variables of the open pass. */
typedef struct tn_grid {
  const tin_job *job;
  tn_gpu_code *code;
  tn_formula *thread, *block;           /* i32 */
  tn_formula *shared, *scratch;         /* pointers to bytes: the block's memory, if it has any, and the whole job's */
  int8_t *zero_bits[TIN_MAX_AXES];      /* see tn_is_contiguous */
  const tin_expr *peeled[TIN_MAX_AXES]; /* see tn_peel */
  tn_formula *maps[TN_GPU_MAX_MAPS];
  TN_LIST(const char *) included;
} tn_grid;

/* The least power of two that is at least `wanted`, kept between the powers of two `least` and `most`. */
int tn_power_of_two(int64_t wanted, int least, int most);
/* The usual size of a block, and the number of threads that fills the device. */
static inline int tn_block_size(const tn_writer *w) { return TN_MIN(256, w->gpu->max_threads); }
static inline int64_t tn_full_load(const tn_writer *w) { return (int64_t)w->gpu->multiprocessors * 1024; }
static inline tn_type tn_pointer_in(tn_address_space space, tin_dtype dtype) {
  return (tn_type){dtype, .pointers = 1, .space = space};
}

#define DEFINE(name, ...) ADD(TN_DEFINE, .text = name, .value = F(__VA_ARGS__))
/* A name from included C++, such as copy_chunk<16>, and a type from there. */
#define NAME(...) tn_word(w, tn_included_name(w, tn_format(w, __VA_ARGS__)))
#define NAMED_TYPE(...) ((tn_type){.name = tn_included_name(w, tn_format(w, __VA_ARGS__))})
void tn_include(tn_writer *w, const char *text);
/* Gives `name`, and fails the kernel unless what has been included has its first word. */
const char *tn_included_name(tn_writer *w, const char *name);

/* A pass lasts until the next one. From a pass with shared memory only whole blocks may return early. */
void tn_begin_pass(tn_writer *w, int64_t blocks, int threads, int shared_bytes);
/* Its two halves. Between them a pass must not touch the device's memory. */
void tn_open_pass(tn_writer *w, tn_gpu_pass pass);
void tn_await_earlier_passes(tn_writer *w);
/* The block's shared memory from byte `offset` on. */
static inline tn_formula *tn_shared_as(tn_writer *w, tin_dtype dtype, int offset) {
  return F("($)($ + $)", tn_pointer_in(TN_LOCAL, dtype), w->grid->shared, offset);
}
/* Sets scratch memory aside, and gives a pointer to it that any pass may use. */
tn_formula *tn_take_scratch(tn_writer *w, tin_dtype dtype, int64_t count);

/* Makes a tensor map a parameter of the passes that follow. */
tn_formula *tn_take_tensor_map(tn_writer *w, tn_gpu_tensor_map map);

/* grid.c */

/* Says that one factor of the open pass's blocks is the spans that cover `times` the points of `nest`. Gives whether
 * launches will count those by the points in use. If there are none, a block still starts, and must leave. */
bool tn_cut_grid(tn_writer *w, const tin_kernel *kernel, const tn_nest *nest, int64_t times, int64_t span);
/* The same for a nest that is measured. Gives the factor as it is launched. */
tn_formula *tn_count_spans(tn_writer *w, const tin_kernel *kernel, const tn_nest *nest, int64_t span);

/* packets.c */

/* Sets the nest's `points`. With `leave_if_empty`, the thread returns if there are none. */
void tn_measure(tn_writer *w, tn_iteration *at, tn_nest *nest, bool leave_if_empty);
/* Begins a pass with a thread for each point of `kept`, and moves there. Measures both nests. */
tn_iteration tn_begin_pass_by_points(tn_writer *w, const tin_kernel *kernel, tn_nest *kept, tn_nest *inner,
                                     int threads);
/* Moves to `position` in the nest, and the reverse. */
void tn_locate(tn_writer *w, tn_iteration *at, const tn_nest *nest, tn_formula *position);
tn_formula *tn_position_in(tn_writer *w, tn_iteration *at, const tn_nest *nest);

/* The axis in `candidates` along which the loads that `roots` need, and any stores among them, move the most bytes in
 * the shortest steps; -1 if none moves along any. */
int tn_densest_axis(tn_writer *w, const tin_kernel *kernel, tn_roots roots, uint32_t candidates);
/* The step in `address` from one position of `nest` to the next, or 0 unless that is always the same. */
int64_t tn_even_stride(const tin_kernel *kernel, const tin_affine *address, const tn_nest *nest);
/* Whether the address of a LOAD or STORE is a multiple of `width` wherever the counter of `axis` is. */
bool tn_is_aligned(tn_writer *w, const tin_kernel *kernel, int access, int axis, int width);
/* Whether `width` steps of a LOAD or STORE along `axis`, from a multiple of `width`, are one aligned access. */
bool tn_is_contiguous(tn_writer *w, const tin_kernel *kernel, int access, int axis, int width);
/* The greatest such width, or 1. */
int tn_widest_access(tn_writer *w, const tin_kernel *kernel, int access, int axis);
/* How many points along `axis` a thread should take together when it computes `roots`. */
int tn_vector_width(tn_writer *w, const tin_kernel *kernel, tn_roots roots, int axis);

/* Promises that packets along `axis` will start where the address of the LOAD `load` is aligned, and not at multiples
 * of their width: the schedule takes the points before and after them one by one. */
static inline void tn_peel(tn_writer *w, const tin_kernel *kernel, const tin_expr *load, int axis) {
  w->grid->peeled[axis] = &kernel->exprs[load->src[0]];
  w->grid->zero_bits[axis] = NULL;
}

enum { TN_MAX_LANES = 8 };

/* Neighbouring points along one axis that one thread computes together. */
typedef struct tn_packet {
  int axis, width;
  tn_iteration lanes[TN_MAX_LANES];
  tn_formula *valid; /* NULL if always; where it is false the lanes stand on other points, which are safe to read */
} tn_packet;

/* The `width` points of `nest` from `position` on. With `may_overrun`, those may lie past the end. */
tn_packet tn_packet_at(tn_writer *w, const tn_iteration *outer, const tn_nest *nest, tn_formula *position, int width,
                       bool may_overrun);
/* A copy of `packet` with every lane at `position` in another nest. */
tn_packet tn_packet_moved(tn_writer *w, const tn_packet *packet, const tn_nest *nest, tn_formula *position);
/* Makes the loads that `roots` need and that can be vectors, and once for all lanes what does not vary among them. */
void tn_packet_load(tn_writer *w, tn_packet *packet, tn_roots roots);
/* Computes all that `stores` need but does not write, so that the loads of several packets can be in flight together.
 */
void tn_packet_compute(tn_writer *w, tn_packet *packet, tn_roots stores);
/* Computes and writes `stores` where the packet is valid. */
void tn_packet_store(tn_writer *w, tn_packet *packet, tn_roots stores);

/* Read or write `width` elements at an aligned `pointer`. A read gives zeros where `predicate` is false. */
void tn_read_vector(tn_writer *w, tn_address_space space, tn_formula *pointer, tin_dtype dtype, int width,
                    tn_formula *predicate, tn_formula **values);
void tn_write_vector(tn_writer *w, tn_address_space space, tn_formula *pointer, tin_dtype dtype, int width,
                     tn_formula *const *values);

/* joins.c. Gives a value to each concatenation of many pieces that `roots` need. */
void tn_load_joins(tn_writer *w, tn_packet *packet, tn_roots roots);

/* The schedules. */
void tn_gpu_map(tn_writer *w, const tin_kernel *kernel);
void tn_gpu_reduce(tn_writer *w, const tin_kernel *kernel); /* REDUCE and ROWS, and a CONTRACTION as a REDUCE */
void tn_gpu_contraction(tn_writer *w, const tin_kernel *kernel);
void tn_gpu_contraction_epilogue(tn_writer *w, const tin_kernel *kernel);
/* Takes a REDUCE or a CONTRACTION, or writes nothing and returns false. */
bool tn_stream_weights(tn_writer *w, const tin_kernel *kernel);
void tn_gpu_scan(tn_writer *w, const tin_kernel *kernel);
void tn_gpu_sort(tn_writer *w, const tin_kernel *kernel);
void tn_gpu_scatter(tn_writer *w, const tin_kernel *kernel);
void tn_gpu_attention(tn_writer *w, const tin_call_site *call);
bool tn_gpu_claims_paged_attention(const tn_gpu *gpu, const tin_call_site *call);
void tn_gpu_paged_attention(tn_writer *w, const tin_call_site *call);

/* stencil.c. A kernel that does the same with fewer loads, or `kernel` itself. May write a pass. */
const tin_kernel *tn_tile_windows(tn_writer *w, const tin_kernel *kernel, int dense);

/* Writes a pass that combines the `n_parts` partial results of each REDUCE, and runs the stores. `partials` has for
 * each such expression a pointer to (part, point), with the points in the order of `layout`. */
void tn_finish_partials(tn_writer *w, const tin_kernel *kernel, const tn_nest *layout, tn_formula *const *partials,
                        int n_parts);

#endif

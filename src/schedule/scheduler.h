/* What the stages of the scheduler share. In order:
 *
 *   complex.c     lowers complex values to pairs of reals
 *   normalize.c   drops what has no meaning at run time
 *   values.c      makes a value for each node, and decides which writes may happen in place
 *   sums.c        finds contractions, and sums that share a loop
 *   quantized.c   and the factors that are read as codes and scales
 *   roots.c       picks the values to store; the rest are recomputed inside the kernels that read them
 *   place.c       visits the stored values, readers before overwriters
 *   fuse.c          and adds each to a group, a new one or one whose loops already fit (a call's, with operands.c)
 *   lower.c         as a scalar expression of that group's axes (with views.c, scalar.c and layout.c)
 *   steps.c       orders the groups and makes a kernel of each (with axes.c and kernel.c)
 *   offsets.c     makes one kernel of those that differ only in offsets
 *   siblings.c    and one of short products that share an operand, whose kernel sibling_kernel.c makes
 *   memory.c      gives each intermediate array a part of the workspace
 *
 * A graph with a backward pass is scheduled as a whole, so what to store, and in which layout, is chosen for both
 * passes together. Only placing and ordering take them in turn. */
#ifndef TN_SCHEDULER_H
#define TN_SCHEDULER_H

#include "ir/evaluate.h"
#include "ir/index.h"
#include "schedule/schedule.h"

typedef struct tn_value tn_value;
typedef struct tn_group tn_group;
typedef TN_LIST(tn_value *) tn_values;
typedef TN_LIST(tn_group *) tn_groups;

/* One INDEX expression for each axis of a tensor. */
typedef struct tn_point {
  tn_node *at[TIN_MAX_RANK];
} tn_point;

/* Memory for one tensor. The versions of a tensor that is written in place share it. */
typedef struct tn_array {
  int id, device;
  int slot;               /* of the graph, or -1 */
  const tn_node *like;    /* has its dtype and shape */
  const tn_value *origin; /* the first value put here; its group suggests the layout */
  bool dense;             /* must be row-major */
  bool needed;            /* used outside the group that computes it */
  const tin_dim *strides; /* NULL until somebody needs an address */
  int buffer;             /* in the schedule, or -1 */
} tn_array;

typedef enum tn_coding {
  TN_NOT_CODED,
  TN_COMPUTED_CODES, /* integers of a byte or less, which take more than unpacking to make */
  TN_DECODED,        /* codes that are unpacked, or any that are viewed, widened, looked up, scaled or shifted */
} tn_coding;

enum { TN_FEEDS_WIDE = 1, TN_FEEDS_NARROW = 2, TN_FEEDS_NARROW_FOLD = 4, TN_FEEDS_GROUPS = 8 };

/* A node of the graph, or a copy that the scheduler adds, with what is known about it. */
struct tn_value {
  int id;
  tin_op op; /* the node's, but CONTIGUOUS for an added copy. AFTER has the operands (target, value) for a STORE */
  tn_node *node;
  int64_t elements; /* of the node, at most */
  int n_src;
  tn_value **src;
  int device;

  /* How the graph uses it. Uses are counted through views. */
  int uses;
  int n_calls;              /* the uses that are operands of calls which take any strides */
  tn_value *user;           /* the last one */
  tn_value *owner;          /* the one kernel-to-be that needs it, unless `shared` */
  const tn_value *junction; /* the next kernel-to-be or fork that all its uses lead to, unless it `forks` itself */
  bool is_sink, shared, forks;
  bool is_forward;   /* the forward pass needs it */
  bool is_awaited;   /* the fault record needs it, and the host waits for that while the rest runs */
  bool allows_tf32;  /* it is one of the graph's `rounded` contractions */
  bool repeated;     /* some element is read more than once by one user */
  uint8_t feeds;     /* the kinds of contraction of which it is an operand */
  bool is_product;   /* the MUL that a sum adds up */
  bool ends_chain;   /* some user cannot run as an epilogue of this value's kernel */
  uint32_t varies;   /* the axes along which it is not merely broadcast */
  uint32_t windowed; /* the axes along which windows slide over it */

  /* Whether it is quantized. */
  tn_coding coding;
  const tn_value *base; /* under its views */
  bool has_windows;     /* among those */
  bool is_field;        /* it comes from memory by cheap ops on integers */
  bool is_quantized;    /* a sum that reads a factor as codes */
  bool in_quantized;    /* such a factor, or a part of its expression */

  /* How it is computed. */
  bool stored;
  bool reduces;       /* it runs a loop, which covers the `merged` values below it */
  bool merged;        /* a sum, or a view of one, that runs in its user's loop */
  bool sums_products; /* its terms are products */
  bool is_narrow;     /* a contraction on a CPU with too few output channels to lay its vectors along */
  bool has_groups;    /* such a one with a kept axis that both factors share, and more pixels than terms */
  bool is_thin;       /* one on another device with too few to repay a copy of its input */
  bool contracts;     /* the loop is a contraction */
  bool is_join;       /* it only chooses among padded pieces */
  bool in_epilogue;   /* it follows from a reduction that nothing else needs */
  int64_t terms;      /* in the loop, at most */
  int64_t cost, depth, reach;
  int64_t index_copies; /* how often one of its indices can occur in an address that it reads */
  tn_values inputs;     /* the stored values that computing it reads */

  /* Where it is, if stored. */
  tn_array *array;
  tn_value *overwriter;
  tn_value *snapshot; /* a copy to read from now on: the array is overwritten, or in a poor layout */
  tn_value *replica;  /* the same values on another device */
  tn_group *group;
  tn_groups readers;
  const tn_point *point; /* the element that the group computes at its axes; NULL if others cannot build on that */
  tn_node *expr;

  /* Bookkeeping of walks. */
  tn_values dependents;
  int waiting, unread, stamp;
  bool placed;
};

typedef struct tn_output {
  tn_array *array;
  const tn_point *point;
  tn_node *expr, *predicate;
  tin_op combine;
} tn_output;

/* The loops of a kernel. Axis i is tn_axis(i, extents[i]). */
typedef struct tn_loops {
  int count;
  uint32_t inner;
  tin_dim extents[TIN_MAX_AXES];
} tn_loops;

/* One step in the making. */
struct tn_group {
  int id;
  int level; /* above that of every group that it needs */
  tn_groups dependents;
  int waiting;
  bool done;
  bool urgent;     /* it starts work in the background, or only such a group needs it */
  bool is_forward; /* all such groups come before the others */
  bool is_awaited; /* likewise, among those */
  tn_step step;

  /* For a kernel. */
  tin_kernel_kind kind; /* MAP and REDUCE may still become ROWS */
  tn_loops loops;
  tn_node *predicate;                /* false at the points that only round the loops up */
  double loop_strides[TIN_MAX_AXES]; /* how far a step along each axis moves in memory; 0 if unknown */
  const tn_value *first;
  const tn_value *reduced; /* what its reduction takes in, one element at each point of the loops; or NULL */
  tn_point reduced_point;  /* that element */
  TN_LIST(tn_output) outputs;
  tn_nodes loads;
  int64_t cost;
  int n_arrays;

  /* For a copy or a call. */
  TN_LIST(tn_array *) arguments;
};

typedef struct tn_scheduler {
  const tn_graph *graph;
  tn_schedule *schedule;
  tn_arena arena;
  bool failed; /* an allocation or a node failed somewhere */
  bool fuses;
  bool is_forward;   /* which pass is being placed */
  bool is_awaited;   /* and whether only its awaited values are */
  tn_values rounded; /* of the graph */
  tn_values values;  /* operands before users */
  tn_groups groups;
  tn_group *scalars; /* the latest kernel with no loops, which any other single number may join */
  tn_groups casts;   /* that start with a small cast of an input */
  TN_LIST(tn_array *) arrays;
  int stamp;
} tn_scheduler;

#define TN_APPEND(s, list, ...) ((s)->failed |= !TN_ARENA_PUSH(&(s)->arena, list, __VA_ARGS__))
#define TN_BIT(i) ((uint32_t)1 << (i))

/* Whether a kernel of this kind walks its inner axes in order, so that they cannot be rearranged. */
static inline bool tn_is_ordered(tin_kernel_kind kind) {
  return kind == TIN_KERNEL_SCAN || kind == TIN_KERNEL_SORT || kind == TIN_KERNEL_SCATTER || kind == TIN_KERNEL_LOOPS;
}

static inline const tin_target *tn_target(const tn_scheduler *s, int device) { return s->graph->target_of(device); }
/* Whether neighbouring threads have to read neighbouring memory to be fast. */
static inline bool tn_is_gpu(const tin_target *target) { return !target->host_memory && !target->any_strides; }

/* complex.c */
bool tn_lower_complex(tn_arena *arena, tn_node **roots, int n_roots);

/* normalize.c */
bool tn_normalize(tn_node **roots, int n_roots);

/* values.c. `roots` holds the results, the effects, and then the nodes that are `rounded`. */
static inline int tn_n_roots(const tn_graph *graph) { return graph->n_results + graph->n_effects + graph->n_rounded; }
bool tn_build_values(tn_scheduler *s, tn_node *const *roots);
tn_value *tn_new_copy(tn_scheduler *s, tn_value *from);
tn_array *tn_new_array(tn_scheduler *s, const tn_value *origin);
/* Whether `writer` overwrites its operand number `i`. */
bool tn_overwrites(const tn_value *writer, int i);
/* Where a kernel on `device` finds the stored value `v` now. */
tn_value *tn_current(tn_value *v, int device);

/* sums.c */
void tn_find_varying_axes(tn_value *v);
/* The axes of its operand that the axes `mask` of `view` come from. */
uint32_t tn_source_axes(const tn_node *view, uint32_t mask);
void tn_classify_sum(const tn_scheduler *s, tn_value *v);
/* Whether `v` is a cast from a narrow float to float32, which is never worth storing. */
bool tn_widens(const tn_value *v);

/* quantized.c. The first is for operands before their users. */
void tn_find_coding(tn_value *v);
void tn_find_quantized_factors(const tn_scheduler *s, tn_value *sum, tn_value *product);

/* roots.c */
bool tn_choose_roots(tn_scheduler *s);
void tn_collect_inputs(tn_scheduler *s, tn_value *v);

/* views.c. A predicate is a condition that these narrow to where the element exists. */
tn_node *tn_flatten(const tn_point *point, const tin_dim *shape, int rank);
tn_point tn_unflatten(tn_node *flat, const tin_dim *shape, int rank);
tn_point tn_reshape_point(const tn_point *point, const tn_node *from, const tn_node *to);
tn_point tn_view_source(const tn_node *view, const tn_point *point, tn_node **predicate);
/* The loops of a REDUCE or FOLD, and the element that it takes in when they are at `counters`. */
int tn_term_extents(const tn_node *sum, tin_dim *extents);
tn_point tn_term_source(const tn_node *sum, const tn_point *point, tn_node *const *counters, tn_node **predicate);
/* The position along an axis of `size` that is nearest to `index`; 0 if it is empty. */
static inline tn_node *tn_clamped(tn_node *index, tin_dim size) {
  return tn_min(tn_max(index, tn_index(0)), tn_max(tn_add_int(tn_index(size), -1), tn_index(0)));
}
static inline uint32_t tn_axes_in(const tn_node *expr) { return expr ? expr->axes : 0; }

/* scalar.c: elementwise ops in the forms that kernel.h allows. */
tn_node *tn_scalar_op(tin_op op, tin_dtype dtype, tn_node *const *src, int n_src);
tn_node *tn_scalar_cast(tn_node *x, tin_dtype dtype);
tin_op tn_scalar_combine(tin_op op, tin_dtype dtype);
tn_node *tn_load(tin_dtype dtype, int64_t buffer, tn_node *address, tn_node *predicate);
/* `x` where `predicate` holds, else zero. */
tn_node *tn_masked(tn_node *x, tn_node *predicate);
static inline tn_node *tn_always(void) { return tn_const_int(TIN_BOOL, 1); }

/* layout.c */
double tn_estimate_stride(const tn_node *address, int axis);
/* Narrows `predicate` to where the address is inside the array, unless it is NULL because the point is known to be.
 * Settles the layout. */
tn_node *tn_address(tn_scheduler *s, tn_array *array, const tn_point *point, tn_node **predicate);
/* Of `accesses`, the LOAD or STORE that covers the most points among those that vary along `axes`, or NULL. */
const tn_node *tn_lead_access(const tn_nodes *accesses, const tn_loops *loops, uint32_t axes);
/* The axis of a convolution's input that should be innermost in memory, or -1. */
int tn_channel_axis(const tn_value *v);
/* Whether `v` has its channels last, though only convolutions of narrow groups read it, which want its pixels there. */
bool tn_interleaves_groups(const tn_value *v);
/* Whether `g` is such a convolution, and `v`, at `point`, must have its channels last. */
bool tn_would_interleave_groups(const tn_group *g, const tn_value *v, const tn_point *point);
void tn_estimate_loop_strides(const tin_target *target, tn_group *g, const tn_node *expr);

/* lower.c */
typedef struct tn_lowering {
  tn_scheduler *s;
  tn_group *group;
  tn_map memo;    /* from a value to its elements so far, */
  tn_arena arena; /* which lie here */
  tn_nodes loads;
  int n_masks;      /* the pads and folds above the present point, which may then lie outside its tensor */
  bool used_member; /* it took a value that the group computes, */
  bool mismatch;    /* or wanted one at another point, and so cannot run in this group */
} tn_lowering;
tn_node *tn_new_axis(tn_loops *loops, tin_dim extent, bool inner);
/* The element of `v` at `point`: read if `v` is stored, else computed. */
tn_node *tn_element(tn_lowering *l, tn_value *v, const tn_point *point);
/* The reduction `v` over the group's inner axes, given the element of its operand at those axes. */
tn_node *tn_reduce_over(tn_lowering *l, tn_value *v, const tn_point *source);
/* Computes a stored value at `point`. A reduction, scan or sort adds inner axes to the group. */
tn_node *tn_compute(tn_lowering *l, tn_value *v, const tn_point *point);

/* fuse.c */
tn_group *tn_new_group(tn_scheduler *s, tn_step_kind kind, int device);
/* Makes `g` run after whatever `v` needs, and records that it computes `v`. */
void tn_link(tn_scheduler *s, tn_group *g, tn_value *v);
/* False, with `failed` clear, if `v` is a write that reads its own target elsewhere. */
bool tn_fuse(tn_scheduler *s, tn_value *v);

/* operands.c */
typedef enum tn_passing { TN_PASS_DENSE, TN_PASS_AT_OFFSET, TN_PASS_STRIDED } tn_passing;
/* Element (i, j, ...) of `like` is at offset + i * strides[0] + ... */
typedef struct tn_view {
  const tn_node *like;
  tin_dim strides[TIN_MAX_RANK], offset;
} tn_view;
tn_view tn_dense_view(const tn_node *node);
/* The array in which `v` lies as a view that can be passed; NULL if there is none. */
tn_array *tn_find_view(tn_scheduler *s, tn_value *v, int device, tn_passing how, tn_view *view);
/* Gives the step of a call its operands and scalars, from the view of each tensor argument. */
bool tn_describe_operands(tn_scheduler *s, tn_step *step, const tn_view *views);

/* place.c */
bool tn_place_roots(tn_scheduler *s);

/* axes.c. Rewrites `stores` over the loops that the kernel will have. */
bool tn_arrange_axes(const tin_target *target, tn_group *g, tn_node **stores, int n_stores);

/* kernel.c. Fills the step's kernel and scalars, and lists the arrays behind its buffers in `arguments`. */
bool tn_build_kernel(tn_scheduler *s, tn_group *g);
/* Likewise for a call whose body is a user's loops, which thereby becomes a kernel step. */
bool tn_build_users_loops(tn_scheduler *s, tn_group *g);

/* steps.c, offsets.c, memory.c */
/* Keeps a node that a step points to. */
bool tn_schedule_hold(tn_schedule *schedule, tn_node *node);
bool tn_emit_steps(tn_scheduler *s);
bool tn_merge_offsets(tn_scheduler *s);
bool tn_plan_memory(tn_schedule *schedule, const tn_graph *graph);

#endif

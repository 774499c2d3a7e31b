/* The one node type, from tensor graph to kernel body: immutable, deduplicated and counted.
 *
 * Work on nodes between tn_enter and tn_leave. A node that a function returns is a temporary of the pool; tn_ref keeps
 * it longer. Every function here gives NULL for NULL.
 *
 *   op         operands                  args                          notes
 *   CONST                                the bits of a tin_scalar      rank 0; already rounded to its dtype
 *   BUFFER                               shape                         payload: the version
 *   PARAM                                slot, shape
 *   EMPTY                                serial, shape                 the serial tells equal ones apart
 *   IOTA                                 length
 *   VARIABLE                             lo, hi[, bound value]         INDEX; payload: its interned name
 *   SCALAR                               slot, lo, hi                  any dtype; the bounds are for INDEX
 *   AXIS                                 number, extent                INDEX, from 0 to extent - 1
 *   elementwise                                                        each operand has the result's shape or rank 0
 *   RESHAPE    x                         shape
 *   EXPAND     x                         shape                         may add leading axes
 *   PERMUTE    x                         order
 *   FLIP       x                         mask of axes
 *   SHRINK     x                         (start, size) for each axis
 *   PAD        x                         (before, after) for each axis with zeros
 *   WINDOW     x                         axis, size, step, dilation    `axis` counts windows; a new last axis is inside
 *   STRIDED    x of rank 1               offset, (size, stride) for each axis
 *   REDUCE     x                         combine op, mask of axes      reduced axes stay, with size 1
 *   FOLD       x                         axis, length, step, dilation  the adjoint of WINDOW: drops the last axis
 *   GATHER     x, index                  axis[, 1]                     shapes agree off `axis`; out of range is 0 [NaN]
 *   SCATTER    base, index, values       axis, combine op or NONE      in order along `axis`; out of range is skipped
 *   SCAN       x                         axis, combine op              inclusive
 *   ARGSORT    x                         axis, descending
 *   CHECK      x, evidence               number, bound                 x; see src/transform/checks.h
 *   CHECK      x, any tensor                                           x, which shares the other's faults
 *   COPY       x                                                       to the node's placement
 *   STORE      view of a base, value                                   VOID; the value has the view's shape or rank 0
 *   AFTER      base, STORE or CALL       for a CALL, which argument    the base once the write is done
 *   CALL       body, arguments                                         VOID; payload: a tn_call
 *   SINK       anything                                                VOID
 *
 * A REDUCE adds up narrow floats in float32. A base is any node but a movement op. Shapes in a kernel body have rank 0,
 * and there:
 *
 *   LOAD       address[, predicate]           buffer
 *   STORE      address, value[, predicate]    buffer, combine op or NONE
 *   REDUCE     value, axes...            combine op                    likewise SCAN; ARGSORT has `descending`
 *   END        statement[, statement], AXIS or nothing */
#ifndef TN_NODE_H
#define TN_NODE_H

#include "base/containers.h"
#include "ir/op_table.h"

#define TN_MAX_DEVICES 16 /* in one placement */

/* Where a value lives. Interned, so equal placements are one pointer. NULL means anywhere, as for constants. */
typedef struct tn_placement {
  int n_devices;
  int devices[TN_MAX_DEVICES]; /* numbers in the runtime's registry */
  int axis;                    /* split evenly along this axis, or -1 for a whole copy on each device */
  int n_ranks;                 /* 0, or how many processes share the value, each on one device of its own */
} tn_placement;
const tn_placement *tn_place(const int *devices, int n_devices, int axis);
/* A whole copy on each of `n_ranks` processes, of which this one uses `device`. */
const tn_placement *tn_place_on_ranks(int device, int n_ranks);
/* The devices of `placement`, with another axis or -1. */
const tn_placement *tn_with_axis(const tn_placement *placement, int axis);
bool tn_same_devices(const tn_placement *a, const tn_placement *b);
/* How many devices hold a part or a copy, those of other processes included. */
static inline int tn_n_parts(const tn_placement *placement) {
  return !placement ? 1 : placement->n_ranks ? placement->n_ranks : placement->n_devices;
}

typedef struct tn_node tn_node;
struct tn_node {
  tn_object object;
  tin_op op;
  tin_dtype dtype;
  int rank, n_args;
  int n_src;   /* operands */
  int n_edges; /* operands, then the symbolic dims among the args: all that a walk must visit */
  tn_node *const *src;
  const int64_t *args;
  const tin_dim *shape;
  const tn_placement *placement;
  tn_object *payload;    /* compared by identity */
  int64_t lo, hi;        /* inclusive bounds of an INDEX value; 0 and 1, or tighter, for a bool made from those */
  uint64_t hash;         /* of the structure, never of an address */
  tin_dim as_dim;        /* the handle of a symbolic dim, once it has one */
  uint64_t serial;       /* counts up as nodes are made; it orders nodes of equal structure */
  const char *origin;    /* for profiles: where the user first made it, or NULL */
  bool symbolic;         /* a VARIABLE or SCALAR is among the nodes that it reaches */
  uint16_t n_order_maps; /* these two: see tensor/order.h */
  int order_place;
  uint64_t buffers;   /* a filter of the BUFFERs that it reaches: the union of the bits that their makers gave them */
  uint32_t axes;      /* the numbers of the AXIS nodes that it reaches, as a mask */
  uint32_t main_axes; /* those that it reaches through no MOD, which only picks one of a few values in turn */

  /* Scratch for tn_toposort. */
  int position; /* in the order that the latest walk gave */
  uint64_t walk;
  tn_node *walked_from;

  /* For finding equal nodes: see node.c. */
  uint64_t bucket_hash;
  tn_node *next_in_bucket;
  tn_node *users;
  uint8_t n_users;
  bool listed_as_user;
  bool users_overflowed; /* into the table, at some time */
};

/* A SCALAR with a negative slot is the number -1 - slot. Processes that differ only in such numbers get one schedule.
 */
static inline bool tn_is_fixed_scalar(const tn_node *node) { return node->op == TIN_OP_SCALAR && node->args[0] < 0; }

/* Bounds stay within this magnitude, and one that reaches it stands for no limit at all. */
#define TN_UNBOUNDED (((int64_t)1 << 62) - 1)

/* What makes a node. The shape follows from it. So do dtype and placement, where they are left zero. */
typedef struct tn_node_spec {
  tin_op op;
  tin_dtype dtype;
  int n_src, n_args;
  tn_node *const *src;
  const int64_t *args;
  const tn_placement *placement;
  tn_object *payload;
} tn_node_spec;

/* Finds or makes exactly this node. Callers check their users' arguments; this fails only for a size that overflows,
 * too high a rank, operands on different devices, or lack of memory. */
tn_node *tn_node_make(const tn_node_spec *spec);
/* Sets the origin of the nodes that this thread makes from now on, and returns the earlier one. */
const char *tn_use_origin(const char *origin);
/* `node` with other edges. Index arithmetic comes out in canonical form. */
tn_node *tn_with_edges(tn_node *node, tn_node *const *edges);

/* How many nodes are alive, for tests of leaks. */
size_t tn_node_count(void);

/* These give rank-0 INDEX arithmetic and its comparisons in canonical form, and a cast of a CONST as a CONST. */
tn_node *tn_const(tin_dtype dtype, tin_scalar value);
tn_node *tn_const_int(tin_dtype dtype, int64_t value); /* these two convert to any dtype as CAST does */
tn_node *tn_const_float(tin_dtype dtype, double value);
static inline tin_scalar tn_const_value(const tn_node *node) { return (tin_scalar){.i = node->args[0]}; }
tn_node *tn_unary(tin_op op, tn_node *x);
tn_node *tn_binary(tin_op op, tn_node *a, tn_node *b);
tn_node *tn_where(tn_node *condition, tn_node *yes, tn_node *no);
tn_node *tn_cast(tn_node *x, tin_dtype dtype); /* `x` itself if it has that dtype */
tn_node *tn_bitcast(tn_node *x, tin_dtype dtype);
/* Any op with one operand and args: tn_apply(TIN_OP_PERMUTE, x, TIN_INTS(1, 0)). */
tn_node *tn_apply(tin_op op, tn_node *x, const int64_t *args, int n_args);

/* Whether the elementwise `op` is defined on operands of `dtype`. */
bool tn_op_takes(tin_op op, tin_dtype dtype);
/* The node under all movement ops. */
tn_node *tn_base(tn_node *node);
/* The elements of `node` when every symbolic dim is at its upper bound. */
int64_t tn_max_elements(const tn_node *node);
bool tn_has_symbolic_size(const tn_node *node);
/* How often an index of `node` can occur in those of its operand: once more for each quotient that splits it. Along a
 * chain these multiply, so repeated shuffles, each a transpose and a reshape, must go through memory at some point. */
int tn_index_copies(const tn_node *node);
enum { TN_MAX_INDEX_COPIES = 1024 };

typedef TN_LIST(tn_node *) tn_nodes;
/* Appends each node that the roots reach to `order`, once, edges first. Call bodies are entered only on request. */
bool tn_toposort(tn_node *const *roots, int n_roots, bool enter_calls, tn_nodes *order);
/* Replaces each root by its graph with every key of `replacements` swapped for its value. Does not enter call bodies
 * or the values. The map gains an entry for every node visited, so it can serve again for the same replacements. */
bool tn_substitute(tn_node **roots, int n_roots, tn_map *replacements);

/* Work that goes on in the background is two calls that write the same arguments. */
typedef enum tn_call_timing {
  TN_CALL_IN_TURN,
  TN_CALL_STARTS, /* it runs as soon as it can, and so does what only it needs */
  TN_CALL_WAITS,  /* it runs when nothing else can, and also after a failure, to leave the memory alone */
} tn_call_timing;

/* What the scheduler needs to know of a CALL. Whoever makes calls embeds this at the start of the payload. */
typedef struct tn_call {
  tn_object object;
  const char *name;
  const bool *written; /* for each argument; a written one is a base or a reshape of one */
  bool takes_strides;  /* arguments that are only read need not be dense */
  bool takes_offsets;  /* or need not start their array, if they are as aligned as a buffer of the workspace */
  bool is_loops;       /* the body is a SINK of one kernel statement, over the call's tensors and INDEX arguments */
  tn_call_timing timing;
  tn_digest digest; /* of whatever else in the payload changes what the call does, for tn_graph_digest */
} tn_call;

#endif

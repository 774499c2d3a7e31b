/* A version is the values of a storage between two writes. Graphs name it by its BUFFER node. It starts as an
 * expression, and once that is computed every graph that names it reads memory instead. */
#ifndef TN_VERSION_H
#define TN_VERSION_H

#include "ir/node.h"

typedef struct tn_buffer tn_buffer; /* a device's memory, a tn_object that is opaque here */
typedef struct tn_storage tn_storage;
typedef struct tn_version tn_version;
typedef struct tn_ancestors tn_ancestors; /* see history.h */

/* Where a version's values are. version.c has the table of transitions. */
typedef enum tn_state {
  TN_STATE_BLANK, /* it is being made */

  /* Pending: it has an expression and no buffers. */
  TN_STATE_NUMBER,       /* of rank 0, with no device, and known to be `value` */
  TN_STATE_LAZY,         /* it gets new memory if it is stored */
  TN_STATE_IN_PLACE,     /* a write that will take over the memory of `previous` */
  TN_STATE_PROPOSED,     /* a store node that is no write until tin_from_node makes it one */
  TN_STATE_RECOMPUTABLE, /* a write took its memory, but its expression is left */

  /* Computed: it has buffers, and perhaps its expression still, as gradient history. */
  TN_STATE_COMPUTED,
  TN_STATE_READ_ONLY, /* a write moves the storage to a copy */

  /* Lost: it has neither, and to need its values is an error. */
  TN_STATE_OVERWRITTEN, /* a write took its memory */
  TN_STATE_DISCARDED,   /* a gradient that was unread when the weights were updated */
  TN_STATE_INCOMPLETE,  /* a gradient that lacks a path, for the reason in `history.cut` */
  TN_STATE_FAILED,      /* a launch failed while writing it */
  TN_N_STATES,
} tn_state;

/* What made a version. */
typedef enum tn_maker {
  TN_MADE_BY_OP,
  TN_MADE_BY_WRITE,
  TN_MADE_AS_ALIAS, /* by tin_node_of: it stands for its expression, and a store to it goes to that */
} tn_maker;

/* Why a gradient cannot follow a path. */
typedef enum tn_cut {
  TN_NOT_CUT,
  TN_CUT_BY_REALIZE,
  TN_CUT_BY_JIT,
  TN_CUT_AT_JIT_INPUT,
  TN_CUT_BY_UPDATE, /* of weights */
  TN_CUT_BY_WRITE,  /* to the tensor that the path leads to */
  TN_CUT_BY_LIMIT,  /* on memory */
  TN_CUT_BY_COPY,
} tn_cut;

/* What gradients need to know of a version, in any state. See history.h. */
typedef struct tn_history {
  bool no_grad;              /* it was made under NO_GRAD */
  bool differentiated;       /* a gradient has reached it */
  bool uses_gradient;        /* it is a gradient, or is known to be computed from one */
  tn_cut cut;                /* why its expression went; TN_CUT_BY_REALIZE too if that outlasted a realize */
  tn_ancestors *ancestors;   /* NULL until they are looked for, and for a leaf */
  int64_t plan;              /* the number of the plan that computed it */
  int64_t left_by;           /* the number of the last handle that moved from it to another storage, or 0 */
  tn_version *newer, *older; /* among tn_kept_histories */
} tn_history;

struct tn_version {
  tn_object object;
  tn_state state;
  tn_maker maker;
  int64_t serial;       /* an expression names only versions with lower ones */
  int64_t lineage;      /* the serial of its storage's first version */
  const void *thread;   /* stands for the thread that made it */
  tn_node *node;        /* the BUFFER node that owns this */
  tn_storage *storage;  /* while this is the latest version of a live storage */
  tn_storage *former;   /* once that has a later version, a weak reference to it */
  tn_node *expression;  /* over the BUFFER nodes of other versions */
  tn_version *previous; /* for a pending write: the version whose memory it changes, which `expression` holds */
  tn_version *sibling;  /* a ring of the pending versions that one call produces, if it must run only once */
  tn_history history;

  tin_scalar value; /* of a number */
  bool wide_number; /* it was made from a plain number that is complex, or past 32 bits: see integers.h */

  /* For deciding what to store. */
  bool is_contiguous; /* it ends fusion: the user asked for that, or a write needs its memory */
  bool was_used;      /* a plan has computed or read it */

  /* See realize/shared_reads.c. */
  bool is_settled; /* its expression was found to read no memory that others can write */
  bool is_mapped;  /* its memory is that of a file, which the program has promised to leave alone */

  int64_t sound_at; /* tn_losses() when its expression was last found to need no lost version */
  tin_dtype stored; /* the dtype in the buffers, which is never weak */
  int n_buffers;    /* one for each device */
  tn_buffer *buffers[];
};

static inline tn_version *tn_version_of(const tn_node *node) {
  return node->op == TIN_OP_BUFFER ? (tn_version *)node->payload : NULL;
}
static inline bool tn_is_pending(const tn_version *version) {
  return version->state >= TN_STATE_NUMBER && version->state <= TN_STATE_RECOMPUTABLE;
}
static inline bool tn_is_computed(const tn_version *version) {
  return version->state == TN_STATE_COMPUTED || version->state == TN_STATE_READ_ONLY;
}
static inline bool tn_is_lost(const tn_version *version) { return !tn_is_pending(version) && !tn_is_computed(version); }
static inline bool tn_is_constant(const tn_version *version) { return version->state == TN_STATE_NUMBER; }
static inline bool tn_is_read_only(const tn_version *version) { return version->state == TN_STATE_READ_ONLY; }
static inline bool tn_is_overwritten(const tn_version *version) {
  return version->state == TN_STATE_OVERWRITTEN || version->state == TN_STATE_RECOMPUTABLE;
}
/* Whether a write to it goes to memory that exists. */
static inline bool tn_has_writable_memory(const tn_version *version) {
  return version->state == TN_STATE_COMPUTED || version->state == TN_STATE_IN_PLACE;
}
static inline bool tn_is_write(const tn_version *version) { return version->maker == TN_MADE_BY_WRITE; }
/* The storage that it is or was a version of, which may be dead, or NULL. */
static inline tn_storage *tn_owner_of(const tn_version *version) {
  return version->storage ? version->storage : version->former;
}
/* If it has a device, this bit is in the `buffers` of every node that reads it, directly or through other versions. */
static inline uint64_t tn_version_bit(const tn_version *version) {
  return (uint64_t)1 << tn_mix(0, (uint64_t)version->serial) % 64;
}

/* These give the BUFFER node of a new version: a blank one, one that `expression` defines, and one that it defines and
 * that is known to be `value`. */
tn_node *tn_version_blank(const tin_dim *shape, int rank, tin_dtype dtype, const tn_placement *placement);
tn_node *tn_version_pending(tn_node *expression);
tn_node *tn_version_number(tn_node *expression, tin_scalar value);

/* The transitions. */

/* For those that change nothing else. Under VERIFY, one that is not in the table fails tn_verify_version. */
void tn_version_become(tn_version *version, tn_state state);
/* Gives `version` a reference to each of `buffers`, which makes it computed. */
void tn_version_fill(tn_version *version, tn_buffer *const *buffers, tin_dtype stored);
/* A later version takes its memory. */
void tn_version_overwrite(tn_version *version);
/* A launch failed while writing it. */
void tn_version_invalidate(tn_version *version);
/* Drops its expression. Unless its ancestors were found first, a gradient then takes it for a leaf: see history.h. */
void tn_version_forget(tn_version *version);
/* Fails if the fields of `version` contradict its state, or once after any version made a transition that it may not.
 */
tin_status tn_verify_version(const tn_version *version);

/* How many versions have ever become lost, plus 1; and whether any of those lives. */
int64_t tn_losses(void);
bool tn_any_is_lost(void);
/* The last to be computed of the versions that kept their expression. Follow `history.older` for the rest. */
tn_version *tn_kept_histories(void);

/* Puts `version` into the ring of `sibling`, which may be itself. */
void tn_version_join(tn_version *version, tn_version *sibling);
void tn_version_leave_ring(tn_version *version);
/* What stands for a pending version in a graph without versions, given its `expression` in that graph. */
tn_node *tn_version_body(const tn_version *version, tn_node *expression);
/* The serial that the next version will get. */
int64_t tn_next_serial(void);
/* Whether this thread made `version`, with the serial `start` or a later one. */
bool tn_is_own_since(const tn_version *version, int64_t start);
/* The bytes that `node` takes on each of its devices when it is stored as `dtype`. */
size_t tn_stored_bytes(const tn_node *node, tin_dtype dtype);

#endif

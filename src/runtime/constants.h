/* Work on constants is done once. A *constant* is a buffer that stays as it is from run to run, such as a weight. What
 * a plan computes from constants alone is its *setup*, and the results of that are *kept*.
 *
 *   constants.c   which buffers are constants, and the cache of kept results
 *   setup.c       finds a plan's setup, and makes the plans that run it and that run the rest
 *   packed.c      the kernels that pack an operand ahead, and that read it so
 *   binding.c     before each run: finds or computes the kept results, and picks the plan */
#ifndef TN_CONSTANTS_H
#define TN_CONSTANTS_H

#include "codegen/packing.h"
#include "runtime/uses.h"

/* constants.c */

/* Counts a run. */
void tn_constants_tick(void);
/* Notes that `plan` reads the buffer. Gives a number that stands for its values if it is a constant, and else 0. */
uint64_t tn_note_read(tn_buffer *buffer, const tn_plan *plan);
/* The same for a buffer whose owner promises that it is one. */
uint64_t tn_note_promised_read(tn_buffer *buffer);
/* Notes a use of the buffer's own memory that no packed copy could serve. */
void tn_note_direct_use(tn_buffer *buffer);
/* Whether a packed copy may take the place of the buffer's memory. */
bool tn_may_replace(const tn_buffer *buffer);
/* For a buffer that is dying. */
void tn_constants_forget(tn_buffer *buffer);

/* A kept result. It lasts until a source changes or dies, or its memory is wanted. */
typedef struct tn_kept {
  tn_digest key; /* of how it is computed, and from which values */
  tn_buffer *values;
  TN_LIST(tn_buffer *) sources;
  tn_packing *packing; /* if it has all the values of its one source */
  int64_t last_used;
  struct tn_kept *newer, *older;
} tn_kept;

/* Changes whenever a kept result goes. */
int64_t tn_kept_epoch(void);
tn_kept *tn_kept_find(tn_digest key);
void tn_kept_touch(tn_kept *kept);
/* Whether `bytes` more fit under the cap, if need be in the place of results that no run has used since the first read
 * of `source`, or for a long time. */
bool tn_kept_make_room(size_t bytes, const tn_buffer *source);
/* Takes a reference to `values`. `packing` may be NULL. */
tn_kept *tn_kept_add(tn_digest key, tn_buffer *values, tn_buffer *const *sources, int n_sources,
                     const tn_packing *packing);
/* Frees the memory of the source, if the result can stand in for it and only the caller's run has it pinned.
 * If not, and the result is over the cap, drops that. */
void tn_kept_replace_source(tn_kept *kept);
/* Drops all that can be computed again. */
void tn_kept_trim(void);
bool tn_any_is_kept(void);

/* packed.c */

/* A launch of a contraction as two. Each has the launch's buffers, and then the packed operand. */
typedef struct tn_packed_launch {
  tn_object object;
  int operands; /* the tin_kernel's `constant_operands` that it was planned for */
  tn_packing packing;
  tn_step steps[2]; /* the one that reads the packed operand, and the one that packs it */
  tin_kernel kernels[2];
  tn_program *plain;
  tin_kernel_buffer buffers[];
} tn_packed_launch;

/* Whether it is worth asking how a launch would pack. */
bool tn_might_pack(const tn_action *action);
/* Sets `loaded[i]` for each buffer i that the expression `root` loads from, or with -1 that the kernel does. Does not
 * look into the expression `except`, which may be -1. */
bool tn_find_loads(const tin_kernel *kernel, int root, int except, bool *loaded);
/* Gives the caller a reference. `cpu` is NULL for the host's. `packing` is NULL, or that of an earlier call for the
 * same program and operands. */
tn_packed_launch *tn_plan_packed_launch(const tn_action *action, int operands, const tn_cpu *cpu,
                                        const tn_packing *packing);

/* setup.c */

/* What is known of an action, given which slots hold constants. */
typedef struct tn_setup_action {
  bool is_constant;         /* all that it reads is */
  tn_packed_launch *packed; /* if it is not, but has a constant operand to pack */
  tn_digest key;            /* of its results in the first case, and of the packed operand in the second */
  size_t bytes;             /* likewise */
  int kept;                 /* the number of the kept result that holds those, or -1 */
} tn_setup_action;

typedef struct tn_setup {
  tn_plan *plan;
  const uint64_t *stamps; /* for each slot, what tn_note_read gave; 0 if the plan writes it */
  const tn_cpu *cpu;      /* to pack for, or NULL for the host's */
  tn_setup_action *actions;
  int *writers; /* for each temporary, the one action that writes it, or -1 */
  int n_kept;
} tn_setup;

/* All arrays of a setup are temporaries of the pool. `launches` has an entry for each action, which this may set.
 * With `is_all_constant`, only maps join the setup: see binding.c. */
bool tn_setup_find(tn_setup *setup, tn_packed_launch **launches, bool is_all_constant);
/* Offers each action whose results are worth keeping to `consider`, which may set its `kept`, or fail. */
bool tn_setup_choose(tn_setup *setup, bool (*consider)(void *context, int action), void *context);
/* Sets `is_source[slot]` for the slots that the results of an action come from. */
bool tn_setup_sources(const tn_setup *setup, int action, bool *is_source);
/* The main plan or, given a mark on each action whose results are `wanted`, the plan that computes those. It is a
 * temporary of the pool. Its slots are those of the whole plan, and then the kept results. */
tn_plan *tn_setup_plan(const tn_setup *setup, const bool *wanted);

/* binding.c */

void tn_plan_forget_bindings(tn_plan *plan);

#endif

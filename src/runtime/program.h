/* A kernel or call on one device, with the code that runs it. Plans that have the same kernel share its program. */
#ifndef TN_PROGRAM_H
#define TN_PROGRAM_H

#include "runtime/device.h"

enum { TN_WORTH_A_COMPILE = 4000000 }; /* in the nanoseconds of tn_interpreter_cost */
enum { TN_N_CODE_OPTIONS = 10 };       /* those that change schedules or code */

typedef struct tn_program {
  tn_object object;
  tn_digest key;
  tn_device *device;
  const char *name;
  tin_job job;
  tin_call_site site; /* what job.call points to */
  void *owner;        /* the object that holds the job's data */
  int64_t flops, bytes;
  int64_t options[TN_N_CODE_OPTIONS]; /* as they were when it was made: it is compiled under these */
  size_t promised_scratch;            /* what tn_program_scratch has said, or SIZE_MAX */

  void *compiled;    /* the device's code, once there is any */
  void *interpreted; /* the interpreter's; kept after that, since another thread may be running it */
  bool may_interpret, may_compile;
  int64_t cost;     /* of one interpreted run, in the nanoseconds of tn_interpreter_cost */
  int64_t work;     /* the cost of all such runs so far */
  int64_t retry_at; /* after a compile has failed: the work at which to try again */
} tn_program;

/* A digest as the key of a tn_map. Whoever looks it up compares the whole digest. */
static inline const void *tn_digest_word(tn_digest digest) { return (const void *)(uintptr_t)(digest.word[0] | 1); }
/* Adds the options that change schedules or code. */
void tn_digest_options(tn_digest *digest);

/* Finds or makes the program for a step, and gives the caller a reference. `owner` is the object that holds the
 * step, and `source` a custom kernel's text. */
tn_program *tn_program_for(void *owner, const tn_step *step, const char *source);

/* The scratch memory that it needs on a device with streams, compiled or not. May let go of the lock. */
tin_status tn_program_scratch(tn_program *program, size_t *bytes);

struct tn_head_start;

/* Makes each program runnable: compiles, in one batch for each device, those that are due or with `compile_all` all
 * that can be, and readies the interpreter for the rest. `uses[i]` is how often the coming run launches programs[i].
 * `head` is NULL, or makes a run's first launches meanwhile. May let go of the lock. */
tin_status tn_programs_prepare(tn_program *const *programs, const int *uses, int count, bool compile_all,
                               struct tn_head_start *head);
/* Whether one of them is a named call that has no code: there is no compiler, and the disk cache lacks it. Only its
 * body can be interpreted, so the graph must be lowered again under INTERPRET=1. May let go of the lock. */
bool tn_programs_lack_call(tn_program *const *programs, int count);

#endif

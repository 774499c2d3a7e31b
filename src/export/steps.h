/* A recording's plans as C statements, for both kinds of source.
 *
 * The statements expect the function's variables as size0, size1 and so on, the table `programs`, a `context` that
 * `launch` understands, the array `fault`, and the plan's workspace as `between`. They return NAME_bad_size and its
 * kin. */
#ifndef TN_EXPORT_STEPS_H
#define TN_EXPORT_STEPS_H

#include "export/model.h"
#include "runtime/plan.h"

typedef struct tn_step_writer {
  const tn_model *model;
  tn_text body;
  tin_status status; /* the first failure. These functions go on after one, so check it at the end */
  tn_arena arena;
  TN_LIST(tn_program *) programs; /* those that are launched, each once */
  tn_map program_numbers;         /* plus one */

  /* The sizes that have a variable in the current scope, by node. */
  tn_map sizes;
  int n_sizes;
} tn_step_writer;

void tn_step_writer_free(tn_step_writer *w);
tin_status tn_step_writer_status(const tn_step_writer *w);
/* Text that lasts as long as the writer. */
const char *tn_spell(tn_step_writer *w, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* An expression for a size in terms of the function's variables. Statements that declare its parts go to the body. */
const char *tn_spell_size(tn_step_writer *w, const tn_node *size);
const char *tn_spell_dim(tn_step_writer *w, tin_dim dim);
/* Forgets those declarations, as when their function ends. */
void tn_forget_sizes(tn_step_writer *w);

/* A block that runs `plan`, which is that of `step` or a part of it. `slots` has the address of each of its slots.
 * With a `block` that is not negative, it takes that from the context for a workspace, to fit the sizes in use. */
void tn_write_plan(tn_step_writer *w, const tn_step_record *step, const tn_plan *plan, const char *const *slots,
                   int block);
/* Returns NAME_`failure` unless the function's variables are within their bounds. */
void tn_write_size_checks(tn_step_writer *w, const char *failure);
/* Checks what else they must meet, as for a slice to lie within its tensor. */
void tn_write_requirements(tn_step_writer *w);
/* What follows the plan of step `number`: its faults, and the sizes that it found. `addresses` is by allocation. */
void tn_write_step_end(tn_step_writer *w, int number, const char *const *addresses);
void tn_write_carries(tn_step_writer *w, const char *const *addresses);

/* Follows the preamble of the kernels: the types `phase` and `program`, and the helpers of sizes. */
extern const char tn_step_declarations[];

typedef struct tn_kernels {
  tn_unit unit;
  tn_text table;        /* the initializer of an array of `program` */
  size_t scratch_bytes; /* the most that one needs, on the threads of `cpu` */
} tn_kernels;
/* Generates the writer's programs, whose names start with `prefix`. Free them even after a failure. */
tin_status tn_generate_kernels(const tn_step_writer *w, const tn_cpu *cpu, const char *prefix, tn_kernels *kernels);
void tn_kernels_free(tn_kernels *kernels);

static inline const char *tn_text_of(const tn_text *text) { return text->at ? text->at : ""; }

#endif

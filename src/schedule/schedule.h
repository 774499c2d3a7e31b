/* From a tensor graph to a flat list of steps over numbered buffers. */
#ifndef TN_SCHEDULE_H
#define TN_SCHEDULE_H

#include "ir/node.h"
#include "tinsmith/backend.h"

/* What a failed check leaves behind: see src/runtime/fault.h. */
typedef struct tn_fault {
  int64_t check; /* its number, or 0 for no fault */
  int64_t value, bound;
} tn_fault;
enum { TN_FAULT_WORDS = sizeof(tn_fault) / sizeof(int64_t) };
/* What the host puts in each word of a record that it will wait for. A graph with passes replaces it, fault or not. */
#define TN_FAULT_PENDING INT64_MIN

/* A slot that a graph writes, and what its new values follow from. */
typedef struct tn_graph_output {
  int slot;
  bool checked;    /* they are bad if a check fails */
  bool whole;      /* it is written in place, all of it */
  uint64_t inputs; /* has bit i % 64 for each other slot i that they come from */
} tn_graph_output;

/* A graph that names no memory and no value of a variable, so that one schedule serves every run.
 *
 * Its leaves are CONST, IOTA, EMPTY, PARAM and SCALAR. It has no weak dtype, no DETACH, CONTIGUOUS_BACKWARD or CHECK,
 * and no placement with several devices. A PARAM is dense and row-major,
 * and means the values that its slot holds when the run starts. Slots do not overlap in memory. CALLs that are
 * left become steps. */
typedef struct tn_graph {
  int n_params; /* slots for PARAMs and results together */
  /* Values to compute, each into a slot of its own that no PARAM names, laid out as a PARAM is. */
  int n_results;
  tn_node *const *results;
  const int *result_slots;
  const int *result_devices;
  /* Writes to carry out in place: each is the last of a chain of AFTERs that starts at a PARAM. Any other AFTER
   * leaves the PARAMs alone. Readers of earlier versions see those, wherever they are in the graph. */
  int n_effects;
  tn_node *const *effects;
  const tin_target *(*target_of)(int device);
  /* Of a graph on one device that runs on its caller's memory. The last so many results make up a backward pass: steps
   * that run at a later time than the forward pass, which has the other results and the effects. What the one leaves
   * for the other lies in the slot `saved_slot`. */
  bool has_passes;
  int n_backward_results, saved_slot;
  /* Results of products and convolutions that may round their float32 operands to TF32. */
  int n_rounded;
  tn_node *const *rounded;
  /* For the runtime. The words of the fault record are the slots from `n_params` on, and the last effects. */
  bool has_record;
  int record_device, n_outputs;
  const tn_graph_output *outputs;
} tn_graph;

/* A slot of the graph, or a temporary: a part of a workspace or a slot that other buffers use at other times. */
typedef struct tn_schedule_buffer {
  int device;
  int slot;          /* or -1 */
  size_t offset;     /* in either, a multiple of 256 */
  size_t bytes;      /* at the upper bounds of its sizes, as the offset is */
  tn_node *size;     /* the bytes in use if they are symbolic, else NULL */
  bool is_temporary; /* the memory plan chose its place */
} tn_schedule_buffer;

typedef enum tn_step_kind {
  TN_STEP_KERNEL,
  TN_STEP_COPY, /* buffers[1] to buffers[0], on another device: all, or as many bytes as its scalar says */
  TN_STEP_CALL, /* one buffer and operand for each tensor argument, one scalar for each INDEX argument, then more */
} tn_step_kind;

typedef struct tn_step {
  tn_step_kind kind;
  int device;
  int n_buffers;
  const int *buffers;
  int scratch; /* a buffer that only this step uses, or -1: see tn_add_scratch */
  int n_scalars;
  tn_node *const *scalars; /* a SCALAR of the graph, or INDEX arithmetic on those */
  const char *origin;      /* of the first value that it computes */
  const tin_kernel *kernel;
  tn_node *call;
  const tin_operand *operands;          /* symbolic dims at their upper bounds */
  const tin_operand_scalars *at_launch; /* of a named call with symbolic dims, else NULL */
} tn_step;

typedef struct tn_workspace {
  int device;
  size_t bytes;
} tn_workspace;

typedef struct tn_schedule {
  tn_object object;
  int n_steps, n_buffers, n_workspaces;
  int n_forward_steps; /* the rest are the backward pass */
  size_t saved_bytes;
  tn_step *steps;
  tn_schedule_buffer *buffers;
  const tn_workspace *workspaces;
  tn_arena arena;
  tn_nodes held; /* the nodes that steps point to */
} tn_schedule;

/* The caller gets one reference. */
tn_schedule *tn_schedule_graph(const tn_graph *graph);

/* Gives step i a scratch buffer of `bytes[i]`, where that is not 0, and plans the memory again. So what a kernel needs
 * for itself, which is known only once it is compiled, can lie where other buffers do at other times. */
bool tn_add_scratch(tn_schedule *schedule, const tn_graph *graph, const size_t *bytes);

/* Sets the digest of a kernel that is otherwise complete. */
void tn_digest_kernel(tin_kernel *kernel);

#endif

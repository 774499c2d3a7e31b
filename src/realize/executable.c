/* Executables. Their slots are the inputs, the results, the saved memory, and then the constants. */
#include "tinsmith/executable.h"

#include "realize/realize.h"
#include "runtime/program.h"
#include "tensor/build.h"
#include "transform/checks.h"
#include "transform/enclose.h"
#include "transform/lower.h"

#include <string.h>

enum { N_PASSES = 2 }; /* forward and backward */

struct tin_executable {
  tn_object object;
  tn_device *device;
  tn_plan *plans[N_PASSES];
  bool *uses[N_PASSES]; /* each slot */
  size_t workspace_bytes[N_PASSES];
  int n_inputs, saved_slot;
  size_t *input_bytes, saved_bytes;
  tn_buffers constants; /* for each slot, NULL or a buffer with a reference */
  bool has_constants, has_backward;
  tn_nodes variables;          /* a SCALAR for each input that is one; these and the next have a reference */
  tn_nodes requirements;       /* each must be at least 0 */
  tn_scalars scalars;          /* one for each slot, then those of a general plan */
  tin_executable *unsized;     /* with a reference: what tin_executable_at made this from */
  bool lacks_values, has_zero; /* a value of 0 may leave tensors with no memory */
  tn_digest options;
  bool has_run, is_captured;
};

static bool keep_node(tn_nodes *nodes, tn_node *node) { return node && TN_PUSH(nodes, node) && tn_ref(node); }

static void free_nodes(tn_nodes *nodes) {
  for (int i = 0; i < nodes->count; i++) tn_unref(nodes->at[i]);
  tn_free(nodes->at);
}

static void destroy_executable(tn_object *object) {
  tin_executable *executable = (tin_executable *)object;
  if (executable->has_constants && !executable->unsized && executable->device->streams)
    executable->device->streams->wait_for_all(executable->device->handle);
  for (int i = 0; i < executable->constants.count; i++) tn_unref(executable->constants.at[i]);
  for (int i = 0; i < N_PASSES; i++) {
    tn_unref(executable->plans[i]);
    tn_free(executable->uses[i]);
  }
  tn_unref(executable->unsized);
  free_nodes(&executable->variables);
  free_nodes(&executable->requirements);
  tn_free(executable->scalars.at);
  tn_free(executable->constants.at);
  tn_free(executable->input_bytes);
  tn_free(executable);
}

static const tn_class executable_class = {"executable", destroy_executable};

static tn_digest current_options(void) {
  tn_digest options = {0};
  tn_digest_options(&options);
  return options;
}

/* Making one. */

typedef struct builder {
  tin_executable *executable;
  const tn_placement *placement;
  tn_enclosure enclosure;
  tn_nodes roots; /* the results, the rounded nodes, then the latest values of the inputs */
} builder;

static bool is_pending(const tn_enclosure *enclosure, const tn_node *node) {
  (void)enclosure, (void)node;
  return true;
}

static bool add_roots(builder *build, tin_tensor *const *tensors, int count) {
  for (int i = 0; i < count; i++) {
    tn_node *node = tn_node_of(tensors[i]);
    if (!node || !TN_PUSH(&build->roots, node)) return false;
  }
  return true;
}

static bool add_inputs(builder *build, tin_tensor *const *inputs, int count) {
  for (int i = 0; i < count; i++) {
    tn_node *index = tn_index_of(inputs[i]);
    if (!(index && index->op == TIN_OP_VARIABLE ? TN_PUSH(&build->roots, index) : add_roots(build, &inputs[i], 1)))
      return false;
  }
  return true;
}

static tn_node *parameter(const builder *build, int slot, const tn_node *like) {
  return tn_leaf(TIN_OP_PARAM, slot, like->shape, like->rank, like->dtype, build->placement);
}

/* Copies what the graph read from outside, and has `moved` take its parameter to the executable's device. */
static bool add_constant(builder *build, int slot, tn_map *moved) {
  tn_node *node = build->enclosure.arguments.at[slot];
  if (node->op != TIN_OP_BUFFER || tn_has_symbolic_size(node))
    return tn_fail(
        TIN_ERR_UNSUPPORTED,
        "executable: the results need a variable or a parameter that is no input, or a constant of symbolic shape");
  tin_tensor *copy = tin_clone(tn_tensor_new(node), build->executable->device->name);
  if (tin_realize(&copy, 1) != TIN_OK) return false;
  tn_buffer *buffer = tn_version_of(copy->storage->node)->buffers[0];
  if (tn_buffer_verify(buffer) != TIN_OK || tn_device_synchronize(buffer->device) != TIN_OK) return false;
  if (!TN_PUSH(&build->executable->constants, buffer)) return false;
  tn_ref(buffer);
  build->executable->has_constants = true;
  tn_node *before = tn_leaf(TIN_OP_PARAM, slot, node->shape, node->rank, node->dtype, node->placement);
  tn_node *after = parameter(build, slot, node);
  return before && after && tn_map_set(moved, before, after);
}

/* Leaves the roots in terms of slots alone. */
static bool enclose(builder *build, int n_inputs) {
  tn_node *const *inputs = build->roots.at + build->roots.count - n_inputs;
  int saved_slot = build->executable->saved_slot;
  size_t *bytes = build->executable->input_bytes = TN_NEW(size_t, n_inputs);
  if (!bytes) return false;
  for (int i = 0; i < n_inputs; i++)
    bytes[i] = inputs[i]->symbolic && (inputs[i]->op == TIN_OP_VARIABLE || tn_has_symbolic_size(inputs[i]))
                   ? SIZE_MAX
                   : tn_stored_bytes(inputs[i], inputs[i]->dtype);
  for (int slot = 0; slot <= saved_slot; slot++) {
    tn_node *input = slot < n_inputs ? inputs[slot] : NULL;
    if (input && input->op != TIN_OP_VARIABLE) input = parameter(build, slot, input);
    if ((slot < n_inputs && !input) || !tn_enclosure_add(&build->enclosure, input, input)) return false;
    if (!TN_PUSH(&build->executable->constants, NULL)) return false;
  }
  if (!tn_enclose(&build->enclosure, build->roots.at, build->roots.count)) return false;

  tn_map moved = {0};
  bool ok = true;
  for (int slot = saved_slot + 1; ok && slot < build->enclosure.arguments.count; slot++)
    ok = add_constant(build, slot, &moved);
  ok = ok && tn_substitute(build->roots.at, build->roots.count, &moved);
  tn_map_free(&moved);
  return ok;
}

/* Replaces the inputs among the roots by the writes to those that have changed. */
static bool keep_effects(builder *build, int n_inputs) {
  int first = build->roots.count -= n_inputs;
  for (int slot = 0; slot < n_inputs; slot++) {
    tn_node *latest = build->roots.at[first + slot];
    if (latest->op == TIN_OP_SCALAR) {
      if (!keep_node(&build->executable->variables, latest)) return false;
      continue;
    }
    tn_node *input = parameter(build, slot, latest);
    if (latest != input && !(build->roots.at[build->roots.count++] = tn_stored(input, input, latest))) return false;
  }
  return true;
}

static tin_status measure(tin_executable *executable) {
  for (int i = 0; i < N_PASSES; i++)
    TN_TRY(tn_plan_measure(executable->plans[i], executable->scalars.at, &executable->workspace_bytes[i],
                           &executable->saved_bytes));
  return TIN_OK;
}

static bool add_requirements(tin_executable *executable, const tn_nodes *roots) {
  tn_nodes found = {0};
  bool ok = !executable->lacks_values || tn_find_requirements(roots->at, roots->count, &found);
  for (int i = 0; ok && i < found.count; i++) ok = keep_node(&executable->requirements, found.at[i]);
  tn_free(found.at);
  return ok;
}

static bool make_plans(builder *build, tn_graph *graph, int n_inputs) {
  tin_executable *executable = build->executable;
  int *slots = TN_SCRATCH(int, graph->n_results), *devices = TN_SCRATCH(int, graph->n_results);
  if (!slots || !devices || !enclose(build, n_inputs) || !keep_effects(build, n_inputs)) return false;
  tn_node **roots = build->roots.at;
  for (int i = 0; i < graph->n_results; i++) {
    slots[i] = n_inputs + i;
    devices[i] = build->placement->devices[0];
    if (!(roots[i] = tn_placed(roots[i], build->placement))) return false;
  }
  executable->lacks_values = executable->variables.count > 0;
  if (!tn_lower(roots, build->roots.count) || !add_requirements(executable, &build->roots)) return false;

  graph->n_params = build->enclosure.arguments.count;
  graph->results = roots;
  graph->result_slots = slots;
  graph->result_devices = devices;
  graph->rounded = roots + graph->n_results;
  graph->effects = graph->rounded + graph->n_rounded;
  graph->n_effects = build->roots.count - graph->n_results - graph->n_rounded;
  while (executable->scalars.count < graph->n_params)
    if (!TN_PUSH(&executable->scalars, (tin_scalar){0})) return false;
  tn_arena arena = {0};
  bool ok = tn_lower_checks(graph, &arena) && tn_family_passes(graph, executable->device, executable->plans,
                                                               &executable->saved_bytes, &executable->scalars);
  tn_arena_free(&arena);
  return ok;
}

static tin_executable *make_executable(builder *build, tn_graph *graph, int n_inputs) {
  tn_device *device = tn_devices[build->placement->devices[0]];
  if (tn_n_parts(build->placement) > 1 || !(device->target.host_memory || device->streams))
    return tn_fail(TIN_ERR_UNSUPPORTED, "executable: %s is not one CPU or CUDA device",
                   tn_placement_name(build->placement));
  tin_executable *executable = build->executable = tn_object_new(&executable_class, sizeof *executable);
  if (!executable) return NULL;
  executable->device = device;
  executable->n_inputs = n_inputs;
  executable->saved_slot = graph->saved_slot;
  executable->options = current_options();
  executable->has_backward = graph->n_backward_results > 0;

  tin_scope scope = tin_scope_begin();
  bool ok = make_plans(build, graph, n_inputs);
  tin_scope_end(scope);
  for (int i = 0; ok && i < N_PASSES; i++) {
    executable->uses[i] = TN_NEW(bool, graph->n_params);
    ok = executable->uses[i] != NULL;
    if (ok) executable->workspace_bytes[i] = tn_plan_needs(executable->plans[i], executable->uses[i]);
  }
  if (ok && (executable->lacks_values || measure(executable) == TIN_OK)) return tn_to_scope(executable);
  tn_unref(executable);
  return NULL;
}

static tin_executable *new_executable(const char *device, tin_tensor *const *inputs, int n_inputs,
                                      tin_tensor *const *results, int n_results, int n_backward,
                                      tin_tensor *const *rounded, int n_rounded) {
  tn_entry entry = tn_enter();
  builder build = {.placement = tn_placement_named(device), .enclosure.is_inside = is_pending};
  tn_graph graph = {.n_results = n_results,
                    .target_of = tn_device_target,
                    .has_passes = true,
                    .n_backward_results = n_backward,
                    .saved_slot = n_inputs + n_results,
                    .n_rounded = n_rounded};
  bool ok = build.placement && add_roots(&build, results, n_results) && add_roots(&build, rounded, n_rounded) &&
            add_inputs(&build, inputs, n_inputs);
  tin_executable *executable = ok ? make_executable(&build, &graph, n_inputs) : NULL;
  tn_enclosure_free(&build.enclosure);
  tn_free(build.roots.at);
  return tn_leave_with(entry, executable);
}

tin_executable *tin_executable_new(const char *device, tin_tensor *const *inputs, int n_inputs,
                                   tin_tensor *const *results, int n_results, int n_backward,
                                   tin_tensor *const *rounded, int n_rounded) {
  if (!tn_check_tensors("executable", inputs, n_inputs) || !tn_check_tensors("executable", results, n_results) ||
      !tn_check_tensors("executable", rounded, n_rounded))
    return NULL;
  if (n_backward < 0 || n_backward > n_results)
    return tn_fail(TIN_ERR_VALUE, "executable: %d of %d results cannot be the backward pass", n_backward, n_results);

  tin_executable *executable =
      new_executable(device, inputs, n_inputs, results, n_results, n_backward, rounded, n_rounded);
  if (executable || tin_error_kind() != TIN_ERR_UNSUPPORTED || tn_can_compile_for_host()) return executable;

  /* The cache may lack a named call, whose body can still be interpreted. */
  tn_thread_option earlier = tn_swap_option(TN_OPTION_INTERPRET, (tn_thread_option){.is_set = true, .value = 1});
  executable = new_executable(device, inputs, n_inputs, results, n_results, n_backward, rounded, n_rounded);
  tn_swap_option(TN_OPTION_INTERPRET, earlier);
  if (executable) executable->options = current_options();
  return executable;
}

/* Binding constants and sizes. */

static tin_executable *copy_executable(const tin_executable *original) {
  tin_executable *copy = tn_to_pool(tn_object_new(&executable_class, sizeof *copy));
  if (!copy) return NULL;
  tn_object object = copy->object;
  *copy = *original;
  copy->object = object;
  copy->is_captured = false;
  copy->unsized = NULL;
  copy->constants = (tn_buffers){0};
  copy->variables = copy->requirements = (tn_nodes){0};
  copy->scalars = (tn_scalars){0};
  int n_slots = original->constants.count;
  bool ok = (copy->input_bytes = TN_NEW(size_t, copy->n_inputs));
  if (ok) memcpy(copy->input_bytes, original->input_bytes, (size_t)copy->n_inputs * sizeof(size_t));
  for (int i = 0; i < N_PASSES; i++) {
    tn_ref(copy->plans[i]);
    if (!(copy->uses[i] = TN_NEW(bool, n_slots))) ok = false;
    if (ok) memcpy(copy->uses[i], original->uses[i], (size_t)n_slots);
  }
  for (int i = 0; ok && i < n_slots; i++)
    if ((ok = TN_PUSH(&copy->constants, original->constants.at[i]))) tn_ref(copy->constants.at[i]);
  for (int i = 0; ok && i < original->variables.count; i++) ok = keep_node(&copy->variables, original->variables.at[i]);
  for (int i = 0; ok && i < original->requirements.count; i++)
    ok = keep_node(&copy->requirements, original->requirements.at[i]);
  for (int i = 0; ok && i < original->scalars.count; i++) ok = TN_PUSH(&copy->scalars, original->scalars.at[i]);
  return ok ? copy : NULL;
}

static bool bind_constant(tin_executable *executable, int64_t slot, const tin_tensor *constant) {
  if (slot < 0 || slot >= executable->n_inputs || executable->constants.at[slot])
    return tn_fail(TIN_ERR_INDEX, "executable_bind: %lld is no input that is still to be given", (long long)slot);
  const tn_version *version = tn_version_of(constant->storage->node);
  tn_buffer *buffer = tn_is_computed(version) ? version->buffers[0] : NULL;
  if (!buffer || !tn_buffer_is_shared(buffer) || buffer->block || tn_devices[buffer->device] != executable->device)
    return tn_fail(TIN_ERR_VALUE, "executable_bind: the constant for input %lld must come from tin_from_memory, on %s",
                   (long long)slot, executable->device->name);
  if (executable->device->streams && (uintptr_t)buffer->memory.base % 16)
    return tn_fail(TIN_ERR_VALUE, "executable_bind: the address of input %lld is no multiple of 16", (long long)slot);
  size_t bytes = executable->input_bytes[slot];
  if (tn_plan_writes(executable->plans[0], (int)slot))
    return tn_fail(TIN_ERR_VALUE, "executable_bind: input %lld is written", (long long)slot);
  if (bytes == SIZE_MAX) return tn_fail(TIN_ERR_VALUE, "executable_bind: input %lld is symbolic", (long long)slot);
  if (bytes != buffer->bytes)
    return tn_fail(TIN_ERR_VALUE, "executable_bind: input %lld has %zu bytes, not %zu", (long long)slot, bytes,
                   buffer->bytes);
  executable->constants.at[slot] = tn_ref(buffer);
  executable->uses[0][slot] = false;
  return executable->has_constants = true;
}

tin_executable *tin_executable_bind(tin_executable *executable, const int64_t *slots, int n_slots,
                                    tin_tensor *const *constants, int n_constants) {
  if (!executable) return tn_failure("executable_bind"), NULL;
  if (!tn_check_tensors("executable_bind", constants, n_constants)) return NULL;
  if (n_slots != n_constants || (n_slots > 0 && !slots))
    return tn_fail(TIN_ERR_VALUE, "executable_bind: %d constants need as many slots, not %d", n_constants, n_slots);
  if (executable->has_backward)
    return tn_fail(TIN_ERR_UNSUPPORTED, "executable_bind: the executable has a backward pass");
  tn_entry entry = tn_enter();
  tin_executable *bound = copy_executable(executable);
  for (int i = 0; bound && i < n_slots; i++)
    if (!bind_constant(bound, slots[i], constants[i])) bound = NULL;
  return tn_leave_with(entry, bound ? tn_to_scope(tn_ref(bound)) : NULL);
}

static tin_status set_values(tin_executable *executable, const int64_t *values) {
  for (int i = 0; i < executable->variables.count; i++) {
    const tn_node *variable = executable->variables.at[i];
    if (values[i] < variable->lo || values[i] > variable->hi)
      return tin_fail(TIN_ERR_VALUE, "executable_at: %lld is outside the bounds of input %lld, %lld to %lld",
                      (long long)values[i], (long long)variable->args[0], (long long)variable->lo,
                      (long long)variable->hi);
    executable->scalars.at[variable->args[0]].i = values[i];
    executable->has_zero = values[i] == 0 || (i > 0 && executable->has_zero);
  }
  for (int64_t i = 0, room; i < executable->requirements.count; i++) {
    TN_TRY(tn_index_evaluate(executable->requirements.at[i], executable->scalars.at, &room));
    if (room < 0)
      return tin_fail(TIN_ERR_VALUE, "executable_at: a slice or a size is out of range by %lld", -(long long)room);
  }
  executable->lacks_values = false;
  return measure(executable);
}

tin_executable *tin_executable_at(tin_executable *executable, const int64_t *values, int n_values) {
  if (!executable || !tn_check_list("executable_at", values, n_values)) return tn_failure("executable_at"), NULL;
  if (n_values != executable->variables.count)
    return tn_fail(TIN_ERR_VALUE, "executable_at: %d variables need as many values, not %d",
                   executable->variables.count, n_values);
  tn_entry entry = tn_enter();
  tin_executable *sized = copy_executable(executable);
  if (sized) sized->unsized = tn_ref(executable->unsized ? executable->unsized : executable), sized->has_run = true;
  return tn_leave_with(entry, sized && set_values(sized, values) == TIN_OK ? tn_to_scope(tn_ref(sized)) : NULL);
}

/* Asking. */

int64_t tin_executable_saved_bytes(const tin_executable *executable) {
  return executable ? (int64_t)executable->saved_bytes : 0;
}

int64_t tin_executable_workspace_bytes(const tin_executable *executable, bool backward) {
  return executable ? (int64_t)executable->workspace_bytes[backward] : 0;
}

bool tin_executable_uses(const tin_executable *executable, bool backward, int slot) {
  if (!executable || slot < 0 || slot > executable->saved_slot + 1) return false;
  return slot > executable->saved_slot ? executable->workspace_bytes[backward] > 0 : executable->uses[backward][slot];
}

bool tin_executable_is_current(const tin_executable *executable) {
  return executable && tn_digest_equal(executable->options, current_options());
}

/* Running. */

static tin_status check_addresses(const tin_executable *executable, bool backward, const int64_t *addresses,
                                  int count) {
  int saved_slot = executable->saved_slot;
  if (executable->lacks_values) return tin_fail(TIN_ERR_STATE, "executable: its variables need tin_executable_at");
  if (count != saved_slot + 2)
    return tin_fail(TIN_ERR_VALUE, "executable: %d addresses are needed, not %d", saved_slot + 2, count);
  bool on_host = executable->device->target.host_memory;
  for (int slot = 0; slot < count; slot++) {
    if (!tin_executable_uses(executable, backward, slot)) continue;
    int alignment = slot < executable->n_inputs ? (on_host ? 1 : 16) : (on_host ? 64 : 256);
    if (addresses[slot] % alignment)
      return tin_fail(TIN_ERR_VALUE, "executable: address %d is no multiple of %d", slot, alignment);
    bool may_be_empty = executable->has_zero;
    if (!addresses[slot] && !may_be_empty && !(on_host && slot > saved_slot))
      return tin_fail(TIN_ERR_VALUE, "executable: address %d is 0, but the pass uses it", slot);
  }
  return TIN_OK;
}

/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
static void *as_pointer(uint64_t address) { return (void *)(uintptr_t)address; }

static tin_status run(tin_executable *executable, bool backward, const int64_t *addresses, uint64_t stream) {
  bool compiles_all = !backward && executable->has_run; /* small kernels are interpreted only in a first call */
  executable->has_run = true;

  int n_given = executable->saved_slot + 1;
  tin_memory *slots = TN_SCRATCH(tin_memory, executable->constants.count);
  if (!slots) return TIN_ERR_MEMORY;
  for (int i = 0; i < n_given; i++) slots[i].base = as_pointer((uint64_t)addresses[i]);

  tn_loan loan = {slots,
                  as_pointer((uint64_t)addresses[n_given]),
                  {.handle = as_pointer(stream)},
                  executable->n_inputs,
                  executable->input_bytes};
  tn_binding bound = {executable->plans[backward],  executable->constants.at,    executable->scalars.at, &loan,
                      .compiles_all = compiles_all, .may_start_early = !backward};
  /* The replays of a captured graph would go on reading kept results after their constants had changed. */
  bound.forgoes_setup = executable->has_backward || !executable->has_constants;
  const tn_device *device = executable->device;
  if (!bound.forgoes_setup && device->streams)
    TN_TRY(device->streams->is_capturing(device->handle, loan.stream.handle, &bound.forgoes_setup));
  tin_status status = tn_plan_bind(&bound);
  if (status == TIN_OK) status = tn_binding_run_lent(&bound);
  tn_plan_unbind(&bound);
  TN_TRY(status);
  /* Nobody says when the caller's graph is gone, and until then it needs the kernels and the constants. */
  if (loan.stream.is_captured && !executable->is_captured) executable->is_captured = tn_ref(executable);
  return TIN_OK;
}

tin_status tin_executable_run(tin_executable *executable, bool backward, const int64_t *addresses, int n_addresses,
                              uint64_t stream) {
  if (!executable || !addresses) return tn_failure("executable_run");
  TN_TRY(check_addresses(executable, backward, addresses, n_addresses));
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, run(executable, backward, addresses, stream));
}

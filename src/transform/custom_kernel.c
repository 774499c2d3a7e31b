/* Custom kernels as CALL nodes that write their arguments. */
#include "transform/custom_kernel.h"

#include "tensor/build.h"
#include "transform/call.h"

#include <string.h>

/* Setting up. */

static void destroy_kernel(tn_object *object) {
  tn_custom_kernel *kernel = (tn_custom_kernel *)object;
  if (kernel->release) kernel->release(kernel->custom.context);
  tn_unref(kernel->rule);
  tn_unref(kernel->statement);
  tn_unref(kernel->placeholders);
  tn_arena_free(&kernel->arena);
  tn_free(kernel);
}

static const char *own_text(tn_custom_kernel *kernel, const char *text) {
  char *copy = TN_ARENA_NEW(&kernel->arena, char, strlen(text) + 1);
  return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

tn_custom_kernel *tn_custom_kernel_new(const char *op, const char *name) {
  static const tn_class kernel_class = {"custom kernel", destroy_kernel};
  if (!name) return tn_fail(TIN_ERR_VALUE, "%s: the name is NULL", op);
  tn_custom_kernel *kernel = tn_to_scope(tn_object_new(&kernel_class, sizeof(*kernel)));
  return kernel && (kernel->custom.name = own_text(kernel, name)) ? kernel : NULL;
}

tin_custom *tin_custom_new(const char *name, int n_written) {
  if (n_written < 1) return tn_fail(TIN_ERR_VALUE, "custom_new: a kernel must write a tensor, not %d", n_written);
  tn_entry entry = tn_enter();
  tn_custom_kernel *kernel = tn_custom_kernel_new("custom_new", name);
  if (kernel) kernel->n_written = n_written;
  return tn_leave_with(entry, kernel);
}

static tin_status check_changeable(const char *op, const tn_custom_kernel *kernel, bool is_given, bool is_code) {
  if (!kernel) return tn_failure(op);
  if (!is_given) return tin_fail(TIN_ERR_VALUE, "%s: an argument is NULL", op);
  if (kernel->has_run) return tin_fail(TIN_ERR_STATE, "%s: %s has run, and cannot change", op, kernel->custom.name);
  if (is_code && kernel->statement)
    return tin_fail(TIN_ERR_STATE, "%s: %s is made of loops, which run everywhere", op, kernel->custom.name);
  return TIN_OK;
}

static tin_status add_source(tn_custom_kernel *kernel, const char *backend, const char *text) {
  TN_TRY(check_changeable("custom_set_source", kernel, backend && text, true));
  if (!tn_is_identifier(kernel->custom.name))
    return tin_fail(TIN_ERR_VALUE, "custom_set_source: the name \"%s\" cannot be a function's", kernel->custom.name);
  tn_custom_source source = {own_text(kernel, backend), own_text(kernel, text)};
  return source.backend && source.text && TN_ARENA_PUSH(&kernel->arena, &kernel->custom.sources, source)
             ? TIN_OK
             : TIN_ERR_MEMORY;
}

tin_status tin_custom_set_source(tin_custom *kernel, const char *backend, const char *text) {
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, add_source((tn_custom_kernel *)kernel, backend, text));
}

tin_status tin_custom_set_host(tin_custom *custom, tin_host_function function, void *context,
                               void (*release)(void *context)) {
  tn_entry entry = tn_enter();
  tn_custom_kernel *kernel = (tn_custom_kernel *)custom;
  tin_status status = check_changeable("custom_set_host", kernel, function != NULL, true);
  if (status == TIN_OK) {
    if (kernel->release) kernel->release(custom->context);
    custom->function = function;
    custom->context = context;
    kernel->release = release;
  } else if (release) {
    release(context);
  }
  return tn_leave_status(entry, status);
}

static tin_status set_rule(tn_custom_kernel *kernel, tn_user_rule *rule) {
  if (!rule) return TIN_ERR_MEMORY;
  TN_TRY(check_changeable("custom_set_gradient", kernel, rule->function != NULL, false));
  tn_unref(kernel->rule);
  kernel->rule = tn_ref(rule);
  return TIN_OK;
}

tin_status tin_custom_set_gradient(tin_custom *kernel, tin_function rule, void *context,
                                   void (*release)(void *context)) {
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, set_rule((tn_custom_kernel *)kernel, tn_user_rule_new(rule, context, release)));
}

/* Running. */

static bool set_grid(tn_callee *callee, const int64_t *grid, int n_grid) {
  const char *name = callee->runtime.call.name;
  if (n_grid != 0 && n_grid != 3 && n_grid != 6)
    return tn_fail(TIN_ERR_VALUE, "%s: a grid has 3 or 6 numbers, not %d", name, n_grid);
  tin_scalar *attributes = TN_ARENA_NEW(&callee->arena, tin_scalar, n_grid);
  for (int i = 0; attributes && i < n_grid; i++) {
    if (grid[i] < 1) return tn_fail(TIN_ERR_VALUE, "%s: the sizes of a grid must be positive", name);
    attributes[i].i = grid[i];
  }
  callee->runtime.attributes = attributes;
  callee->runtime.n_attributes = n_grid;
  return attributes != NULL;
}

static bool list_arguments(const tn_custom_kernel *kernel, tin_tensor *const *given, int count, tn_arguments *list) {
  if (count < kernel->n_written)
    return tn_fail(TIN_ERR_VALUE, "%s writes %d tensors, but was given %d", kernel->custom.name, kernel->n_written,
                   count);
  for (int i = 0; i < count; i++) {
    tin_tensor *x = given[i];
    if (tn_is_index_argument(x) && i < kernel->n_written)
      return tn_fail(TIN_ERR_VALUE, "%s writes argument %d, which is a number", kernel->custom.name, i);
    /* Loops reach integers through their variables, so all that they are given are tensors. */
    if (tn_is_index_argument(x) && kernel->statement) x = tin_cast(x, tn_default_int());
    if (!x || !TN_PUSH(list, x)) return false;
  }
  return true;
}

static bool apply(tn_custom_kernel *kernel, tn_arguments *arguments, const int64_t *grid, int n_grid) {
  int n_given = arguments->count;
  tn_node *body = kernel->statement ? tn_loops_body(kernel, arguments) : tn_sink(NULL, 0);
  tn_call_kind kind = kernel->statement ? TN_CALL_LOOPS : TN_CALL_CUSTOM;
  tn_callee *callee = body ? tn_callee_new(kind, kernel->custom.name, arguments->count) : NULL;
  if (!callee || !set_grid(callee, grid, n_grid) || !tn_loops_mark_written(body, callee->written)) return false;
  for (int i = 0; i < kernel->n_written; i++) callee->written[i] = true;
  callee->runtime.custom = kernel->statement ? NULL : tn_ref(kernel);
  callee->rule = tn_ref(kernel->rule);

  kernel->has_run = true;
  bool called = tn_callee_seal(callee, body) && tn_call_kernel(callee, body, arguments->at);
  callee->n_explicit_slots = n_given;
  return called;
}

tin_status tin_custom_run(tin_custom *custom, tin_tensor *const *arguments, int n_arguments, const int64_t *grid,
                          int n_grid) {
  if (!custom || !tn_check_tensors(custom->name, arguments, n_arguments) || !tn_check_list(custom->name, grid, n_grid))
    return tn_failure("custom_run");
  tn_entry entry = tn_enter();
  tn_custom_kernel *kernel = (tn_custom_kernel *)custom;
  tn_arguments list = {0};
  bool applied = list_arguments(kernel, arguments, n_arguments, &list) && apply(kernel, &list, grid, n_grid);
  tn_free(list.at);
  return tn_leave_status(entry, applied ? TIN_OK : tn_failure("custom_run"));
}

/* Recording runs a function on examples, and so moves whatever state it keeps: weights that it trains, a cache, a
 * count. This puts that state back, both for the caller and for the exported code to start from.
 *
 * It listens in on the first run's observer. For each tensor from outside it holds a lazy copy, which takes memory only
 * once that tensor is written. A write that only the first run makes sets something up, and stays.
 *
 * State that the first run creates has no earlier values. If each later run writes it k times, it goes back to what it
 * held before the last k writes of the first run. */
#include "export/state.h"

#include "tensor/build.h"
#include "tensor/journal.h"
#include "tinsmith.h"

static _Thread_local tn_export_state *watched;

static tin_tensor *copy_of_storage(tn_export_state *state, tn_storage *storage) {
  tin_tensor *copy = tn_map_get(&state->copies, storage);
  if (copy) return copy;
  copy = tn_tensor_new(storage->node);
  return copy && tn_map_set(&state->copies, storage, copy) ? copy : NULL;
}

static bool save(tn_export_state *state, tin_tensor *x) {
  tn_saved_tensor saved = {x, x->storage, copy_of_storage(state, x->storage), .had_gradient = x->grad != NULL};
  if (saved.copy) saved.view = tn_view_over(tn_peek(x), saved.copy->storage->node, false);
  if (!saved.view || !TN_PUSH(&state->saved, saved)) return false;
  tn_ref(x);
  tn_ref(saved.storage);
  tn_ref(saved.view);
  tin_retain(saved.copy);
  return true;
}

static bool save_and_use(tn_observer *observer, tin_tensor *x) {
  bool is_new = !tn_is_observed(x);
  return watched->inner->use(observer, x) && (!is_new || save(watched, x));
}

/* The gradient that is there may be added to. */
static bool save_and_access_grad(tn_observer *observer, tin_tensor *x, bool sets) {
  if (!save_and_use(observer, x)) return false;
  bool is_new = x->grad && !sets && !tn_is_observed(x->grad) && !tn_is_lost(tn_version_of(x->grad->storage->node));
  return watched->inner->grad_access(observer, x, sets) && (!is_new || save(watched, x->grad));
}

/* The writes in the body of a loop are taken back, and made again by the loop. */
static void note_write(tn_observer *observer, tn_storage *storage) {
  tn_export_state *state = watched;
  int64_t lineage = tn_version_of(storage->node)->lineage;
  bool is_created = lineage >= state->first_run && (observer->start == state->first_run || lineage < state->second_run);
  if (!is_created || tn_current_journal || storage->is_gradient || storage->keeps_versions) return;
  tn_saved_write write = {storage, observer->start};
  if (write.run == state->first_run) {
    state->failed |= !(write.before = tn_tensor_new(storage->node));
  }
  if (state->failed || (state->failed = !TN_PUSH(&state->writes, write))) return;
  tn_ref(storage);
  tin_retain(write.before);
}

tin_tuple *tn_run_saving_state(tn_export_state *state, tin_function function, void *context,
                               tin_tensor *const *arguments, int n_arguments) {
  tn_observer *observer = tn_current_observer;
  tn_observer_methods methods = *(state->inner = observer->methods);
  methods.write = note_write;
  state->latest_run = observer->start;
  if (!state->first_run) {
    state->first_run = observer->start;
    methods.use = save_and_use;
    methods.grad_access = save_and_access_grad;
  } else if (!state->second_run) {
    state->second_run = observer->start;
  }
  observer->methods = &methods;
  watched = state;
  tin_tuple *results = function(context, arguments, n_arguments);
  observer->methods = state->inner;
  return state->failed ? NULL : results;
}

static bool keeps_changing(const tn_export_state *state, const tin_tensor *x) {
  const tn_version *version = x ? tn_version_of(x->storage->node) : NULL;
  return version && version->serial >= state->latest_run && !tn_is_lost(version);
}

static tin_status write_back(tin_tensor *x, tin_tensor *values) {
  if (!tin_assign(x, tin_to(tin_cast(values, tin_dtype_of(x)), tin_device_of(x)))) return tn_failure("export");
  return tin_realize(&x, 1);
}

static tin_status restore(const tn_export_state *state, const tn_saved_tensor *saved) {
  tin_tensor *x = saved->handle;
  bool adds_up_gradients = keeps_changing(state, x->grad) && tn_is_write(tn_version_of(x->grad->storage->node));
  if (adds_up_gradients && !saved->had_gradient) TN_TRY(write_back(x->grad, tin_int(0)));
  if (!keeps_changing(state, x)) return TIN_OK;
  if (x->storage != saved->storage) return write_back(x, tn_tensor_new(saved->view));
  return write_back(tn_handle_new(x->storage, x->storage->node), saved->copy);
}

/* Each write of the latest run, from the last, stands for one of the first run. */
static tin_status restore_created(tn_export_state *state) {
  tn_saved_write *writes = state->writes.at;
  for (int i = state->writes.count - 1; state->second_run && i >= 0 && writes[i].run == state->latest_run; i--) {
    int first = i;
    while (first >= 0 &&
           (writes[first].storage != writes[i].storage || !writes[first].before || writes[first].is_undone))
      first--;
    if (first < 0)
      return tin_fail(TIN_ERR_STATE,
                      "export: the function's first call sets up state that only its later calls update; "
                      "create that state before the export");
    writes[first].is_undone = true;
    TN_TRY(write_back(tn_handle_new(writes[i].storage, writes[i].storage->node), writes[first].before));
  }
  return TIN_OK;
}

tin_status tn_restore_state(tn_export_state *state) {
  tin_scope scope = tin_scope_begin();
  tn_thread_option earlier = tn_swap_option(TN_OPTION_NO_GRAD, (tn_thread_option){.is_set = true, .value = 1});
  tin_status status = TIN_OK;
  for (int i = 0; status == TIN_OK && i < state->saved.count; i++) status = restore(state, &state->saved.at[i]);
  if (status == TIN_OK) status = restore_created(state);
  tn_swap_option(TN_OPTION_NO_GRAD, earlier);
  tin_scope_end(scope);

  for (const tn_saved_tensor *saved = state->saved.at; saved < state->saved.at + state->saved.count; saved++) {
    tn_unref(saved->handle);
    tn_unref(saved->storage);
    tn_unref(saved->view);
    tin_release(saved->copy);
  }
  for (int i = 0; i < state->writes.count; i++) {
    tn_unref(state->writes.at[i].storage);
    tin_release(state->writes.at[i].before);
  }
  tn_free(state->saved.at);
  tn_free(state->writes.at);
  tn_map_free(&state->copies);
  return status;
}

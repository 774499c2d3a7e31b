/* What data-parallel training needs besides the collectives: a common start, each rank's share, and checkpoints. */
#include "tensor/storage.h"
#include "tinsmith.h"

#include <stdio.h>
#include <string.h>

static bool is_on_ranks(const tin_tensor *x) { return x->placement && x->placement->n_ranks; }

static tin_status overwrite(tin_tensor *x, tin_tensor *value) { return tin_realize(TIN_TENSORS(tin_assign(x, value))); }

/* One at a time, since the ranks may have made these tensors in different ways, and so would order them differently. */
tin_status tin_copy_from_first_rank(tin_tensor *const *tensors, int n_tensors) {
  if (!tn_check_tensors("copy_from_first_rank", tensors, n_tensors)) return tn_failure("copy_from_first_rank");
  tin_status status = tin_realize(tensors, n_tensors);
  for (int i = 0; i < n_tensors && tin_world_size() > 1 && status == TIN_OK; i++) {
    tin_scope scope = tin_scope_begin();
    if (!is_on_ranks(tensors[i])) status = overwrite(tensors[i], tin_broadcast(tensors[i], 0));
    tin_scope_end(scope);
  }
  return status;
}

/* The high half of a seed moves the number of the stream, so no two small seeds share one. */
tin_status tin_seed_each_rank(int64_t seed) {
  return tin_manual_seed((int64_t)((uint64_t)seed + ((uint64_t)tin_world_rank() << 32)));
}

tin_tensor *tin_own_share(tin_tensor *x, int axis) {
  if (!tn_check_axis("own_share", x, axis)) return NULL;
  int ranks = tin_world_size();
  tin_dim length = tin_rank(x) ? tin_size(x, axis) : TN_DIM_INVALID;
  if (tn_dim_is_symbolic(length) || length % ranks != 0)
    return tn_fail(TIN_ERR_VALUE, "own_share: axis %d of shape %s does not split evenly across %d ranks", axis,
                   tn_shape_of(x).text, ranks);
  return tin_narrow(x, axis, length / ranks * tin_world_rank(), length / ranks);
}

static int first_even_axis(const tin_tensor *x) {
  for (int axis = 0; axis < x->rank; axis++)
    if (x->shape[axis] > 0 && x->shape[axis] % tin_world_size() == 0) return axis;
  return TIN_NONE;
}

tin_status tin_split_across_ranks(tin_tensor *const *tensors, int n_tensors) {
  if (!tn_check_tensors("split_across_ranks", tensors, n_tensors)) return tn_failure("split_across_ranks");
  tin_status status = TIN_OK;
  for (int i = 0; i < n_tensors && tin_world_size() > 1 && status == TIN_OK; i++) {
    tin_tensor *x = tensors[i];
    if (first_even_axis(x) == TIN_NONE) continue;
    const char *ranks = tin_ranks(tin_device_of(x));
    if (!ranks) return tn_failure("split_across_ranks");
    tin_scope scope = tin_scope_begin();
    status = tin_realize(TIN_TENSORS(tin_replace(x, tin_shard(x, ranks, first_even_axis(x)))));
    tin_scope_end(scope);
  }
  return status;
}

/* Checkpoints. Only rank 0 touches the file. */

/* Gives every rank the `status` of rank 0, and its message. */
static tin_status tell_others(tin_status status) {
  struct {
    tin_status status;
    char message[508];
  } outcome = {status};
  if (tin_world_size() == 1) return status;
  if (status != TIN_OK) snprintf(outcome.message, sizeof outcome.message, "%s", tin_error_message());
  tin_tensor *bytes = tin_from_data(&outcome, TIN_DIMS(sizeof outcome), TIN_UINT8, "CPU");
  TN_TRY(tin_read(tin_broadcast(bytes, 0), &outcome, sizeof outcome));
  return outcome.status == TIN_OK ? TIN_OK : tin_fail(outcome.status, "%s", outcome.message);
}

typedef struct checkpoint {
  const char *path;
  const char *const *names;
  tin_tensor *const *tensors;
  int count;
  tn_arena arena;
} checkpoint;

static tin_status name_by_position(checkpoint *c) {
  enum { LONGEST = 12 };
  const char **names = TN_ARENA_NEW(&c->arena, const char *, c->count);
  char *text = TN_ARENA_NEW(&c->arena, char, (size_t)c->count *LONGEST);
  if (!names || !text) return TIN_ERR_MEMORY;
  for (int i = 0; i < c->count; i++, text += LONGEST) {
    snprintf(text, LONGEST, "%d", i);
    names[i] = text;
  }
  c->names = names;
  return TIN_OK;
}

static tin_status save(checkpoint *c) {
  tin_tensor **whole = TN_ARENA_NEW(&c->arena, tin_tensor *, c->count);
  if (!whole) return TIN_ERR_MEMORY;
  TN_TRY(tin_realize(c->tensors, c->count));
  for (int i = 0; i < c->count; i++) {
    whole[i] = c->tensors[i];
    if (!is_on_ranks(whole[i]) || tin_shard_axis(whole[i]) == TIN_NONE) continue;
    tin_scope scope = tin_scope_begin();
    tin_tensor *gathered = tin_to(whole[i], "CPU");
    tin_status status = tin_realize(&gathered, 1);
    if (tin_world_rank() == 0)
      whole[i] = tin_scope_return(scope, gathered);
    else
      tin_scope_end(scope);
    TN_TRY(status);
  }
  if (tin_world_rank() > 0) return tell_others(TIN_OK);
  return tell_others(tin_safetensors_save(c->path, c->names, c->count, whole, c->count, NULL, 0));
}

static tin_status read_all(const checkpoint *c, tin_tensor **stored) {
  tin_archive *archive = tin_archive_load(c->path);
  for (int i = 0; archive && i < c->count; i++) {
    const tin_tensor *x = c->tensors[i], *found = stored[i] = tin_archive_get(archive, c->names[i]);
    if (!found) return tn_failure("checkpoint_load");
    if (found->dtype != x->dtype || found->rank != x->rank ||
        memcmp(found->shape, x->shape, (size_t)x->rank * sizeof(tin_dim)) != 0)
      return tin_fail(TIN_ERR_VALUE, "checkpoint_load: '%s' is %s of shape %s in %s, but the tensor is %s of shape %s",
                      c->names[i], tin_dtype_name(found->dtype), tn_shape_of(found).text, c->path,
                      tin_dtype_name(x->dtype), tn_shape_of(x).text);
  }
  return archive ? TIN_OK : tn_failure("checkpoint_load");
}

static tin_status load(checkpoint *c) {
  tin_tensor **stored = TN_ARENA_NEW(&c->arena, tin_tensor *, c->count);
  if (!stored) return TIN_ERR_MEMORY;
  TN_TRY(tin_realize(c->tensors, c->count));
  tin_status status = tell_others(tin_world_rank() == 0 ? read_all(c, stored) : TIN_OK);
  for (int i = 0; i < c->count && status == TIN_OK; i++) {
    tin_scope scope = tin_scope_begin();
    tin_tensor *x = c->tensors[i];
    tin_tensor *value = tin_broadcast(stored[i] ? stored[i] : tin_empty(x->shape, x->rank, x->dtype, "CPU"), 0);
    status = overwrite(x, tin_shard_like(value, x));
    tin_scope_end(scope);
  }
  return status;
}

static tin_status with_checkpoint(const char *op, tin_status (*act)(checkpoint *), checkpoint c, int n_names) {
  if (!c.path || !tn_check_tensors(op, c.tensors, c.count) || !tn_check_list(op, c.names, n_names))
    return tn_failure(op);
  if (n_names != 0 && n_names != c.count)
    return tin_fail(TIN_ERR_VALUE, "%s: there are %d names for %d tensors", op, n_names, c.count);
  tin_scope scope = tin_scope_begin();
  tin_status status = n_names == 0 ? name_by_position(&c) : TIN_OK;
  if (status == TIN_OK) status = act(&c);
  tin_scope_end(scope);
  tn_arena_free(&c.arena);
  return status;
}

tin_status tin_checkpoint_save(const char *path, const char *const *names, int n_names, tin_tensor *const *tensors,
                               int n_tensors) {
  return with_checkpoint("checkpoint_save", save, (checkpoint){path, names, tensors, n_tensors}, n_names);
}

tin_status tin_checkpoint_load(const char *path, const char *const *names, int n_names, tin_tensor *const *tensors,
                               int n_tensors) {
  return with_checkpoint("checkpoint_load", load, (checkpoint){path, names, tensors, n_tensors}, n_names);
}

/* Lists of devices by name, and moving tensors onto them. */
#include "ir/registry.h"
#include "tensor/build.h"
#include "tensor/observer.h"
#include "tensor/storage.h"
#include "tinsmith/distributed.h"
#include "tinsmith/shard.h"

#include <string.h>
#include <strings.h>

enum { WHOLE = -1, LONGEST_NAME = 63 };
#define ON_RANKS "@RANKS"

/* The device whose name is the first `length` characters of `list`. */
static int find_listed(const char *list, size_t length) {
  char name[LONGEST_NAME + 1] = {0};
  memcpy(name, list, TN_MIN(length, LONGEST_NAME));
  return tn_device_find(name);
}

static const tn_placement *placement_listed(const char *list) {
  int devices[TN_MAX_DEVICES], count = 0;
  for (const char *next = list;; next++) {
    next += strspn(next, " ");
    size_t length = strcspn(next, ",");
    int device = find_listed(next, length);
    if (device < 0) return NULL;
    if (count == TN_MAX_DEVICES) return tn_fail(TIN_ERR_VALUE, "a list can have at most %d devices", TN_MAX_DEVICES);
    for (int i = 0; i < count; i++)
      if (devices[i] == device)
        return tn_fail(TIN_ERR_VALUE, "the list \"%s\" has %s twice", list, tn_device_name(device));
    devices[count++] = device;
    next += length;
    if (!*next) return tn_place(devices, count, WHOLE);
  }
}

const tn_placement *tn_placement_named(const char *name) {
  if (name && strchr(name, ',')) return placement_listed(name);
  const char *suffix = name ? strchr(name, '@') : NULL;
  bool on_ranks = suffix && strcasecmp(suffix, ON_RANKS) == 0;
  int device = on_ranks ? find_listed(name, (size_t)(suffix - name)) : tn_device_find(name);
  return device < 0 ? NULL : on_ranks ? tn_place_on_ranks(device, tin_world_size()) : tn_place(&device, 1, WHOLE);
}

const char *tn_placement_name(const tn_placement *placement) {
  static tn_map names; /* kept for good, as placements are */
  if (tn_n_parts(placement) == 1) return tn_device_name(placement->devices[0]);
  const char *known = tn_map_get(&names, placement);
  if (known) return known;
  tn_text list = {0};
  for (int i = 0; i < placement->n_devices; i++)
    tn_text_add(&list, "%s%s", i ? "," : "", tn_device_name(placement->devices[i]));
  if (placement->n_ranks) tn_text_add(&list, ON_RANKS);
  if (!list.failed && tn_map_set(&names, placement, list.at)) return list.at;
  tn_text_free(&list);
  return NULL;
}

const char *tn_first_device(const char *devices) {
  tn_entry entry = tn_enter();
  const tn_placement *placement = tn_placement_named(devices);
  tn_leave(entry);
  return placement ? tn_device_name(placement->devices[0]) : NULL;
}

const char *tin_ranks(const char *device) {
  tn_entry entry = tn_enter();
  const tn_placement *own = tn_placement_named(device), *all = NULL;
  if (own && own->n_devices > 1)
    tin_fail(TIN_ERR_VALUE, "ranks: a rank takes part with one device, not with the list %s", device);
  else if (own)
    all = tn_place_on_ranks(own->devices[0], tin_world_size());
  const char *name = all ? tn_placement_name(all) : NULL;
  tn_leave(entry);
  return name;
}

static tin_tensor *shard(tin_tensor *x, const tn_placement *devices, int axis) {
  if (!devices || (axis != TIN_NONE && !tn_check_axis("shard", x, axis))) return NULL;
  int count = tn_n_parts(devices);
  axis = axis == TIN_NONE || count == 1 ? WHOLE : tn_axis_of(x, axis);
  if (axis != WHOLE && (x->rank == 0 || tn_dim_is_symbolic(x->shape[axis]) || x->shape[axis] % count != 0))
    return tn_fail(TIN_ERR_VALUE, "shard: axis %d of shape %s does not split evenly across %d devices", axis,
                   tn_shape_of(x).text, count);
  const tn_placement *placement = tn_with_axis(devices, axis);
  tn_node *node = placement ? tn_node_of(x) : NULL;
  if (node && node->placement == placement) return tn_tensor_same(x);
  tin_tensor *copy = tn_tensor_new(tn_placed(node ? tn_cast(node, tn_strong_dtype(node->dtype)) : NULL, placement));
  return tn_is_shared(x) ? tn_snapshot("shard", copy) : copy;
}

tin_tensor *tin_shard(tin_tensor *x, const char *device, int axis) {
  if (!tn_check_tensor("shard", x)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, shard(x, tn_placement_named(device), axis));
}

tin_tensor *tin_shard_like(tin_tensor *x, tin_tensor *like) {
  if (!tn_check_tensors("shard_like", TIN_TENSORS(x, like))) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, like->placement ? shard(x, like->placement, tin_shard_axis(like)) : tn_tensor_same(x));
}

int tin_shard_axis(tin_tensor *x) {
  if (!x || !x->placement) return TIN_NONE;
  tn_entry entry = tn_enter();
  const tn_node *view = x->view ? x->view : x->storage->node;
  int axis = view->placement && view->placement->axis != WHOLE ? view->placement->axis : TIN_NONE;
  tn_leave(entry);
  return axis;
}

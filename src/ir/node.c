/* Making and freeing nodes. Every live node is in a bucket where its spec leads, so that equal nodes are one object.
 *
 * The first bucket to try is the short list of users that its newest operand keeps, which is likely to be in cache.
 * Leaves, and nodes that find that list full, go to a hash table.
 *
 * A node is a single allocation: the struct, its edges, its args and, unless it borrows an operand's, its shape. */
#include "ir/internal.h"

enum { FIRST_BUCKETS = 4096, MAX_LISTED_USERS = 4, MAX_DIM_ARGS = 2 * TIN_MAX_RANK + 1 };

static tn_node *first_buckets[FIRST_BUCKETS];
static struct {
  tn_node **buckets;
  size_t n_buckets, n_entries, n_nodes;
  uint64_t next_serial;
} table = {first_buckets, FIRST_BUCKETS};

size_t tn_node_count(void) { return table.n_nodes; }

static tn_node **bucket_of(uint64_t hash) { return &table.buckets[hash & (table.n_buckets - 1)]; }

static tn_node *newest_of(tn_node *const *operands, int count) {
  tn_node *newest = NULL;
  for (int i = 0; i < count; i++)
    if (!newest || operands[i]->serial > newest->serial) newest = operands[i];
  return newest;
}

static void link_node(tn_node *node, tn_node **bucket) {
  node->next_in_bucket = *bucket;
  *bucket = node;
}

static bool grow_table(void) {
  tn_node **larger = TN_NEW(tn_node *, 2 * table.n_buckets), **smaller = table.buckets;
  if (!larger) return false;
  table.buckets = larger;
  table.n_buckets *= 2;
  for (size_t i = 0; i < table.n_buckets / 2; i++) {
    for (tn_node *node = smaller[i], *next; node; node = next) {
      next = node->next_in_bucket;
      link_node(node, bucket_of(node->bucket_hash));
    }
  }
  if (smaller != first_buckets) tn_free(smaller);
  return true;
}

static void add_to_bucket(tn_node *node, tn_node *operand) {
  node->listed_as_user = operand && operand->n_users < MAX_LISTED_USERS;
  link_node(node, node->listed_as_user ? &operand->users : bucket_of(node->bucket_hash));
  if (node->listed_as_user) operand->n_users++;
  if (!node->listed_as_user && operand) operand->users_overflowed = true;
  table.n_entries += !node->listed_as_user;
  table.n_nodes++;
}

static void remove_from_bucket(tn_node *node) {
  tn_node *operand = node->listed_as_user ? newest_of(node->src, node->n_src) : NULL;
  tn_node **link = operand ? &operand->users : bucket_of(node->bucket_hash);
  while (*link != node) link = &(*link)->next_in_bucket;
  *link = node->next_in_bucket;
  if (operand) operand->n_users--;
  table.n_entries -= !operand;
  table.n_nodes--;
}

static bool owns_shape(const tn_node *node) { return node->shape == node->args + node->n_args; }

static size_t node_bytes(int n_edges, int n_numbers) {
  return sizeof(tn_node) + (size_t)n_edges * sizeof(tn_node *) + (size_t)n_numbers * sizeof(int64_t);
}

static void destroy_node(tn_object *object) {
  tn_node *node = (tn_node *)object;
  remove_from_bucket(node);
  if (node->as_dim) tn_dim_forget(node->as_dim);
  if (node->symbolic && owns_shape(node))
    for (int i = 0; i < node->rank; i++) tn_unref(tn_dim_node(node->shape[i]));
  for (int i = 0; i < node->n_edges; i++) tn_unref(node->src[i]);
  tn_unref(node->payload);
  tn_recycle(node, node_bytes(node->n_edges, node->n_args + (owns_shape(node) ? node->rank : 0)));
}

static const tn_class node_class = {"node", destroy_node};

/* Finds the bucket, so it uses addresses: they tell apart the many nodes that differ only in their buffers. */
static uint64_t bucket_hash(const tn_node_spec *spec) {
  uint64_t hash = tn_mix((uint64_t)spec->op << 56 | (uint64_t)spec->dtype << 48, (uintptr_t)spec->payload);
  for (int i = 0; i < spec->n_src; i++) hash = tn_mix(hash, (uintptr_t)spec->src[i]);
  for (int i = 0; i < spec->n_args; i++) hash = tn_mix(hash, (uint64_t)spec->args[i]);
  return hash;
}

/* Orders the terms of a sum, so it leaves out what may differ between runs of one plan: names and bound values. */
static uint64_t structural_hash(const tn_node *node) {
  uint64_t hash = tn_mix(node->op, (uint64_t)node->dtype << 32);
  int n_args = node->op == TIN_OP_VARIABLE ? TN_MIN(node->n_args, 2) : node->n_args;
  for (int i = node->op == TIN_OP_EMPTY; i < n_args; i++)
    if (!tn_arg_is_symbolic(node->op, node->args, i)) hash = tn_mix(hash, (uint64_t)node->args[i]);
  for (int i = 0; i < node->n_edges; i++) hash = tn_mix(hash + 1, node->src[i]->hash);
  return hash;
}

static bool matches(const tn_node *node, const tn_node_spec *spec) {
  if (node->op != spec->op || node->dtype != spec->dtype || node->n_src != spec->n_src ||
      node->n_args != spec->n_args || node->placement != spec->placement || node->payload != spec->payload)
    return false;
  for (int i = 0; i < spec->n_src; i++)
    if (node->src[i] != spec->src[i]) return false;
  for (int i = 0; i < spec->n_args; i++)
    if (node->args[i] != spec->args[i]) return false;
  return true;
}

/* A node with no references is waiting for its destructor, and cannot come back. */
static tn_node *find(tn_node *first, const tn_node_spec *spec, uint64_t hash) {
  for (tn_node *node = first; node; node = node->next_in_bucket)
    if (node->bucket_hash == hash && node->object.references > 0 && matches(node, spec)) return node;
  return NULL;
}

/* Lists the nodes behind the symbolic args and returns their count, or -1 if one is no live handle. */
static int symbolic_args(const tn_node_spec *spec, tn_node **dims) {
  int count = 0;
  for (int i = 0; i < spec->n_args; i++) {
    if (!tn_arg_is_symbolic(spec->op, spec->args, i)) continue;
    if (count == MAX_DIM_ARGS) {
      tin_fail(TIN_ERR_VALUE, "a tensor can have at most %d axes", TIN_MAX_RANK);
      return -1;
    }
    if (!(dims[count++] = tn_index(spec->args[i]))) return -1;
  }
  return count;
}

static void attach_edges(tn_node *node, const tn_node_spec *spec, tn_node *const *dims) {
  tn_node **edges = (tn_node **)(node + 1);
  node->src = edges;
  node->symbolic = spec->op == TIN_OP_VARIABLE || spec->op == TIN_OP_SCALAR;
  if (spec->op == TIN_OP_AXIS) node->axes = node->main_axes = (uint32_t)1 << (spec->args[0] & 31);
  for (int i = 0; i < node->n_edges; i++) {
    edges[i] = tn_ref(i < spec->n_src ? spec->src[i] : dims[i - spec->n_src]);
    node->symbolic |= edges[i]->symbolic || i >= spec->n_src;
    node->buffers |= edges[i]->buffers;
    node->axes |= edges[i]->axes;
    if (spec->op != TIN_OP_MOD) node->main_axes |= edges[i]->main_axes;
  }
}

static void attach_args_and_shape(tn_node *node, const tn_node_spec *spec, const tn_shape *shape) {
  int64_t *args = (int64_t *)(node->src + node->n_edges);
  for (int i = 0; i < spec->n_args; i++) args[i] = spec->args[i];
  node->args = args;
  node->rank = shape->rank;
  node->shape = shape->borrowed ? shape->borrowed : args + spec->n_args;
  for (int i = 0; i < shape->rank && !shape->borrowed; i++) {
    args[spec->n_args + i] = shape->dims[i];
    if (tn_dim_is_symbolic(shape->dims[i])) tn_ref(tn_dim_node(shape->dims[i]));
  }
}

static _Thread_local const char *current_origin;

const char *tn_use_origin(const char *origin) {
  const char *earlier = current_origin;
  current_origin = origin;
  return earlier;
}

/* A new node for a spec whose dtype and placement are filled in. The caller gets its one reference. */
static tn_node *create(const tn_node_spec *spec, uint64_t hash, tn_node *operand) {
  tn_node *dims[MAX_DIM_ARGS];
  tn_shape shape;
  int n_dims = symbolic_args(spec, dims);
  if (n_dims < 0 || !tn_infer_shape(spec, &shape)) return NULL;
  if (table.n_entries >= table.n_buckets && !grow_table()) return NULL;

  int n_edges = spec->n_src + n_dims;
  tn_node *node =
      tn_object_recycled(&node_class, node_bytes(n_edges, spec->n_args + (shape.borrowed ? 0 : shape.rank)));
  if (!node) return NULL;
  node->op = spec->op;
  node->dtype = spec->dtype;
  node->n_src = spec->n_src;
  node->n_args = spec->n_args;
  node->n_edges = n_edges;
  node->placement = spec->placement;
  node->payload = tn_ref(spec->payload);
  node->origin = current_origin;
  attach_edges(node, spec, dims);
  attach_args_and_shape(node, spec, &shape);
  tn_infer_bounds(node);

  node->hash = structural_hash(node);
  node->serial = table.next_serial++;
  node->bucket_hash = hash;
  add_to_bucket(node, operand);
  return node;
}

tn_node *tn_node_make(const tn_node_spec *spec) {
  for (int i = 0; i < spec->n_src; i++)
    if (!spec->src[i]) return NULL;

  tn_node_spec whole = *spec;
  if (!whole.dtype) whole.dtype = tn_infer_dtype(spec);
  if (!whole.placement && !tn_infer_placement(spec, &whole.placement)) return NULL;
  uint64_t hash = bucket_hash(&whole);
  tn_node *operand = newest_of(spec->src, spec->n_src), *node = operand ? find(operand->users, &whole, hash) : NULL;
  if (!node && (!operand || operand->users_overflowed)) node = find(*bucket_of(hash), &whole, hash);
  return tn_to_pool(node ? tn_ref(node) : create(&whole, hash, operand));
}

/* Making CALL nodes and taking them apart. */
#include "transform/callee.h"

#include "ir/inspect.h"
#include "tensor/build.h"
#include "tensor/order.h"

#include <string.h>

static void destroy_callee(tn_object *object) {
  tn_callee *callee = (tn_callee *)object;
  tn_unref(callee->rule);
  tn_unref(callee->held);
  tn_unref(callee->runtime.custom);
  tn_arena_free(&callee->arena);
  tn_free(callee);
}

tn_callee *tn_callee_new(tn_call_kind kind, const char *name, int n_arguments) {
  static const tn_class callee_class = {"callee", destroy_callee};
  tn_callee *callee = tn_to_pool(tn_object_new(&callee_class, sizeof *callee));
  if (!callee) return NULL;
  char *own_name = TN_ARENA_NEW(&callee->arena, char, strlen(name) + 1);
  callee->written = TN_ARENA_NEW(&callee->arena, bool, n_arguments);
  callee->is_output = TN_ARENA_NEW(&callee->arena, bool, n_arguments);
  if (!own_name || !callee->written || !callee->is_output) return NULL;
  callee->runtime.call.name = memcpy(own_name, name, strlen(name) + 1);
  callee->runtime.call.written = callee->written;
  callee->runtime.call.takes_strides = kind == TN_CALL_NAMED;
  callee->runtime.call.takes_offsets = kind == TN_CALL_PRECOMPILED;
  callee->runtime.call.is_loops = kind == TN_CALL_LOOPS;
  callee->runtime.kind = kind;
  callee->n_arguments = n_arguments;
  return callee;
}

bool tn_callee_seal(tn_callee *callee, tn_node *body) {
  const tn_runtime_call *runtime = &callee->runtime;
  tn_digest *digest = &callee->runtime.call.digest;
  tn_digest_int(digest, (uint64_t)runtime->kind << 1 | callee->precompile);
  tn_digest_int(digest, (uintptr_t)runtime->custom);
  tn_digest_bytes(digest, &runtime->repetition, sizeof runtime->repetition);
  tn_digest_bytes(digest, runtime->attributes, (size_t)runtime->n_attributes * sizeof(tin_scalar));
  tn_digest_bytes(digest, callee->is_output, (size_t)callee->n_arguments);

  callee->key = *digest;
  tn_digest_bytes(&callee->key, runtime->call.name, strlen(runtime->call.name));
  tn_digest_bytes(&callee->key, callee->written, (size_t)callee->n_arguments);
  return body && tn_graph_digest(&callee->key, &body, 1);
}

static void destroy_rule(tn_object *object) {
  tn_user_rule *rule = (tn_user_rule *)object;
  if (rule->release) rule->release(rule->context);
  tn_free(rule);
}

tn_user_rule *tn_user_rule_new(tin_function function, void *context, void (*release)(void *context)) {
  static const tn_class rule_class = {"gradient rule", destroy_rule};
  tn_user_rule *rule = tn_object_new(&rule_class, sizeof *rule);
  if (rule)
    *rule = (tn_user_rule){rule->object, function, context, release};
  else if (release)
    release(context);
  return tn_to_pool(rule);
}

tn_node *tn_output_placeholder(int slot, const tin_dim *shape, int rank, tin_dtype dtype,
                               const tn_placement *placement) {
  return tn_leaf(TIN_OP_EMPTY, -1 - slot, shape, rank, dtype, placement);
}

tn_node *tn_call_node(tn_callee *callee, tn_node *body, tn_node *const *arguments) {
  tn_node **src = callee ? TN_SCRATCH(tn_node *, 1 + callee->n_arguments) : NULL;
  if (!src) return NULL;
  src[0] = body;
  for (int i = 0; i < callee->n_arguments; i++) src[1 + i] = arguments[i];
  return tn_node_make(&(tn_node_spec){
      .op = TIN_OP_CALL, .n_src = 1 + callee->n_arguments, .src = src, .payload = &callee->runtime.call.object});
}

tn_node *tn_call_result(tn_node *call, int slot) {
  if (!call) return NULL;
  tn_node *src[] = {tn_base(call->src[1 + slot]), call};
  return tn_node_make(
      &(tn_node_spec){.op = TIN_OP_AFTER, .n_src = 2, .src = src, .n_args = 1, .args = (int64_t[]){slot}});
}

int tn_body_position(const tn_callee *callee, int slot) {
  int position = 0;
  for (int i = 0; i < slot; i++) position += callee->written[i];
  return position;
}

tn_node *tn_instantiate_body(tn_node *body, tn_node *const *arguments) {
  tn_nodes order = {0};
  tn_map replacements = {0};
  bool ok = tn_toposort(&body, 1, false, &order);
  for (int i = 0; ok && i < order.count; i++) {
    tn_node *node = order.at[i];
    if (node->op == TIN_OP_PARAM || node->op == TIN_OP_SCALAR)
      ok = tn_map_set(&replacements, node, arguments[node->args[0]]);
  }
  ok = ok && tn_substitute(&body, 1, &replacements);
  tn_free(order.at);
  tn_map_free(&replacements);
  return ok ? body : NULL;
}

enum { N_CACHED_CALLS = 1024, N_PROBES = 4 };

typedef struct cached_call {
  tn_digest key;
  tn_node *call;
  int64_t last_used;
} cached_call;

static cached_call cache[N_CACHED_CALLS];
static int64_t cache_clock;

/* The entry for `key`, or else the one to replace. */
static cached_call *find_entry(tn_digest key) {
  cached_call *oldest = NULL;
  for (uint64_t probe = 0; probe < N_PROBES; probe++) {
    cached_call *entry = &cache[(key.word[0] + probe) % N_CACHED_CALLS];
    if (entry->call && tn_digest_equal(entry->key, key)) return entry;
    if (!oldest || entry->last_used < oldest->last_used) oldest = entry;
  }
  return oldest;
}

tn_node *tn_recall_call(tn_digest key) {
  cached_call *entry = find_entry(key);
  if (!entry->call || !tn_digest_equal(entry->key, key)) return NULL;
  entry->last_used = ++cache_clock;
  return tn_to_pool(tn_ref(entry->call));
}

void tn_remember_call(tn_digest key, tn_node *call) {
  cached_call *entry = find_entry(key);
  tn_node *replaced = entry->call;
  *entry = (cached_call){key, tn_ref(call), ++cache_clock};
  tn_unref(replaced);
}

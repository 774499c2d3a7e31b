/* Which buffers are constants, and the cache of what is kept from them.
 *
 * A buffer becomes a constant when one plan reads it a second time with no write in between. It then gets a stamp, a
 * number that no other values ever have. Kept results are found by their sources' stamps, so none can be stale.
 *
 * A packed copy that has all the values of a weight stands in for it: the weight gives up its memory, and is unpacked
 * if something needs it after all. Only the other kept results count against the cap. */
#include "runtime/constants.h"

#include "backend/builtin.h"

enum {
  MANY_REPEATS = 32, /* of a read, which have paid for a setup */
  SHORT_WHILE = 64,  /* runs */
  LONG_WHILE = 4096,
  MOST_RESTORES = 12, /* that lengthen the wait before the next replacement */
};

static struct {
  tn_map by_key;
  tn_kept *newest, *oldest;
  size_t bytes; /* of the results that stand in for nothing */
  int64_t clock, epoch;
  uint64_t stamps;
} cache;

void tn_constants_tick(void) { cache.clock++; }
int64_t tn_kept_epoch(void) { return cache.epoch; }
static size_t cap(void) { return (size_t)tn_option(TN_OPTION_CONSTANTS_MB) << 20; }

/* The cache. */

static bool stands_in(const tn_kept *kept) { return kept->packing && kept->sources.at[0]->constancy.stand_in == kept; }

static void link_as_newest(tn_kept *kept) {
  kept->newer = NULL;
  kept->older = cache.newest;
  *(cache.newest ? &cache.newest->newer : &cache.oldest) = kept;
  cache.newest = kept;
  cache.bytes += kept->values->bytes;
  kept->last_used = cache.clock;
}

static void unlink_kept(tn_kept *kept) {
  *(kept->newer ? &kept->newer->older : &cache.newest) = kept->older;
  *(kept->older ? &kept->older->newer : &cache.oldest) = kept->newer;
  cache.bytes -= kept->values->bytes;
}

static void leave_source(tn_kept *kept, tn_constancy *source) {
  int i = source->derived.count - 1;
  while (source->derived.at[i] != kept) i--;
  source->derived.at[i] = source->derived.at[--source->derived.count];
}

static void drop(tn_kept *kept) {
  if (!stands_in(kept)) unlink_kept(kept);
  for (int i = 0; i < kept->sources.count; i++) leave_source(kept, &kept->sources.at[i]->constancy);
  if (tn_map_get(&cache.by_key, tn_digest_word(kept->key)) == kept)
    tn_map_remove(&cache.by_key, tn_digest_word(kept->key));
  if (cache.by_key.count == 0) tn_map_free(&cache.by_key);
  cache.epoch++;
  tn_unref(kept->values);
  tn_free(kept->sources.at);
  tn_free(kept->packing);
  tn_free(kept);
}

tn_kept *tn_kept_find(tn_digest key) {
  tn_kept *kept = tn_map_get(&cache.by_key, tn_digest_word(key));
  return kept && tn_digest_equal(kept->key, key) ? kept : NULL;
}

void tn_kept_touch(tn_kept *kept) {
  if (stands_in(kept)) return;
  unlink_kept(kept);
  link_as_newest(kept);
}

/* Models that take turns, and do not fit together, must not take turns evicting each other. */
bool tn_kept_make_room(size_t bytes, const tn_buffer *source) {
  int64_t unused_since = TN_MAX(source->constancy.first_read, cache.clock - LONG_WHILE);
  while (bytes <= cap() && cache.bytes + bytes > cap() && cache.oldest->last_used < unused_since) drop(cache.oldest);
  return cache.bytes + bytes <= cap();
}

tn_kept *tn_kept_add(tn_digest key, tn_buffer *values, tn_buffer *const *sources, int n_sources,
                     const tn_packing *packing) {
  tn_kept *kept = TN_NEW(tn_kept, 1);
  if (!kept) return NULL;
  *kept = (tn_kept){key, tn_ref(values)};
  link_as_newest(kept);
  bool ok = tn_map_set(&cache.by_key, tn_digest_word(key), kept);
  for (int i = 0; ok && i < n_sources; i++) {
    ok = TN_PUSH(&kept->sources, sources[i]);
    if (ok && !(ok = TN_PUSH(&sources[i]->constancy.derived, kept))) kept->sources.count--;
  }
  if (ok && packing && (ok = (kept->packing = TN_NEW(tn_packing, 1)))) *kept->packing = *packing;
  if (ok) return kept;
  drop(kept);
  return NULL;
}

void tn_kept_trim(void) {
  while (cache.oldest) drop(cache.oldest);
}

bool tn_any_is_kept(void) { return cache.oldest; }

/* Standing in. */

void tn_note_direct_use(tn_buffer *buffer) {
  buffer->constancy.needed_until = cache.clock + ((int64_t)SHORT_WHILE << 2 * buffer->constancy.restores);
}

bool tn_may_replace(const tn_buffer *buffer) {
  return buffer->block && !buffer->constancy.was_lent && cache.clock >= buffer->constancy.needed_until;
}

void tn_kept_replace_source(tn_kept *kept) {
  tn_buffer *source = kept->sources.at[0];
  if (!kept->packing || stands_in(kept)) return;
  if (!tn_may_replace(source) || source->constancy.pins > 1) {
    if (cache.bytes > cap()) drop(kept);
    return;
  }
  unlink_kept(kept);
  source->constancy.stand_in = kept;
  tn_block_free(tn_devices[source->device], source->block, source->bytes);
  source->block = NULL;
  source->memory = (tin_memory){0};
}

tin_status tn_buffer_restore(tn_buffer *buffer) {
  tn_kept *kept = buffer->constancy.stand_in;
  if (!kept) return TIN_OK;
  if (!(buffer->block = tn_block_take(tn_devices[buffer->device], buffer->bytes))) return tn_failure("allocate");
  buffer->memory.base = buffer->block->base;
  tn_unpack(kept->packing, buffer->memory.base, tn_host_address(kept->values->memory));
  buffer->constancy.stand_in = NULL;
  tn_note_direct_use(buffer);
  buffer->constancy.restores = TN_MIN(buffer->constancy.restores + 1, MOST_RESTORES);
  link_as_newest(kept);
  if (cache.bytes > cap()) drop(kept);
  return TIN_OK;
}

/* Buffers. */

static uint64_t stamp_of(tn_constancy *c) { return c->stamp ? c->stamp : (c->stamp = ++cache.stamps); }

static void drop_derived(tn_constancy *c) {
  while (c->derived.count > 0) drop(c->derived.at[c->derived.count - 1]);
  c->stamp = 0;
}

/* The reader that is watched moves on at each power of two, so any cycle of plans is found (Brent's method). */
uint64_t tn_note_read(tn_buffer *buffer, const tn_plan *plan) {
  tn_constancy *c = &buffer->constancy;
  if (c->reads++ == 0) c->first_read = cache.clock;
  if (c->reader == plan->serial)
    c->repeats++;
  else if ((c->reads & (c->reads - 1)) == 0)
    c->reader = plan->serial;
  return tn_buffer_is_shared(buffer) || c->repeats <= c->patience ? 0 : stamp_of(c);
}

uint64_t tn_note_promised_read(tn_buffer *buffer) {
  tn_constancy *c = &buffer->constancy;
  if (c->reads++ == 0) c->first_read = cache.clock;
  return stamp_of(c);
}

void tn_buffer_varies(tn_buffer *buffer) {
  buffer->constancy.reads = buffer->constancy.repeats = buffer->constancy.reader = 0;
}

/* What was written once may well be again after as many reads, as when gradients are accumulated. */
tin_status tn_buffer_changes(tn_buffer *buffer) {
  tn_constancy *c = &buffer->constancy;
  TN_TRY(tn_buffer_restore(buffer));
  drop_derived(c);
  if (c->reads == 0) return TIN_OK;
  if (c->repeats < MANY_REPEATS) c->patience = TN_MAX(c->patience, 2 * c->repeats + 1);
  tn_note_direct_use(buffer);
  tn_buffer_varies(buffer);
  return TIN_OK;
}

void tn_constants_forget(tn_buffer *buffer) {
  const tn_device *device = tn_devices[buffer->device];
  if (buffer->constancy.is_on_stream) device->streams->wait_for_all(device->handle);
  drop_derived(&buffer->constancy);
  tn_free(buffer->constancy.derived.at);
}

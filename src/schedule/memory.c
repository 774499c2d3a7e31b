/* One workspace for each device, in which a buffer has its place from its first step to its last.
 *
 * Buffers that both a forward and a backward pass use lie one after another in the saved slot. The passes are planned
 * outwards from the point between them, the forward one against time. So each may put its temporaries in the place of
 * a saved buffer that is not yet written, or no longer read, and the forward pass in that of a result too. That is not
 * done with symbolic sizes, where each pass closes up its own buffers: see runtime/temporaries.c. */
#include "schedule/scheduler.h"

#include <string.h>

enum {
  ALIGNMENT = 256,
  LARGE_RESULT = 16 << 20, /* bytes. The addresses of smaller ones are less likely to recur, as CUDA graphs want */
};

typedef struct gap {
  size_t start, end;
} gap;

typedef struct allocator {
  tn_workspace workspace;
  TN_LIST(gap) gaps; /* in order, and never touching */
} allocator;

static size_t padded(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static void remove_gap(allocator *space, int i) {
  memmove(&space->gaps.at[i], &space->gaps.at[i + 1], (size_t)(--space->gaps.count - i) * sizeof(gap));
}

/* Takes the tightest gap that fits, or else grows the workspace. */
static size_t take(allocator *space, size_t bytes) {
  gap *gaps = space->gaps.at;
  int best = -1, last = space->gaps.count - 1;
  for (int i = 0; i <= last; i++) {
    size_t size = gaps[i].end - gaps[i].start;
    if (size >= bytes && (best < 0 || size < gaps[best].end - gaps[best].start)) best = i;
  }
  if (best < 0 && last >= 0 && gaps[last].end == space->workspace.bytes) best = last;

  size_t start = best < 0 ? space->workspace.bytes : gaps[best].start;
  space->workspace.bytes = TN_MAX(space->workspace.bytes, start + bytes);
  if (best >= 0 && (gaps[best].start += bytes) >= gaps[best].end) remove_gap(space, best);
  return start;
}

static bool give_back(tn_arena *arena, allocator *space, gap freed) {
  if (!TN_ARENA_PUSH(arena, &space->gaps, freed)) return false;
  gap *gaps = space->gaps.at;
  int i = space->gaps.count - 1;
  for (; i > 0 && gaps[i - 1].start > freed.start; i--) gaps[i] = gaps[i - 1];
  gaps[i] = freed;
  for (int right = TN_MIN(i + 1, space->gaps.count - 1); right >= TN_MAX(i, 1); right--) {
    if (gaps[right - 1].end != gaps[right].start) continue;
    gaps[right - 1].end = gaps[right].end;
    remove_gap(space, right);
  }
  return true;
}

typedef struct lifetime {
  int uses[2]; /* by steps of the forward and the backward pass that have not been planned */
  bool has_place, placed;
} lifetime;

typedef struct planner {
  tn_schedule *schedule;
  const tn_graph *graph;
  tn_arena arena;
  lifetime *lifetimes;
  bool is_symbolic, failed;
} planner;

static bool is_forward_result(const tn_graph *graph, int slot) {
  for (int i = 0; i < graph->n_results - graph->n_backward_results; i++)
    if (graph->result_slots[i] == slot) return true;
  return false;
}

static int count_buffers(const tn_step *step) { return step->n_buffers + (step->scratch >= 0); }
static int buffer_of(const tn_step *step, int i) { return i < step->n_buffers ? step->buffers[i] : step->scratch; }

/* All of a step's buffers are taken before any is given back, so they never overlap. */
static void plan_step(planner *p, allocator *space, int position) {
  const tn_step *step = &p->schedule->steps[position];
  for (int j = 0, count = count_buffers(step); j < 2 * count; j++) {
    tn_schedule_buffer *buffer = &p->schedule->buffers[buffer_of(step, j % count)];
    lifetime *life = &p->lifetimes[buffer_of(step, j % count)];
    if (!life->has_place || buffer->device != space->workspace.device) continue;
    if (!life->placed) buffer->offset = take(space, padded(buffer->bytes));
    life->placed = true;
    if (j < count || --life->uses[position >= p->schedule->n_forward_steps] > 0) continue;
    size_t bytes = buffer->is_temporary ? padded(buffer->bytes) : buffer->bytes / ALIGNMENT * ALIGNMENT;
    p->failed |= !give_back(&p->arena, space, (gap){buffer->offset, buffer->offset + bytes});
  }
}

/* Gives the bytes of workspace that the device needs. */
static size_t plan_one_pass(planner *p, int device) {
  allocator space = {.workspace.device = device};
  for (int i = 0; i < p->schedule->n_steps; i++) plan_step(p, &space, i);
  return space.workspace.bytes;
}

/* Two passes are planned in one range of offsets: the saved slot, the large results of the forward pass, and then the
 * workspace. A few bytes after each are never free, so that no buffer lies in two. */
typedef struct region {
  int slot;
  size_t start;
} region;
typedef TN_LIST(region) regions;

static size_t lay_out_regions(planner *p, regions *list) {
  tn_schedule *schedule = p->schedule;
  for (int i = 0; i < schedule->n_buffers; i++) {
    lifetime *life = &p->lifetimes[i];
    if (!life->has_place || !life->uses[0] || !life->uses[1]) continue;
    life->placed = true;
    for (int pass = 0; pass < 2; pass++) life->uses[pass] += p->is_symbolic;
    schedule->buffers[i].offset = schedule->saved_bytes;
    schedule->saved_bytes += padded(schedule->buffers[i].bytes);
  }
  p->failed |= !TN_ARENA_PUSH(&p->arena, list, (region){p->graph->saved_slot, 0});

  size_t start = schedule->saved_bytes + ALIGNMENT;
  for (int i = 0; i < schedule->n_buffers; i++) {
    tn_schedule_buffer *buffer = &schedule->buffers[i];
    if (p->is_symbolic || buffer->bytes < LARGE_RESULT || !is_forward_result(p->graph, buffer->slot)) continue;
    p->failed |= !TN_ARENA_PUSH(&p->arena, list, (region){buffer->slot, buffer->offset = start});
    p->lifetimes[i].has_place = p->lifetimes[i].placed = true;
    p->lifetimes[i].uses[1]++; /* the caller's */
    start += padded(buffer->bytes) + ALIGNMENT;
  }
  p->failed |= !TN_ARENA_PUSH(&p->arena, list, (region){-1, start});
  return start;
}

static size_t plan_two_passes(planner *p, int device) {
  tn_schedule *schedule = p->schedule;
  regions list = {0};
  size_t start = lay_out_regions(p, &list);
  allocator forward = {.workspace = {device, start}}, backward = forward;
  for (int i = schedule->n_forward_steps - 1; i >= 0; i--) plan_step(p, &forward, i);
  for (int i = schedule->n_forward_steps; i < schedule->n_steps; i++) plan_step(p, &backward, i);

  for (int i = 0; !p->failed && i < schedule->n_buffers; i++) {
    tn_schedule_buffer *buffer = &schedule->buffers[i];
    if (!p->lifetimes[i].has_place) continue;
    const region *home = &list.at[list.count - 1];
    while (home->start > buffer->offset) home--;
    buffer->slot = home->slot;
    buffer->offset -= home->start;
  }
  return TN_MAX(forward.workspace.bytes, backward.workspace.bytes) - start;
}

static bool plan_devices(planner *p) {
  tn_schedule *schedule = p->schedule;
  if (!(p->lifetimes = TN_ARENA_NEW(&p->arena, lifetime, schedule->n_buffers))) return false;
  for (int i = 0; i < schedule->n_buffers; i++) {
    tn_schedule_buffer *buffer = &schedule->buffers[i];
    if ((buffer->is_temporary |= buffer->slot < 0)) buffer->slot = -1;
    p->lifetimes[i].has_place = buffer->is_temporary && buffer->bytes > 0;
    p->is_symbolic |= buffer->size != NULL;
  }
  for (int i = 0; i < schedule->n_steps; i++)
    for (int j = 0; j < count_buffers(&schedule->steps[i]); j++)
      p->lifetimes[buffer_of(&schedule->steps[i], j)].uses[i >= schedule->n_forward_steps]++;

  TN_LIST(tn_workspace) workspaces = {0};
  for (int i = 0; i < schedule->n_buffers; i++) {
    int device = schedule->buffers[i].device;
    bool is_planned = schedule->buffers[i].slot >= 0;
    for (int j = 0; j < workspaces.count; j++) is_planned |= workspaces.at[j].device == device;
    if (is_planned) continue;
    size_t bytes = p->graph->has_passes ? plan_two_passes(p, device) : plan_one_pass(p, device);
    if (!TN_ARENA_PUSH(&schedule->arena, &workspaces, (tn_workspace){device, bytes})) return false;
  }
  schedule->workspaces = workspaces.at;
  schedule->n_workspaces = workspaces.count;
  return !p->failed;
}

bool tn_plan_memory(tn_schedule *schedule, const tn_graph *graph) {
  planner p = {schedule, graph};
  bool planned = plan_devices(&p);
  tn_arena_free(&p.arena);
  return planned;
}

bool tn_add_scratch(tn_schedule *schedule, const tn_graph *graph, const size_t *bytes) {
  tn_schedule_buffer *buffers =
      TN_ARENA_NEW(&schedule->arena, tn_schedule_buffer, schedule->n_buffers + schedule->n_steps);
  if (!buffers) return false;
  memcpy(buffers, schedule->buffers, (size_t)schedule->n_buffers * sizeof *buffers);
  for (int i = 0; i < schedule->n_steps; i++) {
    if (bytes[i] == 0) continue;
    schedule->steps[i].scratch = schedule->n_buffers++;
    buffers[schedule->steps[i].scratch] = (tn_schedule_buffer){schedule->steps[i].device, -1, .bytes = bytes[i]};
  }
  schedule->buffers = buffers;
  schedule->saved_bytes = 0;
  return tn_plan_memory(schedule, graph);
}

/* One workspace for each device, in which a buffer has its place from its first step to its last.
 *
 * Buffers that both a forward and a backward pass use lie one after another in the saved slot. The passes are planned
 * outwards from the point between them, the forward one against time. So each may put its temporaries in the place of
 * a saved buffer that is not yet written, or no longer read. */
#include "schedule/scheduler.h"

#include <string.h>

enum { ALIGNMENT = 256 };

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
  bool placed;
} lifetime;

typedef struct planner {
  tn_schedule *schedule;
  const tn_graph *graph;
  tn_arena arena;
  lifetime *lifetimes;
  bool failed;
} planner;

static bool needs_place(const tn_schedule_buffer *buffer) { return buffer->slot < 0 && buffer->bytes > 0; }
static int count_buffers(const tn_step *step) { return step->n_buffers + (step->scratch >= 0); }
static int buffer_of(const tn_step *step, int i) { return i < step->n_buffers ? step->buffers[i] : step->scratch; }

/* All of a step's buffers are taken before any is given back, so they never overlap. */
static void plan_step(planner *p, allocator *space, int position) {
  const tn_step *step = &p->schedule->steps[position];
  for (int j = 0, count = count_buffers(step); j < 2 * count; j++) {
    tn_schedule_buffer *buffer = &p->schedule->buffers[buffer_of(step, j % count)];
    lifetime *life = &p->lifetimes[buffer_of(step, j % count)];
    if (!needs_place(buffer) || buffer->device != space->workspace.device) continue;
    if (!life->placed) buffer->offset = take(space, padded(buffer->bytes));
    life->placed = true;
    if (j >= count && --life->uses[position >= p->schedule->n_forward_steps] == 0)
      p->failed |= !give_back(&p->arena, space, (gap){buffer->offset, buffer->offset + padded(buffer->bytes)});
  }
}

/* Gives the bytes of workspace that the device needs. */
static size_t plan_one_pass(planner *p, int device) {
  allocator space = {.workspace.device = device};
  for (int i = 0; i < p->schedule->n_steps; i++) plan_step(p, &space, i);
  return space.workspace.bytes;
}

/* Likewise, for the one device of two passes. While planning, the workspace follows the saved slot, after a few bytes
 * that are never free, so that no buffer lies in both. */
static size_t plan_two_passes(planner *p, int device) {
  tn_schedule *schedule = p->schedule;
  for (int i = 0; i < schedule->n_buffers; i++) {
    lifetime *life = &p->lifetimes[i];
    if (!needs_place(&schedule->buffers[i]) || !life->uses[0] || !life->uses[1]) continue;
    life->placed = true;
    schedule->buffers[i].offset = schedule->saved_bytes;
    schedule->saved_bytes += padded(schedule->buffers[i].bytes);
  }
  size_t start = schedule->saved_bytes + ALIGNMENT;
  allocator forward = {.workspace = {device, start}}, backward = forward;
  for (int i = schedule->n_forward_steps - 1; i >= 0; i--) plan_step(p, &forward, i);
  for (int i = schedule->n_forward_steps; i < schedule->n_steps; i++) plan_step(p, &backward, i);

  for (tn_schedule_buffer *buffer = schedule->buffers; buffer < schedule->buffers + schedule->n_buffers; buffer++) {
    if (!needs_place(buffer)) continue;
    if (buffer->offset < start)
      buffer->slot = p->graph->saved_slot;
    else
      buffer->offset -= start;
  }
  return TN_MAX(forward.workspace.bytes, backward.workspace.bytes) - start;
}

static bool plan_devices(planner *p) {
  tn_schedule *schedule = p->schedule;
  if (!(p->lifetimes = TN_ARENA_NEW(&p->arena, lifetime, schedule->n_buffers))) return false;
  for (int i = 0; i < schedule->n_steps; i++)
    for (int j = 0; j < count_buffers(&schedule->steps[i]); j++)
      p->lifetimes[buffer_of(&schedule->steps[i], j)].uses[i >= schedule->n_forward_steps]++;

  TN_LIST(tn_workspace) workspaces = {0};
  for (int i = 0; i < schedule->n_buffers; i++) {
    int device = schedule->buffers[i].device;
    bool is_planned = schedule->buffers[i].slot >= 0;
    for (int j = 0; j < workspaces.count; j++) is_planned |= workspaces.at[j].device == device;
    if (is_planned) continue;
    size_t bytes = p->graph->n_backward_results ? plan_two_passes(p, device) : plan_one_pass(p, device);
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
  for (int i = 0; i < schedule->n_buffers; i++) {
    buffers[i] = schedule->buffers[i];
    if (buffers[i].slot == graph->saved_slot) buffers[i].slot = -1;
  }
  for (int i = 0; i < schedule->n_steps; i++) {
    if (bytes[i] == 0) continue;
    schedule->steps[i].scratch = schedule->n_buffers++;
    buffers[schedule->steps[i].scratch] = (tn_schedule_buffer){schedule->steps[i].device, -1, .bytes = bytes[i]};
  }
  schedule->buffers = buffers;
  schedule->saved_bytes = 0;
  return tn_plan_memory(schedule, graph);
}

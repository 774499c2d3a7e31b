/* One workspace for each device, in which a buffer has its place from its first step to its last. */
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

static void give_back(tn_scheduler *s, allocator *space, gap freed) {
  if (TN_APPEND(s, &space->gaps, freed)) return;
  gap *gaps = space->gaps.at;
  int i = space->gaps.count - 1;
  for (; i > 0 && gaps[i - 1].start > freed.start; i--) gaps[i] = gaps[i - 1];
  gaps[i] = freed;
  for (int right = TN_MIN(i + 1, space->gaps.count - 1); right >= TN_MAX(i, 1); right--) {
    if (gaps[right - 1].end != gaps[right].start) continue;
    gaps[right - 1].end = gaps[right].end;
    remove_gap(space, right);
  }
}

static void plan_device(tn_scheduler *s, tn_schedule_buffer *buffers, int *uses_left, bool *placed, allocator *space) {
  const tn_schedule *schedule = s->schedule;
  for (int i = 0; i < schedule->n_steps; i++) {
    const tn_step *step = &schedule->steps[i];
    /* All of a step's buffers are taken before any is given back, so they never overlap. */
    for (int j = 0; j < 2 * step->n_buffers; j++) {
      int number = step->buffers[j % step->n_buffers];
      tn_schedule_buffer *buffer = &buffers[number];
      if (buffer->slot >= 0 || buffer->device != space->workspace.device || buffer->bytes == 0) continue;
      if (!placed[number]) buffer->offset = take(space, padded(buffer->bytes));
      placed[number] = true;
      if (j >= step->n_buffers && --uses_left[number] == 0)
        give_back(s, space, (gap){buffer->offset, buffer->offset + padded(buffer->bytes)});
    }
  }
}

bool tn_plan_memory(tn_scheduler *s, tn_schedule_buffer *buffers) {
  tn_schedule *schedule = s->schedule;
  int *uses_left = TN_ARENA_NEW(&s->arena, int, schedule->n_buffers);
  bool *placed = TN_ARENA_NEW(&s->arena, bool, schedule->n_buffers);
  if (!uses_left || !placed) return false;
  for (int i = 0; i < schedule->n_steps; i++)
    for (int j = 0; j < schedule->steps[i].n_buffers; j++) uses_left[schedule->steps[i].buffers[j]]++;

  TN_LIST(tn_workspace) workspaces = {0};
  for (int i = 0; i < schedule->n_buffers; i++) {
    bool is_planned = buffers[i].slot >= 0;
    for (int j = 0; j < workspaces.count; j++) is_planned |= workspaces.at[j].device == buffers[i].device;
    if (is_planned) continue;
    allocator space = {.workspace.device = buffers[i].device};
    plan_device(s, buffers, uses_left, placed, &space);
    if (!TN_ARENA_PUSH(&schedule->arena, &workspaces, space.workspace)) return false;
  }
  schedule->workspaces = workspaces.at;
  schedule->n_workspaces = workspaces.count;
  return !s->failed;
}

/* A list of launches as one CUDA graph.
 *
 * The graph is recorded from a stream, which is the only way to get cuBLASLt's kernels into it. When a later run has
 * other buffers or scalars, the nodes of generated kernels are changed in place. The nodes of cuBLASLt cannot be, so a
 * change to one of those needs another recording. A few are kept, since pooled outputs take turns among few addresses.
 *
 * A launch waits only for those that touch the same memory, so small kernels run beside large ones. Which buffers of a
 * plan overlap is the same in every run, wherever they lie. */
#include <string.h>

#include "backend/cuda/cuda.h"

enum { RECORDINGS = 4, PATIENCE = 2 * RECORDINGS, LOOKBACK = 16 };

/* The launches as they are in a graph: a routine for each, and their words and nodes one after another. */
typedef struct recording {
  void *graph, *executable;
  size_t scratch_bytes; /* of the device, which decides where launches share scratch memory */
  TN_LIST(const tn_cuda_routine *) routines;
  TN_LIST(uint64_t) words;
  TN_LIST(void *) nodes;
} recording;

typedef struct batch {
  recording recordings[RECORDINGS];
  int latest;
  int misses; /* runs in a row that no recording suited */
} batch;

static void erase(recording *r) {
  if (r->executable) tn_cuda.cuGraphExecDestroy(r->executable);
  if (r->graph) tn_cuda.cuGraphDestroy(r->graph);
  tn_free(r->routines.at);
  tn_free(r->words.at);
  tn_free(r->nodes.at);
  *r = (recording){0};
}

/* Memory that a launch touches. */
typedef struct span {
  tn_cuda_address start, end;
  bool written;
} span;

/* A launch that has been recorded. */
typedef struct step {
  int first_span, end_span;
  void *last_node;
  uint32_t ancestors; /* bit d is set if it waits, directly or not, for the step d + 1 before it */
} step;

typedef struct history {
  TN_LIST(step) steps;
  TN_LIST(span) spans;
} history;

static span span_of(const tn_cuda_arguments *arguments, int slot) {
  tn_cuda_address start = arguments->words[slot];
  if (arguments->job->kernel) {
    const tin_kernel_buffer *buffer = &arguments->job->kernel->buffers[slot];
    return (span){start, start + (uint64_t)(buffer->size * tin_dtype_size(buffer->dtype)), buffer->written};
  }
  if (arguments->job->call->source) return (span){0, UINT64_MAX, true}; /* a user's kernel may do anything */
  const tin_operand *operand = &arguments->job->call->operands[slot];
  int64_t last = operand->offset;
  for (int axis = 0; axis < operand->rank; axis++)
    last += (operand->shape[axis] - 1) * TN_MAX(operand->strides[axis], 0);
  return (span){start, start + (uint64_t)((last + 1) * tin_dtype_size(operand->dtype)), operand->written};
}

static bool conflict(const history *h, const step *a, const step *b) {
  for (const span *x = h->spans.at + a->first_span; x < h->spans.at + a->end_span; x++)
    for (const span *y = h->spans.at + b->first_span; y < h->spans.at + b->end_span; y++)
      if ((x->written || y->written) && x->start < y->end && y->start < x->end) return true;
  return false;
}

/* Adds a step, and tells the stream what it is to wait for. It waits for all steps that are LOOKBACK or more before it,
 * which keeps this linear: those in turn have waited for all that are out of sight. */
static tin_status add_step(void *stream, history *h, const tn_cuda_arguments *arguments) {
  step next = {.first_span = h->spans.count};
  span scratch = {arguments->scratch, arguments->scratch + arguments->routine->code.scratch_bytes, true};
  bool ok = TN_PUSH(&h->spans, scratch);
  for (int i = 0; ok && i < arguments->routine->code.n_buffers; i++) ok = TN_PUSH(&h->spans, span_of(arguments, i));
  next.end_span = h->spans.count;

  void *nodes[2 * LOOKBACK];
  size_t count = 0;
  for (int back = 0; ok && back < TN_MIN(2 * LOOKBACK - 1, h->steps.count); back++) {
    const step *earlier = &h->steps.at[h->steps.count - 1 - back];
    if (next.ancestors >> back & 1 || (back + 1 < LOOKBACK && !conflict(h, earlier, &next))) continue;
    nodes[count++] = earlier->last_node;
    next.ancestors |= (earlier->ancestors << 1 | 1) << back;
  }
  if (!ok || !TN_PUSH(&h->steps, next)) return TIN_ERR_MEMORY;
  int result = tn_cuda.cuStreamUpdateCaptureDependencies(stream, nodes, count, TN_CU_STREAM_SET_CAPTURE_DEPENDENCIES);
  return tn_cuda_check(result, "record a graph");
}

static tin_status find_latest_node(void *stream, void **node) {
  int state;
  void *const *latest;
  size_t count = 0;
  TN_TRY(
      tn_cuda_check(tn_cuda.cuStreamGetCaptureInfo_v2(stream, &state, NULL, NULL, &latest, &count), "record a graph"));
  if (count != 1) return tin_fail(TIN_ERR_DEVICE, "CUDA recorded a launch that ends in %zu nodes", count);
  *node = latest[0];
  return TIN_OK;
}

static tin_status record_launch(const tn_cuda_device *device, tn_cuda_arguments *arguments, history *h, recording *r) {
  const tn_cuda_routine *routine = arguments->routine;
  void *stream = device->capture_stream;
  if (!TN_PUSH(&r->routines, routine)) return TIN_ERR_MEMORY;
  for (int i = 0; i < arguments->count; i++)
    if (!TN_PUSH(&r->words, arguments->words[i])) return TIN_ERR_MEMORY;
  if (!routine->product && routine->kernels.count == 0) return TIN_OK;

  TN_TRY(add_step(stream, h, arguments));
  void **last_node = &h->steps.at[h->steps.count - 1].last_node;
  if (routine->product) {
    TN_TRY(tn_cublas_launch(device, arguments, stream));
    TN_TRY(find_latest_node(stream, last_node));
  }
  for (int i = 0; i < routine->kernels.count; i++) {
    TN_TRY(tn_cuda_launch_kernel(&routine->kernels.at[i], arguments, stream));
    TN_TRY(find_latest_node(stream, last_node));
    if (!TN_PUSH(&r->nodes, *last_node)) return TIN_ERR_MEMORY;
  }
  return TIN_OK;
}

static tin_status record(tn_cuda_device *device, const tin_launch *launches, int n_launches, recording *r) {
  /* Binding may build a routine and move the scratch memory, which must not happen half way through. */
  tn_cuda_arguments arguments;
  for (int i = 0; i < n_launches; i++) TN_TRY(tn_cuda_bind(device, &launches[i], &(size_t){0}, &arguments));
  r->scratch_bytes = device->scratch_bytes;

  int result = tn_cuda.cuStreamBeginCapture_v2(device->capture_stream, TN_CU_STREAM_CAPTURE_MODE_RELAXED);
  TN_TRY(tn_cuda_check(result, "record a graph"));
  tin_status status = TIN_OK;
  history h = {0};
  size_t cursor = 0;
  for (int i = 0; i < n_launches && status == TIN_OK; i++) {
    status = tn_cuda_bind(device, &launches[i], &cursor, &arguments);
    if (status == TIN_OK) status = record_launch(device, &arguments, &h, r);
  }
  tn_free(h.steps.at);
  tn_free(h.spans.at);
  result = tn_cuda.cuStreamEndCapture(device->capture_stream, &r->graph);
  TN_TRY(status);
  TN_TRY(tn_cuda_check(result, "record a graph"));
  return tn_cuda_check(tn_cuda.cuGraphInstantiateWithFlags(&r->executable, r->graph, 0), "prepare a graph");
}

/* Counts the launches that differ from the recording, or gives -1 if it cannot be changed to suit. With `change`, does.
 */
static tin_status compare(tn_cuda_device *device, const tin_launch *launches, recording *r, bool change,
                          int *differences) {
  tn_cuda_arguments arguments;
  int word = 0, node = 0;
  size_t cursor = 0;
  *differences = r->executable && r->scratch_bytes == device->scratch_bytes ? 0 : -1;
  for (int i = 0; i < r->routines.count && *differences >= 0; i++) {
    TN_TRY(tn_cuda_bind(device, &launches[i], &cursor, &arguments));
    const tn_cuda_routine *routine = arguments.routine;
    size_t bytes = (size_t)arguments.count * sizeof(uint64_t);
    bool differs = bytes && memcmp(r->words.at + word, arguments.words, bytes) != 0;
    *differences = routine != r->routines.at[i] || (differs && routine->product) ? -1 : *differences + differs;
    for (int k = 0; change && differs && k < routine->kernels.count; k++) {
      tn_cuda_kernel_call kernel = routine->kernels.at[k];
      kernel.parameters = arguments.pointers;
      TN_TRY(tn_cuda_check(tn_cuda.cuGraphExecKernelNodeSetParams_v2(r->executable, r->nodes.at[node + k], &kernel),
                           "update a graph"));
    }
    if (change && differs) memcpy(r->words.at + word, arguments.words, bytes);
    word += arguments.count;
    node += routine->kernels.count;
  }
  return TIN_OK;
}

/* Leaves `b->latest` at a recording of exactly these launches, if one can be made so without recording again. */
static tin_status reuse(tn_cuda_device *device, batch *b, const tin_launch *launches, bool *found) {
  int differences = -1;
  for (int i = 0; i < RECORDINGS && differences < 0; i++) {
    int candidate = (b->latest + i) % RECORDINGS;
    TN_TRY(compare(device, launches, &b->recordings[candidate], false, &differences));
    if (differences >= 0) b->latest = candidate;
  }
  *found = differences >= 0;
  return differences > 0 ? compare(device, launches, &b->recordings[b->latest], true, &differences) : TIN_OK;
}

static tin_status run(tn_cuda_device *device, batch *b, const tin_launch *launches, int n_launches) {
  bool found;
  TN_TRY(reuse(device, b, launches, &found));
  b->misses = found ? 0 : b->misses % (1 << 20) + 1;
  /* Recording costs more than launching, so where addresses never repeat, try it only now and then. */
  if (b->misses > PATIENCE && (b->misses & (b->misses - 1))) {
    for (int i = 0; i < n_launches; i++) TN_TRY(tn_cuda_start(device, &launches[i]));
    return TIN_OK;
  }
  if (!found) {
    b->latest = (b->latest + 1) % RECORDINGS;
    erase(&b->recordings[b->latest]);
    TN_TRY(record(device, launches, n_launches, &b->recordings[b->latest]));
  }
  return tn_cuda_check(tn_cuda.cuGraphLaunch(b->recordings[b->latest].executable, device->stream), "launch a graph");
}

tin_status tn_cuda_launch_batch(void *handle, void **kept, const tin_launch *launches, int n_launches) {
  if (!*kept) *kept = TN_NEW(batch, 1);
  batch *b = *kept;
  if (!b) return TIN_ERR_MEMORY;
  tn_cuda_enter(handle);
  tin_status status = run(handle, b, launches, n_launches);
  if (status != TIN_OK) erase(&b->recordings[b->latest]);
  return tn_cuda_leave(handle, status);
}

void tn_cuda_discard_batch(void *handle, void *kept) {
  batch *b = kept;
  tn_cuda_enter(handle);
  for (int i = 0; i < RECORDINGS; i++) erase(&b->recordings[i]);
  tn_cuda_leave(handle, TIN_OK);
  tn_free(b);
}

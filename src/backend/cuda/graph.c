/* A list of launches as one CUDA graph.
 *
 * The graph is recorded from a stream, which is the only way to get cuBLASLt's kernels into it. When a later run has
 * other buffers or scalars, the nodes of generated kernels are changed in place. The nodes of cuBLASLt cannot be, so
 * their arguments are a recording's key. Allocators come back to the same addresses, so a key that is seen a second
 * time is recorded. Until then the launches are made one by one.
 *
 * A launch waits only for those that touch the same memory, so small kernels run beside large ones. Which buffers of a
 * plan overlap is the same in every run, wherever they lie, unless they shift with sizes. Then launches go in order. */
#include <string.h>

#include "backend/cuda/cuda.h"

enum {
  RECORDINGS = 64,         /* enough for a model whose layers are one compiled function */
  RUNS_FOR_RECORDING = 16, /* once there are that many: making one costs as much as several runs */
  LOOKBACK = 16,
};

/* The launches as they are in a graph: their words and nodes, one after another. */
typedef struct recording {
  void *graph, *executable;
  uint64_t key;
  int64_t last_run;
  TN_LIST(uint64_t) words;
  TN_LIST(void *) nodes;
} recording;

typedef struct batch {
  TN_LIST(recording) recordings;
  uint64_t missed[2 * RECORDINGS]; /* a ring of the latest keys that had none */
  int64_t runs, misses, recorded;
} batch;

static void erase(recording *r) {
  if (r->executable) tn_cuda.cuGraphExecDestroy(r->executable);
  if (r->graph) tn_cuda.cuGraphDestroy(r->graph);
  tn_free(r->words.at);
  tn_free(r->nodes.at);
  *r = (recording){0};
}

/* Memory that a launch touches. */
typedef struct address_range {
  tn_cuda_address start, end;
  bool written;
} address_range;

/* A launch that has been recorded. */
typedef struct step {
  int first_range, end_range;
  void *last_node;
  uint32_t ancestors; /* bit d is set if it waits, directly or not, for the step d + 1 before it */
} step;

typedef struct history {
  TN_LIST(step) steps;
  TN_LIST(address_range) ranges;
  bool may_shift;
} history;

static address_range range_of(const tn_cuda_arguments *arguments, int slot) {
  tn_cuda_address start = arguments->words[slot];
  if (arguments->job->kernel) {
    const tin_kernel_buffer *buffer = &arguments->job->kernel->buffers[slot];
    return (address_range){start, start + (uint64_t)(buffer->size * tin_dtype_size(buffer->dtype)), buffer->written};
  }
  if (arguments->job->call->source) return (address_range){0, UINT64_MAX, true}; /* a user's kernel may do anything */
  const tin_operand *operand = &arguments->job->call->operands[slot];
  int64_t last = operand->offset;
  for (int axis = 0; axis < operand->rank; axis++)
    last += (operand->shape[axis] - 1) * TN_MAX(operand->strides[axis], 0);
  return (address_range){start, start + (uint64_t)((last + 1) * tin_dtype_size(operand->dtype)), operand->written};
}

static bool conflict(const history *h, const step *a, const step *b) {
  if (h->may_shift) return true;
  for (const address_range *x = h->ranges.at + a->first_range; x < h->ranges.at + a->end_range; x++)
    for (const address_range *y = h->ranges.at + b->first_range; y < h->ranges.at + b->end_range; y++)
      if ((x->written || y->written) && x->start < y->end && y->start < x->end) return true;
  return false;
}

/* Adds a step, and tells the stream what it is to wait for. It waits for all steps that are LOOKBACK or more before it,
 * which keeps this linear: those in turn have waited for all that are out of sight. */
static tin_status add_step(void *stream, history *h, const tn_cuda_arguments *arguments) {
  step next = {.first_range = h->ranges.count};
  address_range scratch = {arguments->scratch, arguments->scratch + arguments->routine->code.scratch_bytes, true};
  bool ok = TN_PUSH(&h->ranges, scratch);
  for (int i = 0; ok && i < arguments->routine->code.n_buffers; i++) ok = TN_PUSH(&h->ranges, range_of(arguments, i));
  next.end_range = h->ranges.count;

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
  for (int i = 0; i < arguments->count; i++)
    if (!TN_PUSH(&r->words, arguments->words[i])) return TIN_ERR_MEMORY;
  if (!routine->product && routine->kernels.count == 0) return TIN_OK;

  TN_TRY(tn_cuda_encode_maps(arguments));
  TN_TRY(add_step(stream, h, arguments));
  void **last_node = &h->steps.at[h->steps.count - 1].last_node;
  if (routine->product) {
    TN_TRY(tn_cublas_launch(device, arguments, stream));
    TN_TRY(find_latest_node(stream, last_node));
  }
  for (int i = 0; i < routine->kernels.count; i++) {
    TN_TRY(tn_cuda_launch_kernel(arguments, i, stream));
    TN_TRY(find_latest_node(stream, last_node));
    if (!TN_PUSH(&r->nodes, *last_node)) return TIN_ERR_MEMORY;
  }
  return TIN_OK;
}

/* The launches of one run, and where they go. */
typedef struct launch_request {
  tn_cuda_device *device;
  tn_stream *stream;
  const tin_launch *launches;
  int count;
  bool may_shift;
} launch_request;

static tin_status bind(const launch_request *run, int number, size_t *cursor, tn_cuda_arguments *arguments) {
  return tn_cuda_bind(run->device, run->stream, &run->launches[number], cursor, arguments);
}

static tin_status record(const launch_request *run, recording *r) {
  void *stream = run->device->capture_stream;
  TN_TRY(tn_cuda_check(tn_cuda.cuStreamBeginCapture_v2(stream, TN_CU_STREAM_CAPTURE_MODE_RELAXED), "record a graph"));
  tin_status status = TIN_OK;
  tn_cuda_arguments arguments;
  history h = {.may_shift = run->may_shift};
  size_t cursor = 0;
  for (int i = 0; i < run->count && status == TIN_OK; i++) {
    status = bind(run, i, &cursor, &arguments);
    if (status == TIN_OK) status = record_launch(run->device, &arguments, &h, r);
  }
  tn_free(h.steps.at);
  tn_free(h.ranges.at);
  int result = tn_cuda.cuStreamEndCapture(stream, &r->graph);
  TN_TRY(status);
  TN_TRY(tn_cuda_check(result, "record a graph"));
  return tn_cuda_check(tn_cuda.cuGraphInstantiateWithFlags(&r->executable, r->graph, 0), "prepare a graph");
}

/* Gives the nodes of generated kernels the arguments of this run. */
static tin_status update(const launch_request *run, recording *r) {
  tn_cuda_arguments arguments;
  int word = 0, node = 0;
  size_t cursor = 0;
  for (int i = 0; i < run->count; i++) {
    TN_TRY(bind(run, i, &cursor, &arguments));
    const tn_cuda_routine *routine = arguments.routine;
    size_t bytes = (size_t)arguments.count * sizeof(uint64_t);
    bool differs = bytes && memcmp(r->words.at + word, arguments.words, bytes) != 0;
    if (differs) TN_TRY(tn_cuda_encode_maps(&arguments));
    for (int k = 0; differs && k < routine->kernels.count; k++) {
      tn_cuda_kernel_call kernel;
      TN_TRY(tn_cuda_kernel_for(&arguments, k, &kernel));
      TN_TRY(tn_cuda_check(tn_cuda.cuGraphExecKernelNodeSetParams_v2(r->executable, r->nodes.at[node + k], &kernel),
                           "update a graph"));
    }
    if (differs) memcpy(r->words.at + word, arguments.words, bytes);
    word += arguments.count;
    node += routine->kernels.count;
  }
  return TIN_OK;
}

/* What an update cannot change. The size of the scratch memory decides which launches share a part of it. Binding may
 * build a routine and move that memory, which is therefore over once a key recurs. */
static tin_status key_of(const launch_request *run, uint64_t *key) {
  tn_cuda_arguments arguments;
  tn_digest digest = {0};
  size_t cursor = 0;
  if (run->stream == &run->device->stream) tn_digest_int(&digest, run->device->scratch_bytes);
  for (int i = 0; i < run->count; i++) {
    TN_TRY(bind(run, i, &cursor, &arguments));
    tn_digest_int(&digest, (uintptr_t)arguments.routine);
    for (int j = 0; arguments.routine->product && j < arguments.count; j++) tn_digest_int(&digest, arguments.words[j]);
  }
  *key = digest.word[0] | 1;
  return TIN_OK;
}

static bool is_worth_recording(batch *b, uint64_t key) {
  bool recurs = false;
  for (int i = 0; i < TN_COUNT(b->missed); i++) recurs |= b->missed[i] == key;
  if (!recurs) b->missed[b->misses++ % TN_COUNT(b->missed)] = key;
  return recurs && b->recorded < RECORDINGS + b->runs / RUNS_FOR_RECORDING;
}

/* An empty recording: a new one, or the one that was used least recently. */
static recording *make_room(batch *b) {
  if (b->recordings.count < RECORDINGS)
    return TN_PUSH(&b->recordings, (recording){0}) ? &b->recordings.at[b->recordings.count - 1] : NULL;
  recording *oldest = b->recordings.at;
  for (recording *r = oldest; r < b->recordings.at + RECORDINGS; r++)
    if (r->last_run < oldest->last_run) oldest = r;
  erase(oldest);
  return oldest;
}

static tin_status launch_each(const launch_request *run) {
  for (int i = 0; i < run->count; i++) TN_TRY(tn_cuda_start(run->device, run->stream, &run->launches[i]));
  return TIN_OK;
}

static tin_status launch(const launch_request *run, batch *b) {
  int state = 0;
  TN_TRY(tn_cuda_check(tn_cuda.cuStreamGetCaptureInfo_v2(run->stream->handle, &state, NULL, NULL, NULL, NULL),
                       "use a stream"));
  run->stream->is_captured = state != 0;
  if (run->stream->is_captured || run->count == 1) return launch_each(run);

  uint64_t key;
  TN_TRY(key_of(run, &key));
  b->runs++;
  recording *r = NULL;
  for (int i = 0; !r && i < b->recordings.count; i++)
    if (b->recordings.at[i].key == key) r = &b->recordings.at[i];
  if (!r && !is_worth_recording(b, key)) return launch_each(run);
  if (!r && !(r = make_room(b))) return TIN_ERR_MEMORY;

  b->recorded += !r->executable;
  tin_status status = r->executable ? update(run, r) : record(run, r);
  if (status != TIN_OK) {
    erase(r);
    return status;
  }
  r->key = key;
  r->last_run = b->runs;
  return tn_cuda_check(tn_cuda.cuGraphLaunch(r->executable, run->stream->handle), "launch a graph");
}

tin_status tn_cuda_launch_batch(void *handle, tn_stream *stream, void **kept, const tin_launch *launches,
                                int n_launches, bool may_shift) {
  if (!stream) stream = &((tn_cuda_device *)handle)->stream;
  if (!*kept && !(*kept = TN_NEW(batch, 1))) return TIN_ERR_MEMORY;
  tn_cuda_enter(handle);
  return tn_cuda_leave(handle, launch(&(launch_request){handle, stream, launches, n_launches, may_shift}, *kept));
}

void tn_cuda_discard_batch(void *handle, void *kept) {
  batch *b = kept;
  tn_cuda_enter(handle);
  for (int i = 0; i < b->recordings.count; i++) erase(&b->recordings.at[i]);
  tn_cuda_leave(handle, TIN_OK);
  tn_free(b->recordings.at);
  tn_free(b);
}

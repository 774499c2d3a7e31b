/* What a model's code calls as it runs. */
#include "backend/cpu/host.h"
#include "backend/cpu/pool.h"
#include "compiled/model.h"

enum { PAGE = 4096 };

char *tn_compiled_allocate(size_t bytes) {
  char *memory = tn_alloc_aligned(TN_MAX(bytes, 1));
  if (memory) tn_advise_huge_pages(memory, bytes);
  return memory;
}

static char *enlarge(struct tn_session_block *block, size_t bytes) {
  if (block->at && block->bytes >= bytes) return block->at;
  tn_free(block->at);
  block->bytes = bytes;
  return block->at = tn_compiled_allocate(bytes);
}

static char *take(tn_code_context *context, int64_t block, int64_t bytes) {
  return enlarge(&((tn_session *)context)->blocks[block], (size_t)TN_MAX(bytes, 0));
}

/* A page apart, so that one thread's prefetches do not take lines from the next. */
static size_t local_stride(size_t local_bytes) { return local_bytes ? local_bytes + PAGE : 0; }

typedef struct running_phase {
  tn_phase_function *run;
  void *const *buffers;
  const tin_scalar *scalars;
  char *shared, *local;
  size_t stride;
} running_phase;

static void run_tasks(void *context, int thread, int64_t first, int64_t end) {
  const running_phase *p = context;
  p->run(p->buffers, p->scalars, p->shared, p->local + (size_t)thread * p->stride, first, end);
}

static void launch(tn_code_context *context, const tn_code_program *program, void *const *buffers,
                   const tin_scalar *scalars) {
  const tn_session *session = (tn_session *)context;
  char *shared = session->scratch.at;
  running_phase p = {
      NULL, buffers, scalars, shared, shared + program->shared_bytes, local_stride((size_t)program->local_bytes)};
  for (const tn_code_phase *phase = program->phases; phase < program->phases + program->n_phases; phase++) {
    int threads = (int)TN_MAX(TN_MIN(session->threads, phase->n_tasks), 1);
    for (int i = 0; p.stride && i < threads; i++) *(int64_t *)(p.local + (size_t)i * p.stride) = 0;
    p.run = phase->run;
    tn_pool_run(run_tasks, &p, phase->n_tasks, threads);
  }
}

void tn_session_free(tn_session *session) {
  for (int64_t i = 0; session->blocks && i < session->model->code->n_blocks; i++) tn_free(session->blocks[i].at);
  void *arrays[] = {session->blocks,
                    session->scratch.at,
                    session->context.inputs,
                    session->context.input_shapes,
                    session->context.output_shapes,
                    session};
  for (int i = 0; i < TN_COUNT(arrays); i++) tn_free(arrays[i]);
}

static tn_session *new_session(tin_compiled *model) {
  tn_session *session = TN_NEW(tn_session, 1);
  if (!session) return NULL;
  *session = (tn_session){{launch, take, .constants = model->constants}, model};
  tn_code_context *context = &session->context;
  if ((session->blocks = TN_NEW(struct tn_session_block, model->code->n_blocks)) &&
      (context->inputs = TN_NEW(const void *, model->inputs.count)) &&
      (context->input_shapes = TN_NEW(const int64_t *, model->inputs.count)) &&
      (context->output_shapes = TN_NEW(int64_t *, model->outputs.count)))
    return session;
  tn_session_free(session);
  return NULL;
}

tn_session *tn_session_take(tin_compiled *model) {
  tn_entry entry = tn_enter();
  tn_session *session = model->idle;
  if (session) model->idle = session->next;
  tn_leave(entry);
  if (!session && !(session = new_session(model))) return NULL;
  session->threads = tn_host_threads();
  if (enlarge(&session->scratch, model->shared_bytes + (size_t)session->threads * local_stride(model->local_bytes)))
    return session;
  tn_session_free(session);
  return NULL;
}

void tn_session_give_back(tn_session *session) {
  tn_entry entry = tn_enter();
  session->next = session->model->idle;
  session->model->idle = session;
  tn_leave(entry);
}

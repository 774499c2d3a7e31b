/* Counted objects, the lock that guards their counts, and the two stacks of references that each thread keeps: its
 * user's scopes, and the pool of the library's own temporaries. */
#include "base/containers.h"

#include <pthread.h>

typedef TN_LIST(tn_object *) reference_stack;

typedef struct thread_state {
  int lock_depth;
  bool registered; /* for clean-up when the thread exits */
  bool destroying;
  tn_object *dead; /* objects that wait for their destructor */
  reference_stack scopes, pool;
} thread_state;

static _Thread_local thread_state this_thread;
static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t hooks_once = PTHREAD_ONCE_INIT;
static pthread_key_t exit_key;
static bool has_exit_key;

static void *start_object(tn_object *object, const tn_class *cls) {
  if (object) *object = (tn_object){cls, .references = 1};
  return object;
}

void *tn_object_new(const tn_class *cls, size_t size) { return start_object(tn_alloc(1, size), cls); }

void *tn_object_recycled(const tn_class *cls, size_t size) { return start_object(tn_alloc_recycled(size), cls); }

void tn_destroy(tn_object *object) {
  thread_state *thread = &this_thread;
  object->next_dead = thread->dead;
  thread->dead = object;
  if (thread->destroying) return;

  thread->destroying = true;
  while (thread->dead) {
    tn_object *next = thread->dead;
    thread->dead = next->next_dead;
    next->cls->destroy(next);
  }
  thread->destroying = false;
}

static void *push(reference_stack *stack, tn_object *object) {
  if (!object || TN_PUSH(stack, object)) return object;
  tn_unref(object);
  return NULL;
}

/* A destructor may use the stack, so each reference leaves it before it is dropped. */
static void pop_to(reference_stack *stack, size_t height) {
  while ((size_t)stack->count > height) tn_unref(stack->at[--stack->count]);
}

void *tn_to_scope(void *object) { return push(&this_thread.scopes, object); }

void *tn_to_pool(void *object) { return push(&this_thread.pool, object); }

typedef struct scratch_array {
  tn_object object;
  max_align_t items[];
} scratch_array;

static void destroy_scratch(tn_object *object) { tn_free(object); }

void *tn_scratch(int count, size_t size) {
  static const tn_class scratch_class = {"scratch", destroy_scratch};
  scratch_array *block = tn_to_pool(tn_object_new(&scratch_class, sizeof *block + (size_t)count * size));
  return block ? block->items : NULL;
}

/* The forking thread holds the lock across the fork, so the child never sees another thread's half-done work. */
static void before_fork(void) {
  if (this_thread.lock_depth == 0) pthread_mutex_lock(&library_lock);
}

static void after_fork(void) {
  if (this_thread.lock_depth == 0) pthread_mutex_unlock(&library_lock);
}

static void at_thread_exit(void *state) {
  thread_state *thread = state;
  tn_enter();
  pop_to(&thread->scopes, 0);
  tn_leave(0);
  tn_free(thread->scopes.at);
  tn_free(thread->pool.at);
  *thread = (thread_state){0};
}

static void install_hooks(void) {
  pthread_atfork(before_fork, after_fork, after_fork);
  has_exit_key = pthread_key_create(&exit_key, at_thread_exit) == 0;
}

/* A thread that exits after the library was unloaded must not call into it. */
__attribute__((destructor)) static void remove_hooks(void) {
  if (has_exit_key) pthread_key_delete(exit_key);
}

static void register_thread(thread_state *thread) {
  pthread_once(&hooks_once, install_hooks);
  thread->registered = !has_exit_key || pthread_setspecific(exit_key, thread) == 0;
}

tn_entry tn_enter(void) {
  thread_state *thread = &this_thread;
  if (thread->lock_depth == 0) {
    if (!thread->registered) register_thread(thread);
    pthread_mutex_lock(&library_lock);
  }
  thread->lock_depth++;
  return (tn_entry)thread->pool.count;
}

void tn_leave(tn_entry entry) {
  thread_state *thread = &this_thread;
  pop_to(&thread->pool, entry);
  if (--thread->lock_depth == 0) pthread_mutex_unlock(&library_lock);
}

int tn_unlock(void) {
  int depth = this_thread.lock_depth;
  this_thread.lock_depth = 0;
  if (depth > 0) pthread_mutex_unlock(&library_lock);
  return depth;
}

void tn_relock(int depth) {
  if (depth > 0) pthread_mutex_lock(&library_lock);
  this_thread.lock_depth = depth;
}

tin_scope tin_scope_begin(void) { return (tin_scope)this_thread.scopes.count; }

void tin_scope_end(tin_scope scope) {
  if (scope >= (tin_scope)this_thread.scopes.count) return;
  tn_entry entry = tn_enter();
  pop_to(&this_thread.scopes, scope);
  tn_leave(entry);
}

void *tin_scope_return(tin_scope scope, void *object) {
  tn_entry entry = tn_enter();
  tn_ref(object);
  pop_to(&this_thread.scopes, scope);
  object = tn_to_scope(object);
  tn_leave(entry);
  if (!object) tn_failure("scope_return");
  return object;
}

void *tin_retain(void *object) {
  if (!object) {
    tn_failure("retain");
    return NULL;
  }
  tn_entry entry = tn_enter();
  ((tn_object *)tn_ref(object))->retains++;
  tn_leave(entry);
  return object;
}

void tin_release(void *object) {
  tn_object *counted = object;
  if (!counted) return;
  tn_entry entry = tn_enter();
  if (counted->retains > 0) {
    counted->retains--;
    tn_unref(counted);
  } else {
    tin_fail(TIN_ERR_STATE, "release: this %s was not retained; its scope frees it", counted->cls->name);
  }
  tn_leave(entry);
}

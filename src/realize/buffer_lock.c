/* Plans run with the library's lock released, so each holds a readers-writer lock on its buffers. Two may share memory
 * that both only read; otherwise the later one waits. */
#include "realize/realize.h"

#include <time.h>

static tn_buffer_lock *locks;

/* The other threads do not exist in a forked child, so they would never unlock there. */
static void keep_own_locks(void) {
  for (tn_buffer_lock **link = &locks; *link;) {
    if (pthread_equal((*link)->thread, pthread_self()))
      link = &(*link)->next;
    else
      *link = (*link)->next;
  }
}

static bool intersect(const tn_buffers *a, const tn_buffers *b) {
  for (int i = 0; i < a->count; i++)
    for (int j = 0; a->at[i] && j < b->count; j++)
      if (a->at[i] == b->at[j]) return true;
  return false;
}

tin_status tn_try_lock_buffers(const char *op, tn_buffer_lock *lock, bool *acquired) {
  static bool handles_forks;
  if (!handles_forks) handles_forks = pthread_atfork(NULL, NULL, keep_own_locks) == 0;

  *acquired = false;
  lock->thread = pthread_self();
  for (const tn_buffer_lock *other = locks; other; other = other->next) {
    if (!intersect(lock->written, other->used) && !intersect(other->written, lock->used)) continue;
    if (pthread_equal(other->thread, lock->thread))
      return tin_fail(TIN_ERR_STATE, "%s: a callback cannot use a tensor that the plan which called it is changing",
                      op);
    int depth = tn_unlock();
    nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    tn_relock(depth);
    return TIN_OK;
  }
  lock->next = locks;
  locks = lock;
  *acquired = true;
  return TIN_OK;
}

void tn_unlock_buffers(tn_buffer_lock *lock) {
  tn_buffer_lock **link = &locks;
  while (*link != lock) link = &(*link)->next;
  *link = lock->next;
}

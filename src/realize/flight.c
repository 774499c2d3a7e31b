/* Plans run with the lock released. Two may share memory that both only read; otherwise the later one waits. */
#include "realize/realize.h"

#include <time.h>

static tn_flight *flights;

/* The other threads do not exist in a forked child, so their flights never end there. */
static void keep_own_flights(void) {
  for (tn_flight **link = &flights; *link;) {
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

tin_status tn_flight_begin(const char *op, tn_flight *flight, bool *cleared) {
  static bool watches_forks;
  if (!watches_forks) watches_forks = pthread_atfork(NULL, NULL, keep_own_flights) == 0;

  *cleared = false;
  flight->thread = pthread_self();
  for (const tn_flight *other = flights; other; other = other->next) {
    if (!intersect(flight->written, other->used) && !intersect(other->written, flight->used)) continue;
    if (pthread_equal(other->thread, flight->thread))
      return tin_fail(TIN_ERR_STATE, "%s: a callback cannot use a tensor that the plan which called it is changing",
                      op);
    int depth = tn_unlock();
    nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    tn_relock(depth);
    return TIN_OK;
  }
  flight->next = flights;
  flights = flight;
  *cleared = true;
  return TIN_OK;
}

void tn_flight_end(tn_flight *flight) {
  tn_flight **link = &flights;
  while (*link != flight) link = &(*link)->next;
  *link = flight->next;
}

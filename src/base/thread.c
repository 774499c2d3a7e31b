/* The threads that the library keeps for itself. */
#include "base/base.h"

#include <pthread.h>
#include <signal.h>

#include "base/system.h"

bool tn_start_thread(void *(*serve)(void *), void *context) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); /* a new thread inherits the mask */
  pthread_t thread;
  bool started = pthread_create(&thread, NULL, serve, context) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!started) return false;
  tn_name_thread(thread, "tinsmith");
  pthread_detach(thread);
  return true;
}

/* A compiled model in memory. This folder, but for tensors.c, is the library tinsmith-runtime.
 *
 *   load.c         reads the file, links its code and has that prepare the constants
 *   description.c  what the file declares
 *   session.c      what the code calls: memory and launches
 *   run.c          checks the inputs, and explains failures */
#ifndef TN_COMPILED_MODEL_H
#define TN_COMPILED_MODEL_H

#include <pthread.h>

#include "compiled/format.h"
#include "tinsmith/compiled.h"

typedef struct tn_compiled_ports {
  tin_compiled_port *at;
  int count;
} tn_compiled_ports;

typedef struct tn_compiled_texts {
  const char **at;
  int count;
} tn_compiled_texts;

struct tin_compiled {
  tn_object object;
  tn_arena arena;
  char *description; /* which the texts lie in */
  tn_compiled_ports inputs, outputs;
  tn_compiled_texts metadata; /* a key, its value, the next key and so on */
  tn_compiled_texts sets, checks;
  int64_t *check_numbers;
  tn_architecture architecture;
  bool has_state; /* runs write its weights, so they take turns */
  int chosen_set; /* or -1 */

  tn_image image;
  const tn_code *code; /* NULL if the file was only inspected */
  char **constants;
  size_t shared_bytes, local_bytes; /* the most scratch memory that a kernel needs */
  struct tn_session *idle;          /* under the library's lock */
  pthread_mutex_t turn;
};

/* The memory of one run at a time. A model has as many as it has had runs at once. */
typedef struct tn_session {
  tn_code_context context;
  tin_compiled *model;
  struct tn_session *next;
  struct tn_session_block {
    char *at;
    size_t bytes;
  } * blocks, scratch;
  int threads;
  void *loader; /* while the model is prepared */
} tn_session;

/* description.c */
tin_status tn_read_description(tin_compiled *model, size_t bytes);

/* session.c. The first gives one that is ready for launches. */
tn_session *tn_session_take(tin_compiled *model);
void tn_session_give_back(tn_session *session);
void tn_session_free(tn_session *session);
/* Memory that is aligned for kernels. */
char *tn_compiled_allocate(size_t bytes);

/* run.c. The position of the input that `name` or else `position` stands for; -1 after a failure. */
int tn_compiled_position(const tin_compiled *model, const char *name, int position);

#endif

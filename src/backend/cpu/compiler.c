/* Finding the compiler and running it, with no shell. */
#include "backend/cpu/compiler.h"
#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { FILE_ARGUMENTS = 5, SHOWN_BYTES = 1500, POLL_NANOSECONDS = 500000 };

/* The code comes vectorized, and does not count on errno or on the types through which it reads memory. */
static const char common_flags[] = "-std=gnu11 -O2 -fPIC -shared -pipe -w -ffp-contract=fast -fno-math-errno "
                                   "-fno-strict-aliasing -fno-tree-vectorize -fno-stack-protector "
                                   "-fno-asynchronous-unwind-tables";

/* For a process that has no PATH. The compiler gets it too, since it looks for its assembler and linker there. */
#define USUAL_PATH "/usr/local/bin:/usr/bin:/bin"

static const char *given_path(void) {
  const char *folders = tn_secure_getenv("PATH");
  return folders && *folders ? folders : NULL;
}

static bool is_program(const char *path) {
  struct stat about;
  return stat(path, &about) == 0 && S_ISREG(about.st_mode) && access(path, X_OK) == 0;
}

static bool find_program(const char *name, tn_path *found) {
  if (strchr(name, '/')) return snprintf(found->text, sizeof found->text, "%s", name) < PATH_MAX && is_program(name);
  const char *folders = given_path();
  for (const char *at = folders ? folders : USUAL_PATH; *at; at += *at == ':') {
    int length = (int)strcspn(at, ":");
    if (length > 0 && snprintf(found->text, sizeof found->text, "%.*s/%s", length, at, name) < PATH_MAX &&
        is_program(found->text))
      return true;
    at += length;
  }
  return false;
}

static const char *find_command(void) {
  const char *given = tn_secure_getenv("CC");
  if (given && given[strspn(given, " \t")]) return given + strspn(given, " \t");
  static const char *const names[] = {"cc", "gcc", "clang"};
  tn_path found;
  for (int i = 0; i < TN_COUNT(names); i++)
    if (find_program(names[i], &found)) return names[i];
  return names[0];
}

/* Each attention in each new graph asks, so a search that succeeded holds while the environment is the same. */
bool tn_compiler_exists(void) {
  static _Atomic uint64_t found_in;
  tn_digest environment = {0};
  const char *variables[] = {tn_secure_getenv("CC"), given_path()};
  for (int i = 0; i < TN_COUNT(variables); i++)
    tn_digest_bytes(&environment, variables[i] ? variables[i] : "", variables[i] ? strlen(variables[i]) + 1 : 1);
  if (found_in == environment.word[0]) return true;
  const char *command = find_command();
  tn_path name, found;
  snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(command, " \t"), command);
  if (!find_program(name.text, &found)) return false;
  found_in = environment.word[0];
  return true;
}

/* Size and time stand for a compiler's version, which would take a run to learn. A wrapper may name the real one. */
static void digest_programs(tn_compiler *compiler) {
  for (int i = 0; i < compiler->n_arguments && compiler->arguments[i][0] != '-'; i++) {
    tn_path path;
    struct stat about;
    if (!find_program(compiler->arguments[i], &path) || stat(path.text, &about) != 0) continue;
    tn_digest_int(&compiler->identity, (uint64_t)about.st_size);
    tn_digest_int(&compiler->identity, (uint64_t)about.st_mtime);
  }
}

tin_status tn_compiler_find(tn_compiler *compiler, const char *flags) {
  return tn_compiler_find_other(compiler, find_command(), flags);
}

tin_status tn_compiler_find_other(tn_compiler *compiler, const char *command, const char *flags) {
  *compiler = (tn_compiler){.library = "-lm"};
  tn_text_add(&compiler->words, "%s %s %s", command, common_flags, flags);
  if (compiler->words.failed) return TIN_ERR_MEMORY;
  tn_digest_bytes(&compiler->identity, compiler->words.at, compiler->words.length);

  char *rest;
  for (char *word = strtok_r(compiler->words.at, " \t", &rest); word; word = strtok_r(NULL, " \t", &rest)) {
    if (compiler->n_arguments == TN_MAX_ARGUMENTS - FILE_ARGUMENTS)
      return tin_fail(TIN_ERR_COMPILE, "CC has too many arguments: %s", command);
    compiler->arguments[compiler->n_arguments++] = word;
  }
  if (!find_program(compiler->words.at, &compiler->program))
    return tin_fail(TIN_ERR_UNSUPPORTED, "there is no C compiler \"%s\" (install gcc or clang, or set CC)",
                    compiler->words.at);
  digest_programs(compiler);
  return TIN_OK;
}

void tn_compiler_free(tn_compiler *compiler) { tn_text_free(&compiler->words); }

static tn_path file_of(const tn_path *folder, int index, const char *suffix) {
  tn_path path;
  snprintf(path.text, sizeof path.text, "%.*s/%d.%s", PATH_MAX - 32, folder->text, index, suffix);
  return path;
}

tn_path tn_compiler_output(const tn_path *folder, int index) { return file_of(folder, index, "so"); }

static tin_status write_source(const char *path, const tn_text *source) {
  FILE *file = fopen(path, "we");
  bool ok = file && fwrite(source->at, 1, source->length, file) == source->length;
  if (file && fclose(file) != 0) ok = false;
  return ok ? TIN_OK : tin_fail(TIN_ERR_IO, "cannot write %s: %s", path, strerror(errno));
}

/* The process's environment, with a PATH. Free it with tn_free. */
static char **child_environment(void) {
  int count = 0, kept = 0;
  char **own = tn_environment();
  while (own && own[count]) count++;
  char **variables = TN_NEW(char *, count + 2);
  if (!variables) return NULL;
  bool has_path = given_path();
  for (int i = 0; i < count; i++)
    if (has_path || strncmp(own[i], "PATH=", strlen("PATH=")) != 0) variables[kept++] = own[i];
  if (!has_path) variables[kept] = "PATH=" USUAL_PATH;
  return variables;
}

static int spawn(const char *program, char *const *arguments, const char *log, pid_t *child) {
  posix_spawn_file_actions_t files;
  int error = posix_spawn_file_actions_init(&files);
  if (error) return error;
  error = posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (!error) error = posix_spawn_file_actions_addopen(&files, STDERR_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  if (!error) error = posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  char **variables = error ? NULL : child_environment();
  if (!error) error = variables ? posix_spawn(child, program, &files, NULL, arguments, variables) : ENOMEM;
  tn_free(variables);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

typedef struct tn_compile_task {
  tn_compiler *compiler;
  pid_t child; /* or 0 while none runs */
  bool was_restarted;
} compile_task;

static tin_status start(tn_compile_queue *queue, int index) {
  compile_task *task = &queue->tasks.at[index];
  tn_compiler *compiler = task->compiler;
  tn_path input = file_of(queue->folder, index, "c"), output = tn_compiler_output(queue->folder, index);
  char *files[FILE_ARGUMENTS] = {input.text, "-o", output.text, compiler->library, NULL};
  memcpy(&compiler->arguments[compiler->n_arguments], files, sizeof files);
  pid_t child;
  int error = spawn(compiler->program.text, compiler->arguments, file_of(queue->folder, index, "log").text, &child);
  if (error)
    return tin_fail(error == ENOMEM ? TIN_ERR_MEMORY : TIN_ERR_COMPILE, "cannot run %s: %s", compiler->program.text,
                    strerror(error));
  task->child = child;
  return TIN_OK;
}

static tin_status start_waiting(tn_compile_queue *queue) {
  while (queue->n_started < TN_MIN(queue->tasks.count, queue->n_finished + queue->width))
    TN_TRY(start(queue, queue->n_started++));
  return TIN_OK;
}

tin_status tn_queue_add(tn_compile_queue *queue, tn_compiler *compiler, const tn_text *source) {
  TN_TRY(write_source(file_of(queue->folder, queue->tasks.count, "c").text, source));
  return TN_PUSH(&queue->tasks, (compile_task){compiler}) ? start_waiting(queue) : TIN_ERR_MEMORY;
}

static tin_status report_failure(const tn_compiler *compiler, const char *log) {
  char message[SHOWN_BYTES + 1] = {0};
  FILE *file = fopen(log, "re");
  if (file) {
    message[fread(message, 1, SHOWN_BYTES, file)] = '\0';
    fclose(file);
  }
  return tin_fail(TIN_ERR_COMPILE, "%s could not compile a kernel:\n%s", compiler->program.text, message);
}

/* A program that ignores SIGCHLD, or reaps children itself, leaves no status. Then the output is the only sign.
 * Ctrl-C goes to the compiler too. That says nothing about the source, so one that a signal ended runs once more. */
static tin_status check_task(tn_compile_queue *queue, int index, int *finished) {
  compile_task *task = &queue->tasks.at[index];
  int outcome = 0;
  if (!task->child || waitpid(task->child, &outcome, WNOHANG) == 0) return TIN_OK;
  task->child = 0;
  if (WIFSIGNALED(outcome) && !task->was_restarted) {
    task->was_restarted = true;
    return start(queue, index);
  }
  if (outcome != 0 || access(tn_compiler_output(queue->folder, index).text, R_OK) != 0)
    return report_failure(task->compiler, file_of(queue->folder, index, "log").text);
  *finished = index;
  queue->n_finished++;
  return start_waiting(queue);
}

/* To wait for whichever child ends first would take the program's own children too. */
tin_status tn_queue_poll(tn_compile_queue *queue, bool may_wait, int *finished) {
  for (*finished = -1;; nanosleep(&(struct timespec){.tv_nsec = POLL_NANOSECONDS}, NULL)) {
    for (int i = 0; i < queue->n_started && *finished < 0; i++) TN_TRY(check_task(queue, i, finished));
    if (*finished >= 0 || !may_wait || queue->n_finished == queue->tasks.count) return TIN_OK;
  }
}

void tn_queue_free(tn_compile_queue *queue) {
  for (int i = 0; i < queue->n_started; i++)
    while (queue->tasks.at[i].child && waitpid(queue->tasks.at[i].child, NULL, 0) < 0 && errno == EINTR) {
    }
  tn_free(queue->tasks.at);
}

tin_status tn_compiler_run(tn_compiler *compilers, const tn_path *folder, const tn_text *sources, int count,
                           int width) {
  tn_compile_queue queue = {folder, width};
  tin_status status = TIN_OK;
  for (int i = 0; i < count && status == TIN_OK; i++) status = tn_queue_add(&queue, &compilers[i], &sources[i]);
  for (int finished = 0; finished >= 0 && status == TIN_OK;) status = tn_queue_poll(&queue, true, &finished);
  tn_queue_free(&queue);
  return status;
}

/* Reading a compiled model.
 *
 * Weights are read into memory of their own as the code asks for them, and one that it only packs is freed at once. So
 * loading takes little more memory than running, and the file may be replaced afterwards. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "compiled/model.h"

typedef struct stored_section {
  tn_section section;
  uint64_t offset;
  bool is_checked;
  int holds; /* of a weight */
} stored_section;

typedef struct loader {
  tin_compiled *model;
  FILE *stream;
  uint64_t size;
  stored_section *sections;
  int64_t n_sections, first_weight;
} loader;

static tin_status read_at(const loader *l, uint64_t offset, void *to, size_t bytes) {
  if (bytes == 0 || (fseeko(l->stream, (off_t)offset, SEEK_SET) == 0 && fread(to, 1, bytes, l->stream) == bytes))
    return TIN_OK;
  return ferror(l->stream) ? tin_fail(TIN_ERR_IO, "cannot read it: %m") : tin_fail(TIN_ERR_FORMAT, "it is cut off");
}

static char *read_checked(const loader *l, uint64_t offset, const tn_section *section) {
  char *bytes = tn_compiled_allocate(section->bytes);
  if (bytes && read_at(l, offset, bytes, section->bytes) == TIN_OK) {
    tn_checksum checksum = tn_checksum_of(bytes, section->bytes);
    if (memcmp(&checksum, &section->checksum, sizeof checksum) == 0) return bytes;
    tin_fail(TIN_ERR_FORMAT, "it is damaged: the %llu bytes from %llu on do not match their checksum",
             (unsigned long long)section->bytes, (unsigned long long)offset);
  }
  tn_free(bytes);
  return NULL;
}

static char *read_section(loader *l, int64_t number) {
  l->sections[number].is_checked = true;
  return read_checked(l, l->sections[number].offset, &l->sections[number].section);
}

static tin_status read_header(const loader *l, tn_compiled_header *header) {
  TN_TRY(read_at(l, 0, header, TN_MIN(sizeof *header, l->size)));
  if (memcmp(header->magic, TN_COMPILED_MAGIC, sizeof header->magic) != 0)
    return tin_fail(TIN_ERR_FORMAT, "it is not a compiled model, as `tinsmith compile` makes");
  if (header->version > TN_COMPILED_VERSION)
    return tin_fail(TIN_ERR_UNSUPPORTED,
                    "it has format %llu, and Tinsmith " TIN_VERSION " reads up to %d; use a newer one",
                    (unsigned long long)header->version, TN_COMPILED_VERSION);
  if (l->size < sizeof *header || header->n_sections > (l->size - sizeof *header) / sizeof(tn_section))
    return tin_fail(TIN_ERR_FORMAT, "it is cut off");
  return header->version && header->n_sections ? TIN_OK : tin_fail(TIN_ERR_FORMAT, "its header is damaged");
}

static tin_status read_table(loader *l) {
  tn_compiled_header header = {0};
  TN_TRY(read_header(l, &header));
  tn_section whole = {header.n_sections * sizeof whole, header.checksum};
  if (!(l->sections = TN_NEW(stored_section, header.n_sections))) return TIN_ERR_MEMORY;
  tn_section *table = (tn_section *)read_checked(l, sizeof header, &whole);
  if (!table) return tn_failure("compiled_load");
  uint64_t offset = sizeof header + whole.bytes;
  for (; l->n_sections < (int64_t)header.n_sections && table[l->n_sections].bytes <= l->size - offset;
       l->n_sections++) {
    l->sections[l->n_sections] = (stored_section){table[l->n_sections], offset};
    offset += table[l->n_sections].bytes;
  }
  tn_free(table);
  if (l->n_sections < (int64_t)header.n_sections) return tin_fail(TIN_ERR_FORMAT, "it is cut off");
  return offset == l->size ? TIN_OK : tin_fail(TIN_ERR_FORMAT, "it is damaged: other bytes follow its end");
}

static int choose_set(const tin_compiled *model) {
  for (int i = 0; model->architecture == TN_HOST_ARCHITECTURE && i < model->sets.count; i++)
    for (const tn_named_set *set = tn_named_sets; set < tn_named_sets + TN_N_NAMED_SETS; set++)
      if (strcmp(set->name, model->sets.at[i]) == 0 && tn_host_runs(set)) return i;
  return -1;
}

static tin_status link_code(loader *l) {
  tin_compiled *model = l->model;
  if (model->architecture != TN_HOST_ARCHITECTURE)
    return tin_fail(TIN_ERR_UNSUPPORTED, "its code is for %s, which this machine is not",
                    model->architecture == TN_X86_64  ? "x86-64"
                    : model->architecture == TN_ARM64 ? "arm64"
                                                      : "another kind");
  if (model->chosen_set < 0)
    return tin_fail(TIN_ERR_UNSUPPORTED, "its code needs at least %.40s, which this machine lacks; compile it for more",
                    model->sets.at[model->sets.count - 1]);
  char *object = read_section(l, 1 + model->chosen_set);
  if (!object) return tn_failure("compiled_load");
  tin_status status = tn_image_map(&model->image, object, l->sections[1 + model->chosen_set].section.bytes);
  tn_free(object);
  TN_TRY(status);
  const tn_code *code = model->image.entry();
  if (!(model->constants = TN_NEW(char *, code->n_constants))) return TIN_ERR_MEMORY;
  model->code = code;
  for (const tn_code_program *program = code->programs; program < code->programs + code->n_programs; program++) {
    model->shared_bytes = TN_MAX(model->shared_bytes, (size_t)program->shared_bytes);
    model->local_bytes = TN_MAX(model->local_bytes, (size_t)program->local_bytes);
  }
  return TIN_OK;
}

static char *hold(tn_code_context *context, int64_t constant, int64_t bytes) {
  loader *l = ((tn_session *)context)->loader;
  int64_t section = l->first_weight + constant;
  if (section >= l->n_sections) return context->constants[constant] = tn_compiled_allocate((size_t)bytes);
  if (l->sections[section].holds++ == 0) context->constants[constant] = read_section(l, section);
  return context->constants[constant];
}

static void drop(tn_code_context *context, int64_t constant) {
  loader *l = ((tn_session *)context)->loader;
  if (--l->sections[l->first_weight + constant].holds > 0) return;
  tn_free(context->constants[constant]);
  context->constants[constant] = NULL;
}

static tin_status prepare(loader *l) {
  tn_session *session = tn_session_take(l->model);
  if (!session) return TIN_ERR_MEMORY;
  session->loader = l;
  session->context.hold = hold;
  session->context.drop = drop;
  int outcome = l->model->code->prepare(&session->context);
  tn_session_free(session);
  return outcome == TN_RAN ? TIN_OK : tn_failure("compiled_load");
}

/* A file that is damaged anywhere is refused on every machine. */
static tin_status check_the_rest(loader *l) {
  for (int64_t i = 0; i < l->n_sections; i++) {
    if (l->sections[i].is_checked) continue;
    char *bytes = read_section(l, i);
    if (!bytes) return tn_failure("compiled_load");
    tn_free(bytes);
  }
  return TIN_OK;
}

static tin_status read_model(loader *l, bool will_run) {
  tin_compiled *model = l->model;
  TN_TRY(tn_check_options());
  TN_TRY(read_table(l));
  if (!(model->description = read_section(l, 0))) return tn_failure("compiled_load");
  TN_TRY(tn_read_description(model, l->sections[0].section.bytes));
  l->first_weight = 1 + (int64_t)model->sets.count;
  if (model->sets.count == 0 || l->first_weight > l->n_sections) return tin_fail(TIN_ERR_FORMAT, "its code is missing");
  model->chosen_set = choose_set(model);
  if (will_run) TN_TRY(link_code(l));
  if (will_run) TN_TRY(prepare(l));
  return check_the_rest(l);
}

static void destroy_model(tn_object *object) {
  tin_compiled *model = (tin_compiled *)object;
  for (tn_session *session; (session = model->idle); tn_session_free(session)) model->idle = session->next;
  for (int64_t i = 0; model->code && i < model->code->n_constants; i++) tn_free(model->constants[i]);
  tn_free(model->constants);
  tn_free(model->description);
  tn_image_unmap(&model->image);
  tn_arena_free(&model->arena);
  pthread_mutex_destroy(&model->turn);
  tn_free(model);
}

/* Closes the stream. */
static tin_compiled *load(const char *name, FILE *stream, uint64_t size, bool will_run) {
  static const tn_class model_class = {"compiled model", destroy_model};
  tn_entry entry = tn_enter();
  loader l = {tn_to_pool(tn_object_new(&model_class, sizeof *l.model)), stream, size};
  if (l.model) pthread_mutex_init(&l.model->turn, NULL);
  int depth = tn_unlock();
  tin_status status = l.model ? read_model(&l, will_run) : TIN_ERR_MEMORY;
  fclose(stream);
  tn_free(l.sections);
  tn_relock(depth);
  tin_compiled *model = status == TIN_OK ? tn_to_scope(tn_ref(l.model)) : NULL;
  tn_leave(entry);
  if (status == TIN_OK) return model;
  char cause[512];
  snprintf(cause, sizeof cause, "%s", tin_error_message());
  return tn_fail(status, "%s: %s", name, cause);
}

static FILE *open_regular_file(const char *path, uint64_t *size) {
  if (!path) return tn_failure("compiled_load"), NULL;
  struct stat about;
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return tn_fail(TIN_ERR_IO, "cannot read %s: %m", path);
  FILE *stream = fstat(descriptor, &about) == 0 && S_ISREG(about.st_mode) ? fdopen(descriptor, "rb") : NULL;
  if (stream) *size = (uint64_t)about.st_size;
  if (!stream) close(descriptor);
  return stream ? stream : tn_fail(TIN_ERR_IO, "cannot read %s: it is no regular file", path);
}

static tin_compiled *load_file(const char *path, bool will_run) {
  uint64_t size = 0;
  FILE *stream = open_regular_file(path, &size);
  return stream ? load(path, stream, size, will_run) : NULL;
}

tin_compiled *tin_compiled_load(const char *path) { return load_file(path, true); }

tin_compiled *tin_compiled_inspect(const char *path) { return load_file(path, false); }

tin_compiled *tin_compiled_parse(const void *bytes, size_t size) {
  if (size == 0) return tn_fail(TIN_ERR_FORMAT, "the compiled model is empty");
  if (!bytes) return tn_failure("compiled_parse"), NULL;
  FILE *stream = fmemopen((void *)bytes, size, "rb");
  return stream ? load("compiled model", stream, size, true) : tn_fail(TIN_ERR_MEMORY, "cannot read the model: %m");
}

bool tin_is_compiled_file(const char *path) {
  bool was_muted = tn_mute_errors(true);
  FILE *stream = open_regular_file(path, &(uint64_t){0});
  tn_mute_errors(was_muted);
  if (!stream) return false;
  char magic[sizeof TN_COMPILED_MAGIC] = "";
  bool matches = fread(magic, sizeof magic - 1, 1, stream) == 1 && strcmp(magic, TN_COMPILED_MAGIC) == 0;
  fclose(stream);
  return matches;
}

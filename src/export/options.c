/* The instruction sets and the names that the caller asks for. */
#include <stdio.h>
#include <string.h>

#include "backend/cpu/host.h"
#include "export/model.h"

enum { MAX_THREADS = 1024, NAME_BYTES = 32 };

/* Marks the sets of the family that `list` starts with. */
static tin_status mark_family(const char *list, bool *is_wanted) {
  size_t length = strcspn(list, ",");
  bool is_known = false;
  for (int i = 0; i < TN_N_NAMED_SETS; i++)
    if (strlen(tn_named_sets[i].family) == length && strncmp(list, tn_named_sets[i].family, length) == 0)
      is_known = is_wanted[i] = true;
  if (is_known) return TIN_OK;
  return tin_fail(TIN_ERR_VALUE, "export: the CPU \"%.*s\" is none of avx512, avx2, neon and portable", (int)length,
                  list);
}

tin_status tn_choose_targets(tn_targets *targets, const tin_export_options *options, tn_architecture architecture) {
  if (options->threads < 0 || options->threads > MAX_THREADS)
    return tin_fail(TIN_ERR_VALUE, "export: %d threads are not between 0 and %d", options->threads, MAX_THREADS);
  *targets = (tn_targets){.threads = options->threads ? options->threads : tn_host_threads()};
  bool is_wanted[TN_N_NAMED_SETS] = {0};
  for (const char *at = options->cpu; at; at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL)
    TN_TRY(mark_family(at, is_wanted));
  for (int i = 0; i < TN_N_NAMED_SETS; i++) {
    tn_architecture own = tn_named_sets[i].architecture;
    /* Every arm64 has NEON. */
    bool is_usual = architecture == TN_ANY_ARCHITECTURE || own == architecture ||
                    (own == TN_ANY_ARCHITECTURE && architecture != TN_ARM64);
    if (options->cpu ? is_wanted[i] : is_usual) targets->sets[targets->count++] = &tn_named_sets[i];
  }
  return TIN_OK;
}

/* The machine that builds is the best guess at those that have its vectors. */
tn_cpu tn_target_cpu(const tn_targets *targets, int number) {
  const tn_named_set *set = targets->sets[number];
  tn_cpu host = tn_host_cpu(tn_host_instruction_set());
  tn_cpu cpu =
      set->architecture == TN_HOST_ARCHITECTURE && set->cpu.vector_bytes == host.vector_bytes ? host : set->cpu;
  cpu.features = set->cpu.features;
  cpu.threads = targets->threads;
  return cpu;
}

/* Such code is built as its user's flags say, so no kernel may count on further instructions. */
bool tn_find_sole_cpu(const tn_targets *targets, tn_cpu *cpu) {
  *cpu = tn_target_cpu(targets, targets->count - 1);
  cpu->features = 0;
  return strcmp(targets->sets[0]->family, targets->sets[targets->count - 1]->family) == 0;
}

static const char *name_or_number(const char *const *names, int n_names, int position, const char *role, int number) {
  if (names && position < n_names && names[position] && *names[position]) return names[position];
  char *name = TN_SCRATCH(char, NAME_BYTES);
  if (name) snprintf(name, NAME_BYTES, "%s%d", role, number);
  return name;
}

const char *tn_input_name(const tin_export_options *options, int argument, int number) {
  return name_or_number(options->input_names, options->n_input_names, argument, "input", number);
}

const char *tn_output_name(const tin_export_options *options, int number) {
  return name_or_number(options->output_names, options->n_output_names, number, "output", number);
}

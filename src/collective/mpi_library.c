/* The launcher decides which library is loaded, since each can join only the ranks of its own. */
#include "collective/mpi_library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static bool is_under_open_mpi(void) { return getenv("PMIX_RANK"); }

bool tn_mpi_was_launched(void) {
  const char *size = getenv("PMI_SIZE");
  bool has_pmi_server = getenv("PMI_FD") || getenv("PMI_PORT"), is_alone = size && strcmp(size, "1") == 0;
  return is_under_open_mpi() || (has_pmi_server && !is_alone);
}

#define SYMBOL(name, symbol, value) symbol,
#define VALUE(name, symbol, value) (void *)(value),

/* Open MPI's handles are the addresses of objects. A program that links it has its own copies, which the library uses.
 */
static const char *find_open_mpi_handles(void **handles) {
  static const char *const symbols[] = {TN_MPI_HANDLES(SYMBOL)};
  return tn_find_functions(RTLD_DEFAULT, symbols, TN_MPI_N_HANDLES, handles);
}

static const char *copy_mpich_handles(void **handles) {
  static void *const values[] = {TN_MPI_HANDLES(VALUE)};
  memcpy(handles, values, sizeof values);
  return NULL;
}

typedef struct implementation {
  const char *name, *package, *files[3];
  const char *(*fill_handles)(void **handles); /* gives the symbol that it lacks, or NULL */
} implementation;

static const implementation open_mpi = {"Open MPI", "openmpi-bin", {"libmpi.so.40"}, find_open_mpi_handles};
/* The second is Debian's name. */
static const implementation mpich = {"MPICH", "mpich", {"libmpi.so.12", "libmpich.so.12"}, copy_mpich_handles};

/* Open MPI's own plug-ins look for its symbols in the global scope. */
static void *open_first(const char *const *files, int flags) {
  void *library = NULL;
  for (; *files && !library; files++) library = dlopen(*files, RTLD_NOW | RTLD_GLOBAL | flags);
  return library;
}

tin_status tn_mpi_load(tn_mpi *mpi) {
  static const char *const names[] = {TN_MPI_FUNCTIONS(TN_FUNCTION_NAME)};
  /* A program that has loaded MPICH itself keeps it: some builds join the ranks of Open MPI's launchers too. */
  void *library = open_first(mpich.files, RTLD_NOLOAD);
  const implementation *kind = !library && is_under_open_mpi() ? &open_mpi : &mpich;
  if (!library) library = open_first(kind->files, 0);
  if (!library)
    return tin_fail(TIN_ERR_UNSUPPORTED,
                    "distributed_init: install %s (on Debian and Ubuntu, %s), or put its folder in LD_LIBRARY_PATH: %s",
                    kind->name, kind->package, dlerror());
  const char *missing = tn_find_functions(library, names, TN_COUNT(names), mpi);
  if (!missing) missing = kind->fill_handles(mpi->handles);
  return missing ? tin_fail(TIN_ERR_UNSUPPORTED, "distributed_init: %s lacks %s", kind->name, missing) : TIN_OK;
}

/* The variables of launchers that offer no way to join. */
static const struct {
  const char *rank, *size;
} other_launchers[] = {
    {"PMI_RANK", "PMI_SIZE"},                         /* PMI with no server */
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},   /* MVAPICH */
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}, /* Open MPI 1 */
    {"RANK", "WORLD_SIZE"},                           /* torchrun, DeepSpeed */
    {"SLURM_PROCID", "SLURM_NTASKS"},
};

tin_status tn_mpi_check_alone(void) {
  /* A batch script has Slurm's variables too, but runs once. */
  bool is_batch_script = getenv("SLURM_JOB_ID") && !getenv("SLURM_STEP_ID");
  for (int i = 0; i < TN_COUNT(other_launchers); i++) {
    const char *name = other_launchers[i].rank, *rank = getenv(name), *size = getenv(other_launchers[i].size);
    if (!rank || !rank[0]) continue;
    bool is_alone = (size && strcmp(size, "1") == 0) || (is_batch_script && strcmp(name, "SLURM_PROCID") == 0);
    if (!is_alone || strcmp(rank, "0") != 0)
      return tin_fail(TIN_ERR_UNSUPPORTED,
                      "distributed_init: %s is set, by a launcher that cannot join the ranks; start the job with the "
                      "mpirun of Open MPI or MPICH, or with srun --mpi=pmix",
                      name);
  }
  return TIN_OK;
}

/* The MPI library, loaded at run time, so that one build works with Open MPI, with MPICH and with neither. */
#ifndef TN_MPI_LIBRARY_H
#define TN_MPI_LIBRARY_H

#include "backend/drivers.h"

/* A handle is a pointer in Open MPI and an int in MPICH. Both are `void *` here: an int is passed in the low half of
 * the same register or stack slot, and stored in the low half of a variable, which must start as NULL. */
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the low half of a handle must come first");

#define TN_MPI_FUNCTIONS(X)                                                                                            \
  X(int, MPI_Initialized, int *flag)                                                                                   \
  X(int, MPI_Finalized, int *flag)                                                                                     \
  X(int, MPI_Init_thread, int *argc, char ***argv, int required, int *provided)                                        \
  X(int, MPI_Query_thread, int *provided)                                                                              \
  X(int, MPI_Finalize, void)                                                                                           \
  X(int, MPI_Error_string, int code, char *text, int *length)                                                          \
  X(int, MPI_Comm_dup, void *group, void **copy)                                                                       \
  X(int, MPI_Comm_set_errhandler, void *group, void *handler)                                                          \
  X(int, MPI_Comm_rank, void *group, int *rank)                                                                        \
  X(int, MPI_Comm_size, void *group, int *size)                                                                        \
  X(int, MPI_Iallreduce, const void *from, void *to, int count, void *type, void *op, void *group, void **request)     \
  X(int, MPI_Test, void **request, int *done, void *status)                                                            \
  X(int, MPI_Allreduce, const void *from, void *to, int count, void *type, void *op, void *group)                      \
  X(int, MPI_Reduce, const void *from, void *to, int count, void *type, void *op, int root, void *group)               \
  X(int, MPI_Reduce_scatter_block, const void *from, void *to, int count, void *type, void *op, void *group)           \
  X(int, MPI_Allgather, const void *from, int count, void *type, void *to, int to_count, void *to_type, void *group)   \
  X(int, MPI_Bcast, void *data, int count, void *type, int root, void *group)

/* Each handle's name after MPI_, its symbol in Open MPI and its value in MPICH. The types are in the order of
 * tn_wire_format. */
#define TN_MPI_HANDLES(X)                                                                                              \
  X(COMM_WORLD, "ompi_mpi_comm_world", 0x44000000)                                                                     \
  X(ERRORS_RETURN, "ompi_mpi_errors_return", 0x54000001)                                                               \
  X(SUM, "ompi_mpi_op_sum", 0x58000003)                                                                                \
  X(MAX, "ompi_mpi_op_max", 0x58000001)                                                                                \
  X(BYTE, "ompi_mpi_byte", 0x4c00010d)                                                                                 \
  X(INT64_T, "ompi_mpi_int64_t", 0x4c00083a)                                                                           \
  X(FLOAT, "ompi_mpi_float", 0x4c00040a)                                                                               \
  X(DOUBLE, "ompi_mpi_double", 0x4c00080b)
#define TN_MPI_HANDLE_ID(name, symbol, value) TN_MPI_##name,
enum { TN_MPI_HANDLES(TN_MPI_HANDLE_ID) TN_MPI_N_HANDLES };

/* The sizes are enough for either. */
enum { TN_MPI_THREAD_SERIALIZED = 2, TN_MPI_MAX_ERROR_STRING = 1024, TN_MPI_STATUS_WORDS = 4 };

typedef struct tn_mpi {
  struct {
    TN_MPI_FUNCTIONS(TN_FUNCTION_FIELD)
  };
  void *handles[TN_MPI_N_HANDLES];
} tn_mpi;

/* Whether Open MPI's or MPICH's launcher started this process as a rank. */
bool tn_mpi_was_launched(void);
/* Loads the library that goes with that launcher. */
tin_status tn_mpi_load(tn_mpi *mpi);
/* Fails if a launcher started this process as one of several, which would each quietly train by itself. */
tin_status tn_mpi_check_alone(void);

#endif

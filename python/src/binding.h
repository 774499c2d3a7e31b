/* What the generated glue and the hand-written parts of the extension share.
 *
 * Every entry has one shape: py_begin opens a scope, the py_to_ functions convert arguments, one library function runs,
 * a py_from_ function converts its result, and py_end closes the scope. A conversion that fails raises and marks the
 * call, and later ones then do nothing, so one check before the library call is enough.
 *
 * Threads: the GIL may be held while waiting for the library's lock, so nothing waits for the GIL under that lock. */
#ifndef PY_BINDING_H
#define PY_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "tinsmith.h"

/* The instance layout of _core.Handle, the base of Tensor and UOp. */
typedef struct py_handle {
  PyObject base;
  tin_tensor *tensor; /* retained; NULL until __init__ has run */
} py_handle;

/* The classes and functions of the Python side, set once by _core.configure. */
typedef struct py_package {
  PyTypeObject *handle_type, *object_type, *tensor_type, *node_type;
  PyObject *dtypes;                             /* tuple: the DType of each tin_dtype */
  PyObject *dtype_codes;                        /* dict: the inverse, which takes names too */
  PyObject *start, *stop, *step, *array_struct; /* interned names of attributes */
  PyObject *to_dtype, *to_operand, *to_device;
  PyObject *errors[TIN_ERR_CALLBACK + 1], *choice_error;
} py_package;
extern py_package py;

#define PY_SCRATCH_WORDS 96

typedef struct py_call {
  const char *name;
  tin_scope scope;
  bool failed;
  bool saw_tensor, saw_node; /* results are UOps if the operands were UOps alone */
  PyObject *self;
  PyObject *requires_grad, *device; /* keywords of tinygrad's older spelling, to apply to the result */
  PyObject *kept;                   /* a list of temporaries, or NULL */
  size_t scratch_used;
  int64_t scratch[PY_SCRATCH_WORDS];
} py_call;

/* The Python parameters of an entry, without `self`. */
typedef struct py_signature {
  const char *const *names;
  int count;
  int positional;     /* how many may be given by position */
  bool variadic;      /* the one after those is *args */
  PyObject *defaults; /* a tuple, with Ellipsis for a required parameter */
} py_signature;

/* call.c */

void py_begin(py_call *call, const char *name, PyObject *self);
/* Fills `given` with one borrowed object for each parameter. */
bool py_bind(py_call *call, const py_signature *signature, PyObject *const *args, Py_ssize_t n_args, PyObject *keywords,
             PyObject **given);
PyObject *py_end(py_call *call, PyObject *result);
/* Raises the library's latest failure, unless an exception is on its way already. Returns NULL. */
PyObject *py_raise(py_call *call);
/* Raises the exception for `kind`, with the name of the call in front. Takes PyErr_Format's formats; returns NULL. */
void *py_reject(py_call *call, tin_status kind, const char *format, ...);
/* Holds a new reference until py_end, and returns it. Marks the call as failed for NULL. */
PyObject *py_keep(py_call *call, PyObject *object);
/* Memory for `count` 8-byte words, until py_end. */
void *py_scratch(py_call *call, size_t count);
bool py_add_errors(PyObject *module);

/* The owner of memory that the library borrows. The library lets go under its lock, where Python must not run, so
 * py_release_later only queues `release`, and py_run_releases calls it. */
typedef struct py_loan {
  void (*release)(void *owner);
  void *owner;
  struct py_loan *next;
} py_loan;
void py_release_later(void *loan);
void py_run_releases(void);
/* A loan of a reference to `object`; and the tin_function whose context is such a loan of a callable. */
py_loan *py_lend(PyObject *object);
tin_tuple *py_call_lent(void *loan, tin_tensor *const *arguments, int n_arguments);

/* arguments.c */

/* A pointer and a count; -1 for None. */
typedef struct py_list {
  void *items;
  int count;
  bool paired;
} py_list;

static inline bool py_is_handle(PyObject *object) {
  PyTypeObject *type = Py_TYPE(object);
  return type == py.tensor_type || PyType_IsSubtype(type, py.handle_type);
}
static inline bool py_is_sequence(PyObject *object) { return PyTuple_Check(object) || PyList_Check(object); }

tin_tensor *py_to_tensor(py_call *call, PyObject *object);
bool py_to_bool(py_call *call, PyObject *object);
int py_to_int(py_call *call, PyObject *object);
int64_t py_to_int64(py_call *call, PyObject *object);
uint64_t py_to_uint64(py_call *call, PyObject *object);
tin_dim py_to_dim(py_call *call, PyObject *object);
double py_to_double(py_call *call, PyObject *object);
tin_dtype py_to_dtype(py_call *call, PyObject *object);
const char *py_to_string(py_call *call, PyObject *object);
const char *py_to_device(py_call *call, PyObject *object);
/* The place of a string among `names`, which end with NULL. */
int py_to_choice(py_call *call, PyObject *object, const char *const *names);
/* The memory of bytes, a bytearray or a dense NumPy array, or an address given as an int. */
void *py_to_memory(py_call *call, PyObject *object);
void *py_to_object(py_call *call, PyObject *object, const char *kind);
tin_tuple *py_to_tuple(py_call *call, PyObject *object);
py_list py_to_tensors(py_call *call, PyObject *object);
py_list py_to_objects(py_call *call, PyObject *object, const char *kind);
py_list py_to_int64s(py_call *call, PyObject *object);
py_list py_to_dims(py_call *call, PyObject *object);
py_list py_to_dim_pairs(py_call *call, PyObject *object);
py_list py_to_doubles(py_call *call, PyObject *object);
py_list py_to_strings(py_call *call, PyObject *object);
/* One sequence from `first`, which may be NULL, and the tuple `rest`: f(2, 3) and f((2, 3)) give the same. */
PyObject *py_gather(py_call *call, PyObject *first, PyObject *rest);

/* results.c */

PyObject *py_wrap(PyTypeObject *type, tin_tensor *tensor);
PyObject *py_from_tensor(py_call *call, tin_tensor *tensor);
/* A tuple, with None for each NULL. */
PyObject *py_from_tensors(py_call *call, tin_tensor *const *tensors, int count);
PyObject *py_from_tuple(py_call *call, tin_tuple *tuple);
PyObject *py_from_dim(py_call *call, tin_dim dim);
PyObject *py_from_dtype(tin_dtype dtype);
PyObject *py_from_string(py_call *call, const char *text);
PyObject *py_from_object(py_call *call, void *object, const char *kind);
/* Turns a new tuple into a new list. */
PyObject *py_as_list(PyObject *tuple);
PyObject *py_new_object_type(void);

/* handle.c, indexing.c, callbacks.c */

PyObject *py_new_handle_type(void);
/* After a write to a Tensor: if it is a copy that `bitcast` made, writes its source too. */
bool py_write_back(py_call *call, PyObject *tensor);
PyObject *py_get_item(PyObject *self, PyObject *key);
int py_set_item(PyObject *self, PyObject *key, PyObject *value);
/* A tin_function whose context is a Python callable from tensors to a sequence of tensors. */
tin_tuple *py_call_back(void *callable, tin_tensor *const *arguments, int n_arguments);
/* The same for a callable that returns a pair of that sequence and an int, unless `tag` is NULL. */
tin_tuple *py_call_back_tagged(PyObject *callable, tin_tensor *const *arguments, int n_arguments, int64_t *tag);

/* Runs Python's signal handlers between kernels. True if one raised, as that of Ctrl-C does. */
bool py_wants_to_stop(void);

/* The generated glue. */

extern PyMethodDef py_methods[], py_functions[];
extern PyGetSetDef py_properties[];

#endif

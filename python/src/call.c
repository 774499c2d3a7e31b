/* The frame around one call from Python: its scope, its temporaries, its parameters and its errors. */
#include "binding.h"

#include <stdatomic.h>

static PyObject *locator;

void py_set_locator(PyObject *function) {
  Py_XDECREF(locator);
  locator = function == Py_None ? NULL : Py_NewRef(function);
  tin_profile_label(NULL);
}

/* An exception may be on its way through, and then Python must not run. */
static void label_with_source_line(void) {
  if (PyErr_Occurred()) return;
  PyObject *line = PyObject_CallNoArgs(locator);
  tin_profile_label(line ? PyBytes_AsString(line) : NULL);
  Py_XDECREF(line);
  PyErr_Clear();
}

void py_begin(py_call *call, const char *name, PyObject *self) {
  call->name = name;
  call->self = self;
  call->failed = call->saw_tensor = call->saw_node = false;
  call->requires_grad = call->device = call->kept = NULL;
  call->scratch_used = 0;
  tin_error_clear(); /* some results mean "none" unless a failure is on record */
  call->scope = tin_scope_begin();
  if (locator) label_with_source_line();
}

/* The program is about to go on, and may then write to an array whose memory it shares with us. */
static bool settle_shared_reads(void) {
  if (!tin_has_shared_reads()) return true;
  PyThreadState *thread = PyEval_SaveThread();
  tin_status status = tin_settle_shared_reads();
  PyEval_RestoreThread(thread);
  return status == TIN_OK;
}

PyObject *py_end(py_call *call, PyObject *result) {
  tin_scope_end(call->scope);
  Py_XDECREF(call->kept);
  if (!call->failed && !settle_shared_reads()) {
    Py_XDECREF(result);
    result = py_raise(call);
  }
  py_run_releases();
  return result;
}

PyObject *py_keep(py_call *call, PyObject *object) {
  if (object && !call->kept) call->kept = PyList_New(0);
  bool kept = object && call->kept && PyList_Append(call->kept, object) == 0;
  Py_XDECREF(object);
  call->failed |= !kept;
  return kept ? object : NULL;
}

void *py_scratch(py_call *call, size_t count) {
  if (count <= PY_SCRATCH_WORDS - call->scratch_used) {
    call->scratch_used += count;
    return call->scratch + call->scratch_used - count;
  }
  if (count > PY_SSIZE_T_MAX / sizeof(int64_t)) return py_reject(call, TIN_ERR_MEMORY, "out of memory");
  PyObject *block = py_keep(call, PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(int64_t))));
  return block ? PyByteArray_AsString(block) : NULL;
}

/* Parameters. */

static bool is_named(PyObject *keyword, const char *name) {
  return PyUnicode_CompareWithASCIIString(keyword, name) == 0;
}

/* A keyword of PyTorch, NumPy or an older tinygrad, and the parameter that it stands for where there is none of its
 * name. */
static const struct {
  const char *keyword, *parameter;
} synonyms[] = {
    {"dim", "axis"},
    {"dims", "axis"},
    {"axis", "dim"},
    {"dims", "order"},
    {"keepdims", "keepdim"},
    {"acc_dtype", "dtype"},
    {"min", "min_"},
    {"max", "max_"},
    {"other", "x"},
    {"exponent", "x"},
    {"target", "Y"},
    {"size", "shape"},
    {"negative_slope", "neg_slope"},
};

static int find_parameter(const py_signature *signature, PyObject *keyword) {
  for (int i = 0; i < signature->count; i++)
    if (is_named(keyword, signature->names[i])) return i;
  for (size_t row = 0; row < sizeof synonyms / sizeof *synonyms; row++) {
    if (!is_named(keyword, synonyms[row].keyword)) continue;
    for (int i = 0; i < signature->count; i++)
      if (strcmp(signature->names[i], synonyms[row].parameter) == 0) return i;
  }
  return -1;
}

static bool reject_keyword(py_call *call, const py_signature *signature, PyObject *keyword) {
  PyObject *names = py_keep(call, PyUnicode_FromString(""));
  for (int i = 0; names && i < signature->count; i++)
    names = py_keep(call, PyUnicode_FromFormat("%U%s%s", names, i ? ", " : "", signature->names[i]));
  return names && py_reject(call, TIN_ERR_TYPE, "got an unexpected keyword argument %R; it takes (%U)", keyword, names);
}

/* In tinygrad's older spelling every function that makes a tensor takes requires_grad= and device=. Its contiguous=
 * says whether to make storage, which is the scheduler's choice here. */
static bool take_older_keyword(py_call *call, const py_signature *signature, PyObject *keyword, PyObject *value) {
  bool makes_tensor = !call->self || strstr(call->name, "_like");
  if (makes_tensor && is_named(keyword, "contiguous")) return true;
  PyObject **place = is_named(keyword, "requires_grad") ? &call->requires_grad
                     : is_named(keyword, "device")      ? &call->device
                                                        : NULL;
  if (!makes_tensor || !place) return reject_keyword(call, signature, keyword);
  if (value != Py_None) *place = value;
  return true;
}

static bool bind_keyword(py_call *call, const py_signature *signature, PyObject *keyword, PyObject *value,
                         PyObject **given) {
  int place = find_parameter(signature, keyword);
  if (place < 0) return take_older_keyword(call, signature, keyword, value);
  if (given[place]) return py_reject(call, TIN_ERR_TYPE, "got multiple values for argument %R", keyword);
  bool is_rest = signature->variadic && place == signature->positional;
  given[place] = is_rest ? py_keep(call, PyTuple_Pack(1, value)) : value;
  return !call->failed;
}

static PyObject *tuple_of(PyObject *const *items, Py_ssize_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

bool py_bind(py_call *call, const py_signature *signature, PyObject *const *args, Py_ssize_t n_args, PyObject *keywords,
             PyObject **given) {
  if (!signature->defaults) return false;
  int positional = signature->positional;
  for (int i = 0; i < signature->count; i++) given[i] = i < n_args && i < positional ? args[i] : NULL;
  if (n_args > positional) {
    if (!signature->variadic)
      return py_reject(call, TIN_ERR_TYPE, "takes at most %d positional arguments, but %zd were given", positional,
                       n_args);
    given[positional] = py_keep(call, tuple_of(args + positional, n_args - positional));
    if (call->failed) return false;
  }

  Py_ssize_t n_keywords = keywords ? PyTuple_Size(keywords) : 0;
  for (Py_ssize_t i = 0; i < n_keywords; i++)
    if (!bind_keyword(call, signature, PyTuple_GetItem(keywords, i), args[n_args + i], given)) return false;

  for (int i = 0; i < signature->count; i++) {
    if (given[i]) continue;
    given[i] = PyTuple_GetItem(signature->defaults, i);
    if (given[i] == Py_Ellipsis)
      return py_reject(call, TIN_ERR_TYPE, "missing the required argument '%s'", signature->names[i]);
  }
  return true;
}

/* Errors. */

PyObject *py_raise(py_call *call) {
  call->failed = true;
  if (!PyErr_Occurred()) {
    tin_status kind = tin_error_kind();
    if (kind == TIN_OK)
      PyErr_Format(PyExc_SystemError, "%s failed and gave no reason", call->name);
    else
      PyErr_Format(py.errors[kind], "%s", tin_error_message());
  }
  tin_error_clear();
  return NULL;
}

void *py_reject(py_call *call, tin_status kind, const char *format, ...) {
  call->failed = true;
  PyErr_Clear();
  va_list arguments;
  va_start(arguments, format);
  PyObject *reason = PyUnicode_FromFormatV(format, arguments);
  va_end(arguments);
  if (reason) PyErr_Format(py.errors[kind], "%s: %U", call->name, reason);
  Py_XDECREF(reason);
  return NULL;
}

/* tinygrad often rejects an argument with RuntimeError or a bare assert, so these classes are caught as either. */
static PyObject *bases_with(PyObject *kind) { return PyTuple_Pack(3, kind, PyExc_RuntimeError, PyExc_AssertionError); }

/* Consumes `bases`. */
static PyObject *add_error(PyObject *module, const char *name, PyObject *bases) {
  PyObject *error = bases ? PyErr_NewException(name, bases, NULL) : NULL;
  Py_XDECREF(bases);
  return error && PyModule_AddObjectRef(module, strrchr(name, '.') + 1, error) == 0 ? error : NULL;
}

bool py_add_errors(PyObject *module) {
  PyObject **errors = py.errors;
  errors[TIN_ERR_MEMORY] = PyExc_MemoryError;
  errors[TIN_ERR_IO] = PyExc_OSError;
  errors[TIN_ERR_FORMAT] = PyExc_ValueError;
  errors[TIN_ERR_UNSUPPORTED] = PyExc_NotImplementedError;
  errors[TIN_ERR_COMPILE] = errors[TIN_ERR_DEVICE] = errors[TIN_ERR_CALLBACK] = PyExc_RuntimeError;
  return (errors[TIN_ERR_VALUE] = add_error(module, "tinsmith._core.BadValueError", bases_with(PyExc_ValueError))) &&
         (errors[TIN_ERR_INDEX] = add_error(module, "tinsmith._core.BadIndexError", bases_with(PyExc_IndexError))) &&
         (errors[TIN_ERR_TYPE] = add_error(module, "tinsmith._core.BadTypeError", bases_with(PyExc_TypeError))) &&
         (errors[TIN_ERR_STATE] = add_error(module, "tinsmith._core.StateError",
                                            PyTuple_Pack(2, PyExc_RuntimeError, PyExc_AssertionError))) &&
         (py.choice_error = add_error(module, "tinsmith._core.BadChoiceError",
                                      PyTuple_Pack(2, errors[TIN_ERR_VALUE], PyExc_NotImplementedError)));
}

/* Loans. */

static _Atomic(py_loan *) returned_loans;

void py_release_later(void *returned) {
  py_loan *loan = returned;
  loan->next = atomic_load(&returned_loans);
  while (!atomic_compare_exchange_weak(&returned_loans, &loan->next, loan)) continue;
}

void py_run_releases(void) {
  if (!atomic_load_explicit(&returned_loans, memory_order_relaxed)) return;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  for (py_loan *loan = atomic_exchange(&returned_loans, NULL), *next; loan; loan = next) {
    next = loan->next;
    loan->release(loan->owner);
    PyMem_Free(loan);
  }
  PyErr_Restore(type, value, traceback);
}

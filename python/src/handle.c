/* _core.Handle: one retained tin_tensor. Its methods are generated; its operators are the slots below. */
#include "private.h"

typedef tin_tensor *(*unary_op)(tin_tensor *x);
typedef tin_tensor *(*binary_op)(tin_tensor *a, tin_tensor *b);

static PyObject *unary(const char *name, unary_op op, PyObject *operand) {
  py_call call;
  py_begin(&call, name, operand);
  tin_tensor *x = py_to_tensor(&call, operand);
  return py_end(&call, call.failed ? NULL : py_from_tensor(&call, op(x)));
}

/* `object` if py_to_tensor takes it as it is; else its conversion, NotImplemented, or NULL after a failure. */
static PyObject *as_operand(py_call *call, PyObject *object) {
  if (py_is_handle(object) || PyFloat_Check(object) || PyLong_Check(object) || PyComplex_Check(object)) return object;
  return call->failed ? NULL : py_keep(call, PyObject_CallFunctionObjArgs(py.to_operand, object, NULL));
}

bool py_write_back(py_call *call, PyObject *tensor) {
  PyObject *source = py_keep(call, PyObject_GetAttrString(tensor, "_bits_of"));
  return source == Py_None || (source && py_keep(call, PyObject_CallMethod(tensor, "_write_back", NULL)));
}

static PyObject *binary(const char *name, binary_op op, PyObject *left, PyObject *right, bool in_place) {
  py_call call;
  py_begin(&call, name, in_place ? left : NULL);
  left = as_operand(&call, left);
  right = as_operand(&call, right);
  if (left == Py_NotImplemented || right == Py_NotImplemented) return py_end(&call, Py_NewRef(Py_NotImplemented));
  tin_tensor *a = py_to_tensor(&call, left);
  tin_tensor *b = py_to_tensor(&call, right);
  if (call.failed) return py_end(&call, NULL);

  tin_tensor *result = op(a, b);
  /* A UOp is read-only, so `u += 1` binds the name anew. */
  if (in_place && PyObject_TypeCheck(left, py.tensor_type)) {
    result = tin_assign(a, result);
    if (result && !py_write_back(&call, left)) return py_end(&call, NULL);
  }
  return py_end(&call, py_from_tensor(&call, result));
}

#define ARITHMETIC(X)                                                                                                  \
  X(add, tin_add)                                                                                                      \
  X(subtract, tin_sub)                                                                                                 \
  X(multiply, tin_mul)                                                                                                 \
  X(true_divide, tin_div)                                                                                              \
  X(floor_divide, tin_floordiv)                                                                                        \
  X(matrix_multiply, tin_matmul)                                                                                       \
  X(and, tin_bitwise_and)                                                                                              \
  X(or, tin_bitwise_or)                                                                                                \
  X(xor, tin_bitwise_xor)                                                                                              \
  X(lshift, tin_lshift)                                                                                                \
  X(rshift, tin_rshift)

#define DEFINE_SLOTS(name, op)                                                                                         \
  static PyObject *slot_##name(PyObject *a, PyObject *b) { return binary(#name, op, a, b, false); }                    \
  static PyObject *slot_inplace_##name(PyObject *a, PyObject *b) { return binary(#name, op, a, b, true); }
#define LIST_SLOTS(name, op) {Py_nb_##name, slot_##name}, {Py_nb_inplace_##name, slot_inplace_##name},
ARITHMETIC(DEFINE_SLOTS)

static PyObject *slot_power(PyObject *a, PyObject *b, PyObject *modulus) {
  return modulus == Py_None ? binary("pow", tin_pow, a, b, false) : Py_NewRef(Py_NotImplemented);
}
static PyObject *slot_inplace_power(PyObject *a, PyObject *b, PyObject *modulus) {
  return binary("pow", tin_pow, a, b, true);
}
/* As in tinygrad, `x %= y` makes a new tensor. */
static PyObject *slot_remainder(PyObject *a, PyObject *b) { return binary("mod", tin_mod, a, b, false); }
static PyObject *slot_negative(PyObject *x) { return unary("neg", tin_neg, x); }
static PyObject *slot_positive(PyObject *x) { return Py_NewRef(x); }
static PyObject *slot_absolute(PyObject *x) { return unary("abs", tin_abs, x); }
static PyObject *slot_invert(PyObject *x) { return unary("bitwise_not", tin_bitwise_not, x); }

static PyObject *slot_compare(PyObject *a, PyObject *b, int comparison) {
  static const binary_op ops[] = {
      [Py_LT] = tin_lt, [Py_LE] = tin_le, [Py_EQ] = tin_eq, [Py_NE] = tin_ne, [Py_GT] = tin_gt, [Py_GE] = tin_ge,
  };
  return binary("compare", ops[comparison], a, b, false);
}

static Py_hash_t slot_hash(PyObject *self) { return (Py_hash_t)((uintptr_t)self >> 4); }

static void slot_dealloc(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  tin_release(((py_handle *)self)->tensor);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
  py_run_releases();
}

PyObject *py_new_handle_type(void) {
  PyType_Slot slots[] = {
      {Py_tp_doc, "What Tensor and UOp share: every op of the library."},
      {Py_tp_new, PyType_GenericNew},
      {Py_tp_dealloc, slot_dealloc},
      {Py_tp_hash, slot_hash},
      {Py_tp_richcompare, slot_compare},
      {Py_tp_methods, py_methods},
      {Py_tp_getset, py_properties},
      {Py_mp_subscript, py_get_item},
      {Py_mp_ass_subscript, py_set_item},
      {Py_nb_power, slot_power},
      {Py_nb_inplace_power, slot_inplace_power},
      {Py_nb_remainder, slot_remainder},
      {Py_nb_negative, slot_negative},
      {Py_nb_positive, slot_positive},
      {Py_nb_absolute, slot_absolute},
      {Py_nb_invert, slot_invert},
      ARITHMETIC(LIST_SLOTS){0},
  };
  PyType_Spec spec = {"tinsmith._core.Handle", sizeof(py_handle), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return PyType_FromSpec(&spec);
}

PyObject *py_shape(tin_tensor *x, py_call *call) {
  int rank = tin_rank(x);
  const tin_dim *shape = tin_shape(x);
  PyObject *sizes = PyTuple_New(rank);
  for (int axis = 0; sizes && axis < rank; axis++) {
    PyObject *size = py_from_dim(call, shape[axis]);
    if (size)
      PyTuple_SetItem(sizes, axis, size);
    else
      Py_CLEAR(sizes);
  }
  return sizes;
}

PyObject *py_device(tin_tensor *x, py_call *call) {
  const char *name = tin_device_of(x);
  PyObject *text = py_from_string(call, name);
  if (!text || !name || !strchr(name, ',')) return text;
  PyObject *names = PyObject_CallMethod(text, "split", "s", ",");
  PyObject *tuple = names ? PySequence_Tuple(names) : NULL;
  Py_XDECREF(names);
  Py_DECREF(text);
  return tuple;
}

tin_status py_realize(tin_tensor *const *tensors, int n_tensors, bool counts) {
  if (!counts) return tin_fail(TIN_ERR_UNSUPPORTED, "realize: do_update_stats cannot be False; all work is counted");
  return tin_realize(tensors, n_tensors);
}

PyObject *py_adopt(py_call *call, PyObject *target, tin_tensor *source) {
  if (!py_is_handle(target)) return py_reject(call, TIN_ERR_TYPE, "%R cannot hold a tensor", target);
  tin_tensor *old = ((py_handle *)target)->tensor;
  ((py_handle *)target)->tensor = tin_retain(source);
  tin_release(old);
  return Py_NewRef(target);
}

uint64_t py_handle_id(tin_tensor *x) { return (uintptr_t)x; }

PyObject *py_grad(py_call *call, tin_tensor *x) {
  tin_tensor *gradient = tin_grad(x);
  return !gradient && tin_error_kind() == TIN_OK ? Py_NewRef(Py_None) : py_from_tensor(call, gradient);
}

PyObject *py_gradient(py_call *call, tin_tensor *y, tin_tensor *seed, tin_tensor *const *targets, int n_targets) {
  tin_tensor **gradients = py_scratch(call, (size_t)n_targets);
  if (!gradients || tin_gradient(y, seed, targets, n_targets, gradients) != TIN_OK) return py_raise(call);
  return py_as_list(py_from_tensors(call, gradients, n_targets));
}

/* DLPack capsules, in and out, with no copy. The structs follow the layout of dlpack.h, major version 1. */
#include "private.h"

enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3 };
enum { DL_READ_ONLY = 1, DL_COPIED = 2 };

typedef struct dl_tensor {
  void *data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

typedef struct dl_legacy {
  dl_tensor tensor;
  void *context;
  void (*deleter)(struct dl_legacy *self);
} dl_legacy;

typedef struct dl_versioned {
  uint32_t major, minor;
  void *context;
  void (*deleter)(struct dl_versioned *self);
  uint64_t flags;
  dl_tensor tensor;
} dl_versioned;

/* DLDataTypeCode for each dtype that has one. */
static int type_code(tin_dtype dtype) {
  switch (dtype) {
  case TIN_BOOL: return 6;
  case TIN_BFLOAT16: return 4;
  case TIN_COMPLEX64:
  case TIN_COMPLEX128: return 5;
  case TIN_FP8E4M3: return 10;
  case TIN_FP8E4M3FNUZ: return 11;
  case TIN_FP8E5M2: return 12;
  case TIN_FP8E5M2FNUZ: return 13;
  default: return tin_dtype_is_float(dtype) ? 2 : tin_dtype_is_unsigned(dtype) ? 1 : 0;
  }
}

/* Export. A deleter may run without the GIL, so these use plain malloc. */

typedef struct export {
  dl_legacy legacy;
  dl_versioned versioned;
  void *keeper;
  int64_t shape[TIN_MAX_RANK], strides[TIN_MAX_RANK];
}
export;

static void free_export(export *shared) {
  tin_release(shared->keeper);
  free(shared);
}
static void delete_legacy_export(dl_legacy *self) { free_export(self->context); }
static void delete_versioned_export(dl_versioned *self) { free_export(self->context); }

/* A consumer renames the capsule, and calls the deleter itself. */
static void free_unused_capsule(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) delete_legacy_export(PyCapsule_GetPointer(capsule, "dltensor"));
  if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
    delete_versioned_export(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
}

static dl_tensor describe(export *shared, tin_tensor *x, const tin_layout *layout) {
  int rank = tin_rank(x), size = tin_dtype_size(tin_dtype_of(x));
  for (int axis = 0; axis < rank; axis++) {
    tin_dim_value(tin_size(x, axis), &shared->shape[axis]); /* which exposing it has shown to be known */
    shared->strides[axis] = layout->strides[axis];
  }
  /* The offset goes into the address, as some consumers ignore byte_offset. */
  return (dl_tensor){.data = layout->base ? (char *)layout->base + layout->offset * size : NULL,
                     .rank = rank,
                     .code = (uint8_t)type_code(tin_dtype_of(x)),
                     .bits = (uint8_t)(8 * size),
                     .lanes = 1,
                     .shape = shared->shape,
                     .strides = shared->strides};
}

static bool runs_backwards(tin_tensor *x, const tin_layout *layout) {
  for (int axis = 0; axis < tin_rank(x); axis++)
    if (layout->strides[axis] < 0) return true;
  return false;
}

PyObject *py_to_dlpack(py_call *call, tin_tensor *x, int device_type, int device_id, bool versioned, bool copied,
                       bool may_copy) {
  tin_layout layout;
  PyThreadState *thread = PyEval_SaveThread();
  tin_status status = tin_expose(x, &layout);
  /* PyTorch cannot take negative strides, and the older capsule cannot say that memory is read-only. */
  bool must_copy = status == TIN_OK && (runs_backwards(x, &layout) || !(layout.writable || versioned));
  if (must_copy && may_copy) status = tin_expose(tin_clone(x, NULL), &layout);
  PyEval_RestoreThread(thread);
  if (status != TIN_OK) return py_raise(call);
  copied |= must_copy || layout.copied;
  if (copied && !may_copy)
    return PyErr_Format(PyExc_BufferError, "DLPack cannot share this tensor's memory as it lies, and copy is False");

  export *shared = malloc(sizeof *shared);
  if (!shared) return PyErr_NoMemory();
  dl_tensor tensor = describe(shared, x, &layout);
  tensor.device_type = device_type;
  tensor.device_id = device_id;
  uint64_t flags = (layout.writable ? 0 : DL_READ_ONLY) | (copied ? DL_COPIED : 0);
  shared->keeper = tin_retain(layout.keeper);
  shared->legacy = (dl_legacy){tensor, shared, delete_legacy_export};
  shared->versioned = (dl_versioned){1, 1, shared, delete_versioned_export, flags, tensor};

  PyObject *capsule = versioned ? PyCapsule_New(&shared->versioned, "dltensor_versioned", free_unused_capsule)
                                : PyCapsule_New(&shared->legacy, "dltensor", free_unused_capsule);
  if (!capsule) free_export(shared);
  return capsule;
}

/* Import. */

static void delete_legacy_import(void *owner) {
  dl_legacy *legacy = owner;
  if (legacy->deleter) legacy->deleter(legacy);
}

static void delete_versioned_import(void *owner) {
  dl_versioned *versioned = owner;
  if (versioned->deleter) versioned->deleter(versioned);
}

/* The first that fits, since the weak types come after those of their width. */
static tin_dtype dtype_of(const dl_tensor *tensor) {
  for (tin_dtype dtype = TIN_BOOL; dtype < TIN_DTYPE_COUNT && tensor->lanes == 1; dtype++)
    if (type_code(dtype) == tensor->code && 8 * tin_dtype_size(dtype) == tensor->bits) return dtype;
  return TIN_AUTO;
}

/* The elements from the lowest address that a tensor touches to the highest. */
typedef struct span {
  tin_dim first, count; /* `first` counts from element (0, 0, ...), and is not positive */
  bool is_dense;
} span;

static span span_of(const dl_tensor *tensor) {
  span reach = {.count = 1, .is_dense = true};
  int64_t dense_stride = 1;
  for (int axis = tensor->rank - 1; axis >= 0; axis--) {
    int64_t size = tensor->shape[axis], stride = tensor->strides ? tensor->strides[axis] : dense_stride;
    if (size == 0) return (span){.is_dense = true};
    reach.is_dense &= size == 1 || stride == dense_stride;
    reach.count += (size - 1) * llabs(stride);
    if (stride < 0) reach.first += (size - 1) * stride;
    dense_stride *= size;
  }
  return reach;
}

/* Takes over `loan`, also when it fails. */
static tin_tensor *borrow(const dl_tensor *tensor, const char *device, bool writable, py_loan *loan) {
  tin_dtype dtype = dtype_of(tensor);
  span reach = span_of(tensor);
  char *start = (char *)tensor->data + tensor->byte_offset + reach.first * tin_dtype_size(dtype);
  const tin_dim *shape = reach.is_dense ? tensor->shape : &reach.count;
  int rank = reach.is_dense ? tensor->rank : 1;

  bool must_copy = reach.count == 0 || (uintptr_t)start % (uintptr_t)tin_dtype_size(dtype) != 0;
  tin_tensor *stored = must_copy ? tin_from_data(start, shape, rank, dtype, device)
                                 : tin_from_memory(start, shape, rank, dtype, device, writable, py_release_later, loan);
  if (must_copy || !stored) py_release_later(loan);
  if (reach.is_dense) return stored;
  return tin_as_strided(stored, tensor->shape, tensor->rank, tensor->strides, tensor->rank, -reach.first);
}

static tin_tensor *import(py_call *call, const dl_tensor *tensor, bool writable, py_loan *loan) {
  char device[32] = "CPU";
  if (tensor->device_type == DL_CUDA)
    snprintf(device, sizeof device, "CUDA:%d", tensor->device_id);
  else if (tensor->device_type != DL_CPU && tensor->device_type != DL_CUDA_HOST)
    py_reject(call, TIN_ERR_UNSUPPORTED, "cannot share the memory of DLPack device type %d", tensor->device_type);
  if (dtype_of(tensor) == TIN_AUTO)
    py_reject(call, TIN_ERR_TYPE, "there is no dtype for DLPack type code %d with %d bits", tensor->code, tensor->bits);
  if (!call->failed) return borrow(tensor, device, writable, loan);
  py_release_later(loan);
  return NULL;
}

tin_tensor *py_from_dlpack(py_call *call, PyObject *capsule) {
  bool is_versioned = PyCapsule_IsValid(capsule, "dltensor_versioned");
  if (!is_versioned && !PyCapsule_IsValid(capsule, "dltensor"))
    return py_reject(call, TIN_ERR_TYPE, "expected an unused DLPack capsule, but got %R", capsule);
  void *managed = PyCapsule_GetPointer(capsule, is_versioned ? "dltensor_versioned" : "dltensor");
  dl_versioned *versioned = managed;
  if (is_versioned && versioned->major != 1)
    return py_reject(call, TIN_ERR_UNSUPPORTED, "DLPack version %u is not supported", versioned->major);

  py_loan *loan = PyMem_Malloc(sizeof *loan);
  if (!loan) return py_reject(call, TIN_ERR_MEMORY, "out of memory");
  *loan = (py_loan){is_versioned ? delete_versioned_import : delete_legacy_import, managed};
  PyCapsule_SetName(capsule, is_versioned ? "used_dltensor_versioned" : "used_dltensor");
  if (is_versioned) return import(call, &versioned->tensor, !(versioned->flags & DL_READ_ONLY), loan);
  return import(call, &((dl_legacy *)managed)->tensor, true, loan);
}

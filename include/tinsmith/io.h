/* Files of tensors: safetensors, GGUF, IDX and NumPy's .npy.
 *
 * What is read lies on the CPU; tin_to moves it. A file that cannot be read fails with TIN_ERR_IO; one that is damaged,
 * of another kind or over a limit (docs/files.md) with TIN_ERR_FORMAT. */
#ifndef TINSMITH_IO_H
#define TINSMITH_IO_H

#include "tensor.h"

/** Reads an IDX file, the format of MNIST, plain or gzipped.
 *  @python _core.idx_load(path) waits */
TIN_API tin_tensor *tin_idx_load(const char *path);

/** Reads a .npy file, as numpy.save writes it, in any byte order and either order of axes. */
TIN_API tin_tensor *tin_npy_load(const char *path);
/** Computes `x` and writes it as one. Floats that NumPy lacks, such as bfloat16, become float32. `path` keeps its old
 *  contents until the new are whole on disk. */
TIN_API tin_status tin_npy_save(const char *path, tin_tensor *x);

/** The named tensors and the metadata of a file. Text that it gives out is valid for as long as it lives. */
typedef struct tin_archive tin_archive;

/** Opens and checks a safetensors file, the JSON index of a sharded one, or a GGUF file with all its parts, whichever
 *  `path` holds. Getting a tensor reads its values into memory of its own, and fails with TIN_ERR_IO if the file has
 *  been overwritten since it was opened.
 *  @python _core.archive_load(path) waits */
TIN_API tin_archive *tin_archive_load(const char *path);
/** The same, but the tensors lie in a mapping of the file, which the system reads as they are used and shares between
 *  processes. Writing to one moves it to a copy. While they live, the file must not be overwritten, which would change
 *  them, or shortened, which would end the process with SIGBUS.
 *  @python _core.archive_map(path) waits */
TIN_API tin_archive *tin_archive_map(const char *path);
/** The same for a safetensors or GGUF file whose bytes are the uint8 tensor `bytes`, which is copied.
 *  @python _core.archive_parse(bytes) waits */
TIN_API tin_archive *tin_archive_parse(tin_tensor *bytes);

/** How many tensors there are.
 *  @python _core.archive_count(archive) */
TIN_API int tin_archive_count(const tin_archive *archive);
/** The name of tensor number `position`, in the order of the file; NULL if there is none.
 *  @python _core.archive_name(archive, position) */
TIN_API const char *tin_archive_name(const tin_archive *archive, int position);
/** The file's name for the type of the tensor `name`, such as "F32" or "Q8_0"; NULL if there is no such tensor.
 *  @python _core.archive_type(archive, name) */
TIN_API const char *tin_archive_type(const tin_archive *archive, const char *name);
/** The tensor `name`, in a storage of its own. A quantized one comes as tin_dequantize of its blocks. Fails with
 *  TIN_ERR_UNSUPPORTED for a type that has no dtype here, such as C64.
 *  @python _core.archive_get(archive, name) */
TIN_API tin_tensor *tin_archive_get(tin_archive *archive, const char *name);
/** The same, but a quantized tensor comes as it is stored: uint8, with the blocks of a row along the last axis. A
 *  tensor of an unsupported type comes as a vector of its bytes.
 *  @python _core.archive_get_stored(archive, name) */
TIN_API tin_tensor *tin_archive_get_stored(tin_archive *archive, const char *name);
/** The sizes of the tensor `name`, in elements, and their count in `*rank`; NULL if there is no such tensor. */
TIN_API const tin_dim *tin_archive_shape(const tin_archive *archive, const char *name, int *rank);

/* Metadata. A key has one value, or in GGUF an array of values of one type. */

typedef enum tin_metadata_type {
  TIN_METADATA_NONE, /* no such key, or an empty array */
  TIN_METADATA_BOOL,
  TIN_METADATA_INT,
  TIN_METADATA_FLOAT,
  TIN_METADATA_STRING,
} tin_metadata_type;

/** The key after `key` in the order of the file, or the first for NULL; NULL after the last. */
TIN_API const char *tin_archive_next_key(const tin_archive *archive, const char *key);
/** The type of the value or the values under `key`. */
TIN_API tin_metadata_type tin_archive_value_type(const tin_archive *archive, const char *key);
/** How many values `key` has: 0 if there is no such key, and 1 unless it has an array. */
TIN_API int64_t tin_archive_value_count(const tin_archive *archive, const char *key);
/** Value number `index` under `key`, which is an integer or a bool. Fails with TIN_ERR_INDEX if there is none, with
 *  TIN_ERR_TYPE if it has another type, and with TIN_ERR_VALUE if it does not fit. */
TIN_API tin_status tin_archive_int(const tin_archive *archive, const char *key, int64_t index, int64_t *value);
/** The same for an integer that is not negative.
 *  @python _core.archive_uint(archive, key, index) */
TIN_API tin_status tin_archive_uint(const tin_archive *archive, const char *key, int64_t index, uint64_t *value);
/** The same for a float or an integer.
 *  @python _core.archive_float(archive, key, index) */
TIN_API tin_status tin_archive_float(const tin_archive *archive, const char *key, int64_t index, double *value);
/** The same for a string, which ends in a zero byte and may hold others. Sets `*length` unless that is NULL. */
TIN_API const char *tin_archive_string(const tin_archive *archive, const char *key, int64_t index, size_t *length);
/** The single string under `key`; NULL, with no failure recorded, if there is no such string. */
TIN_API const char *tin_archive_text(const tin_archive *archive, const char *key);
/** All the metadata, as a JSON object. NaN and the infinities are null there, and an integer from 2^63 on is rounded.
 *  @python _core.archive_metadata(archive) */
TIN_API const char *tin_archive_metadata(tin_archive *archive);

/** The float32 values of uint8 `blocks` of a GGUF `type`, such as "Q8_0" or "Q4_K". Left unrealized, they are
 * unpacked for each kernel that uses them, and not kept.
 *  @python _core.dequantize(blocks, type) */
TIN_API tin_tensor *tin_dequantize(tin_tensor *blocks, const char *type);

/** Computes `tensors` and writes them under their `names`. `metadata` holds a key, its value, the next key and so on.
 *  `path` keeps its old contents until the new are whole on disk, and may be the file that the tensors came from.
 *  @python _core.safetensors_save(path, names, tensors, metadata) waits */
TIN_API tin_status tin_safetensors_save(const char *path, const char *const *names, int n_names,
                                        tin_tensor *const *tensors, int n_tensors, const char *const *metadata,
                                        int n_metadata);

#endif

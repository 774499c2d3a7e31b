/* An ONNX file as it is written: its graphs, whose nodes refer to each other by name, and its tensors. */
#ifndef TN_ONNX_FILE_H
#define TN_ONNX_FILE_H

#include "models/onnx/value.h"
#include "tinsmith/models/onnx.h"

#include <stdio.h>

enum { TN_ONNX_MAX_DEPTH = 32 }; /* of graphs in graphs, and of functions that call functions */

/* Equal names are one struct. The empty name is NULL. */
typedef struct tn_onnx_name {
  const char *text;
  struct tn_onnx_name *next; /* with the same hash */
  struct tn_onnx_binding {   /* what it stands for now, while the graphs are linked */
    int slot, graph, call;
  } binding;
  struct tn_onnx_function *functions; /* of this name */
} tn_onnx_name;
typedef TN_LIST(tn_onnx_name *) tn_onnx_names;

/* A tensor of the file. */
typedef struct tn_onnx_stored {
  tn_onnx_name *name;
  int64_t type;        /* ONNX's number for it */
  tn_onnx_value value; /* of TIN_AUTO if the type is not supported */
  void *bytes;         /* of a host value */
  bool is_setting;
} tn_onnx_stored;

typedef struct tn_onnx_attribute {
  const char *name;
  const char *reference; /* in a function: the attribute of the call that this one stands for */
  bool is_float, is_list;
  TN_LIST(tin_scalar) numbers;
  TN_LIST(const char *) strings;
  tn_onnx_stored *stored;
  struct tn_onnx_file_graph *file_graph;
  struct tn_onnx_graph *graph; /* the same, linked */
} tn_onnx_attribute;
typedef TN_LIST(tn_onnx_attribute) tn_onnx_attributes;

typedef struct tn_onnx_file_node {
  tn_onnx_name *op;
  const char *name, *domain, *overload;
  tn_onnx_names inputs, outputs;
  tn_onnx_attributes attributes;
} tn_onnx_file_node;
typedef TN_LIST(tn_onnx_file_node *) tn_onnx_file_nodes;

typedef struct tn_onnx_file_port {
  tn_onnx_name *name;
  int64_t type;  /* 0 if it is not declared */
  bool is_other; /* than a tensor */
  bool has_shape;
  TN_LIST(int64_t) shape;
  TN_LIST(const char *) axis_names;
} tn_onnx_file_port;
typedef TN_LIST(tn_onnx_file_port) tn_onnx_file_ports;

typedef struct tn_onnx_file_graph {
  tn_onnx_file_nodes nodes;
  tn_onnx_file_ports inputs, outputs;
  TN_LIST(tn_onnx_stored *) initializers;
  bool has_sparse_initializers;
} tn_onnx_file_graph;

/* An entry of the metadata, or an opset: a domain and its version. */
typedef struct tn_onnx_entry {
  const char *key, *text;
  int64_t number;
} tn_onnx_entry;
typedef TN_LIST(tn_onnx_entry) tn_onnx_entries;

typedef struct tn_onnx_function {
  tn_onnx_name *name;
  const char *domain, *overload;
  tn_onnx_names inputs, outputs;
  tn_onnx_attributes defaults;
  tn_onnx_file_nodes nodes;
  tn_onnx_entries opsets;
  struct tn_onnx_function *next; /* of the same name */
} tn_onnx_function;

/* To be saved again, a file is kept as its *skeleton*: all its bytes but the tensors and the lengths of the messages
 * around them. Marks say where those belong. */
typedef struct tn_onnx_mark {
  enum { TN_ONNX_MESSAGE_START, TN_ONNX_MESSAGE_END, TN_ONNX_TENSOR } kind;
  size_t position, skipped; /* the old length is still there, in `skipped` bytes */
  tn_onnx_stored *stored;
} tn_onnx_mark;

typedef struct tn_onnx_file {
  tn_arena arena;
  size_t spent; /* of that, in bytes */
  tn_onnx_file_graph graph;
  tn_onnx_entries opsets, metadata;
  TN_LIST(tn_onnx_stored *) stored;
  tn_text skeleton;
  TN_LIST(tn_onnx_mark) marks;
} tn_onnx_file;

/* Counts memory against the cap on all that a model holds besides its tensors. Fails once that is reached. */
bool tn_onnx_spend(tn_onnx_file *file, size_t bytes);
void *tn_onnx_allocate(tn_onnx_file *file, size_t count, size_t size);
#define TN_ONNX_NEW(file, type, count) ((type *)tn_onnx_allocate(file, (size_t)(count), sizeof(type)))
/* TN_ARENA_PUSH under that cap. A list starts with room for one item, as most of a file's have no more. */
bool tn_onnx_grow(tn_onnx_file *file, void *at_pointer, int *capacity, size_t size);
#define TN_ONNX_PUSH(file, list, ...)                                                                                  \
  (((list)->count < (list)->capacity || tn_onnx_grow(file, &(list)->at, &(list)->capacity, sizeof(*(list)->at))) &&    \
   ((list)->at[(list)->count] = (__VA_ARGS__), ++(list)->count))

struct tn_onnx_external_file {
  uint64_t device, inode, bytes_read;
};

/* Where a file comes from, and where its tensors go. */
typedef struct tn_onnx_source {
  FILE *stream;
  size_t size;
  const char *folder;        /* NULL if external data is refused */
  const char *target_folder; /* where the file really lies, if its path is a link; or NULL */
  const char *device;
  TN_LIST(struct tn_onnx_external_file) external_files;
} tn_onnx_source;

/* Fills in a zeroed file, which is to be freed whether or not this fails. */
bool tn_onnx_read_file(tn_onnx_file *file, tn_onnx_source *source);
void tn_onnx_free_file(tn_onnx_file *file);

/* stored.c */

/* The dtype of one of ONNX's element types, or TIN_AUTO. Sets `*bits` to 2 or 4 for the packed integers, else to 0. */
tin_dtype tn_onnx_dtype(int64_t type, int *bits);
/* The fields of a TensorProto that say what it holds. */
typedef struct tn_onnx_contents {
  tn_onnx_dims shape;
  tn_text bytes;   /* raw data, floats and doubles */
  tn_text varints; /* the integer fields, as uint64 */
  bool is_external;
  tn_onnx_entries external;
} tn_onnx_contents;
/* Checks `contents`, and makes the value of `stored` from them. */
bool tn_onnx_make_stored(tn_onnx_file *file, tn_onnx_source *source, tn_onnx_contents *contents,
                         tn_onnx_stored *stored);
/* How many bytes a value takes in a file. */
size_t tn_onnx_stored_size(const tn_onnx_value *value);

#endif

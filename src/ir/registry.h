/* Nodes name devices and checks by number. Whoever builds nodes looks the numbers up here; src/runtime, which acts on
 * them, keeps the tables. */
#ifndef TN_REGISTRY_H
#define TN_REGISTRY_H

#include <stdint.h>

/* The number of a device such as "CPU", "cuda:1" or, for NULL, the default one. Opens it on first use; -1 on failure.
 */
int tn_device_find(const char *name);
const char *tn_device_name(int device); /* canonical: "CPU", never "CPU:0" */

/* What a check says when it fails. */
typedef enum tn_check_kind {
  TN_CHECK_POSITION = 1, /* the text is an op's name */
  TN_CHECK_INTEGER,      /* the text is a message, which the value follows */
  TN_CHECK_FLOAT,        /* likewise; the value is the bits of a float32 */
  TN_CHECK_KINDS,
} tn_check_kind;

/* The number that stands for a check in nodes and records: the same in every process, and 0 only after a failure.
 * Modulo TN_CHECK_KINDS it is the kind. */
int64_t tn_check_number(tn_check_kind kind, const char *text);

/* The evidence of a CHECK is int64, of any shape. It is the offending value, and this wherever the data is good. */
#define TN_NO_EVIDENCE INT64_MIN

#endif

/* Seeded random programs of primitives, views, writes, calls, shards, gradients and replays, run on the default device
 * against the reference. */
#ifndef TESTS_RANDOM_PROGRAM_H
#define TESTS_RANDOM_PROGRAM_H

#include "base/containers.h"

enum { MOST_STATEMENTS = 24 };

/* A statement makes all its choices from its own seed and fits itself to whatever operand it gets, so a program stays
 * valid however it is simplified. */
typedef struct statement {
  uint64_t seed;
  int operand; /* an earlier statement, or -1 for new data */
  enum {
    WHOLE,
    PLAIN_OPERANDS, /* its other operands are new data */
    RESULT_AS_DATA, /* its result is replaced by new data of the same shape */
    SKIPPED,        /* its result is its operand */
  } form;
  bool checked;
} statement;

typedef struct random_program {
  uint64_t seed;
  int binding;   /* picks the values of the variables, and nothing else */
  bool is_plain; /* they are given as plain numbers, which the library may make symbolic by itself */
  int size_tier; /* from 0 for the smallest shapes */
  int n_statements;
  statement statements[MOST_STATEMENTS];
} random_program;

random_program random_program_from(uint64_t seed);
/* Whether the library agrees with the reference. Adds the calls made, and any failure, to `transcript` if given. */
bool random_program_passes(const random_program *program, tn_text *transcript);

#endif

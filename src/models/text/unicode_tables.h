/* Where the `tokenizers` package knows another Unicode than PCRE2 and utf8proc do. Its patterns have a recent version,
 * while its normalizers and BERT's classes stay at those that the models were trained with. */
#ifndef TN_TEXT_UNICODE_TABLES_H
#define TN_TEXT_UNICODE_TABLES_H

#include <stdint.h>

typedef struct tn_code_range {
  int32_t first, last;
} tn_code_range;

typedef struct tn_code_class {
  const char *name;
  int count;
  const tn_code_range *ranges; /* in rising order */
} tn_code_class;

typedef struct tn_case_pair {
  int32_t upper, lower;
} tn_case_pair;

/* A general category or a script has the characters that it gained after Unicode 14. A name that starts with "own_" is
 * a whole class that a part of the package has for itself. A row of zeros ends them. */
extern const tn_code_class tn_code_classes[];
/* The characters that normal forms leave alone, since they came after Unicode 9. */
extern const tn_code_class tn_not_normalized;
/* The letters that came after Unicode 14, in rising order, and then zeros. */
extern const tn_case_pair tn_recent_cases[];

#endif

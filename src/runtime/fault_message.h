#ifndef TN_FAULT_MESSAGE_H
#define TN_FAULT_MESSAGE_H

#include "base/base.h"

/* Records the failure of the check with that text and number, for the words of a fault record. */
tin_status tn_fail_check(const char *text, int64_t number, int64_t value, int64_t bound);

#endif

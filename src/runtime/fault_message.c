/* What a failed check says. The library of compiled models has this file too. */
#include "runtime/fault_message.h"

#include <string.h>

#include "ir/registry.h"

tin_status tn_fail_check(const char *text, int64_t number, int64_t value, int64_t bound) {
  if (number % TN_CHECK_KINDS == TN_CHECK_POSITION)
    return tin_fail(TIN_ERR_INDEX, "%s: index %lld is out of bounds for an axis of size %lld", text, (long long)value,
                    (long long)bound);
  if (number % TN_CHECK_KINDS == TN_CHECK_INTEGER)
    return tin_fail(TIN_ERR_VALUE, "%s (got %lld)", text, (long long)value);
  float real;
  memcpy(&real, &(uint32_t){(uint32_t)value}, sizeof real);
  return tin_fail(TIN_ERR_VALUE, "%s (got %g)", text, real);
}

/* Sizes that depend on values. */
#include "tinsmith/control.h"

#include "realize/realize.h"

tin_dim tin_size_from(tin_tensor *count, tin_dim most) {
  int64_t value;
  if (!tn_check_tensor("size_from", count) || tin_item_int(count, &value) != TIN_OK) return TIN_DIM_INVALID;
  if (value >= 0 && (most == TIN_NONE || value <= tin_dim_hi(most))) return value;
  tin_fail(TIN_ERR_VALUE, "size_from: %lld is out of range for a size", (long long)value);
  return TIN_DIM_INVALID;
}

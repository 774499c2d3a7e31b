#include <string.h>

#include "compiled/format.h"

static inline tn_checksum add_word(tn_checksum c, uint32_t word) {
  c.sums[0] += word;
  c.sums[1] += c.sums[0];
  c.sums[2] += c.sums[1];
  c.sums[3] += c.sums[2];
  return c;
}

tn_checksum tn_checksum_of(const void *bytes, size_t length) {
  tn_checksum checksum = {0};
  const char *at = bytes;
  for (uint32_t word; length >= sizeof word; at += sizeof word, length -= sizeof word) {
    memcpy(&word, at, sizeof word);
    checksum = add_word(checksum, word);
  }
  if (length == 0) return checksum;
  uint32_t last = 0;
  memcpy(&last, at, length);
  return add_word(checksum, last);
}

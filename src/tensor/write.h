/* Advancing a storage by a write. */
#ifndef TN_WRITE_H
#define TN_WRITE_H

#include "tensor/storage.h"

/* Makes `version`, whose expression is an AFTER of `previous`, a write to the memory of that. */
void tn_link_write(tn_version *version, tn_version *previous);
/* The BUFFER node of the version that the write `after`, an AFTER of the BUFFER node `old`, makes in its memory. */
tn_node *tn_version_written(tn_node *old, tn_node *after);
/* Gives a storage a device and a strong dtype, if it lacks them: the devices of `placement`, or the default one. */
bool tn_make_writable(tn_storage *storage, const tn_placement *placement);
/* Writes `value` to the elements of `storage` that `view` shows. Both have one shape; any version may be the base. */
bool tn_write(tn_storage *storage, tn_node *view, tn_node *value);

#endif

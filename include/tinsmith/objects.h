/* For libraries built on this one, such as the models library: objects that scopes own, and memory from the allocator
 * that tin_set_allocator chose. */
#ifndef TINSMITH_OBJECTS_H
#define TINSMITH_OBJECTS_H

#include "core.h"

/** The first member of a struct that tin_object_new makes. Its contents are the library's. */
typedef struct tin_object {
  void *reserved[4];
} tin_object;
/** Releases what `object` holds, but not its own memory. It may be given one that was only partly filled in. */
typedef void (*tin_destructor)(void *object);

/** A zeroed struct of `size` bytes that starts with a tin_object. It belongs to the current scope, and tin_retain and
 *  tin_release work on it. `destructor` runs when its last reference goes. */
TIN_API void *tin_object_new(size_t size, tin_destructor destructor);

/** Zeroed memory for `count` items of `size` bytes. Fails with TIN_ERR_MEMORY. */
TIN_API void *tin_allocate(size_t count, size_t size);
/** Resizes `block`, which may be NULL. New bytes are not zeroed, and on failure the block stays as it was. */
TIN_API void *tin_reallocate(void *block, size_t count, size_t size);
/** Frees what those two gave. Does nothing for NULL. */
TIN_API void tin_free(void *block);

#endif

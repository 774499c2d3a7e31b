/* Objects and memory for libraries built on this one. */
#include "base/base.h"
#include "tinsmith/objects.h"

typedef struct foreign_object {
  tn_object object;
  tin_destructor destructor;
} foreign_object;
_Static_assert(sizeof(foreign_object) <= sizeof(tin_object), "tin_object has room for it");

static void destroy(tn_object *object) {
  ((foreign_object *)object)->destructor(object);
  tn_free(object);
}

void *tin_object_new(size_t size, tin_destructor destructor) {
  static const tn_class foreign_class = {"object", destroy};
  if (size < sizeof(tin_object) || !destructor)
    return tn_fail(TIN_ERR_VALUE, "object_new: needs a destructor, and a struct that starts with a tin_object");

  tn_entry entry = tn_enter();
  foreign_object *made = tn_object_new(&foreign_class, size);
  if (made) made->destructor = destructor;
  made = tn_to_scope(made);
  tn_leave(entry);
  return made;
}

void *tin_allocate(size_t count, size_t size) { return tn_alloc(count, size); }

void *tin_reallocate(void *block, size_t count, size_t size) { return tn_realloc(block, count, size); }

void tin_free(void *block) { tn_free(block); }

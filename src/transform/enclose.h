/* Cutting part of a tensor graph out as the body of a call. Versions inside dissolve into their expressions; whatever
 * the part reads from outside becomes a parameter. */
#ifndef TN_ENCLOSE_H
#define TN_ENCLOSE_H

#include "tensor/order.h"
#include "tensor/storage.h"

typedef struct tn_enclosure {
  /* Whether a pending version belongs to the body. */
  bool (*is_inside)(const struct tn_enclosure *enclosure, const tn_node *node);
  int64_t start; /* these two are for `is_inside` */
  tn_map inside;
  /* Optionally, whether a view of what is outside stays outside too. */
  bool (*keeps_view)(const struct tn_enclosure *enclosure, tn_node *view);
  bool passes_numbers; /* as arguments, so that the body is the same whatever they are */

  tn_nodes arguments; /* by slot; NULL where an output is to go */
  tn_map slots;       /* from a node at the boundary to its slot, plus 1 */
  tn_order order;
} tn_enclosure;

/* An `is_inside` for what this thread has made since the serial `start`, and for lazy tensors without a device. */
bool tn_made_since(const tn_enclosure *enclosure, const tn_node *node);

/* A `keeps_view` for those that somebody holds. Such a view has a gradient of its own, so the call must be seen to
 * read it. */
bool tn_is_held_outside(const tn_enclosure *enclosure, tn_node *view);

/* Gives the next slot to `argument`. In the body, that slot's parameter replaces `boundary`, if that is not NULL. */
bool tn_enclosure_add(tn_enclosure *enclosure, tn_node *argument, tn_node *boundary);
static inline int tn_enclosure_slot(const tn_enclosure *enclosure, const tn_node *boundary) {
  return (int)(intptr_t)tn_map_get(&enclosure->slots, boundary) - 1;
}
/* Replaces each root by its form in the body. What else they need from outside gets further slots. */
bool tn_enclose(tn_enclosure *enclosure, tn_node **roots, int n_roots);
void tn_enclosure_free(tn_enclosure *enclosure);

/* Under a transform the random counter advances outside calls, since to vmap all that a call gives varies. */
bool tn_stays_outside(const tn_version *version);

#endif

/* Address space for the most that an array may hold, which takes memory only as it is used. A first touch costs a small
 * page's fault, since zeroing a huge page would hold up the store's lock; huge pages come only where somebody asks for
 * them ahead of their use. The caller unmaps it. Any thread. */
#ifndef HX_KVSTORE_INDEX_LAZY_ARRAY_H
#define HX_KVSTORE_INDEX_LAZY_ARRAY_H

#include "base/arith.h"
#include "helixkv/status.h"

#define HX_LAZY_STEP_BYTES (2 * HX_MIB)

/* Zeroed, and rounded up to a step. */
hx_status hx_lazy_array_map(size_t bytes, void **array_out);
/* Takes NULL. */
void hx_lazy_array_unmap(void *array, size_t bytes);
/* Backs one step with a huge page, where the kernel can. It changes no byte, so others may be using them. */
void hx_lazy_array_back(void *step);

#endif

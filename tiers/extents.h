/* Hands out ranges of a fixed span of bytes. Free neighbours join, so space moves between sizes. Not thread-safe. */
#ifndef HX_TIERS_EXTENTS_H
#define HX_TIERS_EXTENTS_H

#include "base/list.h"
#include "helixkv/status.h"

#include <stdint.h>

typedef struct hx_extent {
    uint64_t offset;
    uint64_t bytes;
    hx_link by_offset;
    hx_link by_size; /* linked only while free */
} hx_extent;

/* Must not move once initialised. */
typedef struct hx_extents {
    uint64_t capacity_bytes;
    uint64_t used_bytes;
    uint64_t alignment;
    hx_link by_offset;
    hx_link by_size[64]; /* by the highest bit of the size */
} hx_extents;

hx_status hx_extents_init(hx_extents *extents, uint64_t capacity_bytes, uint64_t alignment);
/* Also frees the extents still taken. */
void hx_extents_destroy(hx_extents *extents);

/* NULL if no free range is large enough. */
hx_extent *hx_extents_take(hx_extents *extents, uint64_t bytes);
/* For recovery, in ascending order of offset: NULL unless the range is aligned and past all those taken. */
hx_extent *hx_extents_take_at(hx_extents *extents, uint64_t offset, uint64_t bytes);
void hx_extents_give_back(hx_extents *extents, hx_extent *extent);

#endif

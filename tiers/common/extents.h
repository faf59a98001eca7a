/* Hands out ranges of a fixed span of bytes. Free neighbours join, so space moves between sizes. Only free ranges take
 * memory, so whoever holds a range remembers its size. Not thread-safe. */
#ifndef HX_TIERS_COMMON_EXTENTS_H
#define HX_TIERS_COMMON_EXTENTS_H

#include "base/list.h"
#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { HX_EXTENTS_PAGE_BYTES = 4096 };

typedef struct hx_hole {
    uint64_t offset, bytes;
} hx_hole;

/* Must not move once initialised. */
typedef struct hx_extents {
    uint64_t capacity_bytes;
    uint64_t used_bytes;
    uint64_t alignment; /* sizes are rounded up to this */
    struct hx_extents_hole *root, *spare;
    hx_link by_size[64]; /* by the highest bit of the size */
    uint64_t bytes_by_size[64];
    uint64_t sizes;           /* a bit for each of those lists that is not empty */
    uint64_t free_page_bytes; /* in whole pages of HX_EXTENTS_PAGE_BYTES */
} hx_extents;

hx_status hx_extents_init(hx_extents *extents, uint64_t capacity_bytes, uint64_t alignment);
void hx_extents_destroy(hx_extents *extents);

/* False if no free range is large enough. */
bool hx_extents_take(hx_extents *extents, uint64_t bytes, uint64_t *offset_out);
/* The same, at a multiple of `alignment`, which is a power of two. */
bool hx_extents_take_aligned(hx_extents *extents, uint64_t bytes, uint64_t alignment, uint64_t *offset_out);
/* Takes up to `most_bytes` from one of the largest free ranges, and returns how many. `alignment` is the extents' own
 * or a page, and the result is 0 only if nothing so aligned is free. */
uint64_t hx_extents_take_large(hx_extents *extents, uint64_t most_bytes, uint64_t alignment, uint64_t *offset_out);
/* False unless the range is aligned and free. */
bool hx_extents_take_at(hx_extents *extents, uint64_t offset, uint64_t bytes);
void hx_extents_give_back(hx_extents *extents, uint64_t offset, uint64_t bytes);
/* The most that one take can get now, which is over half of the largest free range. */
uint64_t hx_extents_largest(const hx_extents *extents);
/* The bytes in free ranges of at least this size, rounded down to a power of two. */
uint64_t hx_extents_free_in_holes_of(const hx_extents *extents, uint64_t least_bytes);

/* The part within this range of some free range, or one of no bytes. */
hx_hole hx_extents_hole_within(const hx_extents *extents, uint64_t offset, uint64_t bytes);
/* Lowers the capacity. What is held beyond it no longer counts, and does not come back. */
void hx_extents_shrink(hx_extents *extents, uint64_t capacity_bytes);

#endif

#include "tiers/extents.h"

#include "base/arith.h"
#include "base/error.h"

#include <assert.h>
#include <stdlib.h>

/* In a class that also holds smaller ranges. The newest come first, and that is where eviction makes room. */
enum { MAX_PROBES = 32 };

static unsigned size_class(uint64_t bytes)
{
    return 63 - (unsigned)__builtin_clzll(bytes);
}

static void mark_free(hx_extents *extents, hx_extent *extent)
{
    hx_list_insert_before(extents->by_size[size_class(extent->bytes)].next, &extent->by_size);
}

static hx_extent *free_extent_at(hx_extents *extents, hx_link *link)
{
    if (link == &extents->by_offset)
        return NULL;
    hx_extent *extent = HX_CONTAINER(link, hx_extent, by_offset);
    return hx_list_empty(&extent->by_size) ? NULL : extent;
}

static hx_extent *insert(hx_link *before, uint64_t offset, uint64_t bytes)
{
    hx_extent *extent = malloc(sizeof *extent);
    if (extent) {
        *extent = (hx_extent){.offset = offset, .bytes = bytes};
        hx_list_init(&extent->by_size);
        hx_list_insert_before(before, &extent->by_offset);
    }
    return extent;
}

hx_status hx_extents_init(hx_extents *extents, uint64_t capacity_bytes, uint64_t alignment)
{
    *extents = (hx_extents){.capacity_bytes = hx_round_down(capacity_bytes, alignment), .alignment = alignment};
    hx_list_init(&extents->by_offset);
    for (size_t i = 0; i < HX_COUNT(extents->by_size); i++)
        hx_list_init(&extents->by_size[i]);
    if (!extents->capacity_bytes)
        return HX_OK;
    hx_extent *all = insert(&extents->by_offset, 0, extents->capacity_bytes);
    if (!all)
        return HX_OUT_OF_MEMORY();
    mark_free(extents, all);
    return HX_OK;
}

void hx_extents_destroy(hx_extents *extents)
{
    HX_LIST_EACH (link, &extents->by_offset)
        free(HX_CONTAINER(link, hx_extent, by_offset));
}

/* Takes the front of a free extent, which keeps the rest. */
static hx_extent *carve(hx_extents *extents, hx_extent *from, uint64_t bytes)
{
    hx_extent *taken = from->bytes == bytes ? from : insert(&from->by_offset, from->offset, bytes);
    if (!taken)
        return NULL;
    hx_list_remove(&from->by_size);
    if (taken != from) {
        from->offset += bytes;
        from->bytes -= bytes;
        mark_free(extents, from);
    }
    extents->used_bytes += bytes;
    return taken;
}

hx_extent *hx_extents_take(hx_extents *extents, uint64_t bytes)
{
    assert(bytes > 0);
    bytes = hx_round_up(bytes, extents->alignment);
    for (size_t class = size_class(bytes); class < HX_COUNT(extents->by_size); class ++) {
        unsigned probes = 0;
        HX_LIST_EACH (link, &extents->by_size[class]) {
            hx_extent *extent = HX_CONTAINER(link, hx_extent, by_size);
            if (extent->bytes >= bytes)
                return carve(extents, extent, bytes);
            if (++probes == MAX_PROBES)
                break;
        }
    }
    return NULL;
}

hx_extent *hx_extents_take_at(hx_extents *extents, uint64_t offset, uint64_t bytes)
{
    hx_extent *last = free_extent_at(extents, extents->by_offset.prev);
    if (!last || !bytes || offset % extents->alignment || bytes % extents->alignment || offset < last->offset ||
        offset > extents->capacity_bytes || bytes > extents->capacity_bytes - offset)
        return NULL;
    hx_extent *gap = offset > last->offset ? carve(extents, last, offset - last->offset) : NULL;
    hx_extent *taken = last->offset == offset ? carve(extents, last, bytes) : NULL;
    if (gap)
        hx_extents_give_back(extents, gap);
    return taken;
}

static void absorb(hx_extent *extent, hx_extent *neighbour)
{
    if (!neighbour)
        return;
    extent->offset = HX_MIN(extent->offset, neighbour->offset);
    extent->bytes += neighbour->bytes;
    hx_list_remove(&neighbour->by_size);
    hx_list_remove(&neighbour->by_offset);
    free(neighbour);
}

void hx_extents_give_back(hx_extents *extents, hx_extent *extent)
{
    assert(hx_list_empty(&extent->by_size));
    extents->used_bytes -= extent->bytes;
    hx_extent *before = free_extent_at(extents, extent->by_offset.prev);
    hx_extent *after = free_extent_at(extents, extent->by_offset.next);
    absorb(extent, before);
    absorb(extent, after);
    mark_free(extents, extent);
}

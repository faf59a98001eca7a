#include "tiers/common/extents.h"

#include "base/arith.h"
#include "base/error.h"

#include <assert.h>
#include <stdlib.h>

/* In a class that also holds smaller ranges. The newest come first, and that is where eviction makes room. */
enum { MAX_PROBES = 32 };

/* Holes are in a treap by offset. tsearch would call malloc and free for each, and the C library merges a burst of such
 * small chunks all at once, which holds the owner's lock for milliseconds. So spare ones are kept, too. */
typedef struct hx_extents_hole {
    uint64_t offset;
    uint64_t bytes;
    struct hx_extents_hole *below[2], *above; /* a spare one links to the next through `above` */
    hx_link by_size;
} hole;

enum { BEFORE, AFTER };

static unsigned size_class(uint64_t bytes)
{
    return 63 - (unsigned)__builtin_clzll(bytes);
}

static uint64_t priority_of(const hole *item)
{
    return hx_mix((uintptr_t)item);
}

static hole **link_to(hx_extents *extents, const hole *item)
{
    return item->above ? &item->above->below[item->above->below[AFTER] == item] : &extents->root;
}

static void rotate_up(hx_extents *extents, hole *item)
{
    hole *parent = item->above;
    bool side = parent->below[AFTER] == item;
    *link_to(extents, parent) = item;
    item->above = parent->above;
    if ((parent->below[side] = item->below[!side]))
        parent->below[side]->above = parent;
    item->below[!side] = parent;
    parent->above = item;
}

/* The last hole that starts at or before an offset, and the first that starts after it. Either may be NULL. */
typedef struct neighbours {
    hole *before, *after;
} neighbours;

static neighbours neighbours_of(const hx_extents *extents, uint64_t offset)
{
    neighbours found = {NULL, NULL};
    for (hole *item = extents->root; item; item = item->below[item->offset <= offset])
        *(item->offset <= offset ? &found.before : &found.after) = item;
    return found;
}

static void insert(hx_extents *extents, hole *item, neighbours around)
{
    bool side = around.before && !around.before->below[AFTER];
    item->above = side ? around.before : around.after;
    *(item->above ? &item->above->below[side] : &extents->root) = item;
    while (item->above && priority_of(item) > priority_of(item->above))
        rotate_up(extents, item);
}

static void remove_hole(hx_extents *extents, hole *item)
{
    while (item->below[BEFORE] && item->below[AFTER])
        rotate_up(extents, item->below[priority_of(item->below[AFTER]) > priority_of(item->below[BEFORE])]);
    hole *child = item->below[!item->below[BEFORE]];
    *link_to(extents, item) = child;
    if (child)
        child->above = item->above;
    item->above = extents->spare;
    extents->spare = item;
}

/* One that overlaps the range, or NULL. */
static hole *hole_within(const hx_extents *extents, uint64_t offset, uint64_t bytes)
{
    neighbours around = neighbours_of(extents, offset);
    if (around.before && around.before->offset + around.before->bytes > offset)
        return around.before;
    return around.after && around.after->offset - offset < bytes ? around.after : NULL;
}

/* The part of a hole between multiples of `alignment`, a power of two. Its size may be 0. */
static hx_hole aligned_part(const hole *item, uint64_t alignment)
{
    uint64_t start = (item->offset + alignment - 1) & -alignment, end = (item->offset + item->bytes) & -alignment;
    return (hx_hole){start, end > start ? end - start : 0};
}

/* A hole that is large enough for a page but has none goes last, so the first of a list has one if any has. */
static void list_by_size(hx_extents *extents, hole *item)
{
    unsigned class = size_class(item->bytes);
    uint64_t page_bytes = aligned_part(item, HX_EXTENTS_PAGE_BYTES).bytes;
    hx_link *list = &extents->by_size[class];
    hx_list_insert_before(item->bytes >= HX_EXTENTS_PAGE_BYTES && !page_bytes ? list : list->next, &item->by_size);
    extents->bytes_by_size[class] += item->bytes;
    extents->sizes |= (uint64_t)1 << class;
    extents->free_page_bytes += page_bytes;
}

static void unlist(hx_extents *extents, hole *item)
{
    unsigned class = size_class(item->bytes);
    hx_list_remove(&item->by_size);
    if (!(extents->bytes_by_size[class] -= item->bytes))
        extents->sizes &= ~((uint64_t)1 << class);
    extents->free_page_bytes -= aligned_part(item, HX_EXTENTS_PAGE_BYTES).bytes;
}

/* A bit for each list that has holes, from the one that this size belongs to. */
static uint64_t classes_from(const hx_extents *extents, uint64_t bytes)
{
    return extents->sizes >> size_class(bytes) << size_class(bytes);
}

/* The new range must overlap no other hole, so that the tree stays in order. */
static void resize(hx_extents *extents, hole *item, uint64_t offset, uint64_t bytes)
{
    unlist(extents, item);
    if (!bytes) {
        remove_hole(extents, item);
        return;
    }
    item->offset = offset;
    item->bytes = bytes;
    list_by_size(extents, item);
}

static bool add_hole(hx_extents *extents, uint64_t offset, uint64_t bytes, neighbours around)
{
    hole *item = extents->spare ? extents->spare : malloc(sizeof *item);
    if (!item)
        return false;
    extents->spare = extents->spare ? item->above : NULL;
    *item = (hole){.offset = offset, .bytes = bytes};
    insert(extents, item, around);
    list_by_size(extents, item);
    return true;
}

/* Takes a range that lies in the hole. */
static void carve(hx_extents *extents, hole *item, uint64_t offset, uint64_t bytes)
{
    uint64_t before = offset - item->offset, after = item->bytes - before - bytes;
    extents->used_bytes += bytes;
    resize(extents, item, before ? item->offset : offset + bytes, before ? before : after);
    if (before && after && !add_hole(extents, offset + bytes, after, neighbours_of(extents, offset)))
        extents->used_bytes += after; /* with no memory to note it in, the range stays taken */
}

hx_status hx_extents_init(hx_extents *extents, uint64_t capacity_bytes, uint64_t alignment)
{
    *extents = (hx_extents){.capacity_bytes = hx_round_down(capacity_bytes, alignment), .alignment = alignment};
    for (size_t i = 0; i < HX_COUNT(extents->by_size); i++)
        hx_list_init(&extents->by_size[i]);
    return !extents->capacity_bytes || add_hole(extents, 0, extents->capacity_bytes, (neighbours){0})
               ? HX_OK
               : HX_OUT_OF_MEMORY();
}

void hx_extents_destroy(hx_extents *extents)
{
    while (extents->root)
        remove_hole(extents, extents->root);
    while (extents->spare) {
        hole *item = extents->spare;
        extents->spare = item->above;
        free(item);
    }
}

/* The smallest of a class's first holes that has at least `bytes` so aligned, or NULL. */
static hole *best_of(const hx_link *class, uint64_t bytes, uint64_t alignment)
{
    hole *best = NULL;
    unsigned probes = 0;
    for (hx_link *link = class->next; link != class && probes++ < MAX_PROBES; link = link->next) {
        hole *item = HX_CONTAINER(link, hole, by_size);
        if (item->bytes < bytes + (-item->offset & (alignment - 1)))
            continue;
        if (item->bytes == bytes)
            return item;
        best = !best || item->bytes < best->bytes ? item : best;
    }
    return best;
}

bool hx_extents_take_aligned(hx_extents *extents, uint64_t bytes, uint64_t alignment, uint64_t *offset_out)
{
    assert(bytes > 0);
    bytes = hx_round_up(bytes, extents->alignment);
    for (uint64_t classes = classes_from(extents, bytes); classes; classes &= classes - 1) {
        hole *item = best_of(&extents->by_size[__builtin_ctzll(classes)], bytes, alignment);
        if (item) {
            *offset_out = aligned_part(item, alignment).offset;
            carve(extents, item, *offset_out, bytes);
            return true;
        }
    }
    return false;
}

bool hx_extents_take(hx_extents *extents, uint64_t bytes, uint64_t *offset_out)
{
    return hx_extents_take_aligned(extents, bytes, 1, offset_out);
}

uint64_t hx_extents_take_large(hx_extents *extents, uint64_t most_bytes, uint64_t alignment, uint64_t *offset_out)
{
    if (!extents->sizes)
        return 0;
    hole *item = HX_CONTAINER(extents->by_size[size_class(extents->sizes)].next, hole, by_size);
    hx_hole part = aligned_part(item, alignment);
    part.bytes = HX_MIN(part.bytes, most_bytes);
    if (part.bytes)
        carve(extents, item, *offset_out = part.offset, part.bytes);
    return part.bytes;
}

bool hx_extents_take_at(hx_extents *extents, uint64_t offset, uint64_t bytes)
{
    hole *item = offset < extents->capacity_bytes ? hole_within(extents, offset, 1) : NULL;
    if (!item || !bytes || offset % extents->alignment || bytes % extents->alignment ||
        bytes > item->offset + item->bytes - offset)
        return false;
    carve(extents, item, offset, bytes);
    return true;
}

void hx_extents_give_back(hx_extents *extents, uint64_t offset, uint64_t bytes)
{
    if (offset >= extents->capacity_bytes)
        return;
    bytes = HX_MIN(hx_round_up(bytes, extents->alignment), extents->capacity_bytes - offset);
    neighbours around = neighbours_of(extents, offset);
    assert(!around.before || around.before->offset + around.before->bytes <= offset);
    assert(!around.after || around.after->offset >= offset + bytes);
    hole *before = around.before && around.before->offset + around.before->bytes == offset ? around.before : NULL;
    hole *after = around.after && around.after->offset == offset + bytes ? around.after : NULL;
    uint64_t start = before ? before->offset : offset, end = offset + bytes + (after ? after->bytes : 0);
    if (before && after)
        resize(extents, after, 0, 0);
    if (before || after)
        resize(extents, before ? before : after, start, end - start);
    else if (!add_hole(extents, offset, bytes, around))
        return; /* with no memory to note it in, the range stays taken */
    extents->used_bytes -= bytes;
}

uint64_t hx_extents_largest(const hx_extents *extents)
{
    const hx_link *class = &extents->by_size[size_class(extents->sizes | 1)];
    uint64_t largest = 0;
    unsigned probes = 0;
    for (const hx_link *link = class->next; extents->sizes && link != class && probes++ < MAX_PROBES; link = link->next)
        largest = HX_MAX(largest, HX_CONTAINER(link, hole, by_size)->bytes);
    return largest;
}

uint64_t hx_extents_free_in_holes_of(const hx_extents *extents, uint64_t least_bytes)
{
    uint64_t bytes = 0;
    for (uint64_t classes = classes_from(extents, least_bytes); classes; classes &= classes - 1)
        bytes += extents->bytes_by_size[__builtin_ctzll(classes)];
    return bytes;
}

hx_hole hx_extents_hole_within(const hx_extents *extents, uint64_t offset, uint64_t bytes)
{
    const hole *found = hole_within(extents, offset, bytes);
    if (!found)
        return (hx_hole){0};
    uint64_t start = HX_MAX(found->offset, offset);
    return (hx_hole){start, HX_MIN(found->offset + found->bytes, offset + bytes) - start};
}

void hx_extents_shrink(hx_extents *extents, uint64_t capacity_bytes)
{
    assert(capacity_bytes <= extents->capacity_bytes);
    extents->capacity_bytes = extents->used_bytes = capacity_bytes;
    /* Upwards, so that a hole that is cut into a smaller class is not met again. */
    for (size_t i = 0; i < HX_COUNT(extents->by_size); i++) {
        HX_LIST_EACH (link, &extents->by_size[i]) {
            hole *item = HX_CONTAINER(link, hole, by_size);
            uint64_t kept = item->offset < capacity_bytes ? HX_MIN(item->bytes, capacity_bytes - item->offset) : 0;
            extents->used_bytes -= kept;
            if (kept < item->bytes)
                resize(extents, item, item->offset, kept);
        }
    }
}

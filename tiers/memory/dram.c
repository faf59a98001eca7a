#include "tiers/memory/dram.h"

#include "base/arith.h"
#include "base/error.h"
#include "gpu/device/pages.h"
#include "tiers/common/arena.h"

#include <assert.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

/* A range is long if it has this share of its block, and at least this many bytes. */
enum { LONG_RANGE_SHARE = 8, LONG_RANGE_BYTES = 16 << 10 };
enum { RANGES_FREED_AT_ONCE = 8 };
/* A list doubles up to the second size. Copying a longer one would take too long, so it then gets room for the most
 * that it could need, which costs nothing until it is touched. */
enum { FIRST_RANGES = 8, MANY_RANGES = 8192 };

typedef struct hx_dram_ranges {
    struct hx_dram_ranges *next_unsettled;
    size_t count, capacity;
    size_t total_bytes;
    bool paged;
    hx_scatter_range items[];
} hx_dram_ranges;

typedef struct node_arena {
    char *memory;
    uint64_t mapped_bytes;
    int numa_node;
    bool reserved_pages, huge_pages;
    hx_extents extents;
} node_arena;

struct hx_dram {
    hx_gpu *gpu;
    const hx_memory_nodes *nodes;
    hx_dram_ranges *unsettled; /* of blocks that are gone */
    uint64_t capacity_bytes, free_bytes;
    uint32_t count;
    node_arena arenas[];
};

/* ---- Opening */

/* Of each node's part, in any unit. Returns their sum, which is 0 if no node is to be preferred. */
static uint64_t weigh_nodes(const hx_dram_options *options, uint64_t *weights)
{
    const hx_memory_nodes *nodes = options->nodes;
    uint64_t sum = 0;
    for (uint32_t i = 0; i < nodes->count; i++) {
        for (uint32_t reader = 0; reader < options->reader_count; reader++)
            weights[i] += options->reader_nodes[reader] == nodes->items[i].id;
        sum += weights[i];
    }
    if (sum)
        return sum;
    for (uint32_t i = 0; i < nodes->count; i++)
        sum += weights[i] = nodes->items[i].runs_here ? HX_MAX(nodes->items[i].memory_bytes, 1) : 0;
    return sum;
}

static hx_status add_arena(hx_dram *dram, const hx_dram_options *options, int numa_node, uint64_t bytes)
{
    node_arena *arena = &dram->arenas[dram->count++];
    arena->numa_node = numa_node;
    HX_TRY(hx_extents_init(&arena->extents, bytes, HX_DRAM_UNIT_BYTES));
    dram->free_bytes = dram->capacity_bytes += arena->extents.capacity_bytes;
    void *memory;
    arena->reserved_pages = hx_pages_map_reserved(bytes, numa_node, &memory);
    arena->mapped_bytes = arena->reserved_pages ? hx_round_up(bytes, HX_HUGE_PAGE_BYTES) : bytes;
    if (!arena->reserved_pages) {
        HX_TRY(hx_pages_map(bytes, &memory));
        hx_pages_prefer_node(memory, bytes, numa_node);
    }
    HX_TRY(hx_gpu_host_adopt(dram->gpu, memory, arena->mapped_bytes));
    arena->memory = memory;
    arena->huge_pages = arena->reserved_pages || (options->checks_pages && hx_pages_are_huge(memory, bytes));
    return HX_OK;
}

static hx_status add_arenas(hx_dram *dram, const hx_dram_options *options)
{
    uint64_t weights[HX_MAX_MEMORY_NODES] = {0}, weight_left = weigh_nodes(options, weights);
    uint64_t bytes_left = HX_MAX(options->bytes, 1);
    if (!weight_left)
        return add_arena(dram, options, HX_ANY_NODE, bytes_left);
    for (uint32_t i = 0; weight_left; weight_left -= weights[i++]) {
        uint64_t bytes = (uint64_t)((unsigned __int128)bytes_left * weights[i] / weight_left);
        bytes = weights[i] == weight_left ? bytes : hx_round_down(bytes, HX_HUGE_PAGE_BYTES);
        if (bytes)
            HX_TRY(add_arena(dram, options, options->nodes->items[i].id, bytes));
        bytes_left -= bytes;
    }
    return HX_OK;
}

hx_status hx_dram_open(const hx_dram_options *options, hx_dram **dram_out)
{
    hx_dram *dram = calloc(1, sizeof *dram + HX_MAX(options->nodes->count, 1) * sizeof(node_arena));
    if (!dram)
        return HX_OUT_OF_MEMORY();
    dram->gpu = options->gpu;
    dram->nodes = options->nodes;
    hx_status status = add_arenas(dram, options);
    if (status == HX_OK)
        *dram_out = dram;
    else
        hx_dram_close(dram);
    return status;
}

void hx_dram_close(hx_dram *dram)
{
    if (!dram)
        return;
    while (hx_dram_settle(dram))
        continue;
    for (node_arena *arena = dram->arenas; arena < dram->arenas + dram->count; arena++) {
        hx_gpu_host_free(dram->gpu, arena->memory, arena->mapped_bytes);
        hx_extents_destroy(&arena->extents);
    }
    free(dram);
}

void hx_dram_describe(const hx_dram *dram, char *text_out, size_t size)
{
    uint32_t reserved = 0, huge = 0;
    for (const node_arena *arena = dram->arenas; arena < dram->arenas + dram->count; arena++) {
        reserved += arena->reserved_pages;
        huge += arena->huge_pages;
    }
    const char *pages = reserved == dram->count ? "reserved huge pages"
                        : huge < dram->count    ? (huge ? "huge and small pages" : "small pages")
                        : reserved              ? "reserved and transparent huge pages"
                                                : "transparent huge pages";
    if (dram->arenas->numa_node == HX_ANY_NODE)
        snprintf(text_out, size, "%s, placed by the kernel", pages);
    else
        snprintf(text_out, size, "%s, %u NUMA node%s", pages, dram->count, dram->count == 1 ? "" : "s");
}

size_t hx_dram_arenas(const hx_dram *dram, struct iovec *ranges_out)
{
    for (uint32_t i = 0; i < dram->count; i++)
        ranges_out[i] = (struct iovec){dram->arenas[i].memory, dram->arenas[i].mapped_bytes};
    return dram->count;
}

/* ---- What is free */

uint64_t hx_dram_capacity_bytes(const hx_dram *dram)
{
    return dram->capacity_bytes;
}

uint64_t hx_dram_free_bytes(const hx_dram *dram)
{
    return dram->free_bytes;
}

uint64_t hx_dram_free_page_bytes(const hx_dram *dram)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < dram->count; i++)
        bytes += dram->arenas[i].extents.free_page_bytes;
    return bytes;
}

static uint64_t bytes_in_long_ranges(const node_arena *arena, const hx_dram_request *request)
{
    return hx_extents_free_in_holes_of(&arena->extents, HX_MAX(request->bytes / LONG_RANGE_SHARE, LONG_RANGE_BYTES));
}

/* ---- Taking */

static uint32_t first_arena(const hx_dram *dram, const hx_dram_request *request)
{
    if (dram->count == 1)
        return 0;
    int cpu = request->numa_node == HX_ANY_NODE ? sched_getcpu() : -1;
    int node = cpu >= 0 && cpu < HX_MAX_CPUS ? dram->nodes->node_of_cpu[cpu] : request->numa_node;
    for (uint32_t i = 0; i < dram->count; i++)
        if (dram->arenas[i].numa_node == node)
            return i;
    return 0;
}

static uint64_t alignment_of(bool pages)
{
    return pages ? HX_DISK_ALIGNMENT : HX_DRAM_UNIT_BYTES;
}

bool hx_dram_take_whole(hx_dram *dram, const hx_dram_request *request, hx_dram_place *place_out)
{
    uint64_t offset;
    for (uint32_t first = first_arena(dram, request), i = 0; i < dram->count; i++) {
        node_arena *arena = &dram->arenas[(first + i) % dram->count];
        if (hx_extents_take_aligned(&arena->extents, request->bytes, alignment_of(request->wants_pages), &offset)) {
            *place_out = (hx_dram_place){.bytes = arena->memory + offset};
            dram->free_bytes -= request->bytes;
            return true;
        }
        if (bytes_in_long_ranges(arena, request) >= request->bytes)
            break;
    }
    return false;
}

/* From the first node that has long ranges left, or else from the first that has any. Empty if none has. */
static struct iovec take_some(hx_dram *dram, const hx_dram_request *rest, uint64_t alignment)
{
    for (uint32_t first = first_arena(dram, rest), i = 0; i < 2 * dram->count; i++) {
        node_arena *arena = &dram->arenas[(first + i) % dram->count];
        uint64_t offset, bytes = rest->bytes;
        if (i < dram->count && !bytes_in_long_ranges(arena, rest))
            continue;
        if (hx_extents_take_aligned(&arena->extents, bytes, alignment, &offset) ||
            (bytes = hx_extents_take_large(&arena->extents, bytes, alignment, &offset)))
            return (struct iovec){arena->memory + offset, bytes};
    }
    return (struct iovec){0};
}

static hx_status resize(hx_dram_place *place, size_t capacity)
{
    bool is_new = !place->ranges;
    hx_dram_ranges *ranges = realloc(place->ranges, sizeof *ranges + capacity * sizeof(hx_scatter_range));
    if (!ranges)
        return HX_OUT_OF_MEMORY();
    if (is_new)
        *ranges = (hx_dram_ranges){.paged = true};
    ranges->capacity = capacity;
    place->ranges = ranges;
    return HX_OK;
}

static hx_status make_slot(hx_dram_place *place, uint64_t missing_bytes)
{
    if (!place->ranges)
        return resize(place, FIRST_RANGES);
    size_t count = place->ranges->count;
    if (count < place->ranges->capacity)
        return HX_OK;
    return resize(place, count < MANY_RANGES ? 2 * count : count + missing_bytes / HX_DRAM_UNIT_BYTES);
}

hx_status hx_dram_take_range(hx_dram *dram, hx_dram_request *rest, hx_dram_place *place)
{
    assert(rest->bytes && rest->bytes <= dram->free_bytes);
    HX_TRY(make_slot(place, rest->bytes));
    /* Some pages are of no use to a drive unless all are. */
    rest->wants_pages = rest->wants_pages && hx_dram_free_page_bytes(dram) >= rest->bytes;
    struct iovec range = take_some(dram, rest, alignment_of(rest->wants_pages));
    assert(range.iov_len);
    hx_dram_ranges *ranges = place->ranges;
    ranges->paged &= ((uintptr_t)range.iov_base | ranges->total_bytes) % HX_DISK_ALIGNMENT == 0;
    ranges->items[ranges->count++] = (hx_scatter_range){range.iov_base, ranges->total_bytes};
    ranges->total_bytes += range.iov_len;
    place->bytes = ranges->items->bytes;
    dram->free_bytes -= range.iov_len;
    rest->bytes -= range.iov_len;
    if (!rest->bytes && ranges->capacity > MANY_RANGES)
        (void)resize(place, ranges->count); /* a list that cannot shrink stays as it is */
    return HX_OK;
}

/* ---- Giving back */

static uint32_t arena_at(const hx_dram *dram, const char *address)
{
    uint32_t i = 0;
    while ((uintptr_t)address - (uintptr_t)dram->arenas[i].memory >= dram->arenas[i].mapped_bytes)
        i++;
    return i;
}

static void free_range(hx_dram *dram, const char *address, uint64_t bytes)
{
    node_arena *arena = &dram->arenas[arena_at(dram, address)];
    uint64_t used_bytes = arena->extents.used_bytes;
    hx_extents_give_back(&arena->extents, (uint64_t)(address - arena->memory), bytes);
    dram->free_bytes += used_bytes - arena->extents.used_bytes;
}

bool hx_dram_settle(hx_dram *dram)
{
    hx_dram_ranges *ranges = dram->unsettled;
    if (!ranges)
        return false;
    hx_scatter_range last = ranges->items[--ranges->count];
    free_range(dram, last.bytes, ranges->total_bytes - last.position);
    ranges->total_bytes = last.position;
    if (!ranges->count) {
        dram->unsettled = ranges->next_unsettled;
        free(ranges);
    }
    return true;
}

void hx_dram_give_back(hx_dram *dram, hx_dram_place place, uint64_t bytes)
{
    if (place.ranges) {
        place.ranges->next_unsettled = dram->unsettled;
        dram->unsettled = place.ranges;
        for (int i = 0; i < RANGES_FREED_AT_ONCE && hx_dram_settle(dram); i++)
            continue;
    } else if (place.bytes) {
        free_range(dram, place.bytes, bytes);
    }
}

/* ---- Places */

hx_scatter hx_dram_place_bytes(hx_dram_place place, size_t size)
{
    /* A range has at least a unit, so the last is never all padding. */
    return place.ranges ? (hx_scatter){place.bytes, size, place.ranges->items + 1, place.ranges->count - 1, 0}
                        : hx_scatter_of(place.bytes, size);
}

bool hx_dram_place_is_paged(hx_dram_place place)
{
    return place.ranges ? place.ranges->paged : (uintptr_t)place.bytes % HX_DISK_ALIGNMENT == 0;
}

int hx_dram_node_of(const hx_dram *dram, const char *address)
{
    return dram->arenas[arena_at(dram, address)].numa_node;
}

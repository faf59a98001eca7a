#include "kvstore/index/partial.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* Each takes some memory beside the budget, so there may be one for this much DRAM. */
enum { DRAM_BYTES_A_PARTIAL = 32 << 10, LEAST_PARTIALS = 16384 };

typedef struct partial {
    hx_key key;
    uint64_t write_id;
    const hx_namespace *space; /* one that was deleted has the keys of its successor */
    int64_t deadline_ns;
    hx_block_copy *copy;
    size_t missing_cells; /* a cell is one head of one layer */
    bool claimed[];
} partial;

static size_t first_cell(const hx_namespace_spec *spec, const hx_slice *slice, size_t row)
{
    return (slice->layers.first + row) * spec->kv_heads + slice->heads.first;
}

static int compare(const void *first, const void *second)
{
    const partial *a = first, *b = second;
    if (a->write_id != b->write_id)
        return a->write_id < b->write_id ? -1 : 1;
    if (a->space != b->space)
        return (uintptr_t)a->space < (uintptr_t)b->space ? -1 : 1;
    return memcmp(&a->key, &b->key, sizeof a->key);
}

static int compare_deadlines(const void *first, const void *second)
{
    const partial *a = first, *b = second;
    return a->deadline_ns != b->deadline_ns ? (a->deadline_ns < b->deadline_ns ? -1 : 1) : compare(a, b);
}

/* tsearch has no call for the least item, but that is the last which a search for less than all compares. */
static int note_and_go_left(const void *least_out, const void *item)
{
    *(const void **)least_out = item;
    return -1;
}

static partial *first_due(const hx_index *index)
{
    void *least = NULL;
    tfind(&least, &index->partials_by_deadline, note_and_go_left);
    return least;
}

static partial *find(const hx_slice_write *write)
{
    const hx_chain *chain = write->chain;
    partial wanted = {.key = chain->prefix.keys[write->depth + 1], .write_id = write->write_id, .space = chain->space};
    partial **found = tfind(&wanted, &chain->index->partials_by_key, compare);
    return found ? *found : NULL;
}

static void discard(hx_index *index, partial *item)
{
    tdelete(item, &index->partials_by_key, compare);
    tdelete(item, &index->partials_by_deadline, compare_deadlines);
    const partial *next = first_due(index);
    index->partials_due_ns = next ? next->deadline_ns : INT64_MAX;
    item->space->tenant->partial_count--;
    hx_block_copy_unpin(index, item->copy);
    free(item);
}

bool hx_partial_exists(const hx_slice_write *write)
{
    return find(write) != NULL;
}

hx_status hx_partial_check_room(const hx_slice_write *write)
{
    const hx_store_options *options = write->chain->index->options;
    size_t most = hx_tenant_share(options, HX_MAX(options->dram_bytes / DRAM_BYTES_A_PARTIAL, LEAST_PARTIALS));
    if (write->chain->space->tenant->partial_count >= most)
        return HX_FAIL(HX_BUSY, "busy: %zu blocks are waiting for their other slices", most);
    return HX_OK;
}

static bool insert(hx_index *index, partial *item)
{
    if (!tsearch(item, &index->partials_by_key, compare))
        return false;
    if (tsearch(item, &index->partials_by_deadline, compare_deadlines))
        return true;
    tdelete(item, &index->partials_by_key, compare);
    return false;
}

hx_status hx_partial_add(const hx_slice_write *write, hx_block_copy *copy)
{
    hx_index *index = write->chain->index;
    if (find(write)) { /* another slice came while the allocator let go of the lock */
        hx_block_copy_unpin(index, copy);
        return HX_OK;
    }
    size_t cells = (size_t)write->chain->space->spec.layers * write->chain->space->spec.kv_heads;
    partial *item = calloc(1, sizeof *item + cells);
    if (item)
        *item = (partial){.key = write->chain->prefix.keys[write->depth + 1],
                          .write_id = write->write_id,
                          .space = copy->space,
                          .deadline_ns = write->join_ms ? hx_deadline_in_ms(write->join_ms) : write->deadline_ns,
                          .copy = copy,
                          .missing_cells = cells};
    if (!item || !insert(index, item)) {
        free(item);
        hx_block_copy_unpin(index, copy);
        return HX_OUT_OF_MEMORY();
    }
    item->space->tenant->partial_count++;
    index->partials_due_ns = HX_MIN(index->partials_due_ns, item->deadline_ns);
    return HX_OK;
}

hx_status hx_partial_claim(const hx_slice_write *write, hx_block_copy **copy_out)
{
    const hx_namespace_spec *spec = &write->chain->space->spec;
    const hx_slice *slice = write->slice;
    partial *item = find(write);
    if (!item)
        return HX_NOT_FOUND;
    for (size_t row = 0; row < slice->layers.count; row++)
        if (memchr(&item->claimed[first_cell(spec, slice, row)], true, slice->heads.count))
            return HX_FAIL(HX_INVALID, "this slice overlaps another of write %llu; a retry needs a new write id",
                           (unsigned long long)write->write_id);
    for (size_t row = 0; row < slice->layers.count; row++)
        memset(&item->claimed[first_cell(spec, slice, row)], true, slice->heads.count);
    hx_block_copy_pin(write->chain->index, item->copy);
    *copy_out = item->copy;
    return HX_OK;
}

/* NULL if it was discarded while the caller wrote. */
static partial *claimed_by(const hx_slice_write *write, const hx_block_copy *copy)
{
    partial *item = find(write);
    return item && item->copy == copy ? item : NULL;
}

bool hx_partial_fill(const hx_slice_write *write, const hx_block_copy *copy)
{
    const hx_slice *slice = write->slice;
    partial *item = claimed_by(write, copy);
    if (!item)
        return false;
    item->missing_cells -= (size_t)slice->layers.count * slice->heads.count;
    if (item->missing_cells > 0)
        return false;
    discard(write->chain->index, item);
    return true;
}

void hx_partial_abandon(const hx_slice_write *write, const hx_block_copy *copy)
{
    partial *item = claimed_by(write, copy);
    if (item)
        discard(write->chain->index, item);
}

int64_t hx_partials_due_ns(const hx_index *index)
{
    return index->partials_due_ns;
}

bool hx_partials_expire_one(hx_index *index, int64_t now_ns)
{
    if (!index->partials_by_deadline || now_ns < index->partials_due_ns)
        return false;
    discard(index, first_due(index));
    return true;
}

void hx_partials_expire(hx_index *index, int64_t now_ns)
{
    while (hx_partials_expire_one(index, now_ns))
        hx_lock_yield(index->lock);
}

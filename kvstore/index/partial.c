#include "kvstore/index/partial.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PARTIALS = 16384 };

typedef struct partial {
    hx_link link;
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
    hx_list_remove(&item->link);
    item->space->tenant->partial_count--;
    index->partial_count--;
    hx_block_copy_unpin(index, item->copy);
    free(item);
}

bool hx_partial_exists(const hx_slice_write *write)
{
    return find(write) != NULL;
}

hx_status hx_partial_check_room(const hx_slice_write *write)
{
    size_t most = hx_tenant_share(write->chain->index->options, MAX_PARTIALS);
    if (write->chain->space->tenant->partial_count >= most)
        return HX_FAIL(HX_BUSY, "busy: %zu blocks are waiting for their other slices", most);
    return HX_OK;
}

hx_status hx_partial_add(const hx_slice_write *write, hx_block_copy *copy)
{
    hx_index *index = write->chain->index;
    size_t cells = (size_t)write->chain->space->spec.layers * write->chain->space->spec.kv_heads;

    partial *item = calloc(1, sizeof *item + cells);
    if (item)
        *item = (partial){
            .key = write->chain->prefix.keys[write->depth + 1], .write_id = write->write_id, .space = copy->space};
    if (!item || !tsearch(item, &index->partials_by_key, compare)) {
        free(item);
        hx_block_copy_unpin(index, copy);
        return HX_OUT_OF_MEMORY();
    }
    item->deadline_ns = write->join_ms ? hx_deadline_in_ms(write->join_ms) : write->deadline_ns;
    item->copy = copy;
    item->missing_cells = cells;
    hx_list_insert_before(&index->partials, &item->link);
    item->space->tenant->partial_count++;
    index->partial_count++;
    index->partials_due_ns = HX_MIN(index->partials_due_ns, item->deadline_ns);

    return HX_OK;
}

hx_status hx_partial_claim(const hx_slice_write *write, hx_block_copy **copy_out)
{
    const hx_namespace_spec *spec = &write->chain->space->spec;
    const hx_slice *slice = write->slice;
    partial *item = find(write);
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

bool hx_partials_expire(hx_index *index, int64_t now_ns)
{
    size_t before = index->partial_count;
    if (now_ns < index->partials_due_ns)
        return false;
    index->partials_due_ns = INT64_MAX;
    HX_LIST_EACH (link, &index->partials) {
        partial *item = HX_CONTAINER(link, partial, link);
        if (item->deadline_ns <= now_ns)
            discard(index, item);
        else
            index->partials_due_ns = HX_MIN(index->partials_due_ns, item->deadline_ns);
    }
    return index->partial_count < before;
}

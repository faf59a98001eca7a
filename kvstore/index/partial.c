#include "kvstore/index/partial.h"

#include "kvstore/schema/tenant.h"

#include <search.h>
#include <stdlib.h>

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

static bool within(hx_range range, uint32_t total)
{
    return range.count > 0 && range.count <= total && range.first <= total - range.count;
}

hx_status hx_slice_check(const hx_namespace_spec *spec, const hx_slice *slice)
{
    if (!within(slice->layers, spec->layers) || !within(slice->heads, spec->kv_heads))
        return HX_FAIL(HX_INVALID, "a slice must be some of the namespace's %u layers and %u KV heads", spec->layers,
                       spec->kv_heads);
    return HX_OK;
}

static size_t first_cell(const hx_namespace_spec *spec, const hx_slice *slice, size_t row)
{
    return (slice->layers.first + row) * spec->kv_heads + slice->heads.first;
}

size_t hx_slice_row_offset(const hx_namespace_spec *spec, const hx_slice *slice, size_t row)
{
    return first_cell(spec, slice, row) * hx_spec_head_bytes(spec);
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

static partial *find(const hx_chain *chain, size_t depth, uint64_t write_id)
{
    partial wanted = {.key = chain->keys[depth + 1], .write_id = write_id, .space = chain->space};
    partial **found = tfind(&wanted, &chain->store->partials_by_key, compare);
    return found ? *found : NULL;
}

static void discard(hx_store *store, partial *item)
{
    tdelete(item, &store->partials_by_key, compare);
    hx_list_remove(&item->link);
    item->space->tenant->partial_count--;
    store->partial_count--;
    hx_block_copy_unpin(store, item->copy);
    free(item);
}

static hx_status find_or_create(const hx_alloc_request *alloc, const hx_put_options *put, partial **item_out)
{
    hx_store *store = alloc->chain->store;
    if ((*item_out = find(alloc->chain, alloc->depth, put->write_id)))
        return HX_OK;
    size_t most = hx_tenant_share(store, MAX_PARTIALS);
    if (alloc->chain->space->tenant->partial_count >= most)
        return HX_FAIL(HX_BUSY, "busy: %zu blocks are waiting for their other slices", most);
    size_t cells = (size_t)alloc->chain->space->spec.layers * alloc->chain->space->spec.kv_heads;
    hx_block_copy *copy;
    HX_TRY(hx_block_copy_alloc(alloc, &copy));
    partial *item = calloc(1, sizeof *item + cells);
    if (item)
        *item = (partial){.key = alloc->chain->keys[alloc->depth + 1], .write_id = put->write_id, .space = copy->space};
    if (!item || !tsearch(item, &store->partials_by_key, compare)) {
        free(item);
        hx_block_copy_unpin(store, copy);
        return HX_OUT_OF_MEMORY();
    }
    item->deadline_ns = put->join_ms ? hx_deadline_in_ms(put->join_ms) : put->deadline_ns;
    item->copy = copy;
    item->missing_cells = cells;
    hx_list_insert_before(&store->partials, &item->link);
    item->space->tenant->partial_count++;
    store->partial_count++;
    store->partials_due_ns = HX_MIN(store->partials_due_ns, item->deadline_ns);
    *item_out = item;
    return HX_OK;
}

hx_status hx_partial_claim(const hx_alloc_request *alloc, const hx_put_options *put, hx_block_copy **copy_out)
{
    const hx_namespace_spec *spec = &alloc->chain->space->spec;
    const hx_slice *slice = put->slice;
    partial *item;
    hx_partials_expire(alloc->chain->store, hx_now_ns());
    HX_TRY(find_or_create(alloc, put, &item));
    for (size_t row = 0; row < slice->layers.count; row++)
        if (memchr(&item->claimed[first_cell(spec, slice, row)], true, slice->heads.count))
            return HX_FAIL(HX_INVALID, "this slice overlaps another of write %llu; a retry needs a new write id",
                           (unsigned long long)put->write_id);
    for (size_t row = 0; row < slice->layers.count; row++)
        memset(&item->claimed[first_cell(spec, slice, row)], true, slice->heads.count);
    hx_block_copy_pin(alloc->chain->store, item->copy);
    *copy_out = item->copy;
    return HX_OK;
}

/* NULL if it was discarded while the caller wrote. */
static partial *claimed_by(const hx_claim *claim)
{
    partial *item = find(claim->chain, claim->depth, claim->put->write_id);
    return item && item->copy == claim->copy ? item : NULL;
}

bool hx_partial_fill(const hx_claim *claim)
{
    const hx_slice *slice = claim->put->slice;
    partial *item = claimed_by(claim);
    if (!item)
        return false;
    item->missing_cells -= (size_t)slice->layers.count * slice->heads.count;
    if (item->missing_cells > 0)
        return false;
    discard(claim->chain->store, item);
    return true;
}

void hx_partial_abandon(const hx_claim *claim)
{
    partial *item = claimed_by(claim);
    if (item)
        discard(claim->chain->store, item);
}

bool hx_partials_expire(hx_store *store, int64_t now_ns)
{
    size_t before = store->partial_count;
    if (now_ns < store->partials_due_ns)
        return false;
    store->partials_due_ns = INT64_MAX;
    HX_LIST_EACH (link, &store->partials) {
        partial *item = HX_CONTAINER(link, partial, link);
        if (item->deadline_ns <= now_ns)
            discard(store, item);
        else
            store->partials_due_ns = HX_MIN(store->partials_due_ns, item->deadline_ns);
    }
    return store->partial_count < before;
}

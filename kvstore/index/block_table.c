#include "kvstore/index/block_table.h"

#include "gpu/device/pages.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/pin.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/segment.h"

static size_t table_bytes(const hx_store *store)
{
    return (store->options.max_blocks + 1) * sizeof(hx_block *);
}

hx_status hx_index_init(hx_store *store)
{
    store->index = (hx_index){.bucket_count = 1, .blocks.item_bytes = sizeof(hx_block)};
    return hx_pages_map(table_bytes(store), (void **)&store->index.buckets);
}

static hx_block **bucket_of(const hx_index *index, uint64_t key_prefix)
{
    uint64_t bucket = key_prefix & index->mask;
    return &index->buckets[bucket < index->bucket_count ? bucket : bucket & index->mask >> 1];
}

static void link_block(hx_index *index, hx_block *block)
{
    hx_block **bucket = bucket_of(index, hx_key_prefix(&block->key));
    block->next_in_bucket = *bucket;
    *bucket = block;
}

/* The new bucket takes half of the keys that one older bucket had. */
static void grow(hx_index *index)
{
    index->mask |= index->bucket_count;
    hx_block **shared = bucket_of(index, index->bucket_count), *block = *shared;
    *shared = NULL;
    index->bucket_count++;
    for (hx_block *next; block; block = next) {
        next = block->next_in_bucket;
        link_block(index, block);
    }
    __builtin_prefetch(shared[1]); /* the next to be split */
}

void hx_index_expect(const hx_store *store, const hx_key *keys, size_t count)
{
    enum { STEP = 6 };
    if (count > 3 * (size_t)STEP)
        __builtin_prefetch(bucket_of(&store->index, hx_key_prefix(keys + 3 * (size_t)STEP)));
    if (count > 2 * (size_t)STEP)
        __builtin_prefetch(*bucket_of(&store->index, hx_key_prefix(keys + 2 * (size_t)STEP)));
    const hx_block *first = count > STEP ? *bucket_of(&store->index, hx_key_prefix(keys + STEP)) : NULL;
    if (first)
        __builtin_prefetch(first->next_in_bucket);
}

hx_block *hx_index_find(const hx_store *store, const hx_key *key)
{
    hx_block *block = *bucket_of(&store->index, hx_key_prefix(key));
    while (block && !hx_key_equal(&block->key, key))
        block = block->next_in_bucket;
    return block;
}

hx_block *hx_index_parent(const hx_store *store, const hx_block *child)
{
    hx_block *block = child->depth ? *bucket_of(&store->index, child->parent) : NULL;
    while (block && (hx_key_prefix(&block->key) != child->parent || block->depth + 1 != child->depth))
        block = block->next_in_bucket;
    return block;
}

static hx_status make_room(hx_store *store, const hx_namespace *space, const hx_key *parent)
{
    hx_status status = HX_NO_SPACE;
    for (int tier = HX_DISK; tier >= HX_DEVICE; tier--) {
        hx_victim_scan scan = hx_scan_start(store, space->tenant, (hx_tier)tier, parent, false);
        scan.shortage = HX_LACKS_ENTRIES;
        hx_block *victim = hx_scan_next(&scan);
        if (victim && !victim->named) {
            hx_eviction_count(store, victim, (hx_tier)tier);
            hx_index_delete(store, victim);
            return HX_OK;
        }
        status = scan.pinned ? HX_BUSY : status;
    }
    return HX_FAIL(status, "the index is at its limit of %llu blocks, and all are in use",
                   (unsigned long long)store->options.max_blocks);
}

hx_status hx_index_add(hx_store *store, hx_namespace *space, const hx_key *key, const hx_key *parent, size_t depth,
                       hx_block **block_out)
{
    if (!space->names)
        return HX_FAIL(HX_NOT_FOUND, "the namespace has been deleted");
    if (store->counters.blocks >= store->options.max_blocks)
        HX_TRY(make_room(store, space, parent));
    if (store->counters.blocks >= store->index.bucket_count)
        grow(&store->index);
    hx_block *block = hx_slab_take(&store->index.blocks);
    if (!block)
        return HX_OUT_OF_MEMORY();
    *block = (hx_block){
        .key = *key, .parent = hx_key_prefix(parent), .depth = (uint32_t)depth, .named = hx_pinned_tiers(store, key)};
    link_block(&store->index, block);
    store->counters.blocks++;
    space->blocks++;
    space->tenant->blocks++;
    *block_out = block;
    return HX_OK;
}

void hx_index_prune(hx_store *store, hx_namespace *space, hx_block *block)
{
    if (block->in[HX_DEVICE] || block->in[HX_DRAM] || block->segment) {
        hx_observers_note(space, block);
        return;
    }
    hx_observers_forget(space, block);
    if (block->dirty)
        hx_eviction_remove(store, space, block, HX_DISK);
    hx_block **place = bucket_of(&store->index, hx_key_prefix(&block->key));
    while (*place != block)
        place = &(*place)->next_in_bucket;
    *place = block->next_in_bucket;
    store->counters.blocks--;
    space->blocks--;
    space->tenant->blocks--;
    hx_slab_give_back(&store->index.blocks, block);
}

void hx_index_delete(hx_store *store, hx_block *block)
{
    /* The last of these frees the block. */
    hx_block_copy *on_device = block->in[HX_DEVICE], *in_dram = block->in[HX_DRAM];
    if (block->segment)
        hx_segment_detach(store, block);
    if (on_device)
        hx_block_copy_detach(store, on_device);
    if (in_dram)
        hx_block_copy_detach(store, in_dram);
}

const hx_namespace *hx_block_space(const hx_block *block)
{
    return block->segment ? block->segment->space : block->in[block->in[HX_DRAM] ? HX_DRAM : HX_DEVICE]->space;
}

/* NULL is every namespace. */
static void delete_blocks_of(hx_store *store, const hx_namespace *space)
{
    for (size_t i = 0; i < store->index.bucket_count; i++) {
        for (hx_block *block = store->index.buckets[i], *next; block; block = next) {
            next = block->next_in_bucket;
            if (!space || hx_block_space(block) == space)
                hx_index_delete(store, block);
        }
    }
}

void hx_index_delete_namespace(hx_store *store, const hx_namespace *space)
{
    if (space->blocks)
        delete_blocks_of(store, space);
}

size_t hx_index_list_unpinned(const hx_store *store, const hx_namespace *space, hx_key *keys_out)
{
    size_t count = 0;
    for (size_t i = 0; space->blocks && i < store->index.bucket_count; i++)
        for (const hx_block *block = store->index.buckets[i]; block; block = block->next_in_bucket)
            if (!block->named && hx_block_space(block) == space)
                keys_out[count++] = block->key;
    return count;
}

void hx_index_destroy(hx_store *store)
{
    if (!store->index.buckets)
        return;
    delete_blocks_of(store, NULL);
    hx_pages_unmap(store->index.buckets, table_bytes(store));
    hx_slab_destroy(&store->index.blocks);
}

hx_tier hx_block_tier(const hx_block *block)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_DISK; tier++)
        if (block->in[tier] && !block->in[tier]->load)
            return tier;
    return block->segment ? HX_DISK : HX_TIERS;
}

#include "kvstore/index/block_table.h"

#include "gpu/device/pages.h"
#include "kvstore/index/private.h"
#include "kvstore/index/slab.h"

static size_t table_bytes(const hx_index *index)
{
    return (index->options->max_blocks + 1) * sizeof(hx_block *);
}

hx_status hx_block_table_init(hx_index *index)
{
    index->table = (hx_block_table){.bucket_count = 1, .blocks.item_bytes = sizeof(hx_block)};
    return hx_pages_map(table_bytes(index), (void **)&index->table.buckets);
}

static hx_block **bucket_of(const hx_block_table *table, uint64_t key_prefix)
{
    uint64_t bucket = key_prefix & table->mask;
    return &table->buckets[bucket < table->bucket_count ? bucket : bucket & table->mask >> 1];
}

static void link_block(hx_block_table *table, hx_block *block)
{
    hx_block **bucket = bucket_of(table, hx_key_prefix(&block->key));
    block->next_in_bucket = *bucket;
    *bucket = block;
}

/* The new bucket takes half of the keys that one older bucket had. */
static void grow(hx_block_table *table)
{
    table->mask |= table->bucket_count;
    hx_block **shared = bucket_of(table, table->bucket_count), *block = *shared;
    *shared = NULL;
    table->bucket_count++;
    for (hx_block *next; block; block = next) {
        next = block->next_in_bucket;
        link_block(table, block);
    }
    __builtin_prefetch(shared[1]); /* the next to be split */
}

void hx_index_expect(const hx_index *index, const hx_key *keys, size_t count)
{
    enum { STEP = 6 };
    if (count > 3 * (size_t)STEP)
        __builtin_prefetch(bucket_of(&index->table, hx_key_prefix(keys + 3 * (size_t)STEP)));
    if (count > 2 * (size_t)STEP)
        __builtin_prefetch(*bucket_of(&index->table, hx_key_prefix(keys + 2 * (size_t)STEP)));
    const hx_block *first = count > STEP ? *bucket_of(&index->table, hx_key_prefix(keys + STEP)) : NULL;
    if (first)
        __builtin_prefetch(first->next_in_bucket);
}

hx_block *hx_index_find(const hx_index *index, const hx_key *key)
{
    hx_block *block = *bucket_of(&index->table, hx_key_prefix(key));
    while (block && !hx_key_equal(&block->key, key))
        block = block->next_in_bucket;
    return block;
}

hx_block *hx_index_parent(const hx_index *index, const hx_block *child)
{
    hx_block *block = child->depth ? *bucket_of(&index->table, child->parent) : NULL;
    while (block && (hx_key_prefix(&block->key) != child->parent || block->depth + 1 != child->depth))
        block = block->next_in_bucket;
    return block;
}

size_t hx_index_list_unpinned(const hx_index *index, const hx_namespace *space, hx_key *keys_out)
{
    size_t count = 0;
    for (size_t i = 0; space->blocks && i < index->table.bucket_count; i++)
        for (const hx_block *block = index->table.buckets[i]; block; block = block->next_in_bucket)
            if (!block->named && hx_block_space(index, block) == space)
                keys_out[count++] = block->key;
    return count;
}

hx_block *hx_block_table_insert(hx_index *index, hx_namespace *space, const hx_key *key, const hx_key *parent,
                                size_t depth)
{
    if (index->counters->blocks >= index->table.bucket_count)
        grow(&index->table);
    hx_block *block = hx_slab_take(&index->table.blocks);
    if (!block)
        return NULL;
    *block = (hx_block){.key = *key, .parent = hx_key_prefix(parent), .depth = (uint32_t)depth};
    link_block(&index->table, block);
    index->counters->blocks++;
    space->blocks++;
    space->tenant->blocks++;
    return block;
}

void hx_block_table_remove(hx_index *index, hx_namespace *space, hx_block *block)
{
    hx_block **place = bucket_of(&index->table, hx_key_prefix(&block->key));
    while (*place != block)
        place = &(*place)->next_in_bucket;
    *place = block->next_in_bucket;
    index->counters->blocks--;
    space->blocks--;
    space->tenant->blocks--;
    hx_slab_give_back(&index->table.blocks, block);
}

void hx_block_table_destroy(hx_index *index)
{
    if (index->table.buckets)
        hx_pages_unmap(index->table.buckets, table_bytes(index));
    hx_slab_destroy(&index->table.blocks);
}

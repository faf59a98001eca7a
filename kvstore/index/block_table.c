#include "kvstore/index/block_table.h"

#include "gpu/device/pages.h"
#include "kvstore/index/private.h"

#include <sanitizer/asan_interface.h>

#define PARENT_MASK (((uint64_t)1 << HX_PARENT_BITS) - 1)
#define DEPTH_MASK ((1U << HX_DEPTH_BITS) - 1)

static size_t room(const hx_index *index)
{
    return index->options->max_blocks + 2;
}

hx_status hx_block_table_init(hx_index *index)
{
    index->table = (hx_block_table){.bucket_count = 1};
    HX_TRY(hx_pages_map(room(index) * sizeof(hx_block), (void **)&index->table.blocks));
    return hx_pages_map(room(index) * sizeof(uint32_t), (void **)&index->table.buckets);
}

uint32_t hx_index_number(const hx_index *index, const hx_block *block)
{
    return (uint32_t)(block - index->table.blocks);
}

hx_block *hx_index_block(const hx_index *index, uint32_t number)
{
    return number ? &index->table.blocks[number] : NULL;
}

static uint64_t prefix_of(const hx_block *block)
{
    uint64_t prefix;
    memcpy(&prefix, block->key_start, sizeof prefix);
    return prefix;
}

static uint32_t *bucket_of(const hx_block_table *table, uint64_t key_prefix)
{
    uint64_t bucket = key_prefix & table->mask;
    return &table->buckets[bucket < table->bucket_count ? bucket : bucket & table->mask >> 1];
}

static hx_block *first_in_bucket(const hx_index *index, uint64_t key_prefix)
{
    return hx_index_block(index, *bucket_of(&index->table, key_prefix));
}

static hx_block *next_in_bucket(const hx_index *index, const hx_block *block)
{
    return hx_index_block(index, block->next_in_bucket);
}

static void link_block(hx_index *index, hx_block *block)
{
    uint32_t *bucket = bucket_of(&index->table, prefix_of(block));
    block->next_in_bucket = *bucket;
    *bucket = hx_index_number(index, block);
}

/* The new bucket takes half of the keys that one older bucket had. */
static void grow(hx_index *index)
{
    hx_block_table *table = &index->table;
    table->mask |= table->bucket_count;
    uint32_t *shared = bucket_of(table, table->bucket_count);
    hx_block *block = hx_index_block(index, *shared);
    *shared = 0;
    table->bucket_count++;
    for (hx_block *next; block; block = next) {
        next = next_in_bucket(index, block);
        link_block(index, block);
    }
    __builtin_prefetch(&table->blocks[shared[1]]); /* the next to be split */
}

void hx_index_expect(const hx_index *index, const hx_key *keys, size_t count)
{
    enum { STEP = 6 };
    if (count > 3 * (size_t)STEP)
        __builtin_prefetch(bucket_of(&index->table, hx_key_prefix(keys + 3 * (size_t)STEP)));
    if (count > 2 * (size_t)STEP)
        __builtin_prefetch(first_in_bucket(index, hx_key_prefix(keys + 2 * (size_t)STEP)));
    const hx_block *first = count > STEP ? first_in_bucket(index, hx_key_prefix(keys + STEP)) : NULL;
    if (first)
        __builtin_prefetch(next_in_bucket(index, first));
}

hx_block *hx_index_find(const hx_index *index, const hx_key *key)
{
    hx_block *block = first_in_bucket(index, hx_key_prefix(key));
    while (block && !hx_block_has_key(block, key))
        block = next_in_bucket(index, block);
    return block;
}

hx_block *hx_index_parent(const hx_index *index, const hx_block *child)
{
    hx_block *block = child->depth ? first_in_bucket(index, child->parent) : NULL;
    while (block && ((prefix_of(block) & PARENT_MASK) != child->parent || block->depth + 1 != child->depth))
        block = next_in_bucket(index, block);
    return block;
}

bool hx_index_scan(const hx_index *index, uint32_t *cursor, hx_block **block_out)
{
    if (*cursor >= index->table.last_used)
        return false;
    hx_block *block = &index->table.blocks[++*cursor];
    *block_out = block->place ? block : NULL;
    return true;
}

size_t hx_index_list_unpinned(const hx_index *index, const hx_namespace *space, hx_key *keys_out)
{
    size_t count = 0;
    hx_block *block;
    for (uint32_t cursor = 0; space->blocks && hx_index_scan(index, &cursor, &block);)
        if (block && !block->named && hx_block_space(index, block) == space)
            keys_out[count++] = hx_block_key(block);
    return count;
}

hx_block *hx_block_table_insert(hx_index *index, hx_namespace *space, const hx_key *key, const hx_key *parent,
                                size_t depth)
{
    hx_block_table *table = &index->table;
    if (index->counters->blocks >= table->bucket_count)
        grow(index);
    hx_block *block = &table->blocks[table->first_free ? table->first_free : ++table->last_used];
    ASAN_UNPOISON_MEMORY_REGION(block, offsetof(hx_block, on_disk));
    table->first_free = table->first_free ? block->next_in_bucket : 0;
    *block = (hx_block){.parent = hx_key_prefix(parent) & PARENT_MASK, .depth = depth & DEPTH_MASK};
    memcpy(block->key_start, key, sizeof block->key_start);
    link_block(index, block);
    index->counters->blocks++;
    space->blocks++;
    space->tenant->blocks++;
    return block;
}

void hx_block_table_remove(hx_index *index, hx_namespace *space, hx_block *block)
{
    hx_block_table *table = &index->table;
    uint32_t *bucket = bucket_of(table, prefix_of(block)), number = hx_index_number(index, block);
    if (*bucket == number) {
        *bucket = block->next_in_bucket;
    } else {
        hx_block *previous = &table->blocks[*bucket];
        while (previous->next_in_bucket != number)
            previous = &table->blocks[previous->next_in_bucket];
        previous->next_in_bucket = block->next_in_bucket;
    }
    index->counters->blocks--;
    space->blocks--;
    space->tenant->blocks--;
    block->next_in_bucket = table->first_free;
    table->first_free = number;
    ASAN_POISON_MEMORY_REGION(block, offsetof(hx_block, on_disk));
}

void hx_block_table_destroy(hx_index *index)
{
    hx_block_table *table = &index->table;
    if (table->blocks) {
        ASAN_UNPOISON_MEMORY_REGION(table->blocks, (table->last_used + 1) * sizeof(hx_block));
        hx_pages_unmap(table->blocks, room(index) * sizeof(hx_block));
    }
    if (table->buckets)
        hx_pages_unmap(table->buckets, room(index) * sizeof(uint32_t));
}

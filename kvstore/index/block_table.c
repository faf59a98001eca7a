#include "kvstore/index/block_table.h"

#include "kvstore/index/lazy_array.h"
#include "kvstore/index/private.h"

#include <sanitizer/asan_interface.h>

#define PARENT_MASK (((uint64_t)1 << HX_PARENT_BITS) - 1)
#define DEPTH_MASK ((1U << HX_DEPTH_BITS) - 1)

/* The table asks for its next pages after this many new blocks, and wants some ahead for as many again. */
enum { BACKING_BLOCKS = 16384, AHEAD_SHARE = 256 };

static size_t room(const hx_index *index)
{
    return index->options->max_blocks + 2;
}

hx_status hx_block_table_init(hx_index *index)
{
    index->table = (hx_block_table){
        .shape = hx_buckets_of(1), .backed_block_bytes = HX_LAZY_STEP_BYTES, .backed_bucket_bytes = HX_LAZY_STEP_BYTES};
    HX_TRY(hx_lazy_array_map(room(index) * sizeof(hx_block), (void **)&index->table.blocks));
    return hx_lazy_array_map(room(index) * sizeof(uint32_t), (void **)&index->table.buckets);
}

/* The first step of each array stays on small pages, so that a small store stays small. */
static bool back(hx_index *index, void *array, size_t *backed_bytes, size_t item_bytes, size_t items)
{
    if (*backed_bytes >= HX_MIN(items, room(index)) * item_bytes)
        return false;
    char *step = (char *)array + *backed_bytes;
    *backed_bytes += HX_LAZY_STEP_BYTES;
    hx_lock_release(index->lock);
    hx_lazy_array_back(step);
    hx_lock_acquire(index->lock);
    return true;
}

static size_t with_margin(size_t items)
{
    return items + 2 * (size_t)BACKING_BLOCKS + items / AHEAD_SHARE;
}

bool hx_block_table_back(hx_index *index)
{
    hx_block_table *table = &index->table;
    /* A start's blocks come faster than any others, but some of them may turn out to be lost. */
    size_t blocks = HX_MAX(with_margin(table->last_used),
                           HX_MIN(table->expected_blocks, table->last_used + 64 * (size_t)BACKING_BLOCKS));
    return back(index, table->buckets, &table->backed_bucket_bytes, sizeof(uint32_t),
                with_margin(table->shape.count)) ||
           back(index, table->blocks, &table->backed_block_bytes, sizeof(hx_block), blocks);
}

void hx_index_reserve(hx_index *index, uint64_t blocks)
{
    hx_block_table *table = &index->table;
    assert(!index->counters->blocks);
    table->expected_blocks = HX_MIN(blocks, index->options->max_blocks);
    table->shape = hx_buckets_of(HX_MAX(table->expected_blocks, 1));
    while (hx_block_table_back(index))
        continue;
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
    return &table->buckets[hx_bucket_of(&table->shape, key_prefix)];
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

/* Inline, as the compiler drops a call to a function that only prefetches. */
static inline __attribute__((always_inline)) void expect_buckets(const hx_block_table *table,
                                                                 const uint32_t *const *buckets, size_t count)
{
    uint32_t numbers[HX_EXPECTED_KEYS];
    for (size_t i = 0; i < count; i++)
        numbers[i] = *buckets[i];
    for (int link = 0; link < HX_EXPECTED_LINKS && count; link++) {
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            numbers[kept] = numbers[i];
            kept += numbers[i] != 0;
        }
        count = kept;
        for (size_t i = 0; i < count; i++) {
            __builtin_prefetch(&table->blocks[numbers[i]]);
            numbers[i] = table->blocks[numbers[i]].next_in_bucket;
        }
    }
}

static void split_bucket(hx_index *index)
{
    hx_block_table *table = &index->table;
    uint32_t *shared = &table->buckets[hx_buckets_add(&table->shape)];
    hx_block *block = hx_index_block(index, *shared);
    *shared = 0;
    for (hx_block *next; block; block = next) {
        next = next_in_bucket(index, block);
        link_block(index, block);
    }
}

static void grow(hx_index *index)
{
    hx_block_table *table = &index->table;
    const uint32_t *buckets[HX_EXPECTED_KEYS];
    hx_buckets later = table->shape;
    size_t count = HX_MIN(HX_EXPECTED_KEYS, room(index) - later.count);
    for (size_t i = 0; i < count; i++)
        buckets[i] = &table->buckets[hx_buckets_add(&later)];
    expect_buckets(table, buckets, count);
    while (count--)
        split_bucket(index);
}

void hx_index_expect(const hx_index *index, const hx_key *keys, size_t count)
{
    const uint32_t *buckets[HX_EXPECTED_KEYS];
    for (size_t done = 0, some; (some = HX_MIN(count - done, HX_EXPECTED_KEYS)); done += some) {
        for (size_t i = 0; i < some; i++)
            buckets[i] = bucket_of(&index->table, hx_key_prefix(keys + done + i));
        expect_buckets(&index->table, buckets, some);
    }
}

/* Until such a block has gone, a new namespace of the same spec may have another under its key. */
static bool is_deleted(const hx_index *index, const hx_block *block)
{
    return index->counters->deleted_blocks && block->place && !hx_block_space(index, block)->names;
}

hx_block *hx_index_find(const hx_index *index, const hx_key *key)
{
    hx_block *block = first_in_bucket(index, hx_key_prefix(key));
    while (block && (!hx_block_has_key(block, key) || is_deleted(index, block)))
        block = next_in_bucket(index, block);
    return block;
}

/* A prefix can be forged, and each tenant's policy must see only its own nodes. */
static bool is_parent(const hx_index *index, const hx_namespace *space, const hx_block *block, const hx_block *child)
{
    bool checks_space = index->tenants->count > 1 || index->counters->deleted_blocks;
    return (prefix_of(block) & PARENT_MASK) == child->parent && block->depth + 1 == child->depth &&
           (!checks_space || hx_block_space(index, block) == space);
}

hx_block *hx_index_parent_in(const hx_index *index, const hx_namespace *space, const hx_block *child)
{
    if (!child->depth)
        return NULL;
    /* A context's blocks mostly get consecutive numbers, which saves the bucket's cache misses. */
    hx_block *block = &index->table.blocks[hx_index_number(index, child) - 1];
    if (block->place && is_parent(index, space, block, child))
        return block;
    block = first_in_bucket(index, child->parent);
    while (block && !is_parent(index, space, block, child))
        block = next_in_bucket(index, block);
    return block;
}

hx_block *hx_index_parent(const hx_index *index, const hx_block *child)
{
    return hx_index_parent_in(index, hx_block_space(index, child), child);
}

bool hx_index_scan(const hx_index *index, uint32_t *cursor, hx_block **block_out)
{
    if (*cursor >= index->table.last_used)
        return false;
    hx_block *block = &index->table.blocks[++*cursor];
    *block_out = block->place ? block : NULL;
    return true;
}

hx_block *hx_block_table_insert(hx_index *index, hx_namespace *space, const hx_key *key, const hx_key *parent,
                                size_t depth)
{
    hx_block_table *table = &index->table;
    if (index->counters->blocks >= table->shape.count)
        grow(index);
    if (!table->first_free && table->last_used % BACKING_BLOCKS == BACKING_BLOCKS - 1)
        hx_wait_queue_wake_one(&index->upkeep.wake);
    hx_block *block = &table->blocks[table->first_free ? table->first_free : ++table->last_used];
    ASAN_UNPOISON_MEMORY_REGION(block, offsetof(hx_block, on_disk));
    table->first_free = table->first_free ? block->next_in_bucket : 0;
    *block = (hx_block){.parent = hx_key_prefix(parent) & PARENT_MASK, .depth = depth & DEPTH_MASK};
    memcpy(block->key_start, key, sizeof block->key_start);
    link_block(index, block);
    hx_counter_add_locked(&index->counters->blocks, 1);
    space->blocks++;
    hx_counter_add_locked(&space->tenant->blocks, 1);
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
    hx_counter_add_locked(&index->counters->blocks, -1);
    if (!space->names)
        hx_counter_add_locked(&index->counters->deleted_blocks, -1);
    space->blocks--;
    hx_counter_add_locked(&space->tenant->blocks, -1);
    block->next_in_bucket = table->first_free;
    table->first_free = number;
    ASAN_POISON_MEMORY_REGION(block, offsetof(hx_block, on_disk));
}

void hx_block_table_destroy(hx_index *index)
{
    hx_block_table *table = &index->table;
    if (table->blocks)
        ASAN_UNPOISON_MEMORY_REGION(table->blocks, (table->last_used + 1) * sizeof(hx_block));
    hx_lazy_array_unmap(table->blocks, room(index) * sizeof(hx_block));
    hx_lazy_array_unmap(table->buckets, room(index) * sizeof(uint32_t));
}

#include "kvstore/index/key_table.h"

#include "base/list.h"
#include "kvstore/index/block.h"
#include "kvstore/index/lazy_array.h"

typedef struct hx_key_table_node {
    struct hx_key_table_node *next;
    hx_key key; /* and the rest of the item */
} node;

hx_status hx_key_table_init(hx_key_table *table, size_t item_bytes, size_t expected_items)
{
    *table = (hx_key_table){.buckets = hx_buckets_of(1),
                            .most_buckets = expected_items + 1,
                            .nodes.item_bytes = offsetof(node, key) + hx_round_up(item_bytes, sizeof(node *))};
    return hx_lazy_array_map(table->most_buckets * sizeof(node *), (void **)&table->first);
}

static node **bucket_of(const hx_key_table *table, const hx_key *key)
{
    return &table->first[hx_bucket_of(&table->buckets, hx_key_prefix(key))];
}

void *hx_key_table_find(const hx_key_table *table, const hx_key *key)
{
    node *found = *bucket_of(table, key);
    while (found && memcmp(&found->key, key, HX_INDEXED_KEY_BYTES) != 0)
        found = found->next;
    return found ? &found->key : NULL;
}

static void link_node(hx_key_table *table, node *added)
{
    node **bucket = bucket_of(table, &added->key);
    added->next = *bucket;
    *bucket = added;
}

/* Inline, as the compiler drops a call to a function that only prefetches. */
static inline __attribute__((always_inline)) void expect_nodes(const node **nodes, size_t count)
{
    for (int link = 0; link < HX_EXPECTED_LINKS && count; link++) {
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            nodes[kept] = nodes[i];
            kept += nodes[i] != NULL;
        }
        count = kept;
        for (size_t i = 0; i < count; i++) {
            __builtin_prefetch((const char *)&nodes[i]->key + HX_INDEXED_KEY_BYTES - 1);
            nodes[i] = nodes[i]->next;
        }
    }
}

void hx_key_table_expect(const hx_key_table *table, const hx_key *keys, size_t count)
{
    const node *nodes[HX_EXPECTED_KEYS];
    count = HX_MIN(count, HX_EXPECTED_KEYS);
    for (size_t i = 0; i < count; i++)
        nodes[i] = *bucket_of(table, &keys[i]);
    expect_nodes(nodes, count);
}

static void grow(hx_key_table *table)
{
    const node *nodes[HX_EXPECTED_KEYS];
    hx_buckets later = table->buckets;
    size_t count = HX_MIN(HX_EXPECTED_KEYS, table->most_buckets - later.count);
    for (size_t i = 0; i < count; i++)
        nodes[i] = table->first[hx_buckets_add(&later)];
    expect_nodes(nodes, count);
    while (count--) {
        node **split = &table->first[hx_buckets_add(&table->buckets)], *moved = *split;
        *split = NULL;
        for (node *next; moved; moved = next) {
            next = moved->next;
            link_node(table, moved);
        }
    }
}

void hx_key_table_back(hx_key_table *table, hx_lock *lock)
{
    for (void *step; (step = hx_slab_next_step(&table->nodes));) {
        hx_lock_release(lock);
        hx_lazy_array_back(step);
        hx_lock_acquire(lock);
    }
}

void *hx_key_table_add(hx_key_table *table, const hx_key *key)
{
    node *added = hx_slab_take(&table->nodes);
    if (!added)
        return NULL;
    if (++table->count > table->buckets.count && table->buckets.count < table->most_buckets)
        grow(table);
    added->key = *key;
    link_node(table, added);
    return &added->key;
}

void hx_key_table_remove(hx_key_table *table, void *item)
{
    node *removed = HX_CONTAINER(item, node, key), **place = bucket_of(table, item);
    while (*place != removed)
        place = &(*place)->next;
    *place = removed->next;
    table->count--;
    hx_slab_give_back(&table->nodes, removed);
}

void hx_key_table_destroy(hx_key_table *table)
{
    for (size_t i = 0; HX_SLAB_USES_MALLOC && table->first && i < table->buckets.count; i++)
        while (table->first[i])
            hx_key_table_remove(table, &table->first[i]->key);
    hx_slab_destroy(&table->nodes);
    hx_lazy_array_unmap(table->first, table->most_buckets * sizeof(node *));
}

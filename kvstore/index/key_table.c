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

static void grow(hx_key_table *table)
{
    node **split = &table->first[hx_buckets_add(&table->buckets)], *moved = *split;
    *split = NULL;
    for (node *next; moved; moved = next) {
        next = moved->next;
        link_node(table, moved);
    }
    __builtin_prefetch(split[1]); /* the next to be split */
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

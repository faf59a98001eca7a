#include "kvstore/bucket/catalog.h"

#include "base/clock.h"

#include <search.h>
#include <stdlib.h>

enum { FIRST_TABLE_SIZE = 1024 };

hx_bucket_catalog *hx_bucket_catalog_create(void)
{
    hx_bucket_catalog *catalog = calloc(1, sizeof *catalog);
    if (!catalog || !(catalog->table = calloc(FIRST_TABLE_SIZE, sizeof(hx_pack_slot *)))) {
        free(catalog);
        return NULL;
    }
    catalog->table_size = FIRST_TABLE_SIZE;
    hx_list_init(&catalog->packs);
    hx_list_init(&catalog->deletes);
    return catalog;
}

static void free_pack(void *pack)
{
    free(((hx_pack *)pack)->header);
    free(pack);
}

void hx_bucket_catalog_free(hx_bucket_catalog *catalog)
{
    if (!catalog)
        return;
    tdestroy(catalog->packs_by_id, free_pack);
    for (size_t i = 0; i < hx_bucket_context_count(catalog); i++) {
        free(hx_bucket_context_at(catalog, i)->record);
        free(hx_bucket_context_at(catalog, i)->keys.bytes);
    }
    hx_bucket_catalog_forget(catalog, 0);
    free(catalog->contexts.bytes);
    free(catalog->table);
    free(catalog);
}

void hx_bucket_catalog_forget(hx_bucket_catalog *catalog, uint64_t most_bytes)
{
    HX_LIST_EACH (link, &catalog->deletes) {
        if (catalog->delete_bytes <= most_bytes)
            break;
        hx_past_delete *past = HX_CONTAINER(link, hx_past_delete, link);
        catalog->delete_bytes -= sizeof *past + past->count * sizeof(hx_key);
        catalog->forgotten = past->record.sequence;
        hx_list_remove(link);
        free(past);
    }
}

/* ---- Slots */

static hx_pack_slot **list_of(const hx_bucket_catalog *catalog, const hx_key *key)
{
    return &catalog->table[hx_key_prefix(key) & (catalog->table_size - 1)];
}

hx_pack_slot *hx_slot_next(const hx_bucket_catalog *catalog, const hx_key *key, const hx_pack_slot *slot)
{
    hx_pack_slot *next = slot ? slot->next : *list_of(catalog, key);
    while (next && !hx_key_equal(&next->key, key))
        next = next->next;
    return next;
}

hx_pack_slot *hx_slot_find(const hx_bucket_catalog *catalog, const hx_key *key, hx_pack_state state)
{
    hx_pack_slot *slot = NULL;
    while ((slot = hx_slot_next(catalog, key, slot)) && slot->pack->record.state != state)
        continue;
    return slot;
}

static void link_slot(hx_bucket_catalog *catalog, hx_pack_slot *slot)
{
    hx_pack_slot **list = list_of(catalog, &slot->key);
    slot->next = *list;
    *list = slot;
}

/* Without the memory, its lists only get longer. */
static void grow_table(hx_bucket_catalog *catalog)
{
    hx_pack_slot **old = catalog->table, **larger = calloc(2 * catalog->table_size, sizeof(hx_pack_slot *));
    if (!larger)
        return;
    catalog->table = larger;
    catalog->table_size *= 2;
    for (size_t i = 0; i < catalog->table_size / 2; i++) {
        for (hx_pack_slot *slot; (slot = old[i]);) {
            old[i] = slot->next;
            link_slot(catalog, slot);
        }
    }
    free(old);
}

void hx_slot_set_pins(hx_bucket_catalog *catalog, hx_pack_slot *slot, uint32_t pins)
{
    int change = (pins > 0) - (slot->pins > 0);
    slot->pins = pins;
    slot->pack->pinned_slots += (uint32_t)change;
    catalog->pinned_bytes += (uint64_t)change * slot->pack->record.layers * slot->pack->record.row_bytes;
}

void hx_slot_empty(hx_bucket_catalog *catalog, hx_pack_slot *slot)
{
    hx_pack_slot **place = list_of(catalog, &slot->key);
    while (*place != slot)
        place = &(*place)->next;
    *place = slot->next;
    hx_slot_set_pins(catalog, slot, 0);
    slot->is_live = false;
    slot->pack->live_slots--;
    catalog->live_slots--;
    catalog->stored_blocks -= slot->pack->record.state == HX_PACK_STORED;
}

/* ---- Packs. One starts with its id. */

static int compare_ids(const void *a, const void *b)
{
    return HX_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

hx_pack *hx_pack_find(const hx_bucket_catalog *catalog, uint64_t id)
{
    hx_pack **found = tfind(&id, &catalog->packs_by_id, compare_ids);
    return found ? *found : NULL;
}

void hx_pack_touch(const hx_bucket_catalog *catalog, hx_pack *pack, int64_t unix_us)
{
    for (; pack && pack->used_unix_us < unix_us; pack = hx_pack_find(catalog, pack->record.parent))
        pack->used_unix_us = unix_us;
}

hx_status hx_pack_add(hx_bucket_catalog *catalog, const hx_pack_record *record, const hx_key *keys, hx_pack **pack_out)
{
    hx_pack *pack = calloc(1, sizeof *pack + record->slots * sizeof *pack->slots);
    if (pack)
        pack->record = *record;
    if (!pack || !tsearch(pack, &catalog->packs_by_id, compare_ids)) {
        free(pack);
        return HX_OUT_OF_MEMORY();
    }
    pack->seen_ns = hx_now_ns();
    hx_list_insert_before(&catalog->packs, &pack->link);
    for (uint32_t i = 0; i < record->slots; i++) {
        pack->slots[i] =
            (hx_pack_slot){.key = keys[i], .pack = pack, .is_live = !hx_key_equal(&keys[i], &(hx_key){{0}})};
        if (pack->slots[i].is_live)
            link_slot(catalog, &pack->slots[i]);
        pack->live_slots += pack->slots[i].is_live;
    }
    catalog->live_slots += pack->live_slots;
    catalog->stored_blocks += record->state == HX_PACK_STORED ? pack->live_slots : 0;
    catalog->pack_bytes += record->bytes;
    catalog->pack_record_bytes += sizeof *record + record->slots * sizeof *keys;
    if (catalog->live_slots > catalog->table_size)
        grow_table(catalog);
    *pack_out = pack;
    return HX_OK;
}

void hx_pack_remove(hx_bucket_catalog *catalog, hx_pack *pack)
{
    assert(!pack->live_slots);
    catalog->pack_bytes -= pack->record.bytes;
    catalog->pack_record_bytes -= sizeof pack->record + pack->record.slots * sizeof(hx_key);
    tdelete(pack, &catalog->packs_by_id, compare_ids);
    hx_list_remove(&pack->link);
    free_pack(pack);
}

/* ---- Contexts */

static int compare_names(const hx_naming_record *record, const char *tenant, const char *name)
{
    int order = strcmp(record->tenant, tenant);
    return order ? order : strcmp(record->name, name);
}

size_t hx_bucket_context_place(const hx_bucket_catalog *catalog, const char *tenant, const char *name)
{
    size_t first = 0, end = hx_bucket_context_count(catalog);
    while (first < end) {
        size_t middle = (first + end) / 2;
        if (compare_names(hx_bucket_context_at(catalog, middle)->record, tenant, name) < 0)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

hx_bucket_context *hx_bucket_context_find(const hx_bucket_catalog *catalog, const char *tenant, const char *name)
{
    size_t place = hx_bucket_context_place(catalog, tenant, name);
    hx_bucket_context *found = place < hx_bucket_context_count(catalog) ? hx_bucket_context_at(catalog, place) : NULL;
    return found && !compare_names(found->record, tenant, name) ? found : NULL;
}

bool hx_unnaming_matches(const hx_unnaming_record *record, const hx_naming_record *context)
{
    return !compare_names(context, record->tenant, record->name) &&
           (record->id ? record->id == context->id : context->created_unix_ms <= record->before_unix_ms);
}

/* What each of the log's records does to the catalog, and the records that rebuild one. */
#include "kvstore/bucket/catalog.h"

#include "base/size.h"
#include "kvstore/schema/step.h"

#include <stdlib.h>

enum { MAX_CONTEXTS = 65536 };

typedef struct record_change {
    hx_bucket_catalog *catalog;
    uint64_t sequence, writer;
    bool restores; /* it is in a checkpoint, so it has been accepted before */
    const void *payload;
    size_t size;
} record_change;

/* ---- Packs */

static void note_if_empty(const record_change *change, hx_pack *pack)
{
    if (!pack->live_slots && pack->record.state != HX_PACK_RESERVED && !pack->emptied_sequence)
        pack->emptied_sequence = change->sequence;
}

/* Its bytes stay in the pack's object, until that is rewritten or deleted. */
static void discard(const record_change *change, hx_pack_slot *slot)
{
    hx_pack *pack = slot->pack;
    hx_slot_empty(change->catalog, slot);
    pack->record.garbage_sequence = pack->record.garbage_sequence ? pack->record.garbage_sequence : change->sequence;
    note_if_empty(change, pack);
}

static void discard_unpinned(const record_change *change, hx_pack *pack)
{
    for (hx_pack_slot *slot = pack->slots; slot < pack->slots + pack->record.slots; slot++)
        if (slot->is_live && !slot->pins)
            discard(change, slot);
}

/* A copy of a block that has been deleted would escape the purge that waits for the old pack. */
static hx_status check_rewrite(const hx_bucket_catalog *catalog, const hx_pack_record *record, const hx_key *keys)
{
    const hx_pack *old = hx_pack_find(catalog, record->replaces);
    const hx_pack *rival = old ? hx_pack_find(catalog, old->rewrite) : NULL;
    bool is_current = old && (!rival || rival->record.state != HX_PACK_RESERVED);
    for (uint32_t i = 0; is_current && i < record->slots; i++) {
        const hx_pack_slot *slot = hx_slot_find(catalog, &keys[i], HX_PACK_STORED);
        is_current = slot && slot->pack == old;
    }
    return is_current ? HX_OK : HX_FAIL(HX_BUSY, "the pack has changed, or another server is rewriting it");
}

static hx_status reserve(const record_change *change)
{
    hx_bucket_catalog *catalog = change->catalog;
    const hx_pack_record *record = change->payload;
    const hx_key *keys = (const hx_key *)(record + 1);
    if (change->size < sizeof *record || change->size != sizeof *record + record->slots * sizeof *keys || !record->id ||
        record->slots > HX_MAX_PACK_SLOTS || record->layers - 1 >= HX_MAX_LAYERS || record->bytes > UINT32_MAX ||
        record->state > (change->restores ? HX_PACK_ABANDONED : HX_PACK_RESERVED))
        return HX_CORRUPT;
    if (hx_pack_find(catalog, record->id))
        return HX_OK;
    if (!change->restores && record->replaces)
        HX_TRY(check_rewrite(catalog, record, keys));
    if (!change->restores && (catalog->pack_bytes + record->bytes > record->most_bytes ||
                              catalog->pack_record_bytes + change->size > record->most_record_bytes))
        return HX_FAIL(HX_NO_SPACE, "the bucket is at its budget; raise --object-budget");
    hx_pack *pack, *old = hx_pack_find(catalog, record->replaces);
    HX_TRY(hx_pack_add(catalog, record, keys, &pack));
    hx_pack_touch(catalog, pack, record->used_unix_us);
    note_if_empty(change, pack);
    if (old)
        old->rewrite = record->id;
    return HX_OK;
}

/* The first write of a block wins, unless a later one is meant to take its place. */
static void settle_slot(const record_change *change, hx_pack_slot *slot)
{
    const hx_pack_record *record = &slot->pack->record;
    hx_pack_slot *stored = hx_slot_find(change->catalog, &slot->key, HX_PACK_STORED);
    bool wins = record->replaces ? stored && stored->pack->record.id == record->replaces : !stored || record->repairs;
    for (const hx_pack_slot *twin = slot; wins && (twin = hx_slot_next(change->catalog, &slot->key, twin));)
        wins = twin->pack != slot->pack;
    if (!wins) {
        discard(change, slot);
    } else if (stored) {
        hx_slot_set_pins(change->catalog, slot, stored->pins);
        discard(change, stored);
    }
}

static hx_status commit(const record_change *change)
{
    hx_bucket_catalog *catalog = change->catalog;
    const hx_commit_record *record = change->payload;
    if (change->size != sizeof *record)
        return HX_CORRUPT;
    hx_pack *pack = hx_pack_find(catalog, record->id);
    if (!pack || pack->record.state == HX_PACK_ABANDONED)
        return HX_FAIL(HX_NOT_FOUND, "a write to the bucket took so long that it was given up");
    if (pack->record.state == HX_PACK_STORED)
        return HX_OK;
    if (record->bytes > pack->record.bytes)
        return HX_CORRUPT;
    for (uint32_t i = 0; i < pack->record.slots; i++)
        if (pack->slots[i].is_live && !(record->filled[i / 64] >> i % 64 & 1))
            hx_slot_empty(catalog, &pack->slots[i]);
    for (uint32_t i = 0; i < pack->record.slots; i++)
        if (pack->slots[i].is_live)
            settle_slot(change, &pack->slots[i]);
    catalog->pack_bytes -= pack->record.bytes - record->bytes;
    catalog->stored_blocks += pack->live_slots;
    pack->record.bytes = record->bytes;
    pack->record.state = HX_PACK_STORED;
    note_if_empty(change, pack);
    return HX_OK;
}

static void evict(const record_change *change, hx_pack *pack)
{
    discard_unpinned(change, pack);
    pack->record.state = pack->record.state == HX_PACK_RESERVED ? HX_PACK_ABANDONED : pack->record.state;
    note_if_empty(change, pack);
}

static void release(const record_change *change, hx_pack *pack)
{
    if (pack->emptied_sequence)
        hx_pack_remove(change->catalog, pack);
}

static hx_status for_each_pack(const record_change *change, void (*apply)(const record_change *, hx_pack *))
{
    for (size_t i = 0; i < change->size / sizeof(uint64_t); i++) {
        hx_pack *pack = hx_pack_find(change->catalog, ((const uint64_t *)change->payload)[i]);
        if (pack)
            apply(change, pack);
    }
    return HX_OK;
}

/* ---- Deletes */

/* Also in reserved packs, whose writers may have read the block already. */
static void delete_key(const record_change *change, const hx_key *key)
{
    for (hx_pack_slot *slot = hx_slot_next(change->catalog, key, NULL), *next; slot; slot = next) {
        next = hx_slot_next(change->catalog, key, slot);
        const hx_pack_slot *stored = hx_slot_find(change->catalog, key, HX_PACK_STORED);
        if (!stored || !stored->pins)
            discard(change, slot);
    }
}

static hx_status remember(hx_bucket_catalog *catalog, hx_delete_record record, const hx_key *keys, size_t count)
{
    hx_past_delete *past = malloc(sizeof *past + count * sizeof *keys);
    if (!past)
        return HX_OUT_OF_MEMORY();
    *past = (hx_past_delete){.count = count, .record = record};
    memcpy(past->keys, keys, count * sizeof *keys);
    hx_list_insert_before(&catalog->deletes, &past->link);
    catalog->delete_bytes += sizeof *past + count * sizeof *keys;
    return HX_OK;
}

static hx_status delete_blocks(const record_change *change)
{
    const hx_delete_record *record = change->payload;
    if (change->size < sizeof *record || (change->size - sizeof *record) % sizeof(hx_key))
        return HX_CORRUPT;
    const hx_key *keys = (const hx_key *)(record + 1);
    size_t count = (change->size - sizeof *record) / sizeof *keys;
    if (change->restores)
        return remember(change->catalog, *record, keys, count);
    for (size_t i = 0; i < count; i++)
        delete_key(change, &keys[i]);
    for (const hx_link *head = &change->catalog->packs, *link = head->next; !count && link != head; link = link->next)
        if (hx_key_equal(&hx_pack_at(link)->record.digest, &record->digest))
            discard_unpinned(change, hx_pack_at(link));
    return remember(change->catalog, (hx_delete_record){record->digest, change->sequence, change->writer}, keys, count);
}

/* ---- Named contexts */

static hx_range needed_blocks(const hx_namespace_spec *spec, size_t tokens)
{
    hx_group group = hx_spec_group(spec, spec->group);
    return hx_group_needs(&group, hx_round_down(tokens, hx_spec_step_tokens(spec)));
}

static void select_group(hx_namespace_spec *spec, uint32_t group)
{
    if (hx_spec_has_groups(spec))
        hx_spec_select_group(spec, group);
}

static hx_status list_keys(hx_bucket_context *context)
{
    hx_namespace space = {.spec = hx_naming_record_spec(context->record)};
    hx_chain_source source = hx_naming_record_source(context->record);
    context->digest = space.digest = hx_spec_digest(&space.spec);
    context->bytes = hx_spec_context_bytes(&space.spec, source.token_count);
    hx_prefix steps;
    hx_status status = hx_prefix_init(&steps, &space, context->record->namespace_name, &source);
    for (uint32_t group = 0; status == HX_OK && group < hx_spec_group_count(&space.spec); group++) {
        select_group(&space.spec, group);
        hx_range blocks = needed_blocks(&space.spec, source.token_count);
        uint32_t step_blocks = steps.block_tokens / space.spec.block_tokens;
        for (uint32_t depth = blocks.first; status == HX_OK && depth < blocks.first + blocks.count; depth++) {
            hx_key key = hx_step_block_key(&space.spec, &steps.keys[depth / step_blocks + 1],
                                           step_blocks - 1 - depth % step_blocks);
            status = hx_buffer_append(&context->keys, &key, sizeof key);
        }
    }
    hx_prefix_destroy(&steps);
    return status == HX_OK || status == HX_NO_MEMORY ? status : HX_CORRUPT;
}

static void add_pins(hx_bucket_catalog *catalog, const hx_bucket_context *context, int change)
{
    for (size_t i = 0; i < context->keys.size / sizeof(hx_key); i++) {
        hx_pack_slot *slot = hx_slot_find(catalog, (hx_key *)context->keys.bytes + i, HX_PACK_STORED);
        hx_slot_set_pins(catalog, slot, slot->pins + (uint32_t)change);
    }
    catalog->context_record_bytes += (uint64_t)change * context->record_bytes;
}

static hx_status check_limits(const hx_bucket_catalog *catalog, const hx_bucket_context *added,
                              const hx_bucket_context *old)
{
    const hx_naming_record *record = added->record;
    uint64_t bytes = catalog->pinned_bytes, tenant_bytes = added->bytes, tenant_count = 0;
    for (size_t i = 0; i < added->keys.size / sizeof(hx_key); i++) {
        const hx_pack_slot *slot = hx_slot_find(catalog, (hx_key *)added->keys.bytes + i, HX_PACK_STORED);
        bytes += slot->pins ? 0 : (uint64_t)slot->pack->record.layers * slot->pack->record.row_bytes;
    }
    if (bytes > record->most_bytes && bytes > catalog->pinned_bytes)
        return HX_FAIL(HX_NO_SPACE, "named contexts may take %s of the bucket; raise --object-budget, or delete one",
                       hx_size_format(record->most_bytes).text);
    if (catalog->context_record_bytes + added->record_bytes - (old ? old->record_bytes : 0) >
            HX_MAX(record->most_record_bytes, catalog->context_record_bytes) ||
        (!old && hx_bucket_context_count(catalog) >= MAX_CONTEXTS))
        return HX_FAIL(HX_NO_SPACE,
                       "the bucket holds at most %d named contexts, with %s of tokens; raise --object-budget, or "
                       "delete one",
                       MAX_CONTEXTS, hx_size_format(record->most_record_bytes).text);
    if (!record->most_tenant_bytes || (old && added->bytes <= old->bytes && added->record_bytes <= old->record_bytes))
        return HX_OK;
    uint64_t tenant_record_bytes = added->record_bytes;
    for (const hx_bucket_context *other = hx_bucket_context_at(catalog, 0);
         other < hx_bucket_context_at(catalog, hx_bucket_context_count(catalog)); other++) {
        if (other != old && !strcmp(other->record->tenant, record->tenant)) {
            tenant_bytes += other->bytes;
            tenant_record_bytes += other->record_bytes;
            tenant_count++;
        }
    }
    uint64_t shares = HX_MAX(record->most_bytes / record->most_tenant_bytes, 1);
    if (tenant_bytes > record->most_tenant_bytes || tenant_record_bytes > record->most_record_bytes / shares ||
        tenant_count >= MAX_CONTEXTS / shares)
        return HX_FAIL(HX_NO_SPACE, "this tenant has its share of the bucket's named contexts, up to %s; delete one",
                       hx_size_format(record->most_tenant_bytes).text);
    return HX_OK;
}

/* On success the catalog owns what `added` points to. */
static hx_status add_context(const record_change *change, hx_bucket_context *added, hx_bucket_context *old)
{
    hx_bucket_catalog *catalog = change->catalog;
    HX_TRY(list_keys(added));
    for (size_t i = 0; i < added->keys.size / sizeof(hx_key); i++)
        if (!hx_slot_find(catalog, (hx_key *)added->keys.bytes + i, HX_PACK_STORED))
            return HX_FAIL(change->restores ? HX_CORRUPT : HX_BUSY,
                           "busy: some of its blocks were deleted or evicted from the bucket meanwhile; try again");
    if (!change->restores)
        HX_TRY(check_limits(catalog, added, old));
    size_t place = hx_bucket_context_place(catalog, added->record->tenant, added->record->name);
    if (old) {
        add_pins(catalog, old, -1);
        free(old->record);
        free(old->keys.bytes);
    } else {
        HX_TRY(hx_buffer_append(&catalog->contexts, NULL, sizeof *added));
        memmove(hx_bucket_context_at(catalog, place + 1), hx_bucket_context_at(catalog, place),
                (hx_bucket_context_count(catalog) - 1 - place) * sizeof *added);
    }
    *hx_bucket_context_at(catalog, place) = *added;
    add_pins(catalog, added, 1);
    return HX_OK;
}

static hx_status name(const record_change *change)
{
    const hx_naming_record *record = change->payload;
    HX_TRY(hx_naming_record_check(record, change->size));
    hx_bucket_context *old = hx_bucket_context_find(change->catalog, record->tenant, record->name);
    if (old && old->record->id == record->id)
        return HX_OK;
    if (!change->restores && record->replaces && (!old || old->record->id != record->replaces))
        return HX_FAIL(HX_BUSY, "busy: another call changed the context '%s' meanwhile; try again", record->name);
    hx_bucket_context added = {malloc(change->size), .record_bytes = change->size};
    if (!added.record)
        return HX_OUT_OF_MEMORY();
    memcpy(added.record, record, change->size);
    hx_status status = add_context(change, &added, old);
    if (status != HX_OK) {
        free(added.record);
        free(added.keys.bytes);
    }
    return status;
}

/* No server has deleted its own copies of these, so the deletes have no writer. It reorders the context's keys. */
static hx_status delete_unshared(const record_change *change, const hx_bucket_context *context)
{
    hx_namespace_spec spec = hx_naming_record_spec(context->record);
    hx_key *keys = context->keys.bytes;
    for (uint32_t group = 0; keys && group < hx_spec_group_count(&spec); group++) {
        select_group(&spec, group);
        size_t count = needed_blocks(&spec, context->record->token_count).count, deleted = 0;
        for (size_t i = 0; i < count; i++) {
            delete_key(change, &keys[i]);
            if (!hx_slot_next(change->catalog, &keys[i], NULL))
                keys[deleted++] = keys[i];
        }
        if (deleted)
            HX_TRY(remember(change->catalog, (hx_delete_record){hx_spec_digest(&spec), .sequence = change->sequence},
                            keys, deleted));
        keys += count;
    }
    return HX_OK;
}

static hx_status unname(const record_change *change)
{
    hx_bucket_catalog *catalog = change->catalog;
    const hx_unnaming_record *record = change->payload;
    if (change->size != sizeof *record || record->tenant[HX_MAX_TENANT_BYTES] || record->name[HX_MAX_NAME_BYTES])
        return HX_CORRUPT;
    hx_bucket_context *context = hx_bucket_context_find(catalog, record->tenant, record->name);
    if (!context || !hx_unnaming_matches(record, context->record))
        return HX_OK;
    add_pins(catalog, context, -1);
    hx_status status = record->deletes_blocks ? delete_unshared(change, context) : HX_OK;
    free(context->record);
    free(context->keys.bytes);
    catalog->contexts.size -= sizeof *context;
    memmove(context, context + 1,
            (size_t)(hx_bucket_context_at(catalog, hx_bucket_context_count(catalog)) - context) * sizeof *context);
    return status;
}

/* ---- Entries */

hx_status hx_bucket_catalog_apply(hx_bucket_catalog *catalog, const hx_entry_header *entry,
                                  const hx_bucket_record *record)
{
    record_change change = {catalog,         entry->sequence, entry->writer, entry->sequence == entry->checkpoint,
                            record->payload, record->size};
    switch (record->type) {
    case HX_CHANGE_RESERVE:
        return reserve(&change);
    case HX_CHANGE_COMMIT:
        return commit(&change);
    case HX_CHANGE_EVICT:
        return for_each_pack(&change, evict);
    case HX_CHANGE_FREE:
        return for_each_pack(&change, release);
    case HX_CHANGE_DELETE:
        return delete_blocks(&change);
    case HX_CHANGE_NAME:
        return name(&change);
    case HX_CHANGE_UNNAME:
        return unname(&change);
    default:
        return HX_CORRUPT;
    }
}

static hx_status save_pack(const hx_pack *pack, hx_buffer *records)
{
    hx_pack_record record = pack->record;
    hx_key keys[HX_MAX_PACK_SLOTS];
    record.used_unix_us = pack->used_unix_us;
    for (uint32_t i = 0; i < record.slots; i++)
        keys[i] = pack->slots[i].is_live ? pack->slots[i].key : (hx_key){{0}};
    return hx_records_add(records, HX_CHANGE_RESERVE,
                          (hx_digest_field[]){{&record, sizeof record}, {keys, record.slots * sizeof *keys}}, 2);
}

hx_status hx_bucket_catalog_save(const hx_bucket_catalog *catalog, hx_buffer *records)
{
    HX_LIST_EACH (link, &catalog->packs)
        HX_TRY(save_pack(hx_pack_at(link), records));
    for (size_t i = 0; i < hx_bucket_context_count(catalog); i++) {
        const hx_bucket_context *context = hx_bucket_context_at(catalog, i);
        HX_TRY(hx_records_add(records, HX_CHANGE_NAME, &(hx_digest_field){context->record, context->record_bytes}, 1));
    }
    HX_LIST_EACH (link, &catalog->deletes) {
        const hx_past_delete *past = HX_CONTAINER(link, hx_past_delete, link);
        hx_digest_field pieces[] = {{&past->record, sizeof past->record}, {past->keys, past->count * sizeof(hx_key)}};
        HX_TRY(hx_records_add(records, HX_CHANGE_DELETE, pieces, HX_COUNT(pieces)));
    }
    return HX_OK;
}

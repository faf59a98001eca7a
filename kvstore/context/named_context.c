/* Making, reading, changing and deleting one named context. */
#include "base/size.h"
#include "kvstore/context/context_table.h"
#include "kvstore/namespaces.h"
#include "kvstore/remote_source.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/disk.h"
#include "kvstore/transfer/deletion.h"
#include "kvstore/transfer/load.h"

#include <stdio.h>
#include <stdlib.h>

enum { WARM_BLOCKS = 64 };

static hx_status check_ttl(int64_t ttl_ms)
{
    return ttl_ms >= 0 && ttl_ms <= HX_MAX_TTL_MS ? HX_OK : HX_FAIL(HX_INVALID, "a TTL is at most 100 years");
}

static int64_t expiry_of(int64_t ttl_ms)
{
    return ttl_ms ? hx_unix_ms() + ttl_ms : 0;
}

static hx_status check_tenant_room(const hx_store *store, const hx_tenant *tenant, const hx_context *old,
                                   uint64_t bytes)
{
    uint64_t most = hx_tenant_share(store, HX_MAX_CONTEXTS), before = old ? old->file_bytes : 0;
    uint64_t most_bytes = hx_tenant_share(store, store->disk->metadata_budget_bytes / 2);
    if (!old && tenant->contexts >= most)
        return HX_FAIL(HX_NO_SPACE, "this tenant has its limit of %llu named contexts; delete one",
                       (unsigned long long)most);
    if (bytes > before && tenant->context_file_bytes - before + bytes > most_bytes)
        return HX_FAIL(HX_NO_SPACE,
                       "the tokens of this tenant's named contexts may take %s; raise --disk, or delete a context",
                       hx_size_format(most_bytes).text);
    return HX_OK;
}

static hx_status check_table_room(const hx_chain *chain, const char *name)
{
    const hx_store *store = chain->store;
    const hx_context *old = hx_contexts_find(store, chain->space->spec.tenant, name);
    hx_context_record sizes = {.token_count = chain->token_count, .salt_bytes = (uint32_t)chain->salt_bytes};
    uint64_t bytes = hx_round_up(hx_context_file_bytes(&sizes), HX_DISK_ALIGNMENT);
    if (store->options.quota_count)
        HX_TRY(check_tenant_room(store, chain->space->tenant, old, bytes));
    if (!old && store->contexts->count >= HX_MAX_CONTEXTS)
        return HX_FAIL(HX_NO_SPACE, "the store has its limit of %d named contexts; delete one", HX_MAX_CONTEXTS);
    uint64_t before = old ? old->file_bytes : 0;
    if (bytes > before && store->contexts->file_bytes - before + bytes > store->disk->metadata_budget_bytes / 2)
        return HX_FAIL(HX_NO_SPACE, "named contexts' tokens may take 1/64 of --disk; raise it, or delete a context");
    return HX_OK;
}

hx_status hx_context_pin(const hx_chain *chain, hx_tier tier, hx_pins *pins_out)
{
    if (tier >= HX_TIERS)
        return HX_FAIL(HX_INVALID, "a context is pinned to the device, dram or disk tier");
    if (!chain->store->counters.tiers[tier].capacity_bytes)
        return HX_FAIL(HX_INVALID, "the %s tier is off; start the server with %s", hx_tier_name(tier),
                       hx_tier_flag(tier));
    if (tier == HX_DEVICE && chain->store->options.attend_in_dram)
        return HX_FAIL(HX_INVALID, "with --attend-in-dram blocks are read from DRAM; pin the context there");
    HX_TRY(hx_pins_check(chain, tier));
    return hx_pins_take(chain, tier, pins_out);
}

hx_status hx_context_check(const hx_chain *chain, const hx_context_options *options)
{
    HX_TRY(hx_name_check("context", options->name));
    HX_TRY(check_ttl(options->ttl_ms));
    if (chain->plain_blocks != SIZE_MAX)
        return HX_FAIL(HX_INVALID,
                       "a named context keeps only tokens and a salt, so it cannot have %s; put it without a name",
                       hx_spec_is_opaque(&chain->space->spec) ? "an opaque namespace's keys" : "extras");
    return HX_OK;
}

hx_status hx_context_reserve(const hx_chain *chain, const hx_context_options *options, hx_pins *pins_out)
{
    HX_TRY(hx_context_check(chain, options));
    if (!chain->store->contexts)
        return HX_FAIL(HX_INVALID, "a named context needs a disk tier; start the server with --disk");
    HX_TRY(check_table_room(chain, options->name));
    return hx_context_pin(chain, options->pin, pins_out);
}

void hx_context_warm(const hx_chain *chain, hx_tier tier, int64_t deadline_ns)
{
    hx_store *store = chain->store;
    hx_block_copy *copies[WARM_BLOCKS];
    size_t blocks = tier == HX_DISK ? 0 : hx_chain_blocks(chain);
    for (size_t done = 0, ready = 1; done < blocks && ready && !store->contexts->stopping; done += ready) {
        hx_match match;
        hx_range window = {(uint32_t)done, (uint32_t)HX_MIN(blocks - done, WARM_BLOCKS)};
        (void)hx_load_prefix(
            &(hx_load_request){chain, tier, window, .deadline_ns = deadline_ns, .purpose = HX_TO_VERIFY}, copies,
            &match);
        ready = hx_load_await(store, copies, match.blocks, deadline_ns);
        for (size_t i = 0; i < match.blocks; i++)
            hx_block_copy_unpin(store, copies[i]);
    }
}

/* Part of a change. Writes the file, and only then changes the table. */
static hx_status save(const hx_chain *chain, const hx_context_record *record, hx_pins *pins)
{
    hx_store *store = chain->store;
    hx_namespace *space;
    hx_path path;
    if (hx_namespace_find(store, record->tenant, record->namespace_name, &space) != HX_OK || space != chain->space)
        return HX_FAIL(HX_NOT_FOUND, "the namespace was deleted during the put");
    HX_TRY(check_table_room(chain, record->name));
    HX_TRY(hx_context_file_path(store->contexts->dir.text, record->tenant, record->name, &path));
    hx_context *entry = hx_contexts_prepare(store);
    if (!entry)
        return HX_OUT_OF_MEMORY();
    hx_store_unlock(store);
    hx_status status = hx_context_file_write(path.text, record, chain->tokens, chain->salt);
    hx_store_lock(store);
    if (status != HX_OK) {
        free(entry);
        return status;
    }
    store->counters.disk_written_bytes += hx_context_file_bytes(record);
    hx_contexts_set(store, entry, record, pins);
    store->contexts->unsynced = true;
    return hx_contexts_sync(store);
}

hx_status hx_context_commit(const hx_chain *chain, const hx_context_options *options, hx_pins *pins,
                            int64_t deadline_ns)
{
    hx_context_record record = {.token_count = chain->token_count,
                                .created_unix_ms = hx_unix_ms(),
                                .expires_unix_ms = expiry_of(options->ttl_ms),
                                .pin = options->pin,
                                .salt_bytes = (uint32_t)chain->salt_bytes,
                                .namespace_digest = chain->space->digest};
    snprintf(record.tenant, sizeof record.tenant, "%s", chain->space->spec.tenant);
    snprintf(record.name, sizeof record.name, "%s", options->name);
    snprintf(record.namespace_name, sizeof record.namespace_name, "%s", chain->namespace_name);
    HX_TRY(hx_contexts_begin_change(chain->store, deadline_ns));
    hx_status status = save(chain, &record, pins);
    hx_contexts_end_change(chain->store);
    if (status == HX_OK)
        hx_context_warm(chain, options->pin, deadline_ns);
    return status;
}

static hx_status open_record(hx_store *store, const char *path, hx_context_record **record_out, hx_chain **chain_out)
{
    hx_context_record *record;
    hx_chain *chain = NULL;
    HX_TRY(hx_context_file_read(path, &record));
    hx_status status =
        hx_chain_create(store, record->tenant, record->namespace_name, record->tokens, record->token_count,
                        record->tokens + record->token_count, record->salt_bytes, &chain);
    if (status == HX_OK && !hx_key_equal(&chain->space->digest, &record->namespace_digest))
        status = HX_FAIL(HX_NOT_FOUND, "the namespace of the named context in %s has changed", path);
    if (status != HX_OK) {
        hx_chain_free(chain);
        free(record);
        return status;
    }
    *record_out = record;
    *chain_out = chain;
    return HX_OK;
}

hx_status hx_context_read(hx_store *store, const char *path, hx_context_record **record_out, hx_chain **chain_out)
{
    hx_store_unlock(store);
    hx_status status = open_record(store, path, record_out, chain_out);
    hx_store_lock(store);
    return status;
}

static hx_status find(const hx_store *store, const char *tenant, const char *name, hx_context **entry_out)
{
    HX_TRY(hx_name_check("context", name));
    hx_context *entry = hx_contexts_find(store, tenant, name);
    if (!entry || hx_context_has_expired(entry))
        return HX_FAIL(HX_NOT_FOUND, "there is no context '%s'; see `helixkv context list`", name);
    *entry_out = entry;
    return HX_OK;
}

static hx_status read_named(hx_store *store, const char *tenant, const char *name, hx_context_record **record_out,
                            hx_chain **chain_out)
{
    hx_context *entry;
    hx_path path;
    HX_TRY(find(store, tenant, name, &entry));
    HX_TRY(hx_context_file_path(store->contexts->dir.text, tenant, name, &path));
    hx_status status = hx_context_read(store, path.text, record_out, chain_out);
    return status == HX_NOT_FOUND ? HX_FAIL(status, "the context '%s' has been deleted", name) : status;
}

hx_status hx_context_open(hx_store *store, const char *tenant, const char *name, hx_context_info *info_out,
                          hx_chain **chain_out)
{
    if (store->remote)
        return store->remote->names.open_context(store->remote->cluster, tenant, name, info_out, chain_out);
    hx_context_record *record;
    hx_store_lock(store);
    hx_status status = read_named(store, tenant, name, &record, chain_out);
    hx_store_unlock(store);
    HX_TRY(status);
    *info_out = hx_context_describe(record, hx_chain_spec(*chain_out));
    free(record);
    return HX_OK;
}

static hx_status change(const hx_chain *chain, hx_context_record *record, const hx_tier *pin, const int64_t *ttl_ms)
{
    hx_pins pins;
    /* A pin that a lower budget has put out of effect stays as it is. */
    hx_tier in_effect = hx_contexts_find(chain->store, record->tenant, record->name)->pins.tier;
    HX_TRY(hx_context_pin(chain, pin ? *pin : in_effect, &pins));
    record->pin = pin ? *pin : record->pin;
    record->expires_unix_ms = ttl_ms ? expiry_of(*ttl_ms) : record->expires_unix_ms;
    hx_status status = save(chain, record, &pins);
    hx_pins_release(chain->store, &pins);
    return status;
}

hx_status hx_context_update(hx_store *store, const char *tenant, const char *name, const hx_tier *pin,
                            const int64_t *ttl_ms, int64_t deadline_ns)
{
    hx_context_record *record = NULL;
    hx_chain *chain = NULL;
    HX_TRY(check_ttl(ttl_ms ? *ttl_ms : 0));
    if (store->remote)
        return store->remote->names.update_context(store->remote->cluster, tenant, name, pin, ttl_ms, deadline_ns);
    hx_store_lock(store);
    hx_status status = hx_contexts_begin_change(store, deadline_ns);
    if (status == HX_OK) {
        status = read_named(store, tenant, name, &record, &chain);
        status = status == HX_OK ? change(chain, record, pin, ttl_ms) : status;
        hx_contexts_end_change(store);
    }
    if (status == HX_OK && pin)
        hx_context_warm(chain, *pin, deadline_ns);
    hx_store_unlock(store);
    hx_chain_free(chain);
    free(record);
    return status;
}

/* The blocks go before the name, so that after a crash or a failure the delete can be repeated. */
hx_status hx_context_destroy(hx_store *store, hx_context *entry, bool purge, int64_t deadline_ns, size_t *deleted_out)
{
    hx_path path;
    hx_namespace *space = entry->pins.space;
    HX_TRY(hx_context_file_path(store->contexts->dir.text, space->spec.tenant, entry->info.name, &path));
    size_t blocks = entry->info.tokens / space->spec.block_tokens, first = blocks;
    hx_key *keys = malloc((blocks + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    for (const hx_pin *pin = entry->pins.last; pin && pin->contexts[HX_DISK] == 1; pin = pin->parent)
        keys[--first] = pin->key;
    hx_delete_set targets = {space, keys + first, .depths = {(uint32_t)first, (uint32_t)(blocks - first)}};
    hx_status status = hx_delete_blocks(store, &targets, purge, deadline_ns, deleted_out);
    free(keys);
    HX_TRY(status);
    hx_store_unlock(store);
    status = hx_context_file_remove(path.text, purge);
    hx_store_lock(store);
    HX_TRY(status);
    hx_contexts_remove(store, entry);
    return HX_OK;
}

hx_status hx_context_delete(hx_store *store, const char *tenant, const char *name, bool purge, int64_t deadline_ns,
                            size_t *deleted_blocks_out)
{
    if (store->remote)
        return store->remote->names.delete_context(store->remote->cluster, tenant, name, purge, deadline_ns,
                                                   deleted_blocks_out);
    hx_store_lock(store);
    hx_status status = hx_contexts_begin_change(store, deadline_ns);
    if (status == HX_OK) {
        hx_context *entry;
        status = find(store, tenant, name, &entry);
        status = status == HX_OK ? hx_context_destroy(store, entry, purge, deadline_ns, deleted_blocks_out) : status;
        hx_contexts_end_change(store);
    }
    hx_store_unlock(store);
    return status;
}

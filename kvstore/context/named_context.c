#include "kvstore/context/named_context.h"

#include "base/size.h"
#include "kvstore/context/context_file.h"
#include "kvstore/context/context_table.h"
#include "kvstore/index/lookup.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/loader.h"
#include "kvstore/transfer/deletion.h"
#include "kvstore/transfer/load_start.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

hx_status hx_context_check_ttl(int64_t ttl_ms)
{
    return ttl_ms >= 0 && ttl_ms <= HX_MAX_TTL_MS ? HX_OK : HX_FAIL(HX_INVALID, "a TTL is at most 100 years");
}

static int64_t expiry_of(int64_t ttl_ms)
{
    return ttl_ms ? hx_unix_ms() + ttl_ms : 0;
}

static hx_status check_tenant_room(const hx_contexts *contexts, const hx_tenant *tenant, const hx_context *old,
                                   uint64_t bytes)
{
    uint64_t most = hx_tenant_share(contexts->options, HX_MAX_CONTEXTS), before = old ? old->file_bytes : 0;
    uint64_t most_bytes = hx_tenant_share(contexts->options, hx_disk_sizes_of(contexts->disk).metadata_bytes / 2);
    if (!old && tenant->contexts >= most)
        return HX_FAIL(HX_NO_SPACE, "this tenant has its limit of %llu named contexts; delete one",
                       (unsigned long long)most);
    if (bytes > before && tenant->context_file_bytes - before + bytes > most_bytes)
        return HX_FAIL(HX_NO_SPACE,
                       "the tokens of this tenant's named contexts may take %s; raise --disk, or delete a context",
                       hx_size_format(most_bytes).text);
    return HX_OK;
}

static hx_status check_table_room(const hx_contexts *contexts, const hx_chain *chain, const char *name)
{

    const hx_context *old = hx_contexts_find(contexts, chain->space->spec.tenant, name);
    hx_context_record sizes = {.token_count = chain->prefix.token_count,
                               .salt_bytes = (uint32_t)chain->prefix.salt_bytes};
    uint64_t bytes = hx_round_up(hx_context_file_bytes(&sizes), HX_DISK_ALIGNMENT);
    if (contexts->options->quota_count)
        HX_TRY(check_tenant_room(contexts, chain->space->tenant, old, bytes));
    if (!old && contexts->count >= HX_MAX_CONTEXTS)
        return HX_FAIL(HX_NO_SPACE, "the store has its limit of %d named contexts; delete one", HX_MAX_CONTEXTS);
    uint64_t before = old ? old->file_bytes : 0;
    if (bytes > before && contexts->file_bytes - before + bytes > hx_disk_sizes_of(contexts->disk).metadata_bytes / 2)
        return HX_FAIL(HX_NO_SPACE, "named contexts' tokens may take 1/64 of --disk; raise it, or delete a context");
    return HX_OK;
}

static hx_status check_options(const hx_chain *chain, const hx_context_options *options)
{
    HX_TRY(hx_name_check("context", options->name));
    HX_TRY(hx_context_check_ttl(options->ttl_ms));
    const char *other_inputs = hx_prefix_other_inputs(&chain->prefix);
    if (other_inputs)
        return HX_FAIL(HX_INVALID,
                       "a named context keeps only tokens and a salt, so it cannot have %s; put it without a name",
                       other_inputs);
    return HX_OK;
}

static hx_status reserve(hx_contexts *contexts, const hx_chain *chain, const hx_context_options *options,
                         hx_pins *pins_out)
{
    HX_TRY(check_options(chain, options));
    if (!contexts->disk)
        return HX_FAIL(HX_INVALID, "a named context needs a disk tier; start the server with --disk");
    HX_TRY(check_table_room(contexts, chain, options->name));
    return hx_pins_reserve(chain, options->pin, pins_out);
}

/* Part of a change. Writes the file, and only then changes the table. */
static hx_status save(hx_contexts *contexts, const hx_chain *chain, const hx_context_record *record, hx_pins *pins)
{

    hx_namespace *space;
    hx_path path;
    if (hx_namespace_find(contexts->names, record->tenant, record->namespace_name, &space) != HX_OK ||
        space != chain->space)
        return HX_FAIL(HX_NOT_FOUND, "the namespace was deleted during the put");
    HX_TRY(check_table_room(contexts, chain, record->name));
    HX_TRY(hx_context_file_path(contexts->dir.text, record->tenant, record->name, &path));
    hx_context *entry = hx_contexts_prepare(contexts);
    if (!entry)
        return HX_OUT_OF_MEMORY();
    hx_lock_release(contexts->lock);
    hx_status status = hx_context_file_write(path.text, record, chain->prefix.tokens, chain->prefix.salt);
    hx_lock_acquire(contexts->lock);
    if (status != HX_OK) {
        free(entry);
        return status;
    }
    hx_disk_counters_of(contexts->disk)->written_bytes += hx_context_file_bytes(record);
    hx_contexts_set(contexts, entry, record, pins);
    contexts->unsynced = true;
    return hx_contexts_sync(contexts);
}

static hx_status commit(hx_contexts *contexts, const hx_chain *chain, const hx_context_options *options, hx_pins *pins,
                        int64_t deadline_ns)
{
    hx_context_record record = {.token_count = chain->prefix.token_count,
                                .created_unix_ms = hx_unix_ms(),
                                .expires_unix_ms = expiry_of(options->ttl_ms),
                                .pin = options->pin,
                                .salt_bytes = (uint32_t)chain->prefix.salt_bytes,
                                .namespace_digest = chain->space->digest};
    snprintf(record.tenant, sizeof record.tenant, "%s", chain->space->spec.tenant);
    snprintf(record.name, sizeof record.name, "%s", options->name);
    snprintf(record.namespace_name, sizeof record.namespace_name, "%s", chain->namespace_name);
    HX_TRY(hx_contexts_begin_change(contexts, deadline_ns));
    hx_status status = save(contexts, chain, &record, pins);
    hx_contexts_end_change(contexts);
    if (status == HX_OK)
        hx_chain_warm(chain, options->pin, deadline_ns, NULL);
    return status;
}

static hx_status open_chain(hx_contexts *contexts, const hx_context_record *record, hx_chain **chain_out)
{
    hx_namespace *space;
    HX_TRY(hx_name_check("namespace", record->namespace_name));
    hx_lock_acquire(contexts->lock);
    hx_status status = hx_namespace_find(contexts->names, record->tenant, record->namespace_name, &space);
    if (status == HX_OK)
        hx_namespace_hold(space);
    hx_lock_release(contexts->lock);
    HX_TRY(status);
    hx_chain_source source = {record->tokens, record->token_count, .salt = record->tokens + record->token_count,
                              .salt_bytes = record->salt_bytes};
    return hx_chain_open(contexts->transfers, space, record->namespace_name, &source, chain_out);
}

static hx_status open_record(hx_contexts *contexts, const char *path, hx_context_record **record_out,
                             hx_chain **chain_out)
{
    hx_context_record *record;
    hx_chain *chain = NULL;
    HX_TRY(hx_context_file_read(path, &record));
    hx_status status = open_chain(contexts, record, &chain);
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

hx_status hx_context_read(hx_contexts *contexts, const char *path, hx_context_record **record_out, hx_chain **chain_out)
{
    hx_lock_release(contexts->lock);
    hx_status status = open_record(contexts, path, record_out, chain_out);
    hx_lock_acquire(contexts->lock);
    return status;
}

static hx_status find(const hx_contexts *contexts, const char *tenant, const char *name, hx_context **entry_out)
{
    HX_TRY(hx_name_check("context", name));
    hx_context *entry = hx_contexts_find(contexts, tenant, name);
    if (!entry || hx_context_has_expired(entry))
        return HX_FAIL(HX_NOT_FOUND, "there is no context '%s'; see `helixkv context list`", name);
    *entry_out = entry;
    return HX_OK;
}

static hx_status read_named(hx_contexts *contexts, const char *tenant, const char *name, hx_context_record **record_out,
                            hx_chain **chain_out)
{
    hx_context *entry;
    hx_path path;
    HX_TRY(find(contexts, tenant, name, &entry));
    HX_TRY(hx_context_file_path(contexts->dir.text, tenant, name, &path));
    hx_status status = hx_context_read(contexts, path.text, record_out, chain_out);
    return status == HX_NOT_FOUND ? HX_FAIL(status, "the context '%s' has been deleted", name) : status;
}

/* After a restart, a context must not look damaged only because its blocks have yet to be loaded. */
static hx_status await_blocks(hx_contexts *contexts, const hx_chain *chain)
{
    enum { PATIENCE_MS = 60000, LOOK_MS = 200 };
    hx_status status = HX_OK;
    int64_t deadline_ns = hx_deadline_in_ms(PATIENCE_MS);
    while (hx_disk_counters_of(contexts->disk)->unloaded_blocks && !hx_chain_is_durable(chain, true)) {
        hx_lock_acquire(contexts->lock);
        status = hx_loader_await(contexts->disk, hx_deadline_in_ms(LOOK_MS));
        hx_lock_release(contexts->lock);
        if (hx_wait_is_over(deadline_ns))
            return status;
    }
    return HX_OK;
}

hx_status hx_contexts_open_chain(hx_contexts *contexts, const char *tenant, const char *name, hx_context_info *info_out,
                                 hx_chain **chain_out)
{

    hx_context_record *record;
    hx_chain *chain;
    hx_lock_acquire(contexts->lock);
    hx_status status = read_named(contexts, tenant, name, &record, &chain);
    hx_lock_release(contexts->lock);
    HX_TRY(status);
    status = await_blocks(contexts, chain);
    if (status == HX_OK) {
        *info_out = hx_context_describe(record, hx_chain_spec(chain));
        *chain_out = chain;
    } else {
        hx_chain_free(chain);
    }
    free(record);
    return status;
}

static hx_status change(hx_contexts *contexts, const hx_chain *chain, hx_context_record *record, const hx_tier *pin,
                        const int64_t *ttl_ms)
{
    hx_pins pins;
    /* A pin that a lower budget has put out of effect stays as it is. */
    hx_tier in_effect = hx_contexts_find(contexts, record->tenant, record->name)->pins.tier;
    HX_TRY(hx_pins_reserve(chain, pin ? *pin : in_effect, &pins));
    record->pin = pin ? *pin : record->pin;
    record->expires_unix_ms = ttl_ms ? expiry_of(*ttl_ms) : record->expires_unix_ms;
    hx_status status = save(contexts, chain, record, &pins);
    hx_pins_release(contexts->index, &pins);
    return status;
}

hx_status hx_contexts_update(hx_contexts *contexts, const char *tenant, const char *name, const hx_tier *pin,
                             const int64_t *ttl_ms, int64_t deadline_ns)
{
    hx_context_record *record = NULL;
    hx_chain *chain = NULL;

    hx_lock_acquire(contexts->lock);
    hx_status status = hx_loader_await(contexts->disk, deadline_ns);
    if (status == HX_OK)
        status = hx_contexts_begin_change(contexts, deadline_ns);
    if (status == HX_OK) {
        status = read_named(contexts, tenant, name, &record, &chain);
        status = status == HX_OK ? change(contexts, chain, record, pin, ttl_ms) : status;
        hx_contexts_end_change(contexts);
    }
    if (status == HX_OK && pin)
        hx_chain_warm(chain, *pin, deadline_ns, NULL);
    hx_lock_release(contexts->lock);
    hx_chain_free(chain);
    free(record);
    return status;
}

/* Deletes the blocks of one group that no other named context has. `*first_token_out` is where they start. */
static hx_status delete_unshared(hx_contexts *contexts, const hx_pins *pins, bool purge, int64_t deadline_ns,
                                 size_t *deleted, size_t *first_token_out)
{
    bool sparse = hx_spec_is_sparse(&pins->space->spec);
    uint32_t count = pins->blocks.count, first = count;
    hx_key *keys = malloc((count + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    const hx_pin *pin = pins->last;
    for (uint32_t i = 0; i < count && (sparse || pin->contexts[HX_DISK] - pin->timed == 1); i++, pin = pin->parent) {
        if (pin->contexts[HX_DISK] - pin->timed == 1)
            keys[--first] = pin->key;
        hx_lock_yield(contexts->lock);
    }
    hx_delete_set set = {
        pins->space, keys + first, {pins->blocks.first + first, count - first}, .scattered = sparse, .own_pins = 1};
    size_t blocks = 0;
    hx_status status = hx_delete_blocks(contexts->transfers, &set, purge, deadline_ns, &blocks);
    free(keys);
    *deleted += blocks;
    *first_token_out = sparse ? 0 : (size_t)first * pins->space->spec.block_tokens;
    return status;
}

/* Earlier resume points in the context's own tokens are not pinned, but were computed from them too. */
static hx_status delete_earlier_points(hx_contexts *contexts, const hx_chain *group, size_t first_token, bool purge,
                                       int64_t deadline_ns, size_t *deleted)
{
    size_t end = hx_chain_first_needed(group);
    hx_key *keys = malloc((end + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    hx_delete_set set = {group->space, keys, .scattered = true};
    for (size_t depth = first_token / group->prefix.block_tokens; depth < end; depth++) {
        if (!hx_pinned_tiers(contexts->index, &group->prefix.keys[depth + 1]))
            keys[set.depths.count++] = group->prefix.keys[depth + 1];
        hx_lock_yield(contexts->lock);
    }
    size_t blocks = 0;
    hx_status status =
        set.depths.count ? hx_delete_blocks(contexts->transfers, &set, purge, deadline_ns, &blocks) : HX_OK;
    free(keys);
    *deleted += blocks;
    return status;
}

static hx_status delete_blocks(hx_contexts *contexts, const hx_context *entry, const char *path, bool purge,
                               int64_t deadline_ns, size_t *deleted_out)
{
    size_t shared_tokens = 0;
    *deleted_out = 0;
    for (const hx_pins *group = &entry->pins; group; group = group->next_group) {
        size_t first_token = 0;
        HX_TRY(delete_unshared(contexts, group, purge, deadline_ns, deleted_out, &first_token));
        shared_tokens = HX_MAX(shared_tokens, first_token);
    }
    hx_context_record *record;
    hx_chain *chain;
    /* A context whose file is damaged must still be deletable. */
    if (!hx_spec_has_groups(&entry->pins.space->spec) || hx_context_read(contexts, path, &record, &chain) != HX_OK)
        return HX_OK;
    hx_status status = HX_OK;
    for (const hx_chain *group = chain; group && status == HX_OK; group = group->next_group)
        status = delete_earlier_points(contexts, group, shared_tokens, purge, deadline_ns, deleted_out);
    free_chain(contexts, chain);
    free(record);
    return status;
}

/* The blocks go before the name, so that after a crash or a failure the delete can be repeated. */
hx_status hx_context_destroy(hx_contexts *contexts, hx_context *entry, bool purge, int64_t deadline_ns,
                             size_t *deleted_out)
{
    hx_path path;
    HX_TRY(hx_context_file_path(contexts->dir.text, entry->pins.space->spec.tenant, entry->info.name, &path));
    HX_TRY(delete_blocks(contexts, entry, path.text, purge, deadline_ns, deleted_out));
    hx_lock_release(contexts->lock);
    hx_status status = hx_context_file_remove(path.text, purge);
    hx_lock_acquire(contexts->lock);
    HX_TRY(status);
    hx_contexts_remove(contexts, entry);
    return HX_OK;
}

hx_status hx_contexts_delete(hx_contexts *contexts, const char *tenant, const char *name, bool purge,
                             int64_t deadline_ns, size_t *deleted_blocks_out)
{

    hx_lock_acquire(contexts->lock);
    hx_status status = hx_loader_await(contexts->disk, deadline_ns);
    if (status == HX_OK)
        status = hx_contexts_begin_change(contexts, deadline_ns);
    if (status == HX_OK) {
        hx_context *entry;
        status = find(contexts, tenant, name, &entry);
        status = status == HX_OK ? hx_context_destroy(contexts, entry, purge, deadline_ns, deleted_blocks_out) : status;
        hx_contexts_end_change(contexts);
    }
    hx_lock_release(contexts->lock);
    return status;
}

hx_status hx_contexts_begin_change(hx_contexts *contexts, int64_t deadline_ns)
{
    if (!contexts->disk)
        return HX_OK;
    while (contexts->changing)
        if (!hx_wait_queue_wait(&contexts->next_changes, contexts->lock, deadline_ns))
            return HX_FAIL(HX_TIMEOUT, "other changes to named contexts did not finish before the deadline");
    contexts->changing = true;
    hx_status status = hx_contexts_sync(contexts);
    if (status != HX_OK)
        hx_contexts_end_change(contexts);
    return status;
}

void hx_contexts_end_change(hx_contexts *contexts)
{
    contexts->changing = false;
    hx_wait_queue_wake_one(&contexts->next_changes);
}

hx_status hx_contexts_clear_namespace(hx_contexts *contexts, const char *tenant, const char *namespace_name,
                                      int64_t deadline_ns)
{
    for (size_t i = 0; i < contexts->count; hx_lock_yield(contexts->lock)) {
        hx_context *entry = contexts->sorted[i];
        if (strcmp(entry->pins.space->spec.tenant, tenant) != 0 ||
            strcmp(entry->info.namespace_name, namespace_name) != 0)
            i++;
        else if (hx_context_has_expired(entry))
            HX_TRY(hx_context_destroy(contexts, entry, false, deadline_ns, &(size_t){0}));
        else
            return HX_FAIL(HX_INVALID, "namespace '%s' has named contexts, such as '%s'; delete them first",
                           namespace_name, entry->info.name);
    }
    return HX_OK;
}

size_t hx_contexts_list(hx_contexts *contexts, const char *tenant, const char *after, size_t most,
                        hx_context_info *infos_out)
{

    size_t count = 0;

    hx_lock_acquire(contexts->lock);
    for (size_t i = hx_contexts_place(contexts, tenant, after); i < contexts->count && count < most; i++) {
        const hx_context *entry = contexts->sorted[i];
        if (strcmp(entry->pins.space->spec.tenant, tenant) != 0)
            break;
        if (strcmp(entry->info.name, after) != 0 && !hx_context_has_expired(entry))
            infos_out[count++] = entry->info;
    }
    hx_lock_release(contexts->lock);
    return count;
}

static hx_status reserve_for_put(void *contexts, const hx_chain *chain, const hx_context_options *options,
                                 hx_pins *pins_out)
{
    return reserve(contexts, chain, options, pins_out);
}

static hx_status commit_put(void *contexts, const hx_chain *chain, const hx_context_options *options, hx_pins *pins,
                            int64_t deadline_ns)
{
    return commit(contexts, chain, options, pins, deadline_ns);
}

hx_naming_hooks hx_contexts_naming(hx_contexts *contexts)
{
    return (hx_naming_hooks){contexts, check_options, reserve_for_put, commit_put};
}

#include "kvstore/context/context_table.h"

#include "kvstore/index/block_table.h"
#include "kvstore/namespaces.h"
#include "kvstore/remote_source.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/disk.h"

#include <stdio.h>
#include <stdlib.h>

/* How long a context outlives what may be a wrong clock. */
enum { CLOCK_GRACE_MS = 15 * 60 * 1000 };

static int compare(const hx_context *entry, const char *tenant, const char *name)
{
    int order = strcmp(entry->pins.space->spec.tenant, tenant);
    return order ? order : strcmp(entry->info.name, name);
}

size_t hx_contexts_place(const hx_contexts *table, const char *tenant, const char *name)
{
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (compare(table->sorted[middle], tenant, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

hx_context *hx_contexts_find(const hx_store *store, const char *tenant, const char *name)
{
    const hx_contexts *table = store->contexts;
    size_t place = table ? hx_contexts_place(table, tenant, name) : 0;
    return table && place < table->count && !compare(table->sorted[place], tenant, name) ? table->sorted[place] : NULL;
}

hx_context *hx_contexts_prepare(hx_store *store)
{
    hx_contexts *table = store->contexts;
    if (table->count == table->capacity) {
        hx_context **larger = realloc(table->sorted, (2 * table->capacity + 16) * sizeof *larger);
        if (!larger)
            return NULL;
        table->sorted = larger;
        table->capacity = 2 * table->capacity + 16;
    }
    return calloc(1, sizeof(hx_context));
}

hx_context_info hx_context_describe(const hx_context_record *record, const hx_namespace_spec *spec)
{
    hx_context_info info = {.tokens = record->token_count,
                            .bytes = record->token_count / spec->block_tokens * hx_spec_block_bytes(spec),
                            .pin = (hx_tier)record->pin,
                            .created_unix_ms = record->created_unix_ms,
                            .expires_unix_ms = record->expires_unix_ms};
    memcpy(info.name, record->name, sizeof info.name);
    memcpy(info.namespace_name, record->namespace_name, sizeof info.namespace_name);
    return info;
}

/* What is left of its TTL by now. If nothing is, the clock may be ahead, and gets time to be set right. */
static int64_t keeping_ms(const hx_context_info *info)
{
    int64_t left_ms = info->expires_unix_ms - hx_unix_ms(), span_ms = info->expires_unix_ms - info->created_unix_ms;
    return HX_MAX(HX_MIN(left_ms > 0 ? left_ms : CLOCK_GRACE_MS, HX_MIN(span_ms, HX_MAX_TTL_MS)), 0);
}

void hx_contexts_set(hx_store *store, hx_context *entry, const hx_context_record *record, hx_pins *pins)
{
    hx_contexts *table = store->contexts;
    hx_context *old = hx_contexts_find(store, record->tenant, record->name);
    if (old) {
        table->replaced = old->pins;
        old->pins = (hx_pins){.space = hx_namespace_hold(old->pins.space)};
        hx_contexts_remove(store, old);
    }
    *entry = (hx_context){hx_context_describe(record, &pins->space->spec), *pins,
                          .file_bytes = hx_round_up(hx_context_file_bytes(record), HX_DISK_ALIGNMENT)};
    entry->kept_until_ns = hx_deadline_in_ms(keeping_ms(&entry->info));
    *pins = (hx_pins){0};
    size_t place = hx_contexts_place(table, record->tenant, record->name);
    memmove(table->sorted + place + 1, table->sorted + place, (table->count - place) * sizeof(hx_context *));
    table->sorted[place] = entry;
    store->counters.contexts = ++table->count;
    table->file_bytes += entry->file_bytes;
    entry->pins.space->tenant->contexts++;
    entry->pins.space->tenant->context_file_bytes += entry->file_bytes;
    store->disk->segment_metadata_bytes += entry->file_bytes;
    if (entry->info.expires_unix_ms)
        pthread_cond_signal(&table->thread_wake);
}

void hx_contexts_remove(hx_store *store, hx_context *entry)
{
    hx_contexts *table = store->contexts;
    size_t place = hx_contexts_place(table, entry->pins.space->spec.tenant, entry->info.name);
    store->counters.contexts = --table->count;
    memmove(table->sorted + place, table->sorted + place + 1, (table->count - place) * sizeof(hx_context *));
    table->file_bytes -= entry->file_bytes;
    entry->pins.space->tenant->contexts--;
    entry->pins.space->tenant->context_file_bytes -= entry->file_bytes;
    store->disk->segment_metadata_bytes -= entry->file_bytes;
    hx_pins_release(store, &entry->pins);
    free(entry);
}

bool hx_context_has_expired(const hx_context *entry)
{
    return entry->info.expires_unix_ms && entry->info.expires_unix_ms <= hx_unix_ms();
}

size_t hx_context_intact_blocks(const hx_store *store, const hx_context *entry)
{
    size_t depth = entry->info.tokens / entry->pins.space->spec.block_tokens, intact = depth;
    for (const hx_pin *pin = entry->pins.last; pin; pin = pin->parent, depth--)
        intact = hx_index_find(store, &pin->key) ? intact : depth - 1;
    return intact;
}

hx_status hx_contexts_sync(hx_store *store)
{
    hx_contexts *table = store->contexts;
    hx_path inside;
    if (!table->unsynced)
        return HX_OK;
    HX_TRY(hx_path_format(&inside, "%s/.", table->dir.text));
    hx_store_unlock(store);
    hx_status status = hx_file_sync_name(inside.text);
    hx_store_lock(store);
    HX_TRY(status);
    table->unsynced = false;
    hx_pins_release(store, &table->replaced);
    return HX_OK;
}

hx_status hx_contexts_begin_change(hx_store *store, int64_t deadline_ns)
{
    if (!store->contexts)
        return HX_OK;
    while (store->contexts->changing)
        if (!hx_store_wait(store, deadline_ns))
            return HX_FAIL(HX_TIMEOUT, "other changes to named contexts did not finish before the deadline");
    store->contexts->changing = true;
    hx_status status = hx_contexts_sync(store);
    if (status != HX_OK)
        hx_contexts_end_change(store);
    return status;
}

void hx_contexts_end_change(hx_store *store)
{
    if (store->contexts)
        store->contexts->changing = false;
    hx_store_wake(store);
}

hx_status hx_contexts_clear_namespace(hx_store *store, const char *tenant, const char *namespace_name,
                                      int64_t deadline_ns)
{
    for (size_t i = 0; store->contexts && i < store->contexts->count;) {
        hx_context *entry = store->contexts->sorted[i];
        if (strcmp(entry->pins.space->spec.tenant, tenant) != 0 ||
            strcmp(entry->info.namespace_name, namespace_name) != 0)
            i++;
        else if (hx_context_has_expired(entry))
            HX_TRY(hx_context_destroy(store, entry, false, deadline_ns, &(size_t){0}));
        else
            return HX_FAIL(HX_INVALID, "namespace '%s' has named contexts, such as '%s'; delete them first",
                           namespace_name, entry->info.name);
    }
    return HX_OK;
}

size_t hx_context_list(hx_store *store, const char *tenant, const char *after, size_t most, hx_context_info *infos_out)
{
    if (store->remote)
        return store->remote->names.list_contexts(store->remote->cluster, tenant, after, most, infos_out);
    const hx_contexts *table = store->contexts;
    size_t count = 0;
    if (!table)
        return 0;
    hx_store_lock(store);
    for (size_t i = hx_contexts_place(table, tenant, after); i < table->count && count < most; i++) {
        const hx_context *entry = table->sorted[i];
        if (strcmp(entry->pins.space->spec.tenant, tenant) != 0)
            break;
        if (strcmp(entry->info.name, after) != 0 && !hx_context_has_expired(entry))
            infos_out[count++] = entry->info;
    }
    hx_store_unlock(store);
    return count;
}

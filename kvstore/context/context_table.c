#include "kvstore/context/context_table.h"

#include "kvstore/index/block_table.h"

#include <stdlib.h>
#include <string.h>

/* How long a context outlives what may be a wrong clock. */
enum { CLOCK_GRACE_MS = 15 * 60 * 1000 };

static int compare(const hx_context *entry, const char *tenant, const char *name)
{
    int order = strcmp(entry->pins.space->spec.tenant, tenant);
    return order ? order : strcmp(entry->info.name, name);
}

size_t hx_contexts_place(const hx_contexts *contexts, const char *tenant, const char *name)
{
    size_t low = 0, high = contexts->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (compare(contexts->sorted[middle], tenant, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

hx_context *hx_contexts_find(const hx_contexts *contexts, const char *tenant, const char *name)
{
    size_t place = hx_contexts_place(contexts, tenant, name);
    return place < contexts->count && !compare(contexts->sorted[place], tenant, name) ? contexts->sorted[place] : NULL;
}

hx_context *hx_contexts_prepare(hx_contexts *contexts)
{
    if (contexts->count == contexts->capacity) {
        hx_context **larger = realloc(contexts->sorted, (2 * contexts->capacity + 16) * sizeof *larger);
        if (!larger)
            return NULL;
        contexts->sorted = larger;
        contexts->capacity = 2 * contexts->capacity + 16;
    }
    return calloc(1, sizeof(hx_context));
}

hx_context_info hx_context_describe(const hx_context_record *record, const hx_namespace_spec *spec)
{
    hx_context_info info = {.tokens = record->token_count,
                            .bytes = hx_spec_context_bytes(spec, record->token_count),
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

void hx_contexts_set(hx_contexts *contexts, hx_context *entry, const hx_context_record *record, hx_pins *pins)
{
    hx_context *old = hx_contexts_find(contexts, record->tenant, record->name);
    if (old) {
        contexts->replaced = old->pins;
        old->pins = (hx_pins){.space = hx_namespace_hold(old->pins.space)};
        hx_contexts_remove(contexts, old);
    }
    *entry = (hx_context){hx_context_describe(record, &pins->space->spec), *pins,
                          .file_bytes = hx_round_up(hx_context_file_bytes(record), HX_DISK_ALIGNMENT)};
    entry->kept_until_ns = hx_deadline_in_ms(keeping_ms(&entry->info));
    *pins = (hx_pins){0};
    size_t place = hx_contexts_place(contexts, record->tenant, record->name);
    memmove(contexts->sorted + place + 1, contexts->sorted + place, (contexts->count - place) * sizeof(hx_context *));
    contexts->sorted[place] = entry;
    contexts->counters->contexts = ++contexts->count;
    contexts->table_changes++;
    contexts->file_bytes += entry->file_bytes;
    entry->pins.space->tenant->contexts++;
    entry->pins.space->tenant->context_file_bytes += entry->file_bytes;
    hx_disk_charge_metadata(contexts->disk, (int64_t)entry->file_bytes);
    if (entry->info.expires_unix_ms)
        hx_wait_queue_wake_one(&contexts->thread_wake);
}

void hx_contexts_remove(hx_contexts *contexts, hx_context *entry)
{
    size_t place = hx_contexts_place(contexts, entry->pins.space->spec.tenant, entry->info.name);
    contexts->counters->contexts = --contexts->count;
    contexts->table_changes++;
    memmove(contexts->sorted + place, contexts->sorted + place + 1, (contexts->count - place) * sizeof(hx_context *));
    contexts->file_bytes -= entry->file_bytes;
    entry->pins.space->tenant->contexts--;
    entry->pins.space->tenant->context_file_bytes -= entry->file_bytes;
    hx_disk_charge_metadata(contexts->disk, -(int64_t)entry->file_bytes);
    hx_pins_release(contexts->index, &entry->pins);
    free(entry);
}

bool hx_context_has_expired(const hx_context *entry)
{
    return entry->info.expires_unix_ms && entry->info.expires_unix_ms <= hx_unix_ms();
}

const hx_pins *hx_context_find_damage(const hx_contexts *contexts, const hx_context *entry, size_t *intact_out)
{
    for (const hx_pins *group = &entry->pins; group; group = group->next_group) {
        const hx_pin *pin = group->last;
        *intact_out = group->blocks.count;
        for (size_t before = group->blocks.count; before-- > 0; pin = pin->parent)
            *intact_out = hx_index_find(contexts->index, &pin->key) ? *intact_out : before;
        if (*intact_out < group->blocks.count)
            return group;
    }
    return NULL;
}

hx_status hx_contexts_sync(hx_contexts *contexts)
{
    hx_path inside;
    if (!contexts->unsynced)
        return HX_OK;
    HX_TRY(hx_path_format(&inside, "%s/.", contexts->dir.text));
    hx_lock_release(contexts->lock);
    hx_status status = hx_file_sync_name(inside.text);
    hx_lock_acquire(contexts->lock);
    HX_TRY(status);
    contexts->unsynced = false;
    hx_pins_release(contexts->index, &contexts->replaced);
    return HX_OK;
}

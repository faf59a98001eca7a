#include "kvstore/context_keeper.h"

#include "base/log.h"
#include "kvstore/context_table.h"
#include "kvstore/recovery.h"

#include <dirent.h>
#include <stdlib.h>

/* The wall clock may be set, so a long sleep looks at it again now and then. */
enum { MAX_SLEEP_MS = 60000, RETRY_MS = 5000, PATIENCE_MS = 30000 };

static void free_chain(hx_store *store, hx_chain *chain)
{
    hx_store_unlock(store);
    hx_chain_free(chain);
    hx_store_lock(store);
}

static hx_status adopt(const hx_chain *chain, const hx_context_record *record)
{
    hx_level level = chain->store->options.inspector ? HX_DISK : (hx_level)record->pin;
    if (level != HX_DISK && hx_pins_check(chain, level) != HX_OK) {
        hx_log(HX_LOG_WARNING, "the context '%s' is pinned only on disk for now: %s", record->name, hx_last_error());
        level = HX_DISK;
    }
    hx_pins pins;
    hx_context *entry = hx_contexts_prepare(chain->store);
    hx_status status = entry ? hx_pins_take(chain, level, &pins) : HX_OUT_OF_MEMORY();
    if (status != HX_OK) {
        free(entry);
        return status;
    }
    hx_contexts_set(chain->store, entry, record, &pins);
    entry->cold = level != HX_DISK;
    return HX_OK;
}

static hx_status load_file(hx_store *store, const char *file)
{
    hx_path path, own_path;
    hx_context_record *record;
    hx_chain *chain;
    HX_TRY(hx_path_format(&path, "%s/%s", store->contexts->dir.text, file));
    if (strstr(file, ".new")) /* a write that was cut short */
        return store->options.inspector ? HX_OK : hx_context_file_remove(path.text, true);
    hx_status status = hx_context_read(store, path.text, &record, &chain);
    if (status != HX_OK) {
        store->counters.damaged_contexts++;
        hx_report_damage(store, "contexts/%s is left out: %s", file, hx_last_error());
        return status == HX_NO_MEMORY ? status : HX_OK;
    }
    status = hx_context_file_path(store->contexts->dir.text, record->tenant, record->name, &own_path);
    if (status == HX_OK && !strcmp(path.text, own_path.text)) /* a copy would outlive its deletion */
        status = adopt(chain, record);
    free_chain(store, chain);
    free(record);
    return status;
}

hx_status hx_contexts_load(hx_store *store, const char *data_dir)
{
    hx_contexts *table = store->contexts = malloc(sizeof *table);
    if (!table)
        return HX_OUT_OF_MEMORY();
    *table = (hx_contexts){.keeper_wake = PTHREAD_COND_INITIALIZER};
    HX_TRY(hx_path_format(&table->dir, "%s/" HX_CONTEXT_DIR, data_dir));
    if (!store->options.inspector) {
        HX_TRY(hx_dir_create(table->dir.text, 0700));
        table->unsettled = true;         /* by a process that was killed */
        (void)hx_contexts_settle(store); /* or the first change does */
    }
    DIR *dir = opendir(table->dir.text);
    if (!dir)
        return errno == ENOENT ? HX_OK : hx_file_fail("list", table->dir.text);
    hx_status status = HX_OK;
    for (const struct dirent *file; status == HX_OK && (file = readdir(dir));)
        status = file->d_name[0] == '.' ? HX_OK : load_file(store, file->d_name);
    closedir(dir);
    return status;
}

static void warm(hx_store *store, hx_context *entry)
{
    hx_path path;
    hx_context_record *record;
    hx_chain *chain;
    hx_level level = entry->pins.level;
    entry->cold = false;
    if (hx_context_file_path(store->contexts->dir.text, entry->pins.space->spec.tenant, entry->info.name, &path) !=
            HX_OK ||
        hx_context_read(store, path.text, &record, &chain) != HX_OK)
        return;
    hx_context_warm(chain, level, hx_deadline_in_ms(PATIENCE_MS));
    free_chain(store, chain);
    free(record);
}

/* The one that is cold, or else the next to expire. NULL if there is neither. */
static hx_context *next_chore(const hx_contexts *table, bool cold_too)
{
    hx_context *next = NULL;
    for (size_t i = 0; i < table->count; i++) {
        hx_context *entry = table->sorted[i];
        if (cold_too && entry->cold)
            return entry;
        if (entry->info.expires_unix_ms && (!next || entry->info.expires_unix_ms < next->info.expires_unix_ms))
            next = entry;
    }
    return next;
}

static hx_status expire_one(hx_store *store)
{
    size_t deleted;
    int64_t deadline_ns = hx_deadline_in_ms(PATIENCE_MS);
    HX_TRY(hx_contexts_begin_change(store, deadline_ns));
    hx_context *entry = next_chore(store->contexts, false);
    hx_status status =
        entry && hx_context_has_expired(entry) ? hx_context_destroy(store, entry, false, deadline_ns, &deleted) : HX_OK;
    hx_contexts_end_change(store);
    return status;
}

static void *keep(void *argument)
{
    hx_store *store = argument;
    hx_contexts *table = store->contexts;
    hx_store_lock(store);
    while (!table->stopping) {
        hx_context *entry = next_chore(table, true);
        int64_t sleep_ms = entry ? HX_MIN(entry->info.expires_unix_ms - hx_unix_ms(), MAX_SLEEP_MS) : 0;
        if (entry && entry->cold) {
            warm(store, entry);
        } else if (!entry || sleep_ms > 0) {
            hx_wait_until(&table->keeper_wake, &store->mutex, entry ? hx_deadline_in_ms(sleep_ms) : INT64_MAX);
        } else if (expire_one(store) != HX_OK && !table->stopping) {
            hx_log(HX_LOG_WARNING, "an expired context is still on disk: %s", hx_last_error());
            hx_wait_until(&table->keeper_wake, &store->mutex, hx_deadline_in_ms(RETRY_MS));
        }
    }
    hx_store_unlock(store);
    return NULL;
}

hx_status hx_keeper_start(hx_store *store)
{
    if (!store->contexts || store->options.inspector)
        return HX_OK;
    store->contexts->has_keeper = pthread_create(&store->contexts->keeper, NULL, keep, store) == 0;
    return store->contexts->has_keeper ? HX_OK : HX_FAIL(HX_NO_MEMORY, "cannot start the named contexts' thread");
}

void hx_keeper_stop(hx_store *store)
{
    if (!store->contexts || !store->contexts->has_keeper)
        return;
    hx_store_lock(store);
    store->contexts->stopping = true;
    pthread_cond_signal(&store->contexts->keeper_wake);
    hx_store_unlock(store);
    pthread_join(store->contexts->keeper, NULL);
}

void hx_contexts_close(hx_store *store)
{
    hx_contexts *table = store->contexts;
    if (!table)
        return;
    while (table->count)
        hx_contexts_remove(store, table->sorted[table->count - 1]);
    hx_pins_release(store, &table->replaced);
    free(table->sorted);
    free(table);
    store->contexts = NULL;
}

#include "kvstore/context/context_thread.h"

#include "base/log.h"
#include "base/thread.h"
#include "kvstore/check.h"
#include "kvstore/context/context_table.h"
#include "kvstore/segment/recovery.h"

#include <dirent.h>
#include <stdlib.h>

/* The wall clock may be set, so a long sleep looks at it again now and then. */
enum { MAX_SLEEP_MS = 60000, RETRY_MS = 5000, PATIENCE_MS = 30000 };

static bool is_served(const hx_store *store)
{
    return !store->options.inspector && !store->options.drops_missing;
}

static void free_chain(hx_store *store, hx_chain *chain)
{
    hx_store_unlock(store);
    hx_chain_free(chain);
    hx_store_lock(store);
}

static hx_status adopt(const hx_chain *chain, const hx_context_record *record)
{
    hx_tier tier = is_served(chain->store) ? (hx_tier)record->pin : HX_DISK;
    if (tier != HX_DISK && hx_pins_check(chain, tier) != HX_OK) {
        hx_log(HX_LOG_WARNING, "the context '%s' is pinned only on disk for now: %s", record->name, hx_last_error());
        tier = HX_DISK;
    }
    hx_pins pins;
    hx_context *entry = hx_contexts_prepare(chain->store);
    hx_status status = entry ? hx_pins_take(chain, tier, &pins) : HX_OUT_OF_MEMORY();
    if (status != HX_OK) {
        free(entry);
        return status;
    }
    hx_contexts_set(chain->store, entry, record, &pins);
    entry->cold = tier != HX_DISK;
    return HX_OK;
}

hx_status hx_context_give_up(hx_store *store, const char *path, const char *tenant, const char *name)
{
    store->contexts->given_up++;
    if (!store->options.inspector)
        return hx_context_file_remove(path, false);
    hx_report_damage(store, "the context '%s'%s%s", name, *tenant ? " of tenant " : "", tenant);
    return HX_OK;
}

/* One that cannot be opened. If its file cannot be read either, its path must do for its name. */
static hx_status give_up_file(hx_store *store, const char *path)
{
    hx_context_record *record;
    if (hx_context_file_read(path, &record) != HX_OK)
        return hx_context_give_up(store, path, "", path);
    hx_status status = hx_context_give_up(store, path, record->tenant, record->name);
    free(record);
    return status;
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
    if (status != HX_OK && status != HX_NO_MEMORY && store->options.drops_missing)
        return give_up_file(store, path.text);
    if (status == HX_IO && is_served(store)) /* without its pins, its blocks would be evicted */
        return hx_refuse_loss(status);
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

/* NULL at the end, where errno is 0 unless the listing failed. */
static const char *next_file(DIR *dir)
{
    const struct dirent *file;
    do {
        errno = 0;
        file = readdir(dir);
    } while (file && file->d_name[0] == '.');
    return file ? file->d_name : NULL;
}

bool hx_contexts_exist(const char *data_dir)
{
    hx_path path;
    DIR *dir = hx_path_format(&path, "%s/" HX_CONTEXT_DIR, data_dir) == HX_OK ? opendir(path.text) : NULL;
    if (!dir)
        return false;
    bool found = next_file(dir) != NULL;
    closedir(dir);
    return found;
}

hx_status hx_contexts_load(hx_store *store, const char *data_dir)
{
    hx_contexts *table = store->contexts = malloc(sizeof *table);
    if (!table)
        return HX_OUT_OF_MEMORY();
    *table = (hx_contexts){.thread_wake = PTHREAD_COND_INITIALIZER};
    HX_TRY(hx_path_format(&table->dir, "%s/" HX_CONTEXT_DIR, data_dir));
    if (!store->options.inspector) {
        HX_TRY(hx_dir_create(table->dir.text, 0700));
        table->unsynced = true;        /* by a process that was killed */
        (void)hx_contexts_sync(store); /* or the first change does */
    }
    DIR *dir = opendir(table->dir.text);
    if (!dir)
        return errno == ENOENT ? HX_OK : hx_file_fail("list", table->dir.text);
    hx_status status = HX_OK;
    for (const char *file; status == HX_OK && (file = next_file(dir));)
        status = load_file(store, file);
    if (status == HX_OK && errno)
        status = hx_file_fail("list", table->dir.text);
    closedir(dir);
    return status;
}

static void warm(hx_store *store, hx_context *entry)
{
    hx_path path;
    hx_context_record *record;
    hx_chain *chain;
    hx_tier tier = entry->pins.tier;
    entry->cold = false;
    if (hx_context_file_path(store->contexts->dir.text, entry->pins.space->spec.tenant, entry->info.name, &path) !=
            HX_OK ||
        hx_context_read(store, path.text, &record, &chain) != HX_OK)
        return;
    hx_context_warm(chain, tier, hx_deadline_in_ms(PATIENCE_MS));
    free_chain(store, chain);
    free(record);
}

typedef struct clocks {
    int64_t unix_ms, monotonic_ns;
} clocks;

static clocks read_clocks(void)
{
    return (clocks){hx_unix_ms(), hx_now_ns()};
}

static int64_t ms_until_deletion(const hx_context *entry, clocks now)
{
    return HX_MAX(entry->info.expires_unix_ms - now.unix_ms, (entry->kept_until_ns - now.monotonic_ns) / 1000000);
}

/* The one that is cold, or else the next to be deleted. NULL if there is neither. */
static hx_context *next_due(const hx_contexts *table, bool cold_too)
{
    clocks now = read_clocks();
    hx_context *next = NULL;
    for (size_t i = 0; i < table->count; i++) {
        hx_context *entry = table->sorted[i];
        if (cold_too && entry->cold)
            return entry;
        if (entry->info.expires_unix_ms && (!next || ms_until_deletion(entry, now) < ms_until_deletion(next, now)))
            next = entry;
    }
    return next;
}

static hx_status expire_one(hx_store *store)
{
    size_t deleted;
    int64_t deadline_ns = hx_deadline_in_ms(PATIENCE_MS);
    HX_TRY(hx_contexts_begin_change(store, deadline_ns));
    hx_context *entry = next_due(store->contexts, false);
    hx_status status = entry && ms_until_deletion(entry, read_clocks()) <= 0
                           ? hx_context_destroy(store, entry, false, deadline_ns, &deleted)
                           : HX_OK;
    hx_contexts_end_change(store);
    return status;
}

static void *keep(void *argument)
{
    hx_store *store = argument;
    hx_contexts *table = store->contexts;
    hx_store_lock(store);
    while (!table->stopping) {
        hx_context *entry = next_due(table, true);
        int64_t sleep_ms = entry ? HX_MIN(ms_until_deletion(entry, read_clocks()), MAX_SLEEP_MS) : 0;
        if (entry && entry->cold) {
            warm(store, entry);
        } else if (!entry || sleep_ms > 0) {
            hx_wait_until(&table->thread_wake, &store->mutex, entry ? hx_deadline_in_ms(sleep_ms) : INT64_MAX);
        } else if (expire_one(store) != HX_OK && !table->stopping) {
            hx_log(HX_LOG_WARNING, "an expired context is still on disk: %s", hx_last_error());
            hx_wait_until(&table->thread_wake, &store->mutex, hx_deadline_in_ms(RETRY_MS));
        }
    }
    hx_store_unlock(store);
    return NULL;
}

hx_status hx_context_thread_start(hx_store *store)
{
    if (!store->contexts || !is_served(store))
        return HX_OK;
    store->contexts->has_thread = hx_thread_start("contexts", keep, store, &store->contexts->thread) == HX_OK;
    return store->contexts->has_thread ? HX_OK : HX_FAIL(HX_NO_MEMORY, "cannot start the named contexts' thread");
}

void hx_context_thread_stop(hx_store *store)
{
    if (!store->contexts || !store->contexts->has_thread)
        return;
    hx_store_lock(store);
    store->contexts->stopping = true;
    pthread_cond_signal(&store->contexts->thread_wake);
    hx_store_unlock(store);
    pthread_join(store->contexts->thread, NULL);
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

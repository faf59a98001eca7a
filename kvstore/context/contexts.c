#include "kvstore/context/contexts.h"

#include "base/log.h"
#include "kvstore/context/context_file.h"
#include "kvstore/context/context_table.h"
#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/recovery.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static hx_status adopt(hx_contexts *contexts, const hx_chain *chain, const hx_context_record *record)
{
    hx_tier tier = is_served(contexts) ? (hx_tier)record->pin : HX_DISK;
    if (tier != HX_DISK && hx_pins_check(chain, tier) != HX_OK) {
        hx_log(HX_LOG_WARNING, "the context '%s' is pinned only on disk for now: %s", record->name, hx_last_error());
        tier = HX_DISK;
    }
    hx_pins pins;
    hx_context *entry = hx_contexts_prepare(contexts);
    hx_status status = entry ? hx_pins_take(chain, tier, &pins) : HX_OUT_OF_MEMORY();
    if (status != HX_OK) {
        free(entry);
        return status;
    }
    hx_contexts_set(contexts, entry, record, &pins);
    entry->cold = tier != HX_DISK;
    return HX_OK;
}

/* Tells the store's inspector of a context that is lost, or without one removes its file. */
static hx_status give_up(hx_contexts *contexts, const char *path, const char *tenant, const char *name)
{
    contexts->given_up++;
    if (!contexts->options->inspector)
        return hx_context_file_remove(path, false);
    hx_report_damage(contexts->options, "the context '%s'%s%s", name, *tenant ? " of tenant " : "", tenant);
    return HX_OK;
}

/* One that cannot be opened. If its file cannot be read either, its path must do for its name. */
static hx_status give_up_file(hx_contexts *contexts, const char *path)
{
    hx_context_record *record;
    if (hx_context_file_read(path, &record) != HX_OK)
        return give_up(contexts, path, "", path);
    hx_status status = give_up(contexts, path, record->tenant, record->name);
    free(record);
    return status;
}

static hx_status load_file(hx_contexts *contexts, const char *file)
{
    hx_path path, own_path;
    hx_context_record *record;
    hx_chain *chain;
    HX_TRY(hx_path_format(&path, "%s/%s", contexts->dir.text, file));
    if (strstr(file, ".new")) /* a write that was cut short */
        return contexts->options->inspector ? HX_OK : hx_context_file_remove(path.text, true);
    hx_status status = hx_context_read(contexts, path.text, &record, &chain);
    if (status != HX_OK && status != HX_NO_MEMORY && contexts->options->drops_missing)
        return give_up_file(contexts, path.text);
    if (status == HX_IO && is_served(contexts)) /* without its pins, its blocks would be evicted */
        return hx_refuse_loss(status);
    if (status != HX_OK) {
        contexts->counters->damaged_contexts++;
        hx_report_damage(contexts->options, "contexts/%s is left out: %s", file, hx_last_error());
        return status == HX_NO_MEMORY ? status : HX_OK;
    }
    status = hx_context_file_path(contexts->dir.text, record->tenant, record->name, &own_path);
    if (status == HX_OK && !strcmp(path.text, own_path.text)) /* a copy would outlive its deletion */
        status = adopt(contexts, chain, record);
    free_chain(contexts, chain);
    free(record);
    return status;
}

static hx_status load_all(hx_contexts *contexts, const char *data_dir)
{
    HX_TRY(hx_path_format(&contexts->dir, "%s/" HX_CONTEXT_DIR, data_dir));
    if (!contexts->options->inspector) {
        HX_TRY(hx_dir_create(contexts->dir.text, 0700));
        contexts->unsynced = true;        /* by a process that was killed */
        (void)hx_contexts_sync(contexts); /* or the first change does */
    }
    DIR *dir = opendir(contexts->dir.text);
    if (!dir)
        return errno == ENOENT ? HX_OK : hx_file_fail("list", contexts->dir.text);
    hx_status status = HX_OK;
    for (const char *file; status == HX_OK && (file = hx_data_dir_next_file(dir));)
        status = load_file(contexts, file);
    if (status == HX_OK && errno)
        status = hx_file_fail("list", contexts->dir.text);
    closedir(dir);
    return status;
}

hx_status hx_contexts_open(const hx_context_setup *setup, hx_contexts **contexts_out)
{
    hx_contexts *contexts = malloc(sizeof *contexts);
    if (!contexts)
        return HX_OUT_OF_MEMORY();
    *contexts = (hx_contexts){.options = setup->options,
                              .lock = setup->lock,
                              .counters = setup->counters,
                              .names = setup->names,
                              .index = setup->index,
                              .transfers = setup->transfers,
                              .disk = setup->disk};
    hx_lock_acquire(contexts->lock);
    hx_status status = contexts->disk ? load_all(contexts, hx_disk_first_dir(contexts->disk)) : HX_OK;
    hx_lock_release(contexts->lock);
    if (status == HX_OK)
        *contexts_out = contexts;
    else
        hx_contexts_close(contexts);
    return status;
}

static void verify_context(const hx_contexts *contexts, const hx_context *entry)
{
    const hx_namespace_spec *spec = &entry->pins.space->spec;
    size_t intact;
    const hx_pins *damaged = hx_context_find_damage(contexts, entry, &intact);
    if (!damaged || hx_context_has_expired(entry))
        return;
    char group[32] = "";
    if (hx_spec_has_groups(spec))
        snprintf(group, sizeof group, " in group %u", damaged->space->spec.group);
    hx_report_damage(contexts->options, "the context '%s'%s%s has only the first %zu of its %u blocks%s; put it again",
                     entry->info.name, *spec->tenant ? " of tenant " : "", spec->tenant, intact, damaged->blocks.count,
                     group);
}

size_t hx_contexts_verify(const hx_contexts *contexts)
{
    for (size_t i = 0; i < contexts->count; i++)
        verify_context(contexts, contexts->sorted[i]);
    return contexts->count;
}

hx_status hx_contexts_drop_short(hx_contexts *contexts, uint64_t *lost_out, uint64_t *kept_out)
{
    for (size_t i = 0; i < contexts->count;) {
        hx_context *entry = contexts->sorted[i];
        const hx_namespace_spec *spec = &entry->pins.space->spec;
        if (!hx_context_find_damage(contexts, entry, &(size_t){0})) {
            i++;
            continue;
        }
        hx_path path;
        HX_TRY(hx_context_file_path(contexts->dir.text, spec->tenant, entry->info.name, &path));
        HX_TRY(give_up(contexts, path.text, spec->tenant, entry->info.name));
        hx_contexts_remove(contexts, entry);
    }
    *lost_out = contexts->given_up;
    *kept_out = contexts->count;
    return HX_OK;
}

void hx_contexts_close(hx_contexts *contexts)
{
    if (!contexts)
        return;
    hx_lock_acquire(contexts->lock);
    while (contexts->count)
        hx_contexts_remove(contexts, contexts->sorted[contexts->count - 1]);
    hx_pins_release(contexts->index, &contexts->replaced);
    hx_lock_release(contexts->lock);
    free(contexts->sorted);
    free(contexts);
}

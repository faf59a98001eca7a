#include "kvstore/check.h"

#include "base/log.h"
#include "kvstore/context_table.h"
#include "kvstore/disk.h"
#include "kvstore/recovery.h"
#include "kvstore/run.h"
#include "kvstore/run_index.h"
#include "tiers/completion.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct check {
    hx_store *store;
    hx_run_index *index; /* or NULL */
    bool rebuilding;
    hx_check_totals totals;
} check;

/* Why the slot is damaged, as this thread's error. */
static hx_status verify_slot(const hx_run *run, const hx_run_layout *layout, const char *bytes, size_t slot)
{
    const hx_namespace_spec *spec = &run->space->spec;
    const hx_run_header *header = (const hx_run_header *)bytes;
    if (header->magic[sizeof header->magic - 1] == HX_RUN_OTHER_KEYS) {
        if (hx_checksum(bytes, layout->header_end) != run->header_checksum)
            return HX_FAIL(HX_CORRUPT, "its header fails its checksum");
    } else if (!hx_run_key_is_of_tokens(spec, layout, header, slot)) {
        return HX_FAIL(HX_CORRUPT, "its key is not that of its tokens");
    }
    uint32_t intact = hx_run_intact_layers(spec, layout, bytes, slot);
    return intact == spec->layers ? HX_OK : HX_FAIL(HX_CORRUPT, "layer %u fails its checksum", intact);
}

static void verify_entry(check *job, const hx_run *run, const hx_run_header *header)
{
    _Alignas(hx_run_header) char entry[sizeof *header + HX_MAX_RUN_SLOTS * sizeof(hx_key)];
    hx_run_record record = {.id = run->id, .slots = run->slots, .header_checksum = run->header_checksum};
    if (job->rebuilding)
        hx_run_index_put(job->index, header, run->header_checksum);
    else if (!hx_run_index_get(job->index, &record, (hx_run_header *)entry))
        job->totals.unindexed_runs++;
    else if (memcmp(entry, header, sizeof *header + run->slots * sizeof(hx_key)) != 0)
        hx_report_damage(job->store, "the index has the wrong keys for run %" PRIu64 "; use --rebuild-index", run->id);
}

/* Damaged blocks leave the store in memory, so that the contexts that need them can be found. */
static hx_status verify_run(check *job, hx_run *run)
{
    hx_store *store = job->store;
    hx_tier *drive = hx_run_tier(store, run);
    hx_run_layout layout = hx_run_layout_of(&run->space->spec, run->slots);
    char *bytes = aligned_alloc(HX_DISK_ALIGNMENT, layout.total_bytes);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_tier_transfer(drive, HX_READ, &(hx_piece){bytes, run->offset, layout.total_bytes}, 1);
    if (status == HX_OK)
        verify_entry(job, run, (const hx_run_header *)bytes);
    else
        hx_report_damage(store, "run %" PRIu64 " at byte %" PRIu64 ": %s", run->id, run->offset, hx_last_error());
    for (uint32_t slot = 0; slot < run->slots; slot++) {
        job->totals.blocks += run->blocks[slot] != NULL;
        if (!run->blocks[slot] || (status == HX_OK && verify_slot(run, &layout, bytes, slot) == HX_OK))
            continue;
        if (status == HX_OK)
            hx_report_damage(store, "%s: block %u of a context, in run %" PRIu64 " at byte %" PRIu64 ": %s",
                             hx_tier_path(drive), run->first_depth + slot, run->id, run->offset, hx_last_error());
        job->totals.damaged_blocks++;
        hx_run_detach(store, run->blocks[slot]);
    }
    job->totals.bytes += layout.total_bytes;
    free(bytes);
    return HX_OK;
}

static hx_status verify_runs(check *job)
{
    hx_disk *disk = job->store->disk;
    hx_run **runs = malloc((disk->run_count + 1) * sizeof *runs); /* since detaching moves a run to another list */
    if (!runs)
        return HX_OUT_OF_MEMORY();
    size_t count = 0;
    for (size_t i = 0; i < HX_RUN_LISTS; i++)
        HX_LIST_EACH (link, &disk->runs[i])
            (runs[count++] = HX_CONTAINER(link, hx_run, link))->pins++;
    uint64_t total_bytes = job->store->counters.levels[HX_DISK].used_bytes;
    hx_progress progress = hx_progress_start("checking blocks", "MiB");
    hx_status status = HX_OK;
    for (size_t i = 0; i < count; i++) {
        status = status == HX_OK ? verify_run(job, runs[i]) : status;
        hx_run_unpin(job->store, runs[i]);
        hx_progress_update(&progress, job->totals.bytes / HX_MIB, total_bytes / HX_MIB);
    }
    hx_progress_end(&progress);
    job->totals.runs = count;
    free(runs);
    return status;
}

static void verify_context(hx_store *store, const hx_context *entry)
{
    const hx_namespace_spec *spec = &entry->pins.space->spec;
    size_t blocks = entry->info.tokens / spec->block_tokens, intact = hx_context_intact_blocks(store, entry);
    if (intact < blocks && !hx_context_has_expired(entry))
        hx_report_damage(store, "the context '%s'%s%s has only the first %zu of its %zu blocks; put it again",
                         entry->info.name, *spec->tenant ? " of tenant " : "", spec->tenant, intact, blocks);
}

static hx_status open_index(check *job)
{
    const hx_disk *disk = job->store->disk;
    if (job->rebuilding) {
        HX_TRY(hx_dir_remove(disk->index_path.text));
        return hx_run_index_open(disk->index_path.text, disk->metadata_budget_bytes, &job->index);
    }
    if (hx_run_index_inspect(disk->index_path.text, &job->index) == HX_CORRUPT)
        hx_report_damage(job->store, "%s; use --rebuild-index, or leave that to the next start", hx_last_error());
    return HX_OK;
}

static hx_status verify_all(check *job)
{
    hx_store *store = job->store;
    HX_TRY(open_index(job));
    HX_TRY(verify_runs(job));
    for (size_t i = 0; i < store->contexts->count; i++)
        verify_context(store, store->contexts->sorted[i]);
    job->totals.namespaces = store->name_count;
    job->totals.contexts = store->contexts->count;
    return job->rebuilding ? hx_run_index_save(job->index) : HX_OK;
}

hx_status hx_store_check(const char *const *data_dirs, bool rebuild_index, const hx_inspector *inspector,
                         hx_check_totals *totals_out)
{
    hx_store_options options = {.disk_bytes = hx_store_default_disk_bytes(data_dirs), .inspector = inspector};
    for (size_t i = 0; i < HX_MAX_DRIVES && data_dirs[i]; i++)
        options.data_dirs[i] = data_dirs[i];
    check job = {.rebuilding = rebuild_index};
    HX_TRY(hx_store_open(&options, &job.store));
    hx_store_lock(job.store);
    hx_status status = verify_all(&job);
    hx_store_unlock(job.store);
    hx_run_index_close(job.index);
    hx_store_close(job.store);
    if (status == HX_OK)
        *totals_out = job.totals;
    return status;
}

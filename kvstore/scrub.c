#include "kvstore/scrub.h"

#include "kvstore/compaction.h"
#include "kvstore/disk.h"
#include "kvstore/format.h"
#include "kvstore/run.h"
#include "kvstore/watchdog.h"
#include "tiers/completion.h"

#include <stdlib.h>

#define ROUND_BYTES (64 * HX_MIB)

typedef struct findings {
    uint64_t damaged_slots;
    bool damaged_padding;
} findings;

static bool is_zero(const char *bytes, size_t size)
{
    return !size || (!bytes[0] && !memcmp(bytes, bytes + 1, size - 1));
}

static findings examine(const hx_run *run, const hx_run_layout *layout, const char *bytes)
{
    const hx_namespace_spec *spec = &run->space->spec;
    if (hx_checksum(bytes, layout->header_end) != run->header_checksum)
        return (findings){.damaged_slots = UINT64_MAX};
    findings found = {.damaged_padding = !is_zero(bytes + layout->header_end, layout->data - layout->header_end) ||
                                         !is_zero(bytes + layout->data_end, layout->total_bytes - layout->data_end)};
    for (uint32_t slot = 0; slot < run->slots; slot++)
        if (hx_run_intact_layers(spec, layout, bytes, slot) < spec->layers)
            found.damaged_slots |= (uint64_t)1 << slot;
    return found;
}

static hx_status read_and_examine(hx_store *store, const hx_run *run, findings *found_out)
{
    hx_run_layout layout = hx_run_layout_of(&run->space->spec, run->slots);
    char *bytes = aligned_alloc(HX_DISK_ALIGNMENT, layout.total_bytes);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    store->counters.disk_read_bytes += layout.total_bytes;
    store->disk->copying = true;
    hx_watchdog_wake(store);
    hx_store_unlock(store);
    hx_status status = hx_tier_transfer(hx_run_tier(store, run), HX_READ_FOR_WRITE,
                                        &(hx_piece){bytes, run->offset, layout.total_bytes}, 1);
    if (status == HX_OK)
        *found_out = examine(run, &layout, bytes);
    free(bytes);
    hx_store_lock(store);
    store->disk->copying = false;
    store->counters.disk_errors += status == HX_IO;
    return status;
}

static hx_status scrub_run(hx_store *store, hx_run *run)
{
    findings found = {0};
    HX_TRY(read_and_examine(store, run, &found));
    for (uint32_t slot = 0; slot < run->slots; slot++) {
        if (run->blocks[slot] && found.damaged_slots >> slot & 1) {
            store->counters.corrupt_blocks++;
            hx_run_detach(store, run->blocks[slot]);
        }
    }
    run->unchecked = false; /* nor are the copies of what is left */
    if (!found.damaged_slots && !found.damaged_padding)
        return HX_OK;
    hx_status status = hx_empty_run(store, run);
    run->unchecked = true;
    return status;
}

static hx_run *first_unchecked(const hx_link *runs)
{
    HX_LIST_EACH (link, runs) {
        hx_run *run = HX_CONTAINER(link, hx_run, link);
        if (run->unchecked && run->live)
            return run;
    }
    return NULL;
}

hx_status hx_scrub(hx_store *store, bool *done_out)
{
    uint64_t bytes = 0;
    for (hx_link *runs = store->disk->runs; runs < store->disk->runs + HX_RUN_LISTS; runs++) {
        for (hx_run *run; bytes < ROUND_BYTES && (run = first_unchecked(runs));) {
            bytes += hx_run_layout_of(&run->space->spec, run->slots).total_bytes;
            hx_list_remove(&run->link); /* so that the next search is short */
            hx_list_insert_before(runs, &run->link);
            run->pins++;
            hx_status status = scrub_run(store, run);
            hx_run_unpin(store, run);
            HX_TRY(status);
        }
    }
    *done_out = !bytes; /* while the lock was let go, a run may have moved to a list that was behind */
    return HX_OK;
}

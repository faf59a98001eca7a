#include "kvstore/run.h"

#include "kvstore/disk.h"
#include "kvstore/eviction.h"
#include "kvstore/feed_source.h"
#include "kvstore/format.h"
#include "kvstore/journal.h"
#include "kvstore/namespace.h"
#include "kvstore/prefix_index.h"
#include "kvstore/tenant.h"

#include <assert.h>
#include <stdlib.h>

/* Worst cases on disk: the catalog holds a record up to three times over while it is rewritten, and RocksDB an entry
 * while it compacts. */
enum { RUN_METADATA_BYTES = 1024, SLOT_METADATA_BYTES = 96, NAME_METADATA_BYTES = 1664 };

static uint64_t metadata_bytes(uint32_t slots)
{
    return RUN_METADATA_BYTES + (uint64_t)slots * SLOT_METADATA_BYTES;
}

bool hx_run_metadata_fits(const hx_store *store, uint32_t slots)
{
    return store->name_count * NAME_METADATA_BYTES + store->disk->run_metadata_bytes + metadata_bytes(slots) <=
           store->disk->metadata_budget_bytes;
}

uint64_t hx_pins_that_fit(const hx_store *store)
{
    return store->disk->metadata_budget_bytes / 2 / SLOT_METADATA_BYTES;
}

uint64_t hx_names_that_fit(const hx_store *store)
{
    return store->disk ? store->disk->metadata_budget_bytes / 2 / NAME_METADATA_BYTES : UINT64_MAX;
}

/* Keeps the run on the list for its share of live slots, and the sums true. `sign` is -1 before a change and 1 after.
 */
static void account(hx_store *store, hx_run *run, int sign)
{
    assert(run->slots > 0);
    uint32_t live = (uint32_t)__builtin_popcountll(run->live);
    uint64_t block_bytes = hx_spec_block_bytes(&run->space->spec);
    /* A run with no block is still being written, or about to go: it is not for compaction. */
    size_t list = live ? hx_div_up((uint64_t)HX_RUN_LISTS * live, run->slots) - 1 : HX_RUN_LISTS - 1;
    store->counters.disk_live_bytes += (uint64_t)sign * live * block_bytes;
    run->space->tenant->in[HX_DISK].used_bytes += (uint64_t)sign * (live ? live : run->slots) * block_bytes;
    store->disk->dead_bytes += live ? (uint64_t)sign * (run->slots - live) * block_bytes : 0;
    if (sign > 0)
        hx_list_insert_before(&store->disk->runs[list], &run->link);
    else
        hx_list_remove(&run->link);
}

hx_tier *hx_run_tier(const hx_store *store, const hx_run *run)
{
    return store->disk->drives[run->drive].tier;
}

hx_status hx_run_create(hx_store *store, hx_namespace *space, uint32_t slots, uint32_t drive, uint64_t offset,
                        hx_run **run_out)
{
    hx_disk *disk = store->disk;
    size_t bytes = hx_run_layout_of(&space->spec, slots).total_bytes;
    hx_run *run = calloc(1, sizeof *run + slots * sizeof(hx_block *));
    if (!run) {
        hx_extents_give_back(&disk->drives[drive].tier->extents, offset, bytes);
        return HX_OUT_OF_MEMORY();
    }
    run->space = hx_namespace_hold(space);
    run->drive = (uint8_t)drive;
    run->offset = offset;
    run->slots = (uint16_t)slots;
    run->pins = 1;
    account(store, run, 1);
    disk->run_count++;
    disk->run_metadata_bytes += metadata_bytes(slots);
    space->tenant->run_metadata_bytes += metadata_bytes(slots);
    store->counters.levels[HX_DISK].used_bytes += bytes;
    *run_out = run;
    return HX_OK;
}

static void free_if_unused(hx_store *store, hx_run *run)
{
    if (run->live || run->pins)
        return;
    size_t bytes = hx_run_layout_of(&run->space->spec, run->slots).total_bytes;
    store->counters.levels[HX_DISK].used_bytes -= bytes;
    store->disk->run_metadata_bytes -= metadata_bytes(run->slots);
    run->space->tenant->run_metadata_bytes -= metadata_bytes(run->slots);
    hx_extents_give_back(&hx_run_tier(store, run)->extents, run->offset, bytes);
    store->disk->run_count--;
    account(store, run, -1);
    hx_namespace_release(run->space);
    free(run);
}

void hx_run_unpin(hx_store *store, hx_run *run)
{
    assert(run->pins > 0);
    run->pins--;
    free_if_unused(store, run);
}

/* `block` may be NULL. */
static void set_slot(hx_store *store, hx_run *run, uint32_t slot, hx_block *block)
{
    assert(!run->blocks[slot] != !block);
    account(store, run, -1);
    run->blocks[slot] = block;
    run->live ^= (uint64_t)1 << slot;
    account(store, run, 1);
    store->counters.levels[HX_DISK].blocks += block ? 1 : UINT64_MAX;
}

void hx_run_attach(hx_store *store, hx_run *run, uint32_t slot, hx_block *block)
{
    bool known = block->run || block->dirty;
    if (block->run) {
        assert(block->run->pins > 0);
        set_slot(store, block->run, block->slot, NULL);
    }
    block->run = run;
    block->slot = (uint8_t)slot;
    set_slot(store, run, slot, block);
    hx_feeds_note(run->space, block);
    if (!known)
        hx_eviction_admit(store, run->space, block, HX_DISK);
}

void hx_run_detach(hx_store *store, hx_block *block)
{
    hx_run *run = block->run;
    if (!block->dirty) /* or a new copy is on its way */
        hx_eviction_remove(store, run->space, block, HX_DISK);
    set_slot(store, run, block->slot, NULL);
    block->run = NULL;
    hx_index_prune(store, run->space, block);
    hx_journal_run(store, run);
    free_if_unused(store, run);
}

/* Of the runs written since that many syncs. */
static void drop_runs(hx_store *store, uint32_t syncs)
{
    for (size_t i = 0; i < HX_RUN_LISTS; i++) {
        HX_LIST_EACH (link, &store->disk->runs[i]) {
            hx_run *run = HX_CONTAINER(link, hx_run, link);
            run->pins++;
            for (uint32_t slot = 0; run->syncs >= syncs && slot < run->slots; slot++)
                if (run->blocks[slot])
                    hx_run_detach(store, run->blocks[slot]);
            hx_run_unpin(store, run);
        }
    }
}

void hx_runs_drop_unsynced(hx_store *store)
{
    drop_runs(store, store->disk->syncs);
}

void hx_runs_destroy(hx_store *store)
{
    drop_runs(store, 0);
}

bool hx_block_is_in_doubt(const hx_block *block)
{
    return block->run && block->run->in_doubt >> block->slot & 1;
}

bool hx_block_is_durable(const hx_store *store, const hx_block *block)
{
    const hx_run *run = block->run;
    /* What was found at the start counts as synced only if its drive can sync. */
    return run && run->syncs < store->disk->syncs && !hx_block_is_in_doubt(block) &&
           (run->syncs || !store->disk->drives[run->drive].sync_failed);
}

#include "kvstore/run.h"

#include "kvstore/disk.h"
#include "kvstore/eviction.h"
#include "kvstore/journal.h"
#include "kvstore/namespace.h"
#include "kvstore/prefix_index.h"

#include <assert.h>
#include <stdlib.h>

/* Worst cases on disk: the catalog holds a record up to three times over while it is rewritten, and RocksDB an entry
 * while it compacts. */
enum { RUN_METADATA_BYTES = 1024, SLOT_METADATA_BYTES = 96, NAME_METADATA_BYTES = 1280 };

static uint64_t metadata_bytes(uint32_t slots)
{
    return RUN_METADATA_BYTES + (uint64_t)slots * SLOT_METADATA_BYTES;
}

bool hx_run_metadata_fits(const hx_store *store, uint32_t slots)
{
    return store->name_count * NAME_METADATA_BYTES + store->disk->run_metadata_bytes + metadata_bytes(slots) <=
           store->disk->metadata_budget_bytes;
}

bool hx_name_metadata_fits(const hx_store *store)
{
    return !store->disk || (store->name_count + 1) * NAME_METADATA_BYTES <= store->disk->metadata_budget_bytes / 2;
}

hx_status hx_run_create(hx_store *store, hx_namespace *space, uint32_t slots, hx_extent *extent, hx_run **run_out)
{
    hx_disk *disk = store->disk;
    hx_run *run = calloc(1, sizeof *run + slots * sizeof(hx_block *));
    if (!run) {
        hx_extents_give_back(&disk->tier->extents, extent);
        return HX_OUT_OF_MEMORY();
    }
    run->space = hx_namespace_hold(space);
    run->extent = extent;
    run->slots = slots;
    run->pins = 1;
    hx_list_insert_before(&disk->runs, &run->link);
    disk->run_metadata_bytes += metadata_bytes(slots);
    store->counters.levels[HX_DISK].used_bytes += extent->bytes;
    *run_out = run;
    return HX_OK;
}

static void free_if_unused(hx_store *store, hx_run *run)
{
    if (run->live || run->pins)
        return;
    store->counters.levels[HX_DISK].used_bytes -= run->extent->bytes;
    store->disk->run_metadata_bytes -= metadata_bytes(run->slots);
    hx_extents_give_back(&store->disk->tier->extents, run->extent);
    hx_list_remove(&run->link);
    hx_namespace_release(run->space);
    free(run);
}

void hx_run_unpin(hx_store *store, hx_run *run)
{
    assert(run->pins > 0);
    run->pins--;
    free_if_unused(store, run);
}

void hx_run_attach(hx_store *store, hx_run *run, uint32_t slot, hx_block *block)
{
    assert(!block->run && !run->blocks[slot]);
    block->run = run;
    block->slot = (uint8_t)slot;
    run->blocks[slot] = block;
    run->live |= (uint64_t)1 << slot;
    if (!block->dirty)
        hx_eviction_admit(store, block, HX_DISK);
    block->dirty = false;
    store->counters.levels[HX_DISK].blocks++;
}

void hx_run_detach(hx_store *store, hx_block *block)
{
    hx_run *run = block->run;
    hx_eviction_remove(store, block, HX_DISK);
    store->counters.levels[HX_DISK].blocks--;
    run->blocks[block->slot] = NULL;
    run->live &= ~((uint64_t)1 << block->slot);
    block->run = NULL;
    hx_index_prune(store, block);
    hx_journal_run(store, run);
    free_if_unused(store, run);
}

void hx_runs_destroy(hx_store *store)
{
    HX_LIST_EACH (link, &store->disk->runs) {
        hx_run *run = HX_CONTAINER(link, hx_run, link);
        run->pins++;
        for (uint32_t slot = 0; slot < run->slots; slot++)
            if (run->blocks[slot])
                hx_run_detach(store, run->blocks[slot]);
        hx_run_unpin(store, run);
    }
}

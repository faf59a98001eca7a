#include "kvstore/draft.h"

#include "kvstore/disk.h"
#include "kvstore/eviction.h"
#include "kvstore/journal.h"
#include "kvstore/prefix_index.h"
#include "kvstore/resident.h"
#include "kvstore/run.h"
#include "kvstore/run_index.h"

#include <stdlib.h>

#define RUN_BYTES (32 * HX_MIB)
#define WRITE_BYTES HX_MIB
enum { MIN_RUNS_ON_DISK = 16 }; /* space comes back a run at a time */

hx_draft *hx_draft_create(const hx_chain *chain, size_t depth)
{
    const hx_namespace_spec *spec = &chain->space->spec;
    uint64_t run_bytes = HX_MIN(RUN_BYTES, chain->store->disk->tier->extents.capacity_bytes / MIN_RUNS_ON_DISK);
    uint64_t capacity = HX_MIN(HX_MAX(run_bytes / hx_spec_block_bytes(spec), 1), HX_MAX_RUN_SLOTS);
    hx_draft *draft = calloc(1, sizeof *draft + capacity * spec->block_tokens * sizeof(uint32_t));
    if (draft) {
        draft->space = chain->space; /* held by its sources */
        draft->parent = chain->keys[depth];
        draft->first_depth = (uint32_t)depth;
        draft->capacity = (uint32_t)capacity;
    }
    return draft;
}

bool hx_draft_leads_to(const hx_draft *draft, const hx_chain *chain, size_t depth)
{
    return draft->space == chain->space && draft->first_depth + draft->count == depth &&
           hx_key_equal(&draft->keys[draft->count - 1], &chain->keys[depth]);
}

void hx_draft_add(hx_draft *draft, const hx_chain *chain, hx_resident *source)
{
    size_t block_tokens = draft->space->spec.block_tokens;
    memcpy(draft->tokens + draft->count * block_tokens, chain->tokens + source->block->depth * block_tokens,
           block_tokens * sizeof(uint32_t));
    draft->keys[draft->count] = source->block->key;
    draft->sources[draft->count++] = source;
    source->block->dirty = true;
    hx_resident_pin(chain->store, source);
    chain->store->counters.dirty_bytes += hx_spec_block_bytes(&draft->space->spec);
}

hx_status hx_draft_place(hx_store *store, hx_draft *draft)
{
    hx_extents *extents = &store->disk->tier->extents;
    size_t bytes = hx_run_layout_of(&draft->space->spec, draft->count).total_bytes;
    /* Its nearest ancestor on disk must stay there; those between are on their way. */
    hx_key anchor = draft->parent;
    for (uint32_t depth = draft->first_depth; depth > 0; depth--) {
        const hx_block *ancestor = hx_index_find(store, &anchor);
        if (!ancestor || (!ancestor->run && !ancestor->dirty))
            return HX_NO_SPACE;
        if (ancestor->run)
            break;
        anchor = ancestor->parent;
    }
    if (bytes > extents->capacity_bytes)
        return HX_NO_SPACE;
    hx_extent *extent;
    while (!hx_run_metadata_fits(store, draft->count) || !(extent = hx_extents_take(extents, bytes))) {
        hx_block *victim;
        HX_TRY(hx_eviction_choose(store, HX_DISK, &anchor, false, &victim));
        hx_eviction_evict(store, victim, HX_DISK);
    }
    HX_TRY(hx_run_create(store, draft->space, draft->count, extent, &draft->run));
    draft->run->id = ++store->disk->last_run_id;
    return HX_OK;
}

static hx_status gather(hx_store *store, const hx_draft *draft, const hx_run_layout *layout, char *staging)
{
    const hx_namespace_spec *spec = &draft->space->spec;
    size_t count = (size_t)draft->count * spec->layers, layer_bytes = hx_spec_layer_bytes(spec);
    hx_layer_copy *copies = malloc(count * sizeof *copies);
    if (!copies)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < count; i++)
        copies[i] = (hx_layer_copy){draft->sources[i % draft->count], (uint32_t)(i / draft->count),
                                    staging + layout->data + i * layer_bytes};
    hx_waiter waiter = HX_WAITER_INIT;
    hx_resident_transfer(store, HX_READ, copies, count, hx_waiter_done, hx_waiter_add(&waiter));
    free(copies);
    return hx_waiter_wait(&waiter);
}

static void write_header(const hx_draft *draft, const hx_run_layout *layout, char *staging)
{
    const hx_namespace_spec *spec = &draft->space->spec;
    size_t layer_bytes = hx_spec_layer_bytes(spec), data_end = layout->data + spec->layers * layout->stripe_bytes;
    hx_run_header *header = (hx_run_header *)staging;
    *header = (hx_run_header){HX_RUN_MAGIC,  draft->run->id,     draft->space->digest,
                              draft->parent, draft->first_depth, draft->count};
    memcpy(header->keys, draft->keys, draft->count * sizeof(hx_key));
    uint64_t *checksums = (uint64_t *)(staging + layout->checksums);
    const char *next = staging + layout->data;
    for (uint32_t layer = 0; layer < spec->layers; layer++)
        for (size_t slot = 0; slot < draft->count; slot++, next += layer_bytes)
            checksums[slot * spec->layers + layer] = hx_layer_checksum(&draft->keys[slot], layer, next, layer_bytes);
    memcpy(staging + layout->tokens, draft->tokens, layout->header_end - layout->tokens);
    /* The padding must not carry an earlier run's bytes. */
    memset(staging + layout->header_end, 0, layout->data - layout->header_end);
    memset(staging + data_end, 0, layout->total_bytes - data_end);
}

hx_status hx_draft_write(hx_store *store, hx_draft *draft, char *staging, hx_waiter *writes)
{
    hx_run_layout layout = hx_run_layout_of(&draft->space->spec, draft->count);
    hx_tier *drive = store->disk->tier;
    HX_TRY(gather(store, draft, &layout, staging));
    write_header(draft, &layout, staging);
    draft->run->header_checksum = hx_checksum(staging, layout.header_end);
    for (size_t offset = 0; offset < layout.total_bytes; offset += WRITE_BYTES) {
        hx_piece piece = {staging + offset, draft->run->extent->offset + offset,
                          HX_MIN(layout.total_bytes - offset, WRITE_BYTES)};
        drive->submit(drive, HX_WRITE, &piece, 1, hx_waiter_done, hx_waiter_add(writes));
    }
    store->counters.disk_written_bytes += layout.total_bytes;
    hx_run_index_put(store->disk->index, (const hx_run_header *)staging, draft->run->header_checksum);
    return HX_OK;
}

void hx_draft_finish(hx_store *store, hx_draft *draft, bool synced)
{
    store->counters.dirty_bytes -= draft->count * hx_spec_block_bytes(&draft->space->spec);
    for (uint32_t slot = 0; slot < draft->count; slot++) {
        hx_block *block = draft->sources[slot]->block; /* NULL if it was deleted meanwhile */
        if (!block)
            continue;
        block->dirty = false;
        if (synced)
            hx_run_attach(store, draft->run, slot, block);
        else
            store->counters.dropped_writes++;
    }
    for (uint32_t slot = 0; slot < draft->count; slot++)
        hx_resident_unpin(store, draft->sources[slot]);
    if (draft->run) {
        hx_journal_run(store, draft->run);
        hx_run_unpin(store, draft->run);
    }
    hx_list_remove(&draft->link);
    free(draft);
    hx_store_wake(store);
}

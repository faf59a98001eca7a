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
enum { MAX_IDLE_SHARE = 8 };    /* with more than an eighth of the disk free, a run is cut to fit the holes */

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
    hx_eviction_admit(chain->store, source->block, HX_DISK);
    hx_resident_pin(chain->store, source);
    chain->store->counters.dirty_bytes += hx_spec_block_bytes(&draft->space->spec);
}

static hx_status halve(hx_draft *draft)
{
    size_t block_tokens = draft->space->spec.block_tokens;
    uint32_t kept = draft->count / 2, moved = draft->count - kept;
    hx_draft *rest = malloc(sizeof *rest + moved * block_tokens * sizeof(uint32_t));
    if (!rest)
        return HX_OUT_OF_MEMORY();
    *rest = (hx_draft){.ticket = draft->ticket,
                       .space = draft->space,
                       .parent = draft->keys[kept - 1],
                       .first_depth = draft->first_depth + kept,
                       .count = moved,
                       .capacity = moved};
    memcpy(rest->keys, draft->keys + kept, moved * sizeof *rest->keys);
    memcpy(rest->sources, draft->sources + kept, moved * sizeof *rest->sources);
    memcpy(rest->tokens, draft->tokens + kept * block_tokens, moved * block_tokens * sizeof(uint32_t));
    hx_list_insert_before(draft->link.next, &rest->link);
    draft->count = draft->capacity = kept;
    return HX_OK;
}

hx_status hx_draft_place(hx_store *store, hx_draft *draft, bool can_wait)
{
    hx_extents *extents = &store->disk->tier->extents;
    const hx_block *parent = hx_index_find(store, &draft->parent);
    if (draft->first_depth > 0 && !(parent && (parent->run || parent->dirty)))
        return HX_NO_SPACE;
    hx_scan scan = hx_scan_start(store, HX_DISK, &draft->parent, false);
    hx_extent *extent = NULL;
    while (!extent) {
        size_t bytes = hx_run_layout_of(&draft->space->spec, draft->count).total_bytes;
        bool listable = hx_run_metadata_fits(store, draft->count);
        if (bytes > extents->capacity_bytes)
            return HX_NO_SPACE;
        if (listable && (extent = hx_extents_take(extents, bytes)))
            break;
        /* Evicting on until neighbours happen to be free could empty most of the disk. */
        bool scattered = extents->capacity_bytes - extents->used_bytes > extents->capacity_bytes / MAX_IDLE_SHARE;
        if (listable && scattered && draft->count > 1) {
            HX_TRY(halve(draft));
            continue;
        }
        hx_block *victim = hx_scan_next(&scan);
        if (can_wait && scan.needed)
            return HX_BUSY;
        if (!victim)
            return scan.pinned ? HX_BUSY : HX_NO_SPACE;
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

static void release_blocks(hx_store *store, hx_draft *draft, bool synced)
{
    if (draft->released)
        return;
    draft->released = true;
    store->counters.dirty_bytes -= draft->count * hx_spec_block_bytes(&draft->space->spec);
    for (uint32_t slot = 0; slot < draft->count; slot++) {
        hx_block *block = draft->sources[slot]->block; /* NULL if it was deleted meanwhile */
        if (block && synced) {
            hx_run_attach(store, draft->run, slot, block);
        } else if (block) {
            hx_eviction_remove(store, block, HX_DISK);
            block->dirty = false;
            store->counters.dropped_writes++;
        }
        hx_resident_unpin(store, draft->sources[slot]);
    }
    hx_store_wake(store);
}

void hx_draft_abandon(hx_store *store, hx_draft *draft)
{
    release_blocks(store, draft, false);
}

void hx_draft_finish(hx_store *store, hx_draft *draft, bool synced)
{
    release_blocks(store, draft, synced);
    if (draft->run) {
        hx_journal_run(store, draft->run);
        hx_run_unpin(store, draft->run);
    }
    hx_list_remove(&draft->link);
    free(draft);
}

#include "kvstore/draft.h"

#include "kvstore/chain.h"
#include "kvstore/disk.h"
#include "kvstore/eviction.h"
#include "kvstore/journal.h"
#include "kvstore/placement.h"
#include "kvstore/prefix_index.h"
#include "kvstore/resident.h"
#include "kvstore/run.h"
#include "kvstore/run_index.h"
#include "kvstore/tenant.h"
#include "tiers/completion.h"

#include <stdlib.h>

#define RUN_BYTES (32 * HX_MIB)
enum { MIN_RUNS_ON_DISK = 16 }; /* space comes back a run at a time */
#define MIN_DRAM_FOR_RUNS (4 * HX_MIB)
enum { MAX_CLEARINGS = 4 };
enum { MIN_RUNS_IN_DRAM = 4 }; /* so that one fills while others are written, and a read holds two */

hx_draft *hx_draft_create(const hx_chain *chain, size_t depth)
{
    const hx_namespace_spec *spec = &chain->space->spec;
    uint64_t disk_bytes = HX_MIN(chain->store->disk->drive_bytes, chain->space->tenant->in[HX_DISK].quota_bytes);
    uint64_t run_bytes = HX_MIN(RUN_BYTES, disk_bytes / MIN_RUNS_ON_DISK);
    run_bytes = HX_MIN(run_bytes,
                       HX_MAX(hx_tenant_dram_bytes(chain->store, chain->space), MIN_DRAM_FOR_RUNS) / MIN_RUNS_IN_DRAM);
    uint64_t capacity = HX_MIN(HX_MAX(run_bytes / hx_spec_block_bytes(spec), 1), HX_MAX_RUN_SLOTS);
    hx_draft *draft = calloc(1, sizeof *draft + capacity * spec->block_tokens * sizeof(uint32_t));
    if (draft) {
        draft->store = chain->store;
        draft->in_place = true;
        draft->space = chain->space; /* held by its sources */
        const hx_block *first = hx_chain_block(chain, depth);
        const hx_block *parent = hx_spec_is_opaque(spec) ? hx_index_parent(chain->store, first) : NULL;
        draft->parent = parent ? parent->key : chain->keys[depth];
        draft->first_depth = first->depth;
        draft->capacity = (uint32_t)capacity;
    }
    return draft;
}

bool hx_draft_leads_to(const hx_draft *draft, const hx_chain *chain, size_t depth)
{
    return draft->space == chain->space && hx_key_equal(&draft->keys[draft->count - 1], &chain->keys[depth]);
}

void hx_draft_add(hx_draft *draft, const hx_chain *chain, size_t depth, hx_resident *source)
{
    size_t block_tokens = draft->space->spec.block_tokens;
    memcpy(draft->tokens + draft->count * block_tokens, chain->tokens + depth * block_tokens,
           block_tokens * sizeof(uint32_t));
    draft->keys[draft->count] = source->block->key;
    draft->sources[draft->count++] = source;
    draft->in_place = draft->in_place && hx_resident_suits_disk(chain->store, source);
    draft->other_keys = draft->other_keys || depth >= chain->plain_blocks;
    source->block->dirty = true;
    if (!source->block->run)
        hx_eviction_admit(chain->store, chain->space, source->block, HX_DISK);
    hx_resident_pin(chain->store, source);
    chain->store->counters.dirty_bytes += hx_spec_block_bytes(&draft->space->spec);
    draft->space->tenant->dirty_bytes += hx_spec_block_bytes(&draft->space->spec);
}

static hx_status split(hx_draft *draft, uint32_t kept)
{
    size_t block_tokens = draft->space->spec.block_tokens;
    uint32_t moved = draft->count - kept;
    hx_draft *rest = malloc(sizeof *rest + moved * block_tokens * sizeof(uint32_t));
    if (!rest)
        return HX_OUT_OF_MEMORY();
    *rest = (hx_draft){.store = draft->store,
                       .ticket = draft->ticket,
                       .attempts = draft->attempts,
                       .in_place = draft->in_place,
                       .other_keys = draft->other_keys,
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

size_t hx_draft_staging_bytes(const hx_draft *draft)
{
    hx_run_layout layout = hx_run_layout_of(&draft->space->spec, draft->count);
    return draft->in_place ? layout.data : layout.total_bytes;
}

bool hx_draft_lacks_parent(const hx_draft *draft)
{
    const hx_block *parent = hx_index_find(draft->store, &draft->parent);
    return draft->first_depth > 0 && !hx_spec_is_opaque(&draft->space->spec) &&
           !(parent && (parent->run || parent->dirty));
}

hx_status hx_draft_place(hx_store *store, hx_draft *draft, bool can_wait, uint64_t *hole_bytes_out)
{
    if (hx_draft_lacks_parent(draft))
        return HX_NO_SPACE;
    hx_run *run;
    uint32_t slots;
    HX_TRY(hx_place_within_quota(store, draft->space, &draft->parent, draft->count, can_wait, &slots));
    hx_placing placing = {draft->space, &draft->parent, slots, can_wait,
                          draft->clearings < MAX_CLEARINGS ? hole_bytes_out : NULL};
    HX_TRY(hx_place_run(store, &placing, &run));
    hx_status status = run->slots < draft->count ? split(draft, run->slots) : HX_OK;
    run->first_depth = draft->first_depth;
    if (status == HX_OK)
        draft->run = run;
    else
        hx_run_unpin(store, run);
    return status;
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

static char *layer_of(const hx_draft *draft, const hx_run_layout *layout, char *staging, size_t slot, uint32_t layer)
{
    size_t layer_bytes = hx_spec_layer_bytes(&draft->space->spec);
    return draft->in_place ? hx_resident_address(draft->store, draft->sources[slot], 0) + layer * layer_bytes
                           : staging + layout->data + layer * layout->stripe_bytes + slot * layer_bytes;
}

static void write_header(const hx_draft *draft, const hx_run_layout *layout, char *staging)
{
    const hx_namespace_spec *spec = &draft->space->spec;
    hx_run_header *header = (hx_run_header *)staging;
    *header = (hx_run_header){HX_RUN_MAGIC,  draft->run->id,     draft->space->digest,
                              draft->parent, draft->first_depth, draft->count};
    if (draft->other_keys)
        header->magic[sizeof header->magic - 1] = HX_RUN_OTHER_KEYS;
    memcpy(header->keys, draft->keys, draft->count * sizeof(hx_key));
    uint64_t *checksums = (uint64_t *)(staging + layout->checksums);
    for (size_t slot = 0; slot < draft->count; slot++)
        for (uint32_t layer = 0; layer < spec->layers; layer++)
            *checksums++ = hx_layer_checksum(&draft->keys[slot], layer, layer_of(draft, layout, staging, slot, layer),
                                             hx_spec_layer_bytes(spec));
    memcpy(staging + layout->tokens, draft->tokens, layout->header_end - layout->tokens);
    /* The padding must not carry an earlier run's bytes. A run that is written in place has none at its end. */
    memset(staging + layout->header_end, 0, layout->data - layout->header_end);
    if (!draft->in_place)
        memset(staging + layout->data_end, 0, layout->total_bytes - layout->data_end);
}

hx_status hx_draft_write(hx_draft *draft, char *staging, hx_done *done)
{
    hx_store *store = draft->store;
    hx_run *run = draft->run;
    hx_run_layout layout = hx_run_layout_of(&draft->space->spec, draft->count);
    size_t layer_bytes = hx_spec_layer_bytes(&draft->space->spec);
    size_t count = draft->in_place ? (size_t)draft->count * draft->space->spec.layers : 0;
    if (!draft->in_place)
        HX_TRY(gather(store, draft, &layout, staging));
    hx_piece *pieces = malloc((count + 1) * sizeof *pieces);
    if (!pieces)
        return HX_OUT_OF_MEMORY();
    write_header(draft, &layout, staging);
    run->header_checksum = hx_checksum(staging, layout.header_end);
    hx_run_index_put(store->disk->index, (const hx_run_header *)staging, run->header_checksum);
    pieces[0] = (hx_piece){staging, run->offset, hx_draft_staging_bytes(draft)};
    for (size_t i = 0, layer = 0; i < count; layer++)
        for (size_t slot = 0; slot < draft->count && i < count; slot++, i++)
            pieces[i + 1] = (hx_piece){layer_of(draft, &layout, staging, slot, (uint32_t)layer),
                                       run->offset + layout.data + i * layer_bytes, layer_bytes};
    hx_tier *drive = hx_run_tier(store, run);
    drive->submit(drive, HX_WRITE, pieces, count + 1, done, draft);
    free(pieces);
    return HX_OK;
}

bool hx_draft_replaces(const hx_draft *draft)
{
    for (uint32_t slot = 0; !draft->released && slot < draft->count; slot++)
        if (draft->sources[slot]->block && draft->sources[slot]->block->run)
            return true;
    return false;
}

static void release_blocks(hx_store *store, hx_draft *draft, bool written)
{
    if (draft->released)
        return;
    draft->released = true;
    store->counters.dirty_bytes -= draft->count * hx_spec_block_bytes(&draft->space->spec);
    draft->space->tenant->dirty_bytes -= draft->count * hx_spec_block_bytes(&draft->space->spec);
    for (uint32_t slot = 0; slot < draft->count; slot++) {
        hx_block *block = draft->sources[slot]->block; /* NULL if it was deleted meanwhile */
        if (block && written) {
            hx_run_attach(store, draft->run, slot, block);
            block->dirty = block->awaited = false;
            store->counters.disk_admitted_bytes += hx_spec_block_bytes(&draft->space->spec);
        } else if (block) {
            if (!block->run)
                hx_eviction_remove(store, draft->space, block, HX_DISK);
            block->dirty = block->awaited = false;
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

hx_draft *hx_draft_hand_over(hx_draft *draft)
{
    size_t size = sizeof *draft + (size_t)draft->count * draft->space->spec.block_tokens * sizeof(uint32_t);
    hx_draft *copy = malloc(size);
    if (!copy)
        return NULL;
    memcpy(copy, draft, size);
    copy->run = NULL;
    draft->released = true;
    return copy;
}

void hx_draft_leave_run(hx_store *store, hx_draft *draft)
{
    if (draft->run) {
        draft->run->landed = true;
        draft->run->syncs = store->disk->syncs;
        hx_journal_run(store, draft->run);
        hx_run_unpin(store, draft->run);
    }
    draft->run = NULL;
}

/* As in compaction, a power cut must find one copy at every step: the old runs are given up only once the new record is
 * durable. After a failure, the next flush is one atomic rewrite. */
static void replace_copies(hx_store *store, hx_draft *draft)
{
    hx_run *olds[HX_MAX_RUN_SLOTS], *run = draft->run;
    size_t count = 0;
    for (uint32_t slot = 0; slot < draft->count; slot++)
        if (draft->sources[slot]->block && (olds[count] = draft->sources[slot]->block->run))
            olds[count++]->pins++;
    run->pins++;
    release_blocks(store, draft, true);
    hx_draft_leave_run(store, draft);
    (void)hx_journal_flush(store, true);
    run->syncs = store->disk->syncs - 1;
    hx_run_unpin(store, run);
    for (size_t i = 0; i < count; i++) {
        hx_journal_run(store, olds[i]);
        hx_run_unpin(store, olds[i]);
    }
}

void hx_draft_finish(hx_store *store, hx_draft *draft, bool written)
{
    hx_list_remove(&draft->link);
    if (written && hx_draft_replaces(draft))
        replace_copies(store, draft);
    release_blocks(store, draft, written);
    hx_draft_leave_run(store, draft);
    free(draft);
}

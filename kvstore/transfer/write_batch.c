#include "kvstore/transfer/write_batch.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/lookup.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/placement.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/room.h"
#include "tiers/common/completion.h"

#include <stdlib.h>
#include <string.h>

enum { MIN_SEGMENTS_ON_DISK = 16 }; /* space comes back a segment at a time */
#define MIN_DRAM_FOR_SEGMENTS (4 * HX_MIB)
enum {
    MIN_SEGMENTS_IN_DRAM = 4
}; /* for each drive, so that one fills while others are written, and a read holds two */

uint32_t hx_write_batch_capacity(const hx_chain *chain)
{
    const hx_transfers *transfers = transfers_of(chain);
    const hx_tenant *tenant = chain->space->tenant;
    uint64_t disk_bytes = HX_MIN(transfers->sizes.drive_bytes, tenant->in[HX_DISK].quota_bytes);
    uint64_t dram_bytes = hx_tenant_dram_bytes(transfers->options, tenant) / transfers->sizes.drive_count;
    uint64_t bytes = HX_MIN(HX_SEGMENT_BYTES, disk_bytes / MIN_SEGMENTS_ON_DISK);
    bytes = HX_MIN(bytes, HX_MAX(dram_bytes, MIN_DRAM_FOR_SEGMENTS) / MIN_SEGMENTS_IN_DRAM);
    return (uint32_t)HX_MIN(HX_MAX(bytes / chain->space->block_bytes, 1), HX_MAX_SEGMENT_SLOTS);
}

hx_write_batch *hx_write_batch_create(const hx_chain *chain, size_t depth)
{
    const hx_namespace_spec *spec = &chain->space->spec;
    size_t capacity = hx_write_batch_capacity(chain);
    hx_write_batch *batch = calloc(1, sizeof *batch + capacity * spec->block_tokens * sizeof(uint32_t));
    if (batch) {
        hx_list_init(&batch->by_key);
        batch->transfers = transfers_of(chain);
        batch->in_place = true;
        batch->space = chain->space; /* held by its sources */
        const hx_block *first = hx_chain_block(chain, depth);
        const hx_block *parent = hx_spec_has_fixed_depths(spec) ? NULL : hx_index_parent(chain->index, first);
        batch->parent = parent ? hx_block_key(parent) : chain->prefix.keys[depth];
        batch->first_depth = first->depth;
        batch->capacity = (uint32_t)capacity;
    }
    return batch;
}

bool hx_write_batch_leads_to(const hx_write_batch *batch, const hx_chain *chain, size_t depth)
{
    return batch->space == chain->space && hx_key_equal(&batch->keys[batch->count - 1], &chain->prefix.keys[depth]);
}

void hx_write_batch_add(hx_write_batch *batch, const hx_chain *chain, size_t depth, hx_block_copy *source)
{
    size_t block_tokens = batch->space->spec.block_tokens;
    memcpy(batch->tokens + batch->count * block_tokens, chain->prefix.tokens + depth * block_tokens,
           block_tokens * sizeof(uint32_t));
    batch->keys[batch->count] = chain->prefix.keys[depth + 1];
    batch->sources[batch->count++] = source;
    batch->in_place = batch->in_place && hx_block_copy_suits_disk(source);
    batch->other_keys = batch->other_keys || depth >= chain->prefix.plain_blocks;
    source->block->dirty = true;
    if (!hx_block_segment(source->block))
        hx_eviction_admit(chain->index, chain->space, source->block, HX_DISK);
    hx_block_copy_pin(chain->index, source);
    hx_counter_add_locked(&transfers_of(chain)->counters->dirty_bytes, batch->space->block_bytes);
    batch->space->tenant->dirty_bytes += batch->space->block_bytes;
}

/* A ready batch of its blocks from `first` on, with the same ticket. NULL when out of memory. */
static hx_write_batch *copy_from(hx_write_batch *batch, uint32_t first)
{
    size_t block_tokens = batch->space->spec.block_tokens;
    uint32_t count = batch->count - first;
    hx_write_batch *rest = malloc(sizeof *rest + count * block_tokens * sizeof(uint32_t));
    if (!rest)
        return NULL;
    *rest = (hx_write_batch){.transfers = batch->transfers,
                             .ticket = batch->ticket,
                             .attempts = batch->attempts,
                             .in_place = batch->in_place,
                             .other_keys = batch->other_keys,
                             .space = batch->space,
                             .parent = first ? batch->keys[first - 1] : batch->parent,
                             .first_depth = batch->first_depth + first,
                             .count = count,
                             .capacity = count};
    memcpy(rest->keys, batch->keys + first, count * sizeof *rest->keys);
    memcpy(rest->sources, batch->sources + first, count * sizeof *rest->sources);
    memcpy(rest->tokens, batch->tokens + first * block_tokens, count * block_tokens * sizeof(uint32_t));
    hx_list_init(&rest->by_key);
    hx_list_insert_before(batch->by_ticket.next, &rest->by_ticket);
    return rest;
}

static hx_status split(hx_write_batch *batch, uint32_t kept, hx_write_batch **rest_out)
{
    if (!(*rest_out = copy_from(batch, kept)))
        return HX_OUT_OF_MEMORY();
    batch->count = batch->capacity = kept;
    return HX_OK;
}

size_t hx_write_batch_staging_bytes(const hx_write_batch *batch)
{
    hx_segment_layout layout = hx_segment_layout_of(&batch->space->spec, batch->count);
    return batch->in_place ? layout.data : layout.total_bytes;
}

bool hx_write_batch_lacks_parent(const hx_write_batch *batch)
{
    const hx_block *parent = hx_index_find(batch->transfers->index, &batch->parent);
    return batch->first_depth > 0 && hx_spec_needs_parent(&batch->space->spec) &&
           !(parent && (hx_block_segment(parent) || parent->dirty));
}

hx_status hx_write_batch_place(hx_write_batch *batch, hx_placing *placing, hx_write_batch **rest_out)
{
    hx_transfers *transfers = batch->transfers;
    placing->space = batch->space;
    placing->parent = &batch->parent;
    placing->slots = batch->count;
    hx_segment *segment;
    HX_TRY(hx_place_within_quota(transfers, placing));
    HX_TRY(hx_place_segment(transfers, placing, &segment));
    hx_place_ahead(transfers, placing);
    hx_status status = segment->slots < batch->count ? split(batch, segment->slots, rest_out) : HX_OK;
    segment->first_depth = batch->first_depth;
    if (status == HX_OK)
        batch->segment = segment;
    else
        hx_segment_unpin(transfers->disk, segment);
    return status;
}

static hx_status gather(hx_transfers *transfers, const hx_write_batch *batch, const hx_segment_layout *layout,
                        char *staging)
{
    const hx_namespace_spec *spec = &batch->space->spec;
    size_t count = (size_t)batch->count * spec->layers, layer_bytes = hx_spec_layer_bytes(spec);
    hx_layer_copy *copies = malloc(count * sizeof *copies);
    if (!copies)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < count; i++)
        copies[i] = (hx_layer_copy){batch->sources[i % batch->count], (uint32_t)(i / batch->count),
                                    hx_scatter_of(staging + layout->data + i * layer_bytes, layer_bytes)};
    hx_waiter waiter = HX_WAITER_INIT;
    hx_copy_layers(transfers, HX_READ, copies, count, hx_waiter_done, hx_waiter_add(&waiter));
    free(copies);
    return hx_waiter_wait(&waiter);
}

static hx_segment_contents contents_of(const hx_write_batch *batch, char *staging, hx_scatter *blocks)
{
    for (uint32_t slot = 0; batch->in_place && slot < batch->count; slot++)
        blocks[slot] = hx_block_copy_bytes(batch->sources[slot]);
    return (hx_segment_contents){&batch->parent,    batch->keys, batch->tokens,
                                 batch->other_keys, staging,     batch->in_place ? blocks : NULL};
}

hx_status hx_write_batch_encode(hx_write_batch *batch, char *staging)
{
    hx_segment_layout layout = hx_segment_layout_of(&batch->space->spec, batch->count);
    if (!batch->in_place)
        HX_TRY(gather(batch->transfers, batch, &layout, staging));
    hx_scatter blocks[HX_MAX_SEGMENT_SLOTS];
    hx_segment_contents contents = contents_of(batch, staging, blocks);
    hx_segment_encode(batch->transfers->disk, batch->segment, &contents);
    return HX_OK;
}

hx_status hx_write_batch_write(hx_write_batch *batch, char *staging, hx_done *done)
{
    hx_scatter blocks[HX_MAX_SEGMENT_SLOTS];
    hx_segment_contents contents = contents_of(batch, staging, blocks);
    return hx_segment_write(batch->transfers->disk, batch->segment, &contents, done, batch);
}

bool hx_write_batch_replaces(const hx_write_batch *batch)
{
    for (uint32_t slot = 0; !batch->released && slot < batch->count; slot++)
        if (batch->sources[slot]->block && hx_block_segment(batch->sources[slot]->block))
            return true;
    return false;
}

static void release_blocks(hx_transfers *transfers, hx_write_batch *batch, bool written)
{
    if (batch->released)
        return;
    batch->released = true;
    hx_counter_add_locked(&transfers->counters->dirty_bytes, -(batch->count * batch->space->block_bytes));
    batch->space->tenant->dirty_bytes -= batch->count * batch->space->block_bytes;
    for (uint32_t slot = 0; slot < batch->count; slot++) {
        hx_block *block = batch->sources[slot]->block; /* NULL if it was deleted meanwhile */
        if (block && written) {
            hx_block_attach_slot(transfers, batch->segment, slot, block);
            block->dirty = block->awaited = false;
            hx_counter_add_locked(&transfers->counters->admitted_bytes, batch->space->block_bytes);
        } else if (block) {
            if (!hx_block_segment(block))
                hx_eviction_remove(transfers->index, batch->space, block, HX_DISK);
            block->dirty = block->awaited = false;
            transfers->counters->dropped_writes++;
        }
        hx_block_copy_unpin(transfers->index, batch->sources[slot]);
    }
    hx_room_note_transfer_end(transfers);
}

void hx_write_batch_abandon(hx_transfers *transfers, hx_write_batch *batch)
{
    release_blocks(transfers, batch, false);
}

hx_write_batch *hx_write_batch_clone(hx_write_batch *batch)
{
    hx_write_batch *copy = copy_from(batch, 0);
    batch->released = copy != NULL;
    return copy;
}

void hx_write_batch_leave_segment(hx_transfers *transfers, hx_write_batch *batch)
{
    if (batch->segment) {
        hx_catalog_segment(transfers->disk, batch->segment);
        hx_segment_unpin(transfers->disk, batch->segment);
    }
    batch->segment = NULL;
}

typedef struct replacement {
    hx_write_batch *batch;
    hx_segment *olds[HX_MAX_SEGMENT_SLOTS];
    size_t count;
} replacement;

static void record_new_copies(void *context)
{
    replacement *own = context;
    hx_write_batch *batch = own->batch;
    for (uint32_t slot = 0; !batch->released && slot < batch->count; slot++)
        if (batch->sources[slot]->block && (own->olds[own->count] = hx_block_segment(batch->sources[slot]->block)))
            own->olds[own->count++]->pins++;
    release_blocks(batch->transfers, batch, true);
    hx_catalog_segment(batch->transfers->disk, batch->segment);
}

/* After a failure too, as the next flush is then one atomic rewrite. */
static void record_old_copies(void *context, hx_status status)
{
    (void)status;
    const replacement *own = context;
    for (size_t i = 0; i < own->count; i++) {
        hx_catalog_segment(own->batch->transfers->disk, own->olds[i]);
        hx_segment_unpin(own->batch->transfers->disk, own->olds[i]);
    }
}

/* As in compaction, a power cut must find one copy at every step. */
void hx_write_batch_replace(hx_write_batch *batch)
{
    replacement own = {.batch = batch};
    (void)hx_disk_commit_between(batch->transfers->disk, record_new_copies, record_old_copies, &own);
}

void hx_write_batch_finish(hx_transfers *transfers, hx_write_batch *batch, bool written)
{
    hx_list_remove(&batch->by_ticket);
    release_blocks(transfers, batch, written);
    hx_write_batch_leave_segment(transfers, batch);
    free(batch);
}

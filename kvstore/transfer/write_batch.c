#include "kvstore/transfer/write_batch.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/eviction.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/key_db.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/placement.h"
#include "tiers/common/completion.h"

#include <stdlib.h>

#define SEGMENT_BYTES (32 * HX_MIB)
enum { MIN_SEGMENTS_ON_DISK = 16 }; /* space comes back a segment at a time */
#define MIN_DRAM_FOR_SEGMENTS (4 * HX_MIB)
enum { MAX_CLEARINGS = 4 };
enum { MIN_SEGMENTS_IN_DRAM = 4 }; /* so that one fills while others are written, and a read holds two */

hx_write_batch *hx_write_batch_create(const hx_chain *chain, size_t depth)
{
    const hx_namespace_spec *spec = &chain->space->spec;
    uint64_t disk_bytes = HX_MIN(chain->store->disk->drive_bytes, chain->space->tenant->in[HX_DISK].quota_bytes);
    uint64_t segment_bytes = HX_MIN(SEGMENT_BYTES, disk_bytes / MIN_SEGMENTS_ON_DISK);
    segment_bytes =
        HX_MIN(segment_bytes,
               HX_MAX(hx_tenant_dram_bytes(chain->store, chain->space), MIN_DRAM_FOR_SEGMENTS) / MIN_SEGMENTS_IN_DRAM);
    uint64_t capacity = HX_MIN(HX_MAX(segment_bytes / hx_spec_block_bytes(spec), 1), HX_MAX_SEGMENT_SLOTS);
    hx_write_batch *batch = calloc(1, sizeof *batch + capacity * spec->block_tokens * sizeof(uint32_t));
    if (batch) {
        batch->store = chain->store;
        batch->in_place = true;
        batch->space = chain->space; /* held by its sources */
        const hx_block *first = hx_chain_block(chain, depth);
        const hx_block *parent = hx_spec_is_opaque(spec) ? hx_index_parent(chain->store, first) : NULL;
        batch->parent = parent ? parent->key : chain->keys[depth];
        batch->first_depth = first->depth;
        batch->capacity = (uint32_t)capacity;
    }
    return batch;
}

bool hx_write_batch_leads_to(const hx_write_batch *batch, const hx_chain *chain, size_t depth)
{
    return batch->space == chain->space && hx_key_equal(&batch->keys[batch->count - 1], &chain->keys[depth]);
}

void hx_write_batch_add(hx_write_batch *batch, const hx_chain *chain, size_t depth, hx_block_copy *source)
{
    size_t block_tokens = batch->space->spec.block_tokens;
    memcpy(batch->tokens + batch->count * block_tokens, chain->tokens + depth * block_tokens,
           block_tokens * sizeof(uint32_t));
    batch->keys[batch->count] = source->block->key;
    batch->sources[batch->count++] = source;
    batch->in_place = batch->in_place && hx_block_copy_suits_disk(chain->store, source);
    batch->other_keys = batch->other_keys || depth >= chain->plain_blocks;
    source->block->dirty = true;
    if (!source->block->segment)
        hx_eviction_admit(chain->store, chain->space, source->block, HX_DISK);
    hx_block_copy_pin(chain->store, source);
    chain->store->counters.dirty_bytes += hx_spec_block_bytes(&batch->space->spec);
    batch->space->tenant->dirty_bytes += hx_spec_block_bytes(&batch->space->spec);
}

static hx_status split(hx_write_batch *batch, uint32_t kept)
{
    size_t block_tokens = batch->space->spec.block_tokens;
    uint32_t moved = batch->count - kept;
    hx_write_batch *rest = malloc(sizeof *rest + moved * block_tokens * sizeof(uint32_t));
    if (!rest)
        return HX_OUT_OF_MEMORY();
    *rest = (hx_write_batch){.store = batch->store,
                             .ticket = batch->ticket,
                             .attempts = batch->attempts,
                             .in_place = batch->in_place,
                             .other_keys = batch->other_keys,
                             .space = batch->space,
                             .parent = batch->keys[kept - 1],
                             .first_depth = batch->first_depth + kept,
                             .count = moved,
                             .capacity = moved};
    memcpy(rest->keys, batch->keys + kept, moved * sizeof *rest->keys);
    memcpy(rest->sources, batch->sources + kept, moved * sizeof *rest->sources);
    memcpy(rest->tokens, batch->tokens + kept * block_tokens, moved * block_tokens * sizeof(uint32_t));
    hx_list_insert_before(batch->link.next, &rest->link);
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
    const hx_block *parent = hx_index_find(batch->store, &batch->parent);
    return batch->first_depth > 0 && !hx_spec_is_opaque(&batch->space->spec) &&
           !(parent && (parent->segment || parent->dirty));
}

hx_status hx_write_batch_place(hx_store *store, hx_write_batch *batch, bool can_wait, uint64_t *hole_bytes_out)
{
    if (hx_write_batch_lacks_parent(batch))
        return HX_NO_SPACE;
    hx_segment *segment;
    uint32_t slots;
    HX_TRY(hx_place_within_quota(store, batch->space, &batch->parent, batch->count, can_wait, &slots));
    hx_placing placing = {batch->space, &batch->parent, slots, can_wait,
                          batch->clearings < MAX_CLEARINGS ? hole_bytes_out : NULL};
    HX_TRY(hx_place_segment(store, &placing, &segment));
    hx_status status = segment->slots < batch->count ? split(batch, segment->slots) : HX_OK;
    segment->first_depth = batch->first_depth;
    if (status == HX_OK)
        batch->segment = segment;
    else
        hx_segment_unpin(store, segment);
    return status;
}

static hx_status gather(hx_store *store, const hx_write_batch *batch, const hx_segment_layout *layout, char *staging)
{
    const hx_namespace_spec *spec = &batch->space->spec;
    size_t count = (size_t)batch->count * spec->layers, layer_bytes = hx_spec_layer_bytes(spec);
    hx_layer_copy *copies = malloc(count * sizeof *copies);
    if (!copies)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < count; i++)
        copies[i] = (hx_layer_copy){batch->sources[i % batch->count], (uint32_t)(i / batch->count),
                                    staging + layout->data + i * layer_bytes};
    hx_waiter waiter = HX_WAITER_INIT;
    hx_copy_layers(store, HX_READ, copies, count, hx_waiter_done, hx_waiter_add(&waiter));
    free(copies);
    return hx_waiter_wait(&waiter);
}

static char *layer_of(const hx_write_batch *batch, const hx_segment_layout *layout, char *staging, size_t slot,
                      uint32_t layer)
{
    size_t layer_bytes = hx_spec_layer_bytes(&batch->space->spec);
    return batch->in_place ? hx_block_copy_address(batch->store, batch->sources[slot], 0) + layer * layer_bytes
                           : staging + layout->data + layer * layout->stripe_bytes + slot * layer_bytes;
}

static void write_header(const hx_write_batch *batch, const hx_segment_layout *layout, char *staging)
{
    const hx_namespace_spec *spec = &batch->space->spec;
    hx_segment_header *header = (hx_segment_header *)staging;
    *header = (hx_segment_header){HX_SEGMENT_MAGIC, batch->segment->id, batch->space->digest,
                                  batch->parent,    batch->first_depth, batch->count};
    if (batch->other_keys)
        header->magic[sizeof header->magic - 1] = HX_SEGMENT_OTHER_KEYS;
    memcpy(header->keys, batch->keys, batch->count * sizeof(hx_key));
    uint64_t *checksums = (uint64_t *)(staging + layout->checksums);
    for (size_t slot = 0; slot < batch->count; slot++)
        for (uint32_t layer = 0; layer < spec->layers; layer++)
            *checksums++ = hx_layer_checksum(&batch->keys[slot], layer, layer_of(batch, layout, staging, slot, layer),
                                             hx_spec_layer_bytes(spec));
    memcpy(staging + layout->tokens, batch->tokens, layout->header_end - layout->tokens);
    /* The padding must not carry an earlier segment's bytes. A segment that is written in place has none at its end. */
    memset(staging + layout->header_end, 0, layout->data - layout->header_end);
    if (!batch->in_place)
        memset(staging + layout->data_end, 0, layout->total_bytes - layout->data_end);
}

hx_status hx_write_batch_write(hx_write_batch *batch, char *staging, hx_done *done)
{
    hx_store *store = batch->store;
    hx_segment *segment = batch->segment;
    hx_segment_layout layout = hx_segment_layout_of(&batch->space->spec, batch->count);
    size_t layer_bytes = hx_spec_layer_bytes(&batch->space->spec);
    size_t count = batch->in_place ? (size_t)batch->count * batch->space->spec.layers : 0;
    if (!batch->in_place)
        HX_TRY(gather(store, batch, &layout, staging));
    hx_piece *pieces = malloc((count + 1) * sizeof *pieces);
    if (!pieces)
        return HX_OUT_OF_MEMORY();
    write_header(batch, &layout, staging);
    segment->header_checksum = hx_checksum(staging, layout.header_end);
    hx_key_db_put(store->disk->index, (const hx_segment_header *)staging, segment->header_checksum);
    pieces[0] = (hx_piece){staging, segment->offset, hx_write_batch_staging_bytes(batch)};
    for (size_t i = 0, layer = 0; i < count; layer++)
        for (size_t slot = 0; slot < batch->count && i < count; slot++, i++)
            pieces[i + 1] = (hx_piece){layer_of(batch, &layout, staging, slot, (uint32_t)layer),
                                       segment->offset + layout.data + i * layer_bytes, layer_bytes};
    hx_arena *drive = hx_segment_arena(store, segment);
    drive->submit(drive, HX_WRITE, pieces, count + 1, done, batch);
    free(pieces);
    return HX_OK;
}

bool hx_write_batch_replaces(const hx_write_batch *batch)
{
    for (uint32_t slot = 0; !batch->released && slot < batch->count; slot++)
        if (batch->sources[slot]->block && batch->sources[slot]->block->segment)
            return true;
    return false;
}

static void release_blocks(hx_store *store, hx_write_batch *batch, bool written)
{
    if (batch->released)
        return;
    batch->released = true;
    store->counters.dirty_bytes -= batch->count * hx_spec_block_bytes(&batch->space->spec);
    batch->space->tenant->dirty_bytes -= batch->count * hx_spec_block_bytes(&batch->space->spec);
    for (uint32_t slot = 0; slot < batch->count; slot++) {
        hx_block *block = batch->sources[slot]->block; /* NULL if it was deleted meanwhile */
        if (block && written) {
            hx_segment_attach(store, batch->segment, slot, block);
            block->dirty = block->awaited = false;
            store->counters.disk_admitted_bytes += hx_spec_block_bytes(&batch->space->spec);
        } else if (block) {
            if (!block->segment)
                hx_eviction_remove(store, batch->space, block, HX_DISK);
            block->dirty = block->awaited = false;
            store->counters.dropped_writes++;
        }
        hx_block_copy_unpin(store, batch->sources[slot]);
    }
    hx_store_wake(store);
}

void hx_write_batch_abandon(hx_store *store, hx_write_batch *batch)
{
    release_blocks(store, batch, false);
}

hx_write_batch *hx_write_batch_clone(hx_write_batch *batch)
{
    size_t size = sizeof *batch + (size_t)batch->count * batch->space->spec.block_tokens * sizeof(uint32_t);
    hx_write_batch *copy = malloc(size);
    if (!copy)
        return NULL;
    memcpy(copy, batch, size);
    copy->segment = NULL;
    batch->released = true;
    return copy;
}

void hx_write_batch_leave_segment(hx_store *store, hx_write_batch *batch)
{
    if (batch->segment) {
        batch->segment->completed = true;
        batch->segment->syncs = store->disk->syncs;
        hx_catalog_segment(store, batch->segment);
        hx_segment_unpin(store, batch->segment);
    }
    batch->segment = NULL;
}

/* As in compaction, a power cut must find one copy at every step: the old segments are given up only once the new
 * record is durable. After a failure, the next flush is one atomic rewrite. */
static void replace_copies(hx_store *store, hx_write_batch *batch)
{
    hx_segment *olds[HX_MAX_SEGMENT_SLOTS], *segment = batch->segment;
    size_t count = 0;
    for (uint32_t slot = 0; slot < batch->count; slot++)
        if (batch->sources[slot]->block && (olds[count] = batch->sources[slot]->block->segment))
            olds[count++]->pins++;
    segment->pins++;
    release_blocks(store, batch, true);
    hx_write_batch_leave_segment(store, batch);
    (void)hx_catalog_flush(store, true);
    segment->syncs = store->disk->syncs - 1;
    hx_segment_unpin(store, segment);
    for (size_t i = 0; i < count; i++) {
        hx_catalog_segment(store, olds[i]);
        hx_segment_unpin(store, olds[i]);
    }
}

void hx_write_batch_finish(hx_store *store, hx_write_batch *batch, bool written)
{
    hx_list_remove(&batch->link);
    if (written && hx_write_batch_replaces(batch))
        replace_copies(store, batch);
    release_blocks(store, batch, written);
    hx_write_batch_leave_segment(store, batch);
    free(batch);
}

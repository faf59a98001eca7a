/* Bytes land in a private copy, which is keyed only when it is whole. */
#include "kvstore/transfer/put.h"

#include "base/copy.h"
#include "kvstore/index/allocator.h"
#include "kvstore/index/block.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/hit_rate.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/partial.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/index/victim_scan.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/probe.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/lease.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/load_start.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/remote.h"
#include "kvstore/transfer/room.h"
#include "kvstore/transfer/writer.h"

#include <stdlib.h>

/* A put that has waited for room keeps its place for this much, which is about what a get takes at once. */
#define TURN_BYTES (4 * HX_MIB)

struct hx_put {
    const hx_chain *chain;
    hx_remote_put *remote; /* if the blocks go to a pool, which then does all */
    hx_object_put *object; /* likewise, for a context that is pinned to the bucket */
    hx_put_options options;
    hx_slice slice;           /* the whole block, unless the options name less */
    size_t row_bytes;         /* of the slice in one layer */
    size_t depth;             /* of the block being received, */
    size_t received;          /* the bytes of it so far, */
    hx_block_copy *target;    /* and where they go: NULL to discard them */
    hx_block_copy **reserved; /* by depth less the first's; those from `depth` on are in use */
    size_t reserved_count;
    bool cut_short;    /* the rest of the context cannot be kept */
    bool keeps_blocks; /* on disk, until it ends */
    size_t new_blocks;
    uint64_t ticket, turn_bytes; /* its place among those who wait for room, and what it has taken from there */
    hx_pins pins;                /* of a named context, until that takes them */
    uint64_t disk_errors;        /* the store's count at the start */
};

static hx_access access_of(const hx_put *put)
{
    return put->options.slice || put->options.first_block ? HX_ACCESS_WRITE_PART : HX_ACCESS_WRITE;
}

/* Back-pressure: unlike the engine, a put waits for the disk. */
static hx_status persist(const hx_put *put, size_t depth)
{
    HX_TRY(hx_writer_add_waiting(put->chain, depth, put->options.durable, put->options.deadline_ns));
    if (put->options.durable)
        hx_writer_await(put->chain, depth);
    return HX_OK;
}

/* Lets go of what start_here took. */
static void end_here(hx_put *put)
{
    hx_pins_release(put->chain->index, &put->pins);
    if (put->keeps_blocks)
        hx_tracker_end_durable_put(put->chain);
    hx_writer_count_durable_put(transfers_of(put->chain), -put->options.durable);
    hx_writer_end_chain(put->chain);
}

/* Pins in DRAM may have to wait for the tenant's leases and writes. */
static hx_status reserve_name(hx_put *put)
{
    const hx_naming_hooks *naming = &transfers_of(put->chain)->naming;
    hx_room_wait wait = hx_room_wait_for_block(put->chain, HX_DRAM, put->options.deadline_ns, HX_SHORT_WAIT_FOR_LEASES);
    hx_status status;
    while ((status = naming->reserve(naming->context, put->chain, put->options.context, &put->pins)) == HX_BUSY &&
           hx_await_room(&wait))
        continue;
    hx_room_wait_end(&wait);
    return status;
}

static hx_status start_here(hx_put *put)
{
    const hx_chain *chain = put->chain;
    hx_transfers *transfers = transfers_of(chain);
    hx_lock_acquire(transfers->lock);
    hx_status status = put->options.durable && transfers->disk
                           ? hx_probe_await_writable(transfers->disk, put->options.deadline_ns)
                           : HX_OK;
    if (status == HX_OK && put->options.context)
        status = reserve_name(put);
    if (status == HX_OK)
        hx_tracker_join(chain, access_of(put));
    put->keeps_blocks = put->options.durable && hx_tracker_begin_durable_put(put->chain);
    hx_writer_count_durable_put(transfers, put->options.durable);
    /* The blocks before its first may be cache writes that are queued, or were left off the disk. */
    for (size_t depth = hx_chain_first_needed(chain);
         status == HX_OK && put->options.durable && depth < put->depth && hx_chain_block(chain, depth);
         depth++, hx_lock_yield(transfers->lock))
        status = persist(put, depth);
    if (status != HX_OK)
        end_here(put);
    hx_lock_release(transfers->lock);
    return status;
}

static hx_status start_remote(hx_put *put)
{
    const hx_transfers *transfers = transfers_of(put->chain);
    if (put->options.context)
        HX_TRY(transfers->naming.check(put->chain, put->options.context));
    return transfers->remote->put_start(transfers->cluster, put->chain, &put->options, &put->remote);
}

bool hx_put_goes_to_bucket(const hx_put_options *options)
{
    return options->context && options->context->pin == HX_OBJECT;
}

static hx_status start_in_bucket(hx_put *put)
{
    const hx_transfers *transfers = transfers_of(put->chain);
    if (!transfers->object)
        return HX_FAIL(HX_INVALID, "the object tier is off; start the server with --object-url");
    HX_TRY(transfers->naming.check(put->chain, put->options.context));
    return transfers->object->put_start(transfers->object->tier, put->chain, &put->options, &put->object);
}

static hx_status start_anywhere(hx_put *put)
{
    const hx_object_hooks *object = transfers_of(put->chain)->object;
    if (hx_put_goes_to_bucket(&put->options))
        return start_in_bucket(put);
    if (put->chain->uses_bucket)
        object->before_put(object->tier, put->chain, &put->options);
    return put->chain->uses_remote ? start_remote(put) : start_here(put);
}

bool hx_put_is_local(const hx_put *put)
{
    return !put->remote && !put->object;
}

hx_status hx_put_start(const hx_chain *chain, const hx_put_options *options, hx_put **put_out)
{
    hx_transfers *transfers = transfers_of(chain);
    const hx_namespace_spec *spec = &chain->space->spec;
    hx_slice slice = options->slice ? *options->slice : (hx_slice){{0, spec->layers}, {0, spec->kv_heads}};
    HX_TRY(hx_slice_check(spec, &slice));
    if (options->durable && !transfers->disk && !chain->uses_remote && !hx_put_goes_to_bucket(options))
        return HX_FAIL(HX_INVALID, "a durable put needs a disk tier; start the server with --disk");
    if ((options->durable || options->context) && options->slice)
        return HX_FAIL(HX_INVALID, "a slice cannot be put durably, as its block is not whole yet");
    hx_put *put = malloc(sizeof *put);
    if (!put)
        return HX_OUT_OF_MEMORY();
    *put = (hx_put){
        .chain = chain, .options = *options, .slice = slice, .row_bytes = slice.heads.count * hx_spec_head_bytes(spec)};
    put->options.slice = options->slice ? &put->slice : NULL;
    put->options.durable = options->durable || options->context;
    put->depth = HX_MIN(options->first_block, hx_chain_blocks(chain));
    put->disk_errors = transfers->disk_counters->errors;
    hx_status status = start_anywhere(put);
    if (status != HX_OK) {
        free(put);
        return status;
    }
    *put_out = put;
    return HX_OK;
}

/* A block whose parent has been evicted would be of no use, and would not protect its context's start. Slices of
 * successive blocks may complete in any order. */
static bool lost_parent(const hx_put *put)
{
    const hx_namespace_spec *spec = &put->chain->space->spec;
    size_t first = !hx_spec_has_fixed_depths(spec) ? put->options.first_block : 0;
    return !put->options.slice && !hx_spec_is_sparse(spec) && put->depth > first &&
           !hx_chain_block(put->chain, put->depth - 1);
}

static hx_slice_write slice_write_of(const hx_put *put, size_t depth)
{
    const hx_put_options *options = &put->options;
    return (hx_slice_write){put->chain, depth, &put->slice, options->write_id, options->join_ms, options->deadline_ns};
}

static hx_status try_begin_block(hx_put *put, hx_room_wait *wait, bool is_last_try)
{
    const hx_chain *chain = put->chain;
    HX_TRY(hx_verify_block(chain, put->depth, put->options.deadline_ns));
    if (!chain->space->names)
        return HX_FAIL(HX_NOT_FOUND, "the namespace was deleted during the put");
    const hx_block *block = hx_chain_block(chain, put->depth);
    if (block && !hx_block_wants_bytes(chain->index, block)) {
        hx_tracker_touch(chain, put->depth);
        return persist(put, put->depth);
    }
    hx_alloc_request alloc = {chain, put->depth, HX_DRAM, .may_evict_ancestors = true, .is_last_try = is_last_try};
    hx_slice_write write = slice_write_of(put, put->depth);
    if (!put->options.slice || !hx_partial_exists(&write))
        HX_TRY(hx_room_check_turn(wait));
    if (put->options.slice)
        return hx_block_copy_alloc_slice(&alloc, &write, &put->target);
    if (lost_parent(put) || hx_victim_is_worth_more(chain, put->depth, hx_tracker_use(chain, put->depth)))
        return HX_NO_SPACE;
    return hx_block_copy_alloc(&alloc, &put->target);
}

static hx_status begin_block(hx_put *put)
{
    hx_room_wait wait = hx_room_wait_for_block(put->chain, HX_DRAM, put->options.deadline_ns, HX_SHORT_WAIT_FOR_LEASES);
    wait.ticket = put->ticket;
    hx_status status = put->cut_short ? HX_OK : try_begin_block(put, &wait, false);
    while (status == HX_BUSY && hx_await_room(&wait))
        status = try_begin_block(put, &wait, false);
    if (status == HX_BUSY)
        status = try_begin_block(put, &wait, true);
    hx_room_wait_end(&wait);
    put->turn_bytes = put->ticket ? put->turn_bytes + wait.bytes : wait.bytes;
    put->ticket = put->turn_bytes < TURN_BYTES ? wait.ticket : 0;
    return status;
}

/* With the DRAM tier off, the fastest tier is the devices'. */
static void promote(const hx_put *put)
{
    hx_transfers *transfers = transfers_of(put->chain);
    if (transfers->options->dram_bytes || !transfers->options->device_bytes)
        return;
    hx_load *load = NULL;
    hx_room_wait wait = hx_room_wait_for_block(put->chain, HX_DEVICE, put->options.deadline_ns, HX_NO_WAIT_FOR_LEASES);
    hx_alloc_request alloc = {put->chain, put->depth, .tier = HX_DEVICE};
    while (put->target->block && !hx_block_in(put->target->block, HX_DEVICE) &&
           hx_load_add(&load, &alloc, HX_DRAM) == HX_BUSY && hx_await_room(&wait))
        continue;
    hx_room_wait_end(&wait);
    hx_load_start(load);
}

static hx_status end_block(hx_put *put)
{
    hx_transfers *transfers = transfers_of(put->chain);
    if (!put->target)
        return HX_OK;
    hx_slice_write write = slice_write_of(put, put->depth);
    bool whole = !put->options.slice || hx_partial_fill(&write, put->target);
    hx_status status = HX_OK;
    if (whole)
        status = lost_parent(put) ? HX_NO_SPACE : hx_block_copy_publish(put->target, put->chain, put->depth);
    if (whole && status == HX_OK) {
        put->new_blocks++;
        hx_tracker_touch(put->chain, put->depth);
        promote(put);
    }
    if (whole && (status == HX_OK || status == HX_EXISTS))
        status = persist(put, put->depth);
    hx_block_copy_unpin(transfers->index, put->target);
    put->target = NULL;
    return status;
}

/* A context larger than the budgets keeps its start. */
static hx_status note_cut(hx_put *put, hx_status status)
{
    put->cut_short = put->cut_short || status == HX_NO_SPACE;
    return status == HX_NO_SPACE ? HX_OK : status;
}

/* Ends a block that is whole, and begins the next if its bytes are at hand, in one hold of the lock. */
static hx_status change_block(hx_put *put, bool has_more)
{
    hx_transfers *transfers = transfers_of(put->chain);
    hx_lock_acquire(transfers->lock);
    hx_status status = put->received ? note_cut(put, end_block(put)) : HX_OK;
    if (status == HX_OK && put->received) {
        put->received = 0;
        put->depth++;
    }
    if (status == HX_OK && has_more)
        status =
            put->depth < hx_chain_blocks(put->chain)
                ? note_cut(put, begin_block(put))
                : HX_FAIL(HX_INVALID, "the data is longer than the %zu whole blocks that the tokens make", put->depth);
    hx_lock_release(transfers->lock);
    return status;
}

static hx_status fill_target(const hx_put *put, size_t offset, size_t size, hx_put_filler *fill, void *context)
{
    if (!put->target)
        return fill(context, NULL, size);
    hx_scatter place = hx_scatter_part(hx_block_copy_bytes(put->target), offset, size);
    for (struct iovec range; hx_scatter_next(&place, &range);)
        HX_TRY(fill(context, range.iov_base, range.iov_len));
    return HX_OK;
}

hx_status hx_put_fill(hx_put *put, size_t size, hx_put_filler *fill, void *context)
{
    const hx_chain *chain = put->chain;
    size_t block_bytes = put->row_bytes * put->slice.layers.count;
    size_t row_bytes = put->options.slice ? put->row_bytes : block_bytes; /* a whole block's rows are adjacent */
    assert(!put->remote);
    if (put->object)
        return transfers_of(chain)->object->put_fill(put->object, size, fill, context);
    if (size > 0 && put->received == 0)
        HX_TRY(change_block(put, true));
    while (size > 0) {
        size_t row = put->received / row_bytes, column = put->received % row_bytes;
        size_t count = HX_MIN(size, row_bytes - column);
        HX_TRY(fill_target(put, hx_slice_row_offset(&chain->space->spec, &put->slice, row) + column, count, fill,
                           context));
        size -= count;
        put->received += count;
        if (put->received == block_bytes)
            HX_TRY(change_block(put, size > 0));
    }
    return HX_OK;
}

static hx_status copy_next(void *context, void *to, size_t size)
{
    const char **next = context;
    if (to)
        hx_copy_streaming(to, *next, size);
    *next += size;
    return HX_OK;
}

hx_status hx_put_append(hx_put *put, const void *bytes, size_t size)
{
    const char *next = bytes;
    return put->remote ? transfers_of(put->chain)->remote->put_append(put->remote, bytes, size)
                       : hx_put_fill(put, size, copy_next, (void *)&next);
}

static hx_block_copy **reserved_at(const hx_put *put, size_t nth)
{
    return &put->reserved[put->depth - put->options.first_block + nth];
}

/* Only the plain case: a new block, and room for it at once. Eviction spares what it would for the put's next block. */
static hx_status reserve_ahead(const hx_put *put, hx_block_copy **copy_out)
{
    const hx_chain *chain = put->chain;
    size_t depth = put->depth + put->reserved_count;
    if (put->cut_short || !chain->space->names || hx_chain_block(chain, depth))
        return HX_BUSY;
    hx_alloc_request alloc = {chain, put->depth, HX_DRAM, .may_evict_ancestors = true};
    hx_slice_write write = slice_write_of(put, depth);
    hx_room_wait wait = hx_room_wait_for_block(chain, HX_DRAM, 0, HX_NO_WAIT_FOR_LEASES);
    hx_status status = hx_room_check_turn(&wait);
    if (status != HX_OK && put->options.slice && hx_partial_exists(&write)) /* so it takes no room */
        status = HX_OK;
    if (status == HX_OK && put->options.slice)
        status = hx_block_copy_alloc_slice(&alloc, &write, copy_out);
    else if (status == HX_OK)
        status = hx_victim_is_worth_more(chain, put->depth, hx_tracker_use(chain, depth))
                     ? HX_BUSY
                     : hx_block_copy_alloc(&alloc, copy_out);
    hx_room_wait_end(&wait);
    return status == HX_OK ? HX_OK : HX_BUSY;
}

hx_status hx_put_reserve(hx_put *put, hx_scatter *rows_out)
{
    const hx_namespace_spec *spec = &put->chain->space->spec;
    size_t blocks = hx_chain_blocks(put->chain);
    assert(hx_put_is_local(put) && !put->received && put->depth + put->reserved_count < blocks);
    if (!put->reserved && !(put->reserved = malloc((blocks - put->depth) * sizeof(hx_block_copy *))))
        return HX_OUT_OF_MEMORY();
    hx_lock *lock = transfers_of(put->chain)->lock;
    hx_lock_acquire(lock);
    hx_status status = put->reserved_count ? reserve_ahead(put, &put->target) : note_cut(put, begin_block(put));
    hx_lock_release(lock);
    HX_TRY(status);
    if (!put->target) {
        put->depth++;
        *rows_out = (hx_scatter){0};
        return HX_OK;
    }
    size_t first = hx_slice_row_offset(spec, &put->slice, 0);
    size_t end = hx_slice_row_offset(spec, &put->slice, put->slice.layers.count - 1) + put->row_bytes;
    *rows_out = hx_scatter_part(hx_block_copy_bytes(put->target), first, end - first);
    *reserved_at(put, put->reserved_count++) = put->target;
    put->target = NULL;
    return HX_OK;
}

hx_status hx_put_commit(hx_put *put, size_t count)
{
    assert(count <= put->reserved_count);
    hx_lock *lock = transfers_of(put->chain)->lock;
    hx_status status = HX_OK;
    hx_lock_acquire(lock);
    for (; status == HX_OK && count; count--, hx_lock_yield(lock)) {
        put->target = *reserved_at(put, 0);
        status = note_cut(put, end_block(put));
        put->reserved_count--;
        put->depth++;
    }
    hx_lock_release(lock);
    return status;
}

void hx_put_leak_reserved(hx_put *put)
{
    hx_lock *lock = transfers_of(put->chain)->lock;
    hx_lock_acquire(lock);
    for (size_t i = 0; i < put->reserved_count; i++)
        (*reserved_at(put, i))->leaked = true;
    hx_lock_release(lock);
}

/* A block that was on disk when the put passed it, or on its way there, may have made room for another write since. */
static hx_status persist_again(const hx_put *put)
{
    hx_transfers *transfers = transfers_of(put->chain);
    bool lost = false;
    for (size_t depth = hx_chain_first_needed(put->chain); depth < put->depth;
         depth++, hx_lock_yield(transfers->lock)) {
        HX_TRY(hx_verify_block(put->chain, depth, put->options.deadline_ns));
        hx_block *block = hx_chain_block(put->chain, depth);
        if (!block)
            break;
        lost = lost || !hx_block_is_durable(transfers, block);
        hx_tracker_touch(put->chain, depth);
        HX_TRY(persist(put, depth));
    }
    return lost ? hx_writer_sync(transfers, true, put->options.deadline_ns) : HX_OK;
}

static hx_status settle(const hx_put *put, size_t *stored_out)
{
    const hx_chain *chain = put->chain;
    hx_transfers *transfers = transfers_of(chain);
    size_t blocks = hx_chain_blocks(chain), first = hx_chain_first_needed(chain), on_disk = first, in_memory = first;
    if (put->depth < blocks)
        return HX_FAIL(HX_INVALID, "the data ends in block %zu, but the tokens make %zu whole blocks", put->depth + 1,
                       blocks);
    /* Of a context larger than DRAM, what is stored is known only once the disk has taken it. */
    bool overflows = (blocks - first) * hx_spec_block_bytes(&chain->space->spec) >
                     HX_MIN(transfers->options->dram_bytes, chain->space->tenant->in[HX_DRAM].holdable_bytes);
    if (put->options.durable) {
        HX_TRY(hx_writer_sync(transfers, true, put->options.deadline_ns));
        HX_TRY(persist_again(put));
    } else if (overflows) {
        HX_TRY(hx_writer_drain(transfers, put->options.deadline_ns));
    }
    size_t stored = first;
    for (const hx_block *block; stored < blocks && (block = hx_chain_block(chain, stored));
         stored++, hx_lock_yield(transfers->lock)) {
        on_disk += on_disk == stored &&
                   (put->options.durable ? hx_block_is_durable(transfers, block) : !!hx_block_segment(block));
        in_memory += in_memory == stored && (hx_block_in(block, HX_DEVICE) || hx_block_in(block, HX_DRAM));
    }
    hx_tracker_join(chain, access_of(put)); /* only now, as its blocks are unprotected while they are renewed */
    if (put->options.durable && on_disk < blocks) {
        HX_TRY(hx_disk_check_writable(transfers->disk));
        if (put->disk_errors != transfers->disk_counters->errors)
            return hx_disk_last_error(transfers->disk);
        if (stored < HX_MIN(put->options.first_block, blocks))
            return HX_FAIL(HX_NOT_FOUND, "only %zu of the %zu blocks are cached; put the rest", stored - first,
                           blocks - first);
        return HX_FAIL(HX_NO_SPACE,
                       "only %zu of %zu blocks could be kept on disk; raise --disk, or try again if one was deleted or "
                       "damaged meanwhile",
                       on_disk - first, blocks - first);
    }
    /* Reading such a context's start from disk would evict an end that only DRAM holds. */
    *stored_out = overflows ? HX_MAX(on_disk, in_memory) : stored;
    return HX_OK;
}

static hx_status finish_here(hx_put *put, hx_put_result *result_out)
{
    hx_transfers *transfers = transfers_of(put->chain);
    size_t stored = 0;
    hx_lock_acquire(transfers->lock);
    hx_status status = settle(put, &stored);
    if (status == HX_OK && put->options.context)
        status = transfers->naming.commit(transfers->naming.context, put->chain, put->options.context, &put->pins,
                                          put->options.deadline_ns);
    hx_lock_release(transfers->lock);
    if (status == HX_OK)
        *result_out = (hx_put_result){stored, put->new_blocks};
    return status;
}

static void abandon_block(const hx_put *put, size_t depth, hx_block_copy *copy)
{
    hx_slice_write write = slice_write_of(put, depth);
    hx_partial_abandon(&write, copy);
    hx_block_copy_unpin(put->chain->index, copy);
}

static void free_put(hx_put *put)
{
    hx_transfers *transfers = transfers_of(put->chain);
    if (!hx_put_is_local(put)) {
        if (put->remote)
            transfers->remote->put_free(put->remote);
        else
            transfers->object->put_free(put->object);
        free(put);
        return;
    }
    hx_lock_acquire(transfers->lock);
    if (put->target)
        abandon_block(put, put->depth, put->target);
    for (size_t i = 0; i < put->reserved_count; i++, hx_lock_yield(transfers->lock))
        abandon_block(put, put->depth + i, *reserved_at(put, i));
    end_here(put);
    hx_lock_release(transfers->lock);
    free(put->reserved);
    free(put);
}

static hx_status finish_above_bucket(hx_put *put, hx_put_result *result_out)
{
    return put->remote ? transfers_of(put->chain)->remote->put_finish(put->remote, result_out)
                       : finish_here(put, result_out);
}

static hx_status finish_anywhere(hx_put *put, hx_put_result *result_out)
{
    const hx_chain *chain = put->chain;
    const hx_object_hooks *object = transfers_of(chain)->object;
    if (put->object)
        return object->put_finish(put->object, result_out);
    if (!chain->uses_bucket)
        return finish_above_bucket(put, result_out);
    HX_TRY(put->options.context && chain == chain->first_group
               ? object->name_above(object->tier, chain, &put->options, finish_above_bucket, put, result_out)
               : finish_above_bucket(put, result_out));
    /* What a put says is stored starts at the first block, which may be in the bucket alone. */
    object->after_put(object->tier, chain,
                      put->cut_short && !put->options.first_block ? result_out->stored_blocks : hx_chain_blocks(chain));
    return HX_OK;
}

hx_status hx_put_finish(hx_put *put, hx_put_result *result_out)
{
    hx_status status = finish_anywhere(put, result_out);
    size_t blocks = hx_chain_blocks(put->chain);
    if (status == HX_OK) /* other ranks may have yet to ask about the blocks that lack their slices */
        hx_note_put(put->chain, HX_MIN(put->options.first_block, blocks),
                    put->options.slice ? result_out->stored_blocks : blocks);
    free_put(put);
    return status;
}

void hx_put_abort(hx_put *put)
{
    if (put)
        free_put(put);
}

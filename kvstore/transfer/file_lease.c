#include "kvstore/transfer/file_lease.h"

#include "kvstore/index/hit_rate.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/watchdog.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/room.h"
#include "tiers/file/drive_arena.h"

#include <stdlib.h>

#define MAX_HEADER_BYTES (64 * HX_MIB) /* of one lease, beside the budgets */

typedef struct pinned_segment {
    hx_file_lease *lease;
    hx_segment *segment;
    hx_segment_layout layout;
    size_t first_index;
    hx_segment_header *header; /* NULL unless it is intact, or still being read */
} pinned_segment;

struct hx_file_lease {
    const hx_chain *chain;
    hx_transfers *transfers;
    size_t count, segment_count;
    pinned_segment *segments;
    char *headers;
    /* Under the store's lock. The last read frees a lease that has been released. */
    size_t open_reads;
    bool released;
    hx_wait_queue reads_ended;
    struct {
        uint32_t segment, slot;
    } blocks[];
};

static const char *path_of(const hx_file_lease *lease, const pinned_segment *in)
{
    return hx_arena_path(hx_segment_arena(lease->transfers->disk, in->segment));
}

static void destroy(hx_file_lease *lease)
{
    for (size_t i = 0; i < lease->segment_count; i++, hx_lock_yield(lease->transfers->lock))
        hx_segment_unpin(lease->transfers->disk, lease->segments[i].segment);
    free(lease->segments);
    free(lease->headers);
    free(lease);
}

/* Returns the bytes of their headers. */
static size_t pin_segments(hx_file_lease *lease, hx_range blocks)
{
    size_t header_bytes = 0;
    for (; lease->count < blocks.count && header_bytes < MAX_HEADER_BYTES; hx_lock_yield(lease->transfers->lock)) {
        const hx_block *block = hx_chain_block(lease->chain, blocks.first + lease->count);
        if (!block || block->in_memory || hx_block_is_offline(lease->chain->index, block) ||
            hx_block_is_unreadable(lease->transfers, block))
            break;
        hx_segment *segment = hx_block_segment(block);
        if (!lease->count || lease->segments[lease->segment_count - 1].segment != segment) {
            hx_segment_layout layout = hx_segment_layout_of(&segment->space->spec, segment->slots);
            lease->segments[lease->segment_count++] = (pinned_segment){lease, segment, layout, lease->count, NULL};
            segment->pins++;
            header_bytes += layout.data;
        }
        lease->blocks[lease->count].segment = (uint32_t)lease->segment_count - 1;
        lease->blocks[lease->count++].slot = block->slot;
    }
    return header_bytes;
}

/* The store closes only once no load is running, and these reads count as one. */
static void end_read(hx_file_lease *lease)
{
    hx_transfers *transfers = lease->transfers;
    if (--lease->open_reads)
        return;
    hx_wait_queue_wake_all(&lease->reads_ended);
    if (lease->released)
        destroy(lease);
    if (!--transfers->counters->running_loads)
        hx_wait_queue_wake_all(&transfers->loads_ended);
    hx_room_note_transfer_end(transfers);
}

static void header_arrived(void *context, hx_status status)
{
    pinned_segment *in = context;
    hx_lock *lock = in->lease->transfers->lock;
    if (status != HX_OK || hx_checksum(in->header, in->layout.header_end) != in->segment->header_checksum)
        in->header = NULL;
    hx_lock_acquire(lock);
    end_read(in->lease);
    hx_lock_release(lock);
}

/* False if they did not all come before the deadline. */
static bool read_headers(hx_file_lease *lease, size_t count, int64_t deadline_ns)
{
    hx_transfers *transfers = lease->transfers;
    hx_lock_acquire(transfers->lock);
    transfers->counters->running_loads++;
    lease->open_reads = count;
    hx_watchdog_wake(transfers->disk);
    hx_lock_release(transfers->lock);
    char *next = lease->headers;
    for (pinned_segment *in = lease->segments; in < lease->segments + count; next += in++->layout.data) {
        hx_arena *drive = hx_segment_arena(transfers->disk, in->segment);
        in->header = (hx_segment_header *)next;
        transfers->disk_counters->read_bytes += in->layout.data;
        drive->submit(drive, HX_READ, &(hx_piece){next, in->segment->offset, in->layout.data}, 1, header_arrived, in);
    }
    hx_lock_acquire(transfers->lock);
    while (lease->open_reads && hx_wait_queue_wait(&lease->reads_ended, transfers->lock, deadline_ns))
        continue;
    bool arrived = !lease->open_reads;
    hx_lock_release(transfers->lock);
    return arrived;
}

/* How many leading segments can be used. */
static size_t prepare(hx_file_lease *lease, const hx_file_request *request, size_t header_bytes)
{
    size_t readable = 0, intact = 0;
    while (readable < lease->segment_count &&
           request->can_read(request->context, path_of(lease, &lease->segments[readable])))
        readable++;
    lease->headers = readable ? aligned_alloc(HX_DISK_ALIGNMENT, header_bytes) : NULL;
    if (lease->headers && read_headers(lease, readable, request->deadline_ns))
        while (intact < readable && lease->segments[intact].header)
            intact++;
    return intact;
}

hx_file_lease *hx_file_lease_start(const hx_file_request *request)
{
    const hx_chain *chain = request->chain;
    hx_transfers *transfers = transfers_of(chain);
    hx_range blocks = request->blocks;
    if (!transfers->disk || chain->remote_only || !blocks.count ||
        hx_spec_layer_bytes(&chain->space->spec) % HX_DISK_ALIGNMENT)
        return NULL;
    hx_file_lease *lease = malloc(sizeof *lease + blocks.count * sizeof *lease->blocks);
    if (!lease)
        return NULL;
    *lease = (hx_file_lease){chain, transfers, .segments = malloc(blocks.count * sizeof *lease->segments)};
    hx_lock_acquire(transfers->lock);
    hx_tracker_join(chain, blocks.first ? HX_ACCESS_READ_PART : HX_ACCESS_READ);
    size_t header_bytes = lease->segments ? pin_segments(lease, blocks) : 0;
    hx_lock_release(transfers->lock);
    size_t usable = prepare(lease, request, header_bytes);
    if (usable < lease->segment_count)
        lease->count = lease->segments[usable].first_index;
    if (lease->count)
        return lease;
    hx_file_lease_release(lease);
    return NULL;
}

size_t hx_file_lease_blocks(const hx_file_lease *lease)
{
    return lease ? lease->count : 0;
}

hx_row_place hx_file_lease_place(const hx_file_lease *lease, size_t index, uint32_t layer)
{
    const pinned_segment *in = &lease->segments[lease->blocks[index].segment];
    return (hx_row_place){path_of(lease, in),
                          in->segment->offset + in->layout.data + layer * in->layout.stripe_bytes +
                              lease->blocks[index].slot * hx_spec_layer_bytes(&in->segment->space->spec),
                          in->layout.stripe_bytes};
}

uint64_t hx_file_lease_checksum(const hx_file_lease *lease, size_t index, uint32_t layer, uint64_t *seed_out)
{
    const pinned_segment *in = &lease->segments[lease->blocks[index].segment];
    const uint64_t *checksums = (const uint64_t *)((const char *)in->header + in->layout.checksums);
    size_t slot = lease->blocks[index].slot;
    *seed_out = hx_layer_seed(&in->header->keys[slot], layer);
    return checksums[slot * in->segment->space->spec.layers + layer];
}

void hx_file_lease_count(const hx_file_lease *lease, hx_range layers)
{
    hx_transfers *transfers = lease->transfers;
    transfers->disk_counters->read_bytes +=
        lease->count * layers.count * hx_spec_layer_bytes(&lease->chain->space->spec);
    hx_lock_acquire(transfers->lock);
    hx_count_read(lease->chain, layers, &(hx_match){.blocks = lease->count, .blocks_at[HX_DISK] = lease->count});
    hx_lock_release(transfers->lock);
}

void hx_file_lease_release(hx_file_lease *lease)
{
    if (!lease)
        return;
    hx_lock *lock = lease->transfers->lock;
    hx_lock_acquire(lock);
    lease->released = true;
    if (!lease->open_reads)
        destroy(lease);
    hx_lock_release(lock);
}

#include "kvstore/compaction.h"

#include "kvstore/disk.h"
#include "kvstore/drive_health.h"
#include "kvstore/format.h"
#include "kvstore/journal.h"
#include "kvstore/placement.h"
#include "kvstore/run.h"
#include "kvstore/run_index.h"
#include "tiers/completion.h"

#include <stdlib.h>

#define ROUND_BYTES (128 * HX_MIB)
enum { ROUND_COPIES = 320, MAX_DEAD_SHARE = 16, NEARLY_FULL_SHARE = 8 };

/* Consecutive live slots of a run, from `first` on, and the run that they go to. Both runs are pinned. */
typedef struct copy {
    hx_run *from, *to;
    uint32_t first;
    hx_status status;
    bool was_read;
} copy;

static uint64_t dead_limit(const hx_disk *disk)
{
    return disk->drive_count * disk->drive_bytes / MAX_DEAD_SHARE;
}

bool hx_compaction_is_due(const hx_store *store)
{
    const hx_disk *disk = store->disk;
    bool has_sparse = false;
    for (size_t i = 0; i + 1 < HX_RUN_LISTS; i++)
        has_sparse = has_sparse || !hx_list_empty(&disk->runs[i]);
    return has_sparse && disk->dead_bytes > dead_limit(disk) &&
           hx_disk_free_bytes(store) < disk->drive_count * disk->drive_bytes / NEARLY_FULL_SHARE;
}

/* Reads the header and the moving slots to where they would be if the whole run were read. */
static hx_status read_slots(hx_store *store, const copy *item, const hx_run_layout *layout, char *bytes)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    hx_piece *pieces = malloc((spec->layers + 1) * sizeof *pieces);
    if (!pieces)
        return HX_OUT_OF_MEMORY();
    size_t count = 0, done = layout->data, layer_bytes = hx_spec_layer_bytes(spec);
    pieces[count++] = (hx_piece){bytes, item->from->offset, done};
    for (uint32_t layer = 0; layer < spec->layers; layer++) {
        size_t at = layout->data + layer * layout->stripe_bytes + item->first * layer_bytes;
        size_t start = HX_MAX(hx_round_down(at, HX_DISK_ALIGNMENT), done);
        done = hx_round_up(at + item->to->slots * layer_bytes, HX_DISK_ALIGNMENT);
        if (done > start)
            pieces[count++] = (hx_piece){bytes + start, item->from->offset + start, done - start};
    }
    for (size_t i = 0; i < count; i++)
        store->counters.disk_read_bytes += pieces[i].bytes;
    hx_status status = hx_tier_transfer(hx_run_tier(store, item->from), HX_READ_FOR_WRITE, pieces, count);
    free(pieces);
    if (status == HX_OK && hx_checksum(bytes, layout->header_end) != item->from->header_checksum)
        return HX_FAIL(HX_CORRUPT, "a run's header fails its checksum");
    return status;
}

/* Every part moves towards the start, in order. The checksums move as they are, so damage stays visible. */
static void shrink(const copy *item, const hx_run_layout *from, const hx_run_layout *to, char *bytes)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    size_t first = item->first, slots = item->to->slots;
    hx_run_header *header = (hx_run_header *)bytes;
    header->id = item->to->id;
    header->parent = first ? header->keys[first - 1] : header->parent;
    header->first_depth += item->first;
    header->slots = item->to->slots;
    memmove(header->keys, header->keys + first, slots * sizeof(hx_key));
    memmove(bytes + to->checksums, bytes + from->checksums + first * spec->layers * sizeof(uint64_t),
            to->tokens - to->checksums);
    memmove(bytes + to->tokens, bytes + from->tokens + first * spec->block_tokens * sizeof(uint32_t),
            to->header_end - to->tokens);
    for (uint32_t layer = 0; layer < spec->layers; layer++)
        memmove(bytes + to->data + layer * to->stripe_bytes,
                bytes + from->data + layer * from->stripe_bytes + first * hx_spec_layer_bytes(spec), to->stripe_bytes);
    memset(bytes + to->header_end, 0, to->data - to->header_end);
    memset(bytes + to->data_end, 0, to->total_bytes - to->data_end);
}

/* Without the lock. HX_CORRUPT if the old run's header is damaged. */
static hx_status write_copy(hx_store *store, copy *item)
{
    const hx_namespace_spec *spec = &item->from->space->spec;
    hx_run_layout from = hx_run_layout_of(spec, item->from->slots), to = hx_run_layout_of(spec, item->to->slots);
    char *bytes = aligned_alloc(HX_DISK_ALIGNMENT, from.total_bytes);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    hx_status status = read_slots(store, item, &from, bytes);
    item->was_read = status == HX_OK;
    if (status == HX_OK) {
        shrink(item, &from, &to, bytes);
        item->to->header_checksum = hx_checksum(bytes, to.header_end);
        hx_run_index_put(store->disk->index, (const hx_run_header *)bytes, item->to->header_checksum);
        store->counters.disk_written_bytes += to.total_bytes;
        store->counters.disk_compacted_bytes += to.total_bytes;
        status = hx_tier_transfer(hx_run_tier(store, item->to), HX_WRITE,
                                  &(hx_piece){bytes, item->to->offset, to.total_bytes}, 1);
    }
    free(bytes);
    return status;
}

/* A run that cannot be read stays as it is, and is not chosen again. */
static void note_failure(hx_store *store, const copy *item)
{
    hx_drive_note_failure(store, (item->was_read ? item->to : item->from)->drive, item->status);
    for (uint32_t slot = item->first; !item->was_read && slot < item->first + item->to->slots; slot++)
        if (item->status == HX_IO && item->from->blocks[slot])
            hx_block_mark_unreadable(item->from->blocks[slot]);
}

static hx_status write_copies(hx_store *store, copy *copies, size_t count)
{
    HX_TRY(hx_journal_flush(store, false)); /* the evictions that made room */
    hx_status status = HX_OK;
    store->disk->copying = true;
    for (copy *item = copies; item < copies + count && status == HX_OK; item++) {
        hx_store_unlock(store);
        item->status = write_copy(store, item);
        hx_store_lock(store);
        note_failure(store, item);
        status = item->status == HX_CORRUPT ? HX_OK : item->status;
    }
    store->disk->copying = false;
    return status == HX_OK ? hx_journal_sync_runs(store) : status;
}

static void move_blocks(hx_store *store, const copy *item)
{
    item->to->in_doubt = item->from->in_doubt >> item->first;
    item->to->first_depth = item->from->first_depth + item->first;
    item->to->landed = true;
    item->to->unchecked = item->from->unchecked;
    item->to->syncs = item->from->syncs;
    for (uint32_t slot = 0; slot < item->to->slots; slot++) {
        hx_block *block = item->from->blocks[item->first + slot]; /* NULL if it has gone meanwhile */
        if (block && item->status == HX_OK) {
            hx_run_attach(store, item->to, slot, block);
        } else if (block) {
            store->counters.corrupt_blocks++;
            hx_run_detach(store, block);
        }
    }
}

/* The blocks may be durable, so a power cut must find one of their copies at every step: the new bytes are synced,
 * then the new records, and only then are the old runs given up. */
static hx_status carry_out(hx_store *store, copy *copies, size_t count)
{
    hx_status status = write_copies(store, copies, count);
    for (size_t i = 0; i < count; i++) {
        if (status == HX_OK)
            move_blocks(store, &copies[i]);
        hx_journal_run(store, copies[i].to);
    }
    HX_TRY(status);
    status = hx_journal_flush(store, true); /* after a failure, the next flush is one atomic rewrite */
    for (size_t i = 0; i < count; i++)
        hx_journal_run(store, copies[i].from);
    return status;
}

/* One copy for each stretch of live slots, as far as there is room. */
static size_t plan(hx_store *store, hx_run *const *runs, size_t run_count, copy *copies)
{
    size_t count = 0;
    for (hx_run *const *run = runs; run < runs + run_count; run++) {
        for (uint32_t first = 0, slots; first < (*run)->slots; first += HX_MAX(slots, 1)) {
            for (slots = 0; first + slots < (*run)->slots && (*run)->blocks[first + slots];)
                slots++;
            if (!slots)
                continue;
            hx_run *to;
            if (count == ROUND_COPIES ||
                hx_place_run(store, &(hx_placing){.space = (*run)->space, .slots = slots}, &to) != HX_OK)
                return count;
            copies[count++] = (copy){.from = *run, .to = to, .first = first};
            slots = to->slots;
        }
    }
    return count;
}

hx_status hx_move_runs(hx_store *store, hx_run *const *runs, size_t run_count)
{
    copy copies[ROUND_COPIES];
    size_t count = plan(store, runs, run_count, copies);
    hx_status status = count ? carry_out(store, copies, count) : HX_BUSY;
    for (size_t i = 0; i < count; i++)
        hx_run_unpin(store, copies[i].to);
    return status;
}

hx_status hx_empty_run(hx_store *store, hx_run *run)
{
    while (run->live)
        HX_TRY(hx_move_runs(store, &run, 1));
    return HX_OK;
}

/* Pins sparse runs that hold half of the dead space that is allowed, so that one sync pays for many. */
static size_t choose(hx_disk *disk, hx_run **runs_out)
{
    size_t count = 0;
    uint64_t live_bytes = 0, dead_bytes = 0;
    for (size_t i = 0; i + 1 < HX_RUN_LISTS; i++) {
        HX_LIST_EACH (link, &disk->runs[i]) {
            hx_run *run = HX_CONTAINER(link, hx_run, link);
            if (count == ROUND_COPIES || live_bytes >= ROUND_BYTES || dead_bytes >= dead_limit(disk) / 2)
                return count;
            if (run->pins || run->unreadable & run->live || hx_is_ailing(&disk->drives[run->drive].ailment))
                continue;
            uint32_t live = (uint32_t)__builtin_popcountll(run->live);
            live_bytes += live * hx_spec_block_bytes(&run->space->spec);
            dead_bytes += (run->slots - live) * hx_spec_block_bytes(&run->space->spec);
            run->pins++;
            runs_out[count++] = run;
        }
    }
    return count;
}

hx_status hx_compact(hx_store *store)
{
    hx_run *runs[ROUND_COPIES];
    size_t count = choose(store->disk, runs);
    hx_status status = hx_move_runs(store, runs, count);
    while (count)
        hx_run_unpin(store, runs[--count]);
    return status;
}

/* A band takes its blocks from up to three sources in turn: a lease that lasts for the whole load, a lease of blocks in
 * their files, and the read cursor's windows for the rest. */
#include "rpc/dataplane/paged_get.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/wait_queue.h"
#include "kvstore/transfer/file_lease.h"
#include "rpc/dataplane/get_cursor.h"
#include "rpc/transport/message.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A shorter copy costs the driver nearly as long as it takes the link. */
    SHORTEST_COPY_BYTES = 256 << 10,
    /* A report costs the client more than it gains from hearing of less. */
    SMALLEST_BAND_BYTES = 32 << 20,
    MAX_STEPS = 4 * HX_STAGING_SLOTS,
    MAX_WINDOWS = 1024,
    BATCHES_IN_SHARE = 4
};

/* A batch in flight, or the end of a band. They finish in order. */
typedef struct load_step {
    hx_row_job *job;
    uint64_t bytes;
    bool reads_files;
    size_t windows_end; /* those before this have no later use */
    hx_range band;
    size_t band_blocks;
} load_step;

typedef struct load {
    hx_paged_get get;
    hx_imported *pages;
    const hx_namespace_spec *spec;
    hx_lease *prefix; /* or NULL, as is the next */
    hx_file_lease *files;
    bool files_failed;
    hx_get_cursor rest; /* over all the bands that are left, so that it leases ahead into the next */
    bool has_rest;
    size_t intact; /* the leading blocks that are not known to be missing */
    uint32_t band_layers, done_layers;
    uint64_t moved_bytes;

    hx_range band;     /* among the part's layers */
    size_t next_block; /* of the part; the unsent batch has those just before it */
    uint32_t batch_blocks, most_batch_blocks;

    /* Two queues, with counts that only grow. */
    size_t first_step, end_step, first_window, end_window, sent_windows;
    uint64_t window_bytes, most_window_bytes; /* that they pin */
    load_step steps[MAX_STEPS];
    struct {
        hx_get_window *window;
        uint64_t bytes;
    } windows[MAX_WINDOWS];
    hx_scatter rows[HX_MAX_BATCH_BLOCKS];
} load;

static size_t prefix_blocks(const load *own)
{
    return own->prefix ? hx_lease_blocks(own->prefix) : 0;
}

/* The same layers, as the store counts them. */
static hx_range stored_layers(const load *own, hx_range band)
{
    return (hx_range){own->get.part->slice.layers.first + band.first, band.count};
}

/* The part's blocks from `first` on that may be there. */
static hx_range blocks_from(const load *own, size_t first)
{
    return (hx_range){own->get.part->blocks.first + (uint32_t)first, (uint32_t)(own->intact - first)};
}

static hx_status report(const load *own, uint32_t layers, size_t blocks)
{
    return own->get.report(own->get.context, &(hx_paged_progress){own->moved_bytes, layers, blocks});
}

/* ---- Steps in flight */

static void release_windows(load *own, size_t end)
{
    for (; own->first_window < end; own->first_window++) {
        own->window_bytes -= own->windows[own->first_window % MAX_WINDOWS].bytes;
        hx_refcount_drop(&own->windows[own->first_window % MAX_WINDOWS].window->refs);
    }
}

static hx_status finish_step(load *own)
{
    const load_step *oldest = &own->steps[own->first_step++ % MAX_STEPS];
    hx_status status = hx_imported_finish(own->pages, oldest->job, hx_call_step_deadline(own->get.call));
    release_windows(own, oldest->windows_end);
    own->files_failed = status != HX_OK && oldest->reads_files;
    HX_TRY(status);
    own->moved_bytes += oldest->bytes;
    if (!oldest->band.count)
        return report(own, 0, 0);
    own->done_layers += oldest->band.count;
    if (own->files)
        hx_file_lease_count(own->files, stored_layers(own, oldest->band));
    bool tells = own->get.by_layer && own->done_layers < own->get.part->slice.layers.count;
    return tells ? report(own, own->done_layers, oldest->band_blocks) : HX_OK;
}

static hx_status finish_done_steps(load *own)
{
    while (own->first_step < own->end_step) {
        const hx_row_job *job = own->steps[own->first_step % MAX_STEPS].job;
        if (job && !hx_row_job_is_done(job) && own->end_step - own->first_step < MAX_STEPS)
            break;
        HX_TRY(finish_step(own));
    }
    return HX_OK;
}

static hx_status finish_all_steps(load *own)
{
    while (own->first_step < own->end_step)
        HX_TRY(finish_step(own));
    return HX_OK;
}

static void end_rest(load *own)
{
    if (own->has_rest)
        hx_get_cursor_end(&own->rest);
    own->has_rest = false;
}

/* After a failure, whose text it keeps. */
static hx_status abandon_steps(load *own, hx_status status)
{
    hx_error cause;
    hx_error_save(&cause, status);
    for (; own->first_step < own->end_step; own->first_step++)
        (void)hx_imported_finish(own->pages, own->steps[own->first_step % MAX_STEPS].job, 0);
    release_windows(own, own->sent_windows = own->end_window);
    own->batch_blocks = 0;
    end_rest(own);
    return hx_error_restore(&cause);
}

/* It leaves room for the next. */
static hx_status add_step(load *own, load_step added)
{
    added.windows_end = own->sent_windows = own->end_window;
    own->steps[own->end_step++ % MAX_STEPS] = added;
    return finish_done_steps(own);
}

/* ---- Blocks in memory */

static uint64_t band_bytes(const load *own, size_t blocks)
{
    return blocks * own->band.count * own->get.part->row_bytes;
}

static hx_status send_batch(load *own)
{
    hx_row_batch batch = {true,
                          own->band,
                          own->get.region->blocks + own->next_block - own->batch_blocks,
                          own->batch_blocks,
                          own->rows,
                          hx_spec_layer_bytes(own->spec)};
    load_step added = {.bytes = band_bytes(own, batch.block_count)};
    HX_TRY(hx_region_check(own->get.region));
    if (batch.block_count)
        HX_TRY(hx_imported_start(own->pages, &batch, hx_call_step_deadline(own->get.call), &added.job));
    own->batch_blocks = 0;
    return batch.block_count || own->sent_windows < own->end_window ? add_step(own, added) : HX_OK;
}

static hx_status add_blocks(load *own, const hx_lease *lease, size_t count)
{
    const hx_kv_part *part = own->get.part;
    hx_range layers = stored_layers(own, own->band);
    size_t skipped = part->slice.heads.first * hx_spec_head_bytes(own->spec);
    size_t span = (layers.count - 1) * hx_spec_layer_bytes(own->spec) + part->row_bytes;
    for (size_t index = 0; index < count; index++) {
        own->rows[own->batch_blocks++] = hx_scatter_part(hx_lease_layers(lease, index, layers), skipped, span);
        own->next_block++;
        if (own->batch_blocks == own->most_batch_blocks)
            HX_TRY(send_batch(own));
    }
    return HX_OK;
}

/* Before a wait for the store: keeps the GPU busy, and tells the client of the bands that it can use meanwhile. */
static hx_status prepare_to_wait(load *own)
{
    HX_TRY(send_batch(own));
    while (own->get.by_layer && own->done_layers < own->band.first)
        HX_TRY(finish_step(own));
    return HX_OK;
}

/* One layer of a long context may take the drives seconds, so the client hears of it as long as they get further. */
static hx_status await_prefix(load *own, uint32_t layer, size_t *readable_out)
{
    int64_t deadline_ns = hx_call_step_deadline(own->get.call);
    for (uint64_t progress = hx_lease_progress(own->prefix);;) {
        int64_t soon_ns = hx_deadline_in_ms(HX_PROGRESS_MS);
        hx_status status = hx_lease_wait_layer(own->prefix, layer, HX_MIN(deadline_ns, soon_ns), readable_out);
        if (status != HX_TIMEOUT || hx_wait_is_over(deadline_ns))
            return status;
        uint64_t earlier = progress;
        if ((progress = hx_lease_progress(own->prefix)) != earlier) {
            HX_TRY(report(own, 0, 0));
            deadline_ns = hx_call_step_deadline(own->get.call);
        }
    }
}

static hx_status add_prefix(load *own)
{
    uint32_t last_layer = stored_layers(own, own->band).first + own->band.count - 1;
    size_t readable;
    if (!own->prefix)
        return HX_OK;
    if (hx_lease_wait_layer(own->prefix, last_layer, 0, &readable) != HX_OK) {
        HX_TRY(prepare_to_wait(own));
        HX_TRY(await_prefix(own, last_layer, &readable));
    }
    if (readable < prefix_blocks(own))
        own->intact = HX_MIN(own->intact, readable);
    return add_blocks(own, own->prefix, readable);
}

/* Only a load that holds no window may wait for room. */
static hx_status next_window(load *own, hx_get_cursor *cursor, hx_get_window **window_out)
{
    if (own->window_bytes > own->most_window_bytes || own->end_window - own->first_window == MAX_WINDOWS)
        HX_TRY(send_batch(own));
    while (own->window_bytes > own->most_window_bytes || own->end_window - own->first_window == MAX_WINDOWS)
        HX_TRY(finish_step(own));
    uint32_t layer = stored_layers(own, own->band).first;
    hx_status status = hx_get_cursor_next(cursor, layer, 0, window_out);
    if (status != HX_BUSY)
        return status;
    HX_TRY(send_batch(own));
    HX_TRY(finish_all_steps(own));
    return hx_get_cursor_next(cursor, layer, hx_call_step_deadline(own->get.call), window_out);
}

static hx_status add_window(load *own, hx_get_cursor *cursor, const hx_get_window *window)
{
    uint32_t last_layer = window->read.first_layer + own->band.count - 1;
    size_t readable;
    if (!hx_get_window_has(window, last_layer))
        HX_TRY(prepare_to_wait(own));
    HX_TRY(hx_get_cursor_wait(cursor, window, last_layer, &readable));
    return add_blocks(own, window->read.lease, readable);
}

static hx_status add_windows(load *own, hx_get_cursor *cursor)
{
    size_t block_bytes = hx_spec_block_bytes(own->spec);
    for (;;) {
        hx_get_window *window;
        HX_TRY(next_window(own, cursor, &window));
        if (!window)
            return HX_OK;
        hx_status status = add_window(own, cursor, window);
        own->windows[own->end_window % MAX_WINDOWS].window = window;
        own->window_bytes += own->windows[own->end_window++ % MAX_WINDOWS].bytes =
            window->read.blocks.count * block_bytes;
        HX_TRY(status);
        hx_call_note_dram(own->get.call,
                          own->window_bytes +
                              block_bytes * (prefix_blocks(own) + hx_read_cursor_blocks_ahead(&cursor->read)));
        if (own->batch_blocks * block_bytes >= own->most_window_bytes / BATCHES_IN_SHARE)
            HX_TRY(send_batch(own));
    }
}

static hx_status add_rest(load *own)
{
    if (own->next_block == own->intact)
        return HX_OK;
    hx_range layers = {own->band.first, own->get.part->slice.layers.count - own->band.first};
    if (!own->has_rest)
        hx_get_cursor_start(&own->rest, own->get.call, own->get.chain, blocks_from(own, own->next_block),
                            stored_layers(own, layers), own->band.count, own->get.leases);
    own->has_rest = true;
    HX_TRY(add_windows(own, &own->rest));
    own->intact = own->next_block;
    return HX_OK;
}

/* ---- Blocks in their files */

static hx_status read_batch(load *own, size_t first_index, uint32_t count, hx_file_run *runs,
                            hx_row_checksum *checksums)
{
    hx_range layers = stored_layers(own, own->band);
    hx_file_batch batch = {own->band, own->get.region->blocks + own->next_block, count, runs, 0, checksums};
    hx_file_run *last = NULL;
    for (size_t index = first_index; index < first_index + count; index++) {
        hx_row_place place = hx_file_lease_place(own->files, index, layers.first);
        if (!last || last->path != place.path || last->layer_stride != place.layer_stride ||
            last->offset + last->block_count * own->get.part->row_bytes != place.offset)
            *(last = &runs[batch.run_count++]) = (hx_file_run){place.path, place.offset, place.layer_stride, 0};
        last->block_count++;
        for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer++, checksums++)
            checksums->value = hx_file_lease_checksum(own->files, index, layer, &checksums->seed);
    }
    load_step added = {.bytes = band_bytes(own, count), .reads_files = true};
    HX_TRY(hx_region_check(own->get.region));
    hx_status status = hx_copier_start_read(hx_imported_copier(own->pages), hx_imported_layout(own->pages), &batch,
                                            hx_call_step_deadline(own->get.call), &added.job);
    own->files_failed = status != HX_OK;
    HX_TRY(status);
    own->next_block += count;
    return add_step(own, added);
}

static hx_status add_files(load *own)
{
    size_t count = hx_file_lease_blocks(own->files), most = HX_MIN(count, own->most_batch_blocks);
    if (!count)
        return HX_OK;
    HX_TRY(send_batch(own));
    hx_file_run *runs = malloc(most * (sizeof *runs + own->band.count * sizeof(hx_row_checksum)));
    hx_status status = runs ? HX_OK : HX_OUT_OF_MEMORY();
    for (size_t done = 0; status == HX_OK && done < count; done += most)
        status = read_batch(own, done, (uint32_t)HX_MIN(count - done, most), runs, (hx_row_checksum *)(runs + most));
    free(runs);
    return status;
}

static bool can_read(void *copier, const char *path)
{
    return hx_copier_reads_file(copier, path);
}

/* ---- The load */

static hx_status add_band(load *own)
{
    size_t fitting = hx_imported_batch_bytes(own->pages) / band_bytes(own, 1);
    own->most_batch_blocks = (uint32_t)HX_MIN(HX_MAX(fitting, 1), HX_MAX_BATCH_BLOCKS);
    own->next_block = 0;
    HX_TRY(add_prefix(own));
    if (own->next_block < own->intact)
        HX_TRY(add_files(own));
    HX_TRY(add_rest(own));
    HX_TRY(send_batch(own));
    return add_step(own, (load_step){.band = own->band, .band_blocks = own->intact});
}

static hx_status run_bands(load *own)
{
    uint32_t layers = own->get.part->slice.layers.count;
    for (own->band.first = own->done_layers; own->band.first < layers; own->band.first += own->band.count) {
        own->band.count = HX_MIN(own->intact ? own->band_layers : layers, layers - own->band.first);
        HX_TRY(add_band(own));
    }
    if (own->files) { /* so that the next hit comes from DRAM, as after any other read */
        hx_range read = {blocks_from(own, prefix_blocks(own)).first, (uint32_t)hx_file_lease_blocks(own->files)};
        (void)hx_chain_prefetch(own->get.chain, read, &(hx_match){0});
    }
    return finish_all_steps(own);
}

/* For a GPU, as few as still make long copies, fill a batch and are worth a report. */
static uint32_t choose_band_layers(const load *own)
{
    const hx_kv_part *part = own->get.part;
    size_t blocks = HX_MAX(own->intact, 1), row_bytes = part->row_bytes;
    if (!own->get.by_layer && !own->files)
        return part->slice.layers.count;
    if (!hx_imported_copier(own->pages))
        return 1;
    size_t runs = (own->prefix ? hx_lease_runs(own->prefix) : 0) + blocks - prefix_blocks(own);
    size_t run_bytes = blocks / runs * row_bytes;
    /* A copy of some heads strides over blocks or over layers, and one of whole rows over both. */
    bool has_stride_for_both = part->slice.heads.count == own->spec->kv_heads || run_bytes >= SHORTEST_COPY_BYTES;
    size_t for_copies = hx_div_up(SHORTEST_COPY_BYTES, has_stride_for_both ? run_bytes : row_bytes);
    size_t for_size = HX_MAX(HX_SLOT_BYTES / HX_MAX_BATCH_BLOCKS, SMALLEST_BAND_BYTES / blocks) / row_bytes;
    return (uint32_t)HX_MAX(for_copies, HX_MIN(for_size, HX_SLOT_BYTES / row_bytes));
}

static void take_leases(load *own)
{
    const hx_kv_part *part = own->get.part;
    hx_copier *copier = hx_imported_copier(own->pages);
    /* A row is verified whole, so each rank that takes a few heads would read them all. Through DRAM they share a read.
     */
    bool direct = copier && hx_copier_reads_files(copier) && part->slice.heads.count == own->spec->kv_heads &&
                  part->row_bytes <= HX_SLOT_BYTES && part->row_bytes % HX_DISK_ALIGNMENT == 0;
    const hx_chain *chain = own->get.chain;
    if (direct || own->get.by_layer)
        own->prefix = hx_lease_start_prefix(chain, part->blocks, part->slice.layers, direct ? HX_DRAM : HX_DISK);
    if (direct)
        own->files = hx_file_lease_start(&(hx_file_request){chain, blocks_from(own, prefix_blocks(own)), can_read,
                                                            copier, hx_call_step_deadline(own->get.call)});
    *own->get.leases += own->prefix != NULL;
    hx_call_note_dram(own->get.call, prefix_blocks(own) * hx_spec_block_bytes(own->spec));
}

hx_status hx_paged_get_run(const hx_paged_get *get, size_t *blocks_out)
{
    load *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    memset(own, 0, offsetof(load, steps));
    own->get = *get;
    own->pages = get->region->pages;
    own->spec = hx_chain_spec(get->chain);
    own->intact = get->part->blocks.count;
    own->most_window_bytes = hx_chain_in_flight_bytes(get->chain);
    take_leases(own);
    own->band_layers = choose_band_layers(own);
    hx_status status = abandon_steps(own, run_bands(own));
    hx_file_lease_release(own->files);
    own->files = NULL;
    /* The store's own reads then find which block is bad, and deal with it. */
    if (own->files_failed && !hx_imported_has_failed(own->pages))
        status = abandon_steps(own, run_bands(own));
    hx_lease_release(own->prefix);
    *get->leases -= own->prefix != NULL;
    hx_call_note_dram(get->call, 0);
    if (status == HX_OK)
        *blocks_out = own->intact;
    free(own);
    return status;
}

/* One get from several places at once. Threads take its work items in order: an item is a band of the layers of one
 * piece. The caller's thread follows them, finds where the match ends, and runs the callbacks that must come in order.
 */
#include "base/copy.h"
#include "base/error.h"
#include "base/size.h"
#include "base/thread.h"
#include "client/buffer.h"
#include "client/owners.h"
#include "client/pieces.h"

#include <stdlib.h>

/* docs/guides/clients.md states these. With more pieces than threads, bands keep the first layers ahead of the last. */
enum { MIN_DISK_THREADS = 2, MAX_CORE_THREADS = 4, MAX_BANDS = 8 };
/* A Locate is two round trips, and takes about this long where those cost nothing. */
enum { NEAR_LOCATE_NS = 2000 * 1000, BYTES_AHEAD_PER_NS = 4 };
#define MAX_BYTES_AHEAD (48 * HX_MIB)
#define ITEM_ENDED UINT32_MAX

typedef struct item_progress {
    uint32_t layers_done;  /* of its band; or ITEM_ENDED */
    uint32_t blocks;       /* that those layers have */
    const uint8_t *staged; /* its bytes, where they wait to be delivered */
} item_progress;

typedef struct parallel_get {
    const hx_client_job *job;
    const hx_get_pieces *pieces;
    uint32_t layers, band_layers;
    bool in_order;  /* the sink takes its bytes in order, on the caller's thread */
    bool is_serial; /* the caller's thread reads every item */
    size_t item_count;

    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t changed;
    item_progress *items; /* band by band */
    size_t next_item;
    size_t reached;      /* the last item that the caller has come to */
    uint32_t end_block;  /* the most that can still match; only the caller writes it */
    hx_client_path path; /* direct once an owner has served an item */
    bool stopped;
    hx_error failure; /* the first */
} parallel_get;

/* A thread, and its present item. */
typedef struct get_thread {
    parallel_get *whole;
    size_t item;
    hx_range blocks, layers; /* counted from the whole get's */
    uint32_t connection;
    bool stages;
    uint8_t *staging;
    pthread_t thread;
} get_thread;

static const hx_get_piece *piece_of(const parallel_get *whole, size_t item)
{
    return &whole->pieces->items[item % whole->pieces->count];
}

/* Only shards are small enough to stage. */
static bool left_to_caller(const parallel_get *whole, size_t item)
{
    return whole->is_serial || (whole->in_order && (item == 0 || !piece_of(whole, item)->is_shard));
}

/* Under the mutex, or on the caller's thread. It has no blocks if it lies past the match. */
static void assign(get_thread *own, size_t item)
{
    const parallel_get *whole = own->whole;
    hx_range blocks = piece_of(whole, item)->blocks;
    uint32_t first_layer = (uint32_t)(item / whole->pieces->count) * whole->band_layers;
    own->item = item;
    own->blocks =
        (hx_range){blocks.first, HX_MIN(blocks.count, whole->end_block - HX_MIN(blocks.first, whole->end_block))};
    own->layers = (hx_range){first_layer, HX_MIN(whole->band_layers, whole->layers - first_layer)};
}

/* Under the mutex. */
static bool is_needed(const get_thread *own)
{
    return !own->whole->stopped && own->blocks.first < own->whole->end_block;
}

/* Under the mutex. */
static void stop(parallel_get *whole, hx_status status)
{
    if (!whole->stopped)
        hx_error_save(&whole->failure, status);
    whole->stopped = true;
    pthread_cond_broadcast(&whole->changed);
}

/* ---- An item */

static uint64_t whole_offset(const get_thread *own, uint64_t offset)
{
    const hx_get_shape *shape = &own->whole->pieces->shape;
    if (!own->whole->job->transfer.by_layer)
        return offset + own->blocks.first * shape->layers * shape->row_bytes;
    uint64_t layer_bytes = own->blocks.count * shape->row_bytes, layer = own->layers.first + offset / layer_bytes;
    return (layer * shape->blocks + own->blocks.first) * shape->row_bytes + offset % layer_bytes;
}

static void *find_place(void *user, uint64_t offset, size_t size)
{
    const get_thread *own = user;
    return hx_client_job_place(own->whole->job, whole_offset(own, offset), size);
}

static hx_status place_bytes(void *user, uint64_t offset, const void *bytes, size_t size)
{
    const get_thread *own = user;
    if (own->stages) {
        hx_copy_streaming(own->staging + offset, bytes, size);
        return HX_OK;
    }
    return hx_client_job_deliver(own->whole->job, whole_offset(own, offset), (hx_span){bytes, size});
}

static void note_progress(const get_thread *own, uint32_t layers_done, uint64_t tokens, hx_client_path path)
{
    parallel_get *whole = own->whole;
    pthread_mutex_lock(&whole->mutex);
    whole->items[own->item] =
        (item_progress){layers_done, (uint32_t)(tokens / whole->pieces->shape.block_tokens), own->staging};
    if (path != HX_PATH_GRPC && whole->path != HX_PATH_DIRECT)
        whole->path = path;
    pthread_cond_broadcast(&whole->changed);
    pthread_mutex_unlock(&whole->mutex);
}

static hx_status finish_layer(void *user, uint32_t layer, uint64_t tokens)
{
    const get_thread *own = user;
    note_progress(own, layer + 1 - own->whole->job->transfer.first_layer - own->layers.first, tokens, HX_PATH_GRPC);
    return HX_OK;
}

/* All the shards after a miss are misses too, so the server is asked only about the first. */
static hx_status await_caller(void *user)
{
    const get_thread *own = user;
    parallel_get *whole = own->whole;
    pthread_mutex_lock(&whole->mutex);
    while (is_needed(own) && whole->reached < own->item)
        pthread_cond_wait(&whole->changed, &whole->mutex);
    bool needed = is_needed(own);
    pthread_mutex_unlock(&whole->mutex);
    return needed ? HX_OK : HX_FAIL(HX_CANCELLED, "the run lies past the match");
}

static hx_status run_item(get_thread *own)
{
    const parallel_get *whole = own->whole;
    if (own->stages && !own->staging &&
        !(own->staging =
              malloc((size_t)whole->pieces->places->run_blocks * whole->band_layers * whole->pieces->shape.row_bytes)))
        return HX_OUT_OF_MEMORY();
    hx_client_job job = *whole->job;
    job.task.connection = own->connection;
    job.sink = (hx_client_sink){sizeof job.sink, place_bytes, own};
    job.sink_place = find_place;
    job.transfer.buffer = NULL;
    job.transfer.sink = whole->in_order && !own->stages ? &job.sink : NULL; /* if its bytes cannot be taken back */
    job.transfer.first_block += own->blocks.first;
    job.transfer.blocks = own->blocks.count;
    job.transfer.first_layer += own->layers.first;
    job.transfer.layers = own->layers.count;
    job.transfer.on_layer = whole->in_order ? NULL : finish_layer;
    job.transfer.user = own;
    hx_get_route route = hx_get_piece_route(whole->pieces, piece_of(whole, own->item));
    route.shape.blocks = own->blocks.count;
    route.shape.layers = own->layers.count;
    route.before_miss = await_caller;
    hx_client_result result;
    HX_TRY(hx_client_job_get(&job, &route, &result));
    note_progress(own, ITEM_ENDED, result.tokens, result.path);
    return HX_OK;
}

static void *run_thread(void *argument)
{
    get_thread *own = argument;
    parallel_get *whole = own->whole;
    pthread_mutex_lock(&whole->mutex);
    while (!whole->stopped && whole->next_item < whole->item_count) {
        assign(own, whole->next_item++);
        if (!own->blocks.count || left_to_caller(whole, own->item))
            continue;
        pthread_mutex_unlock(&whole->mutex);
        hx_status status = run_item(own);
        pthread_mutex_lock(&whole->mutex);
        if (status != HX_OK && is_needed(own)) {
            stop(whole, status);
            hx_canceller_fire(whole->job->task.canceller); /* for an item of the caller's */
        }
        while (own->stages && !whole->stopped && whole->reached <= own->item)
            pthread_cond_wait(&whole->changed, &whole->mutex);
    }
    pthread_mutex_unlock(&whole->mutex);
    return NULL;
}

/* ---- The caller's thread */

/* Waits until an item has `layers_done`, and ends the match in it if it is short. */
static hx_status follow_item(get_thread *own, uint32_t layers_done)
{
    parallel_get *whole = own->whole;
    pthread_mutex_lock(&whole->mutex);
    whole->reached = HX_MAX(whole->reached, own->item);
    pthread_cond_broadcast(&whole->changed);
    pthread_mutex_unlock(&whole->mutex);
    if (left_to_caller(whole, own->item) && !whole->items[own->item].layers_done)
        HX_TRY(run_item(own));

    pthread_mutex_lock(&whole->mutex);
    while (!whole->stopped && whole->items[own->item].layers_done < layers_done)
        pthread_cond_wait(&whole->changed, &whole->mutex);
    hx_status status = hx_error_restore(&whole->failure);
    item_progress made = whole->items[own->item];
    if (made.blocks < own->blocks.count)
        whole->end_block = own->blocks.first + made.blocks;
    pthread_mutex_unlock(&whole->mutex);
    size_t size = (size_t)HX_MIN(made.blocks, own->blocks.count) * own->layers.count * whole->pieces->shape.row_bytes;
    return status == HX_OK && made.staged && size ? place_bytes(own, 0, made.staged, size) : status;
}

static hx_status follow(parallel_get *whole)
{
    const hx_client_transfer *transfer = &whole->job->transfer;
    get_thread own = {.whole = whole};
    for (uint32_t layer = transfer->by_layer ? 0 : whole->layers - 1; layer < whole->layers; layer++) {
        size_t first = (size_t)(layer / whole->band_layers) * whole->pieces->count;
        for (uint32_t i = 0; i < whole->pieces->count && whole->pieces->items[i].blocks.first < whole->end_block; i++) {
            assign(&own, first + i);
            uint32_t layers_done = layer + 1 - own.layers.first;
            HX_TRY(follow_item(&own, layers_done < own.layers.count ? layers_done : ITEM_ENDED));
        }
        if (transfer->by_layer)
            HX_TRY(hx_client_job_end_layer(whole->job, transfer->first_layer + layer,
                                           whole->end_block * whole->pieces->shape.block_tokens));
    }
    return HX_OK;
}

static hx_status run_threads(parallel_get *whole, uint32_t count)
{
    get_thread threads[HX_MAX_CONNECTIONS];
    uint32_t started = 0, end_block = whole->end_block;
    for (; started < count; started++) {
        threads[started] = (get_thread){.whole = whole, .connection = started, .stages = whole->in_order};
        if (hx_thread_start("hx client get", run_thread, &threads[started], &threads[started].thread) != HX_OK)
            break;
    }
    hx_status status = started == count ? follow(whole) : HX_FAIL(HX_NO_MEMORY, "cannot start the get's threads");
    bool complete = status == HX_OK && whole->end_block == end_block;
    pthread_mutex_lock(&whole->mutex);
    stop(whole, status);
    pthread_mutex_unlock(&whole->mutex);
    if (!complete)
        hx_canceller_fire(whole->job->task.canceller);
    for (uint32_t i = 0; i < started; i++) {
        pthread_join(threads[i].thread, NULL);
        free(threads[i].staging);
    }
    return status == HX_OK ? HX_OK : hx_error_restore(&whole->failure);
}

/* Streams that no core is free to read only pile up in gRPC's buffers, and leave the CPU's cache. So it takes more only
 * to hide the round trips, or the owners' disks. */
static uint32_t pool_threads(const hx_get_pieces *pieces)
{
    uint32_t cores = hx_host_cores();
    if (!pieces->places->in_memory)
        return HX_MIN(HX_MAX(cores, MIN_DISK_THREADS), MAX_CORE_THREADS);
    uint64_t shard_bytes = pieces->places->run_blocks * pieces->shape.layers * pieces->shape.row_bytes;
    uint64_t delay_ns = (uint64_t)HX_MAX(pieces->locate_ns - NEAR_LOCATE_NS, 0);
    uint64_t for_delay = 1 + HX_MIN(delay_ns * BYTES_AHEAD_PER_NS, MAX_BYTES_AHEAD) / shard_bytes;
    return (uint32_t)HX_MAX(HX_MIN(for_delay, HX_MAX_CONNECTIONS), HX_MIN(cores / 2, MAX_CORE_THREADS));
}

static hx_status get_pieces(const hx_client_job *job, const hx_get_pieces *pieces, hx_client_result *result_out)
{
    const hx_client_transfer *transfer = &job->transfer;
    const hx_get_shape *shape = &pieces->shape;
    hx_range last = pieces->items[pieces->count - 1].blocks;
    uint32_t threads = HX_MIN(pieces->count, HX_MAX(transfer->connections, pieces->places ? pool_threads(pieces) : 1));
    parallel_get whole = {.job = job,
                          .pieces = pieces,
                          .path = HX_PATH_GRPC,
                          .layers = (uint32_t)shape->layers,
                          .band_layers = (uint32_t)shape->layers,
                          .in_order = transfer->sink && transfer->connections <= 1,
                          .is_serial = threads == 1,
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER,
                          .end_block = last.first + last.count};
    if (transfer->by_layer && whole.in_order)
        whole.band_layers = 1;
    else if (transfer->by_layer && transfer->on_layer && pieces->count > threads)
        whole.band_layers = (uint32_t)hx_div_up(whole.layers, MAX_BANDS);
    whole.item_count = hx_div_up(whole.layers, whole.band_layers) * pieces->count;
    whole.items = calloc(whole.item_count, sizeof *whole.items);
    hx_status status = whole.items ? run_threads(&whole, whole.is_serial ? 0 : threads) : HX_OUT_OF_MEMORY();
    free(whole.items);
    HX_TRY(status);
    *result_out = (hx_client_result){.tokens = whole.end_block * shape->block_tokens,
                                     .bytes = whole.end_block * shape->layers * shape->row_bytes,
                                     .path = whole.path};
    return HX_OK;
}

static hx_status get_cut(const hx_client_job *job, const hx_get_pieces *pieces, hx_client_result *result_out)
{
    if (hx_spec_has_groups(&pieces->spec) && job->transfer.connections > 1)
        return hx_client_job_parallel_get_groups(job, &pieces->spec, result_out);
    if (pieces->count > 1)
        return get_pieces(job, pieces, result_out);
    if (!pieces->count)
        return hx_client_job_get(job, NULL, result_out);
    hx_get_route route = hx_get_piece_route(pieces, pieces->items);
    return hx_client_job_get(job, &route, result_out);
}

hx_status hx_client_job_parallel_get(const hx_client_job *job, hx_client_result *result_out)
{
    if (job->transfer.connections <= 1 && !hx_owners_wanted(job->task.client))
        return hx_client_job_get(job, NULL, result_out);
    /* A server on this host fetches from a pool over the same one hop, and may have the blocks itself. */
    hx_shared_region shared;
    HX_TRY(hx_shared_region_begin(&job->task, &job->transfer, &shared));
    hx_shared_region_end(&shared, HX_OK);
    if (shared.buffer)
        return hx_client_job_get(job, NULL, result_out);
    hx_get_pieces pieces;
    hx_status status = hx_get_pieces_cut(job, &pieces);
    if (status == HX_OK)
        status = get_cut(job, &pieces, result_out);
    hx_get_pieces_free(&pieces);
    return status;
}

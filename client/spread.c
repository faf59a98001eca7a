/* One get over several connections: each takes a run of the blocks, on a thread of its own. */
#include "base/arith.h"
#include "base/error.h"
#include "client/buffer.h"
#include "client/job.h"

/* A smaller strand would cost more than it gains. */
#define MIN_STRAND_BYTES HX_MIB

typedef struct strand {
    struct spread *whole;
    hx_job job;
    uint64_t first_block; /* counted from the whole get's */
    uint32_t layers_done;
    uint64_t tokens; /* the most that it can still match */
    pthread_t thread;
} strand;

typedef struct spread {
    const hx_job *job;
    uint64_t blocks, layers, row_bytes, block_tokens;
    uint32_t count;
    strand strands[HX_MAX_CONNECTIONS];

    pthread_mutex_t mutex; /* guards this, and the strands' progress */
    hx_error failure;      /* the first */
} spread;

static hx_status place_bytes(void *user, uint64_t offset, const void *bytes, size_t size)
{
    const strand *own = user;
    const spread *whole = own->whole;
    if (whole->job->transfer.by_layer) {
        uint64_t layer_bytes = own->job.transfer.blocks * whole->row_bytes;
        offset = (offset / layer_bytes * whole->blocks + own->first_block) * whole->row_bytes + offset % layer_bytes;
    } else {
        offset += own->first_block * whole->layers * whole->row_bytes;
    }
    if (offset + size > whole->blocks * whole->layers * whole->row_bytes)
        return HX_FAIL(HX_NOT_FOUND, "the namespace was replaced during the get");
    return hx_job_deliver(whole->job, offset, (hx_span){bytes, size});
}

/* The match ends in the first strand that came short. */
static uint64_t matched_tokens(const spread *whole)
{
    uint64_t tokens = 0;
    for (uint32_t i = 0; i < whole->count && tokens == whole->strands[i].first_block * whole->block_tokens; i++)
        tokens += whole->strands[i].tokens;
    return tokens;
}

static hx_status finish_layer(void *user, uint32_t layer, uint64_t tokens)
{
    strand *own = user;
    spread *whole = own->whole;
    const hx_client_transfer *transfer = &whole->job->transfer;
    pthread_mutex_lock(&whole->mutex);
    own->layers_done++;
    own->tokens = tokens;
    bool all_have_it = true;
    for (uint32_t i = 0; i < whole->count; i++)
        all_have_it &= whole->strands[i].layers_done >= own->layers_done;
    hx_status status = all_have_it ? transfer->on_layer(transfer->user, layer, matched_tokens(whole)) : HX_OK;
    pthread_mutex_unlock(&whole->mutex);
    return status;
}

static void fail_all(spread *whole, hx_status status)
{
    pthread_mutex_lock(&whole->mutex);
    if (whole->failure.status == HX_OK)
        hx_error_save(&whole->failure, status);
    pthread_mutex_unlock(&whole->mutex);
    hx_canceller_fire(whole->job->errand.canceller);
}

static void *run_strand(void *argument)
{
    strand *own = argument;
    hx_client_result result = {0};
    hx_status status = hx_job_get(&own->job, &result);
    if (status != HX_OK)
        fail_all(own->whole, status);
    pthread_mutex_lock(&own->whole->mutex);
    own->tokens = result.tokens;
    pthread_mutex_unlock(&own->whole->mutex);
    return NULL;
}

static void plan_strand(spread *whole, uint32_t index, hx_range blocks)
{
    strand *own = &whole->strands[index];
    *own = (strand){.whole = whole, .job = *whole->job, .first_block = blocks.first};
    own->job.errand.connection = index;
    own->job.sink = (hx_client_sink){sizeof own->job.sink, place_bytes, own};
    hx_client_transfer *transfer = &own->job.transfer;
    transfer->buffer = NULL;
    transfer->sink = &own->job.sink;
    transfer->first_block += blocks.first;
    transfer->blocks = blocks.count;
    transfer->on_layer = transfer->on_layer ? finish_layer : NULL;
    transfer->user = own;
}

static hx_status run_strands(spread *whole, uint32_t blocks, hx_client_result *result_out)
{
    for (uint32_t i = 0; i < whole->count; i++)
        plan_strand(whole, i, hx_split(blocks, whole->count, i));
    uint32_t started = 1;
    while (started < whole->count &&
           pthread_create(&whole->strands[started].thread, NULL, run_strand, &whole->strands[started]) == 0)
        started++;
    if (started < whole->count)
        fail_all(whole, HX_FAIL(HX_NO_MEMORY, "cannot start a thread for each connection; ask for fewer"));
    run_strand(&whole->strands[0]);
    for (uint32_t i = 1; i < started; i++)
        pthread_join(whole->strands[i].thread, NULL);
    HX_TRY(hx_error_restore(&whole->failure));
    uint64_t tokens = matched_tokens(whole);
    *result_out = (hx_client_result){.tokens = tokens,
                                     .bytes = tokens / whole->block_tokens * whole->layers * whole->row_bytes,
                                     .path = HX_PATH_GRPC};
    return HX_OK;
}

/* A get of no tokens tells the size of a row, and checks the layers and heads. */
static hx_status ask_shape(spread *whole)
{
    const hx_job *job = whole->job;
    Helixkv__V1__Chain empty = HELIXKV__V1__CHAIN__INIT;
    empty.namespace_ = job->chain.namespace_;
    Helixkv__V1__Part part = hx_job_part(job);
    Helixkv__V1__GetRequest request = HELIXKV__V1__GET_REQUEST__INIT;
    request.chain = &empty;
    request.part = &part;
    hx_call *call;
    HX_TRY(hx_errand_begin(&job->errand, HX_STORE_METHOD("Get"), &request.base, true, &call));
    hx_status status = HX_OK;
    for (bool more = true; more;) {
        ProtobufCMessage *message = NULL;
        hx_cursor data;
        status = hx_message_receive(call, &helixkv__v1__get_response__descriptor, &message, &data);
        const Helixkv__V1__GetStart *start = message ? ((const Helixkv__V1__GetResponse *)message)->start : NULL;
        if (start && start->spec && start->row_bytes <= UINT32_MAX && start->layers <= UINT16_MAX) {
            whole->layers = start->layers;
            whole->row_bytes = start->row_bytes;
            whole->block_tokens = start->spec->block_tokens;
        }
        more = message != NULL;
        hx_message_free(message);
    }
    hx_call_free(call);
    return status;
}

/* How many of the get's blocks to share out. Those after the cached prefix would leave connections idle. */
static hx_status count_blocks(spread *whole, uint64_t *blocks_out)
{
    const hx_client_transfer *transfer = &whole->job->transfer;
    HX_TRY(ask_shape(whole));
    if (!whole->block_tokens)
        return HX_OK;
    uint64_t chain_blocks = whole->job->chain.n_token_ids / whole->block_tokens;
    uint64_t rest = chain_blocks - HX_MIN(transfer->first_block, chain_blocks);
    whole->blocks = transfer->blocks ? HX_MIN(transfer->blocks, rest) : rest;
    HX_TRY(hx_job_check_room(whole->job, whole->blocks * whole->layers * whole->row_bytes));
    if (*whole->job->chain.context) { /* a block that it lacks must fail the get */
        *blocks_out = whole->blocks;
        return HX_OK;
    }
    hx_job lookup = *whole->job;
    lookup.verb = HX_OP_LOOKUP;
    hx_client_result match;
    HX_TRY(hx_job_match(&lookup, &match));
    uint64_t cached_blocks = match.tokens / whole->block_tokens;
    *blocks_out = HX_MIN(cached_blocks - HX_MIN(transfer->first_block, cached_blocks), whole->blocks);
    return HX_OK;
}

hx_status hx_job_spread(const hx_job *job, hx_client_result *result_out)
{
    hx_share share;
    HX_TRY(hx_share_begin(&job->errand, &job->transfer, &share));
    hx_share_end(&share, HX_OK);
    spread whole = {.job = job, .mutex = PTHREAD_MUTEX_INITIALIZER};
    uint64_t blocks = 0;
    if (!share.buffer)
        HX_TRY(count_blocks(&whole, &blocks));
    uint64_t worthwhile = HX_MIN(blocks, blocks * whole.layers * whole.row_bytes / MIN_STRAND_BYTES);
    whole.count = (uint32_t)HX_MIN(job->transfer.connections, worthwhile);
    if (whole.count > 1)
        return run_strands(&whole, (uint32_t)blocks, result_out);
    hx_job single = *job;
    single.transfer.connections = 1;
    return hx_job_get(&single, result_out);
}

#include "client/job.h"

#include "base/copy.h"
#include "base/error.h"
#include "client/buffer.h"
#include "client/layout.h"
#include "client/namespaces.h"
#include "client/sized_struct.h"

#include <inttypes.h>

enum { LOST_TRIES = 8, MAX_KEY_BYTES = 256 }; /* include/helixkv/client.h states these */

_Static_assert(sizeof(hx_client_key) == sizeof(ProtobufCBinaryData) &&
                   offsetof(hx_client_key, bytes) == offsetof(ProtobufCBinaryData, data),
               "a chain's message borrows the caller's keys");

hx_status hx_chain_message(const hx_client_chain *chain, Helixkv__V1__Chain *message_out)
{
    hx_client_chain given;
    HX_TRY(hx_sized_struct_read(chain, &given, sizeof given));
    if (!given.namespace_name || (given.token_count && !given.tokens) || (given.salt_bytes && !given.salt))
        return HX_FAIL(HX_INVALID, "the chain's namespace_name, tokens or salt is NULL");
    for (size_t i = 0; i < given.key_count; i++)
        if (!given.keys || !given.keys[i].bytes || given.keys[i].size > MAX_KEY_BYTES)
            return HX_FAIL(HX_INVALID, "the chain's key %zu is NULL, or longer than %d bytes", i, MAX_KEY_BYTES);
    helixkv__v1__chain__init(message_out);
    message_out->namespace_ = (char *)given.namespace_name;
    message_out->token_ids = (uint32_t *)given.tokens;
    message_out->n_token_ids = given.token_count;
    message_out->salt = (ProtobufCBinaryData){given.salt_bytes, (uint8_t *)given.salt};
    message_out->keys = (ProtobufCBinaryData *)given.keys;
    message_out->n_keys = given.key_count;
    if (given.context)
        message_out->context = (char *)given.context;
    return HX_OK;
}

static hx_status read_endpoint(hx_client_job *job)
{
    const hx_client_transfer *given = &job->transfer;
    bool is_put = job->verb == HX_OP_PUT;
    if (is_put && given->context && !given->buffer && !given->source && !given->sink)
        return HX_OK;
    if (!!given->buffer + !!given->source + !!given->sink != 1 || (is_put ? !!given->sink : !!given->source))
        return HX_FAIL(HX_INVALID, "a %s needs either a buffer or a %s", is_put ? "put" : "get",
                       is_put ? "source" : "sink");
    if (given->buffer)
        return hx_client_buffer_check(given->buffer, job->task.client, given->offset, given->size);
    if (is_put) {
        HX_TRY(hx_sized_struct_read(given->source, &job->source, sizeof job->source));
        return job->source.read ? HX_OK : HX_FAIL(HX_INVALID, "the source has no read callback");
    }
    HX_TRY(hx_sized_struct_read(given->sink, &job->sink, sizeof job->sink));
    return job->sink.write ? HX_OK : HX_FAIL(HX_INVALID, "the sink has no write callback");
}

hx_status hx_client_job_read(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                             const hx_client_transfer *transfer, hx_client_job *job_out)
{
    if (verb < HX_OP_GET || verb > HX_OP_LOOKUP)
        return HX_FAIL(HX_INVALID, "%d is not one of hx_client_verb", (int)verb);
    *job_out = (hx_client_job){.verb = verb, .task = hx_client_task_start(client)};
    const hx_client_transfer *given = &job_out->transfer;
    HX_TRY(hx_chain_message(chain, &job_out->chain));
    HX_TRY(hx_transfer_read(transfer, &job_out->transfer));
    if (given->connections > HX_MAX_CONNECTIONS)
        return HX_FAIL(HX_INVALID, "a get takes at most %d connections, not %u", HX_MAX_CONNECTIONS,
                       given->connections);
    if (verb == HX_OP_PUT && given->by_layer)
        return HX_FAIL(HX_INVALID,
                       "a put cannot be by_layer; put each layer with first_layer, layers and one write_id");
    if (given->context ? verb != HX_OP_PUT : given->pin || given->ttl_ms)
        return HX_FAIL(HX_INVALID, "a transfer's context is for a put, and pin and ttl_ms need one; to get by name, "
                                   "pass the chain that hx_client_get_context gives");
    return verb == HX_OP_GET || verb == HX_OP_PUT ? read_endpoint(job_out) : HX_OK;
}

/* Only a get with groups can be lost. */
static hx_status get_until_whole(hx_client_job job, hx_client_result *result_out)
{
    bool is_one_call = job.task.client->embedded || job.chain.n_keys; /* a pool does not say where keys are */
    for (int tries = 0; tries < LOST_TRIES; tries++) {
        hx_get_try get_try = {0};
        job.get_try = &get_try;
        hx_status status =
            is_one_call ? hx_client_job_get(&job, NULL, result_out) : hx_client_job_parallel_get(&job, result_out);
        if (!get_try.lost)
            return status;
        if (get_try.handed_on && !job.transfer.on_match)
            return HX_FAIL(HX_UNAVAILABLE, "the server lost a block of the resume point during the get, so discard "
                                           "what it gave; get again, for an earlier one");
    }
    *result_out = (hx_client_result){.path = HX_PATH_GRPC};
    return HX_OK;
}

static hx_status run_verb(const hx_client_job *job, hx_client_result *result_out)
{
    if (job->verb == HX_OP_GET)
        return get_until_whole(*job, result_out);
    return job->verb == HX_OP_PUT ? hx_client_job_put(job, result_out) : hx_client_job_match(job, NULL, result_out);
}

/* A get whose group starts after its part does. Its tokens still count from the part's start. */
typedef struct late_start {
    const hx_client_transfer *given;
    uint64_t skipped_tokens;
} late_start;

static hx_status end_late_layer(void *user, uint32_t layer, uint64_t tokens)
{
    const late_start *late = user;
    return late->given->on_layer(late->given->user, layer, late->skipped_tokens + tokens);
}

/* A part that names group 0 alone also serves a namespace without groups, as its blocks, layers and heads. */
static hx_status run_first_group(hx_client_job job, hx_client_result *result_out)
{
    hx_client_namespace space;
    HX_TRY(hx_namespace_ask(&job.task, job.chain.namespace_, &space));
    if (space.group_count)
        return run_verb(&job, result_out);
    size_t tokens = job.chain.n_token_ids + job.chain.n_keys;
    hx_client_transfer part = job.transfer;
    hx_client_layout layout = {.struct_size = sizeof layout};
    part.struct_size = sizeof part;
    HX_TRY(hx_client_layout_of(&space, tokens, &part, &layout));
    const hx_client_group_layout *own = layout.groups;
    late_start late = {&part, (own->first_block - HX_MIN(part.first_block, own->first_block)) * space.block_tokens};
    job.transfer.first_block = own->blocks ? own->first_block : tokens; /* a count of 0 is all */
    job.transfer.blocks = own->blocks;
    job.transfer.first_layer = part.groups->first_layer;
    job.transfer.layers = part.groups->layers;
    job.transfer.first_head = part.groups->first_head;
    job.transfer.heads = part.groups->heads;
    job.transfer.group_count = 0;
    job.transfer.on_layer = part.on_layer ? end_late_layer : NULL;
    job.transfer.on_match = NULL;
    job.transfer.user = &late;
    HX_TRY(run_verb(&job, result_out));
    result_out->tokens += job.verb == HX_OP_GET ? late.skipped_tokens : 0;
    return HX_OK;
}

hx_status hx_client_job_run(const hx_client_job *job, hx_client_result *result_out)
{
    bool is_transfer = job->verb == HX_OP_GET || job->verb == HX_OP_PUT;
    bool first_group = is_transfer && job->transfer.group_count == 1 && !job->transfer.groups->group;
    HX_TRY(first_group ? run_first_group(*job, result_out) : run_verb(job, result_out));
    if (job->task.client->embedded)
        result_out->path = HX_PATH_EMBEDDED;
    return HX_OK;
}

static hx_status ask_match(const hx_client_job *job, Helixkv__V1__Part *part, ProtobufCMessage **response_out)
{
    Helixkv__V1__LookupRequest lookup = HELIXKV__V1__LOOKUP_REQUEST__INIT;
    Helixkv__V1__PrefetchRequest prefetch = HELIXKV__V1__PREFETCH_REQUEST__INIT;
    lookup.chain = prefetch.chain = (Helixkv__V1__Chain *)&job->chain;
    lookup.part = part;
    prefetch.first_block = job->transfer.first_block;
    prefetch.blocks = job->transfer.blocks;
    if (job->verb == HX_OP_LOOKUP)
        return hx_client_task_call(&job->task, HX_STORE_METHOD("Lookup"), &lookup.base,
                                   &helixkv__v1__lookup_response__descriptor, response_out);
    return hx_client_task_call(&job->task, HX_STORE_METHOD("Prefetch"), &prefetch.base,
                               &helixkv__v1__prefetch_response__descriptor, response_out);
}

hx_status hx_client_job_match(const hx_client_job *job, Helixkv__V1__Part *part, hx_client_result *result_out)
{
    ProtobufCMessage *message;
    HX_TRY(ask_match(job, part, &message));
    const Helixkv__V1__LookupResponse *match = job->verb == HX_OP_LOOKUP
                                                   ? (const Helixkv__V1__LookupResponse *)message
                                                   : ((const Helixkv__V1__PrefetchResponse *)message)->match;
    *result_out = (hx_client_result){.path = HX_PATH_GRPC};
    if (match) {
        result_out->tokens = match->matched_tokens;
        result_out->device_tokens = match->device_tokens;
        result_out->dram_tokens = match->dram_tokens;
        result_out->disk_tokens = match->disk_tokens;
        result_out->pool_tokens = match->pool_tokens;
        result_out->object_tokens = match->object_tokens;
        result_out->full_tokens = HX_MAX(match->full_tokens, match->matched_tokens);
    }
    hx_message_free(message);
    return HX_OK;
}

hx_status hx_client_job_check_room(const hx_client_job *job, uint64_t total_bytes)
{
    if (job->transfer.buffer && total_bytes > job->transfer.size)
        return HX_FAIL(HX_INVALID, "these blocks need %" PRIu64 " bytes of the buffer, but were given %" PRIu64,
                       total_bytes, job->transfer.size);
    return HX_OK;
}

hx_status hx_client_job_announce(const hx_client_job *job, const hx_get_groups *groups)
{
    HX_TRY(hx_client_job_check_room(job, groups->parts.total_bytes));
    if (!job->transfer.on_match)
        return HX_OK;
    hx_client_layout layout;
    hx_layout_describe(&groups->spec, &groups->parts, &layout);
    hx_error_set("the on_match callback failed"); /* unless the callback has more to say */
    return job->transfer.on_match(job->transfer.user, &layout);
}

hx_status hx_client_job_end_layer(const hx_client_job *job, uint32_t layer, uint64_t tokens)
{
    if (!job->transfer.on_layer)
        return HX_OK;
    job->get_try->handed_on = true;
    hx_error_set("the on_layer callback failed"); /* unless the callback has more to say */
    return job->transfer.on_layer(job->transfer.user, layer, tokens);
}

void *hx_client_job_place(const hx_client_job *job, uint64_t offset, size_t size)
{
    const hx_client_transfer *to = &job->transfer;
    if (job->sink_place)
        return job->sink_place(job->sink.user, offset, size);
    if (!to->buffer || offset > to->size || size > to->size - offset)
        return NULL;
    return (uint8_t *)hx_client_buffer_bytes(to->buffer) + to->offset + offset;
}

hx_status hx_client_job_deliver(const hx_client_job *job, uint64_t offset, hx_span bytes)
{
    const hx_client_transfer *to = &job->transfer;
    if (to->buffer) {
        hx_copy_streaming((uint8_t *)hx_client_buffer_bytes(to->buffer) + to->offset + offset, bytes.bytes, bytes.size);
        return HX_OK;
    }
    if (to->connections <= 1)
        job->get_try->handed_on = true;
    hx_error_set("the sink's write callback failed"); /* unless the callback has more to say */
    return job->sink.write(job->sink.user, offset, bytes.bytes, bytes.size);
}

void hx_client_job_write_result(hx_client_result result, hx_client_result *theirs_out)
{
    if (theirs_out->struct_size <= offsetof(hx_client_result, pool_tokens)) {
        result.path = result.path == HX_PATH_DIRECT ? HX_PATH_GRPC : result.path;
        result.disk_tokens += result.pool_tokens;
    }
    if (theirs_out->struct_size <= offsetof(hx_client_result, object_tokens))
        result.disk_tokens += result.object_tokens;
    hx_sized_struct_write(&result, sizeof result, theirs_out);
}

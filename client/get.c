/* A get over one connection, into a buffer or a callback, through shared memory or gRPC. It resumes where it broke,
 * and where one of a shard's owners left off. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "client/buffer.h"
#include "client/job.h"
#include "client/layout.h"
#include "client/owners.h"

#include <string.h>

/* How long a server may be away in the middle of a get, unless the client's timeout is shorter. */
enum { RESUME_MS = 10 * 1000, RESUME_PAUSE_MS = 50 };

typedef struct resumable_get {
    const hx_client_job *job;
    const hx_get_route *route; /* or NULL */
    hx_get_reader reader;
    hx_endpoint *owner; /* of the present call; NULL for the server */
    bool final;         /* it has ended, or failed in a way that a new call cannot mend */
    hx_client_path path;
} resumable_get;

/* ---- The reader's target */

static hx_status check_shape(void *context, const hx_get_shape *announced)
{
    const resumable_get *in = context;
    const hx_get_shape *known = &in->reader.shape;
    if (in->job->transfer.group_count) /* a server from before groups ignores them */
        return HX_FAIL(HX_INVALID, "the transfer names groups, but the namespace has none");
    if (!in->reader.shaped)
        return hx_client_job_check_room(in->job, announced->blocks * announced->layers * announced->row_bytes);
    /* A shard's parent key stands for the namespace that was located, whatever an owner calls it. */
    bool same = announced->row_bytes == known->row_bytes && announced->block_tokens == known->block_tokens &&
                (in->owner || memcmp(announced->spec, known->spec, sizeof known->spec) == 0);
    return same ? HX_OK : HX_FAIL(HX_NOT_FOUND, "the namespace was replaced during the get");
}

static hx_status write_bytes(void *context, uint64_t offset, hx_span bytes)
{
    return hx_client_job_deliver(((const resumable_get *)context)->job, offset, bytes);
}

static void *place_bytes(void *context, uint64_t offset, size_t size)
{
    return hx_client_job_place(((const resumable_get *)context)->job, offset, size);
}

static hx_status end_layer(void *context, uint32_t layer, uint64_t matched_tokens)
{
    return hx_client_job_end_layer(((const resumable_get *)context)->job, layer, matched_tokens);
}

static hx_status check_groups(void *context, const hx_get_groups *announced)
{
    return hx_client_job_announce(((const resumable_get *)context)->job, announced);
}

/* ---- Calls */

/* An owner knows a shard as a chain of its own, so the part counts from there. */
static Helixkv__V1__Chain chain_of_shard(const resumable_get *in, Helixkv__V1__Part *part)
{
    assert(in->route);
    Helixkv__V1__Chain chain = in->job->chain;
    hx_range blocks = in->route->shard_blocks;
    uint64_t block_tokens = in->reader.shape.block_tokens;
    chain.token_ids += blocks.first * block_tokens;
    chain.n_token_ids = HX_MIN(chain.n_token_ids / block_tokens - blocks.first, blocks.count) * block_tokens;
    chain.salt = (ProtobufCBinaryData){0};
    chain.run = (Helixkv__V1__Run *)&in->route->shard;
    part->first_block -= blocks.first;
    return chain;
}

static hx_status read_responses(resumable_get *in, hx_call *call, const hx_shared_region *shared)
{
    hx_get_source source = {.call = call, .must_have_all = in->owner != NULL};
    if (shared->buffer) {
        source.region = &shared->region;
        source.ring = hx_client_buffer_bytes(shared->buffer);
    }
    hx_status status = hx_get_reader_read(&in->reader, &source);
    in->final = in->reader.ended || in->reader.refused || in->reader.lost;
    if (status == HX_OK && in->job->transfer.sink && in->reader.delivered > in->reader.offset)
        return HX_FAIL(HX_UNAVAILABLE, "the connection broke within a block that the server no longer has; get again");
    return status;
}

static hx_status attempt(resumable_get *in, hx_shared_region *shared)
{
    const hx_client_job *job = in->job;
    Helixkv__V1__Part part;
    if (!hx_get_reader_resume(&in->reader, &part))
        return HX_OK;
    if (shared->buffer && !shared->region.ring) {
        shared->region.offset += in->reader.first_offset;
        shared->region.size -= in->reader.first_offset;
    }
    hx_client_task task = job->task;
    task.plan =
        &(hx_data_plan){.bytes = job->transfer.buffer ? job->transfer.size : UINT64_MAX,
                        .has_region = shared->buffer != NULL,
                        .is_parallel = in->owner || job->transfer.connections > 1 || (in->route && in->route->groups)};
    Helixkv__V1__Chain chain = job->chain;
    if (in->owner) {
        task.peer = in->owner;
        chain = chain_of_shard(in, &part);
    }
    Helixkv__V1__GetRequest request = HELIXKV__V1__GET_REQUEST__INIT;
    request.chain = &chain;
    request.checked = !task.client->embedded;
    request.part = &part;
    request.by_layer = job->transfer.by_layer;
    request.region = shared->buffer ? &shared->region : NULL;
    hx_call *call;
    HX_TRY(hx_client_task_begin(&task, shared->buffer ? HX_STORE_METHOD("GetLocal") : HX_STORE_METHOD("Get"),
                                &request.base, !shared->region.ring, &call));
    hx_status status = read_responses(in, call, shared);
    if (in->path != HX_PATH_DIRECT && !in->owner)
        in->path = hx_client_path_of(call);
    hx_call_free(call);
    return status;
}

static hx_status attempt_best_path(resumable_get *in)
{
    hx_shared_region shared = {0};
    if (!in->route)
        HX_TRY(hx_shared_region_begin(&in->job->task, &in->job->transfer, &shared));
    hx_status status = attempt(in, &shared);
    in->final |= !hx_shared_region_end(&shared, status);
    /* The server that answered may not be the one that has the buffer. */
    if (status == HX_UNAVAILABLE && shared.buffer && !in->reader.started && !in->final)
        return attempt(in, &(hx_shared_region){0});
    return status;
}

/* Only damage in a row counts, as a long get over a poor link may meet any amount of it. */
static hx_status attempt_until_intact(resumable_get *in)
{
    for (int tries = 1;; tries++) {
        uint64_t before = in->reader.delivered;
        hx_status status = attempt_best_path(in);
        tries = in->reader.delivered > before ? 1 : tries;
        if (!in->reader.damaged || in->final || tries == HX_DAMAGE_TRIES)
            return status;
    }
}

static hx_status ask_server(resumable_get *in)
{
    const hx_client_task *task = &in->job->task;
    int64_t give_up_ns = 0;
    hx_status status;
    for (uint64_t before = 0; (status = attempt_until_intact(in)) == HX_UNAVAILABLE && in->reader.shaped && !in->final;
         before = in->reader.delivered) {
        if (!give_up_ns || in->reader.delivered > before)
            give_up_ns = hx_client_task_deadline_in(task, RESUME_MS);
        if (hx_now_ns() >= give_up_ns)
            break;
        HX_TRY(hx_canceller_pause(task->canceller, RESUME_PAUSE_MS));
    }
    return status;
}

static hx_status ask_owner(resumable_get *in, hx_endpoint *owner)
{
    uint64_t before = in->reader.delivered;
    in->owner = owner;
    hx_status status = attempt(in, &(hx_shared_region){0});
    in->owner = NULL;
    in->final = false;
    if (in->reader.delivered > before)
        in->path = HX_PATH_DIRECT;
    return status;
}

/* The server has the last word. */
static hx_status follow_route(resumable_get *in)
{
    const hx_client_task *task = &in->job->task;
    const hx_get_route *route = in->route;
    bool lacking = false, failed = false;
    for (size_t i = 0; i < route->owner_count; i++) {
        if (!hx_owner_usable(task->client, route->owners[i]))
            continue;
        hx_status status = ask_owner(in, route->owners[i]);
        if (status == HX_OK || status == HX_CANCELLED || in->reader.refused || hx_now_ns() >= task->deadline_ns)
            return status;
        *(hx_owner_note_failure(route->owners[i], status) ? &failed : &lacking) = true;
    }
    if (lacking && route->before_miss)
        HX_TRY(route->before_miss(in->job->transfer.user));
    HX_TRY(ask_server(in));
    /* The server reaches owners that this client cannot. Finding that out for each would cost a wait for each. */
    if (failed && !lacking && in->reader.matched_blocks == in->reader.shape.blocks)
        hx_owners_suspend(task->client);
    return HX_OK;
}

hx_status hx_client_job_get(const hx_client_job *job, const hx_get_route *route, hx_client_result *result_out)
{
    resumable_get in = {.job = job, .route = route, .path = HX_PATH_GRPC};
    hx_part_message part;
    in.reader = (hx_get_reader){.part = *hx_transfer_part(&job->transfer, &part),
                                .by_layer = job->transfer.by_layer,
                                .target = {check_shape, write_bytes, end_layer, &in, check_groups, place_bytes}};
    if (route && route->groups)
        hx_get_reader_set_groups(&in.reader, route->groups);
    else if (route)
        hx_get_reader_set_shape(&in.reader, &route->shape);
    hx_status status = route ? follow_route(&in) : ask_server(&in);
    if (in.reader.lost) {
        job->get_try->lost = true;
        return HX_FAIL(HX_NOT_FOUND, "the resume point is lost");
    }
    HX_TRY(status);
    if (in.reader.has_groups) {
        *result_out = (hx_client_result){.tokens = hx_get_groups_matched_tokens(&in.reader.groups),
                                         .bytes = in.reader.groups.parts.total_bytes,
                                         .path = in.path};
        return HX_OK;
    }
    const hx_get_shape *shape = &in.reader.shape;
    *result_out = (hx_client_result){.tokens = in.reader.matched_blocks * shape->block_tokens,
                                     .bytes = in.reader.matched_blocks * shape->layers * shape->row_bytes,
                                     .path = in.path};
    return HX_OK;
}

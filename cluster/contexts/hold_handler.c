#include "cluster/contexts/hold_handler.h"

#include "cluster/contexts/private.h"
#include "cluster/data/shards.h"

/* For one shard, which may wait for several members and then for the disk. */
enum { SHARD_MS = 2 * 60 * 1000 };
/* A missed delete is made up for after one. */
enum { DELETE_TIMEOUTS = 3 };
/* After a join, all other members turn to the new one at once. Their calls share the threads, which mostly wait for a
 * round trip or a sync. */
enum { MAX_REPAIR_CALLS = 16, REPAIR_THREADS = 64 };

typedef struct hold_job {
    hx_pool_contexts *contexts;
    const Helixkv__Internal__HoldRequest *request;
    atomic_bool *is_behind; /* an earlier hold of its call has waited for a delete in vain */
    const hx_chain *chain;
    hx_replica *replica;
    uint32_t missing_shards;
    bool lacks_file;
} hold_job;

/* A put that carries no bytes makes durable what is here. HX_NOT_FOUND: some of it is not. */
static hx_status make_durable(const hx_chain *shard, int64_t deadline_ns)
{
    hx_put *put;
    HX_TRY(hx_put_start(shard, &(hx_put_options){.durable = true, .deadline_ns = deadline_ns, .first_block = SIZE_MAX},
                        &put));
    return hx_put_finish(put, &(hx_put_result){0});
}

static hx_status check_wanted(const hold_job *job)
{
    if (job->replica->is_being_dropped)
        return HX_FAIL(HX_NOT_FOUND, "the context has been deleted or replaced");
    return hx_node_check_running(job->contexts->node);
}

static hx_status await_bandwidth(const hold_job *job, uint64_t bytes)
{
    while (job->request->repair && !hx_throttle_try(job->contexts->intake, bytes)) {
        HX_TRY(check_wanted(job));
        HX_TRY(hx_canceller_pause(job->contexts->node->stopping, HX_THROTTLE_RETRY_MS));
    }
    return HX_OK;
}

/* These two are for one group. `*is_whole` is cleared if no member has some block. */
static hx_status restore(hold_job *job, uint32_t index, const hx_chain *shard, bool *is_whole)
{
    const hx_chain *chain = hx_chain_group(job->chain, hx_chain_spec(shard)->group);
    uint32_t first = (uint32_t)hx_chain_first_needed(shard);
    hx_range all = hx_shard_blocks(chain, index), blocks = {all.first + first, all.count - first};
    size_t block_bytes = hx_spec_block_bytes(hx_chain_spec(shard)), copied;
    HX_TRY(await_bandwidth(job, blocks.count * block_bytes));
    int64_t deadline_ns = hx_deadline_in_ms(SHARD_MS);
    hx_put *put;
    HX_TRY(hx_put_start(shard, &(hx_put_options){.durable = true, .deadline_ns = deadline_ns, .first_block = first},
                        &put));
    hx_status status = hx_chain_copy(chain, blocks, hx_put_sink(put), deadline_ns, &copied);
    job->contexts->restored_bytes += copied * block_bytes;
    if (status == HX_OK && copied == blocks.count)
        return hx_put_finish(put, &(hx_put_result){0});
    hx_put_abort(put);
    if (job->request->repair)
        hx_throttle_refund(job->contexts->intake, (blocks.count - copied) * block_bytes);
    *is_whole = false;
    return status == HX_UNAVAILABLE ? HX_OK : status; /* another member's silence is not this one's */
}

static hx_status fill_group(hold_job *job, uint32_t index, const hx_chain *shard, bool *is_whole)
{
    size_t blocks = hx_chain_blocks(shard);
    if (hx_chain_first_needed(shard) == blocks ||
        (hx_chain_lookup(shard).blocks == blocks && make_durable(shard, hx_deadline_in_ms(SHARD_MS)) == HX_OK))
        return HX_OK;
    job->replica->is_whole[index] = false;
    return restore(job, index, shard, is_whole);
}

static hx_status fill(hold_job *job, uint32_t index, const hx_chain *shard)
{
    bool is_whole = true, is_durable = hx_chain_is_durable(shard, !job->request->verify);
    for (uint32_t group = 0; !is_durable && group < hx_spec_group_count(hx_chain_spec(shard)); group++)
        HX_TRY(fill_group(job, index, hx_chain_group(shard, group), &is_whole));
    job->missing_shards += !is_whole;
    job->replica->is_whole[index] = is_whole;
    hx_local_shard_warm(shard, job->replica->state.info.pin, hx_deadline_in_ms(SHARD_MS));
    return HX_OK;
}

static hx_status hold_shard(hold_job *job, uint32_t index)
{
    hx_replica *replica = job->replica;
    if (index >= replica->shard_count)
        return HX_FAIL(HX_INVALID, "the context has no run %u", index);
    HX_TRY(check_wanted(job));
    hx_chain *shard;
    HX_TRY(hx_shard_open(job->contexts->node->store, job->chain, index, &shard));
    hx_status status = replica->holds[index]
                           ? HX_OK
                           : hx_shard_pin_take(shard, replica->state.info.pin, false, &replica->holds[index]);
    if (status == HX_OK && job->request->fill)
        status = fill(job, index, shard);
    hx_chain_free(shard);
    return status;
}

/* The sender may let go of its copy on the answer, so this node must not be about to do the same; nor may it bring
 * back what a delete has just removed. Both are checked under the replica's lock, which a delete and a hand-over need
 * too. While the mirror has every delete that this node has begun, its name for the context is enough: a later delete
 * will find the replica. */
static hx_status check_repair(const hold_job *job, const hx_view *view)
{
    const hx_replica_state *state = &job->replica->state;
    bool named = false;
    if (job->request->view != view->digest)
        return HX_FAIL(HX_BUSY, "it sees other members");
    if (hx_delete_tracker_check_mirror(job->contexts->tracker, state->tenant) == HX_OK)
        HX_TRY(hx_replica_is_named(job->contexts->node, state, HX_MIRRORED, &named));
    if (!named && hx_replica_is_named(job->contexts->node, state, HX_FRESH, &named) != HX_OK)
        return HX_BUSY;
    return named ? HX_OK : HX_FAIL(HX_NOT_FOUND, "the context has been deleted or replaced");
}

static hx_status hold_shards(hold_job *job, const hx_view *view)
{
    const Helixkv__Internal__HoldRequest *request = job->request;
    if (request->repair)
        HX_TRY(check_repair(job, view));
    for (size_t i = 0; i < request->n_runs; i++)
        HX_TRY(hold_shard(job, request->runs[i]));
    size_t held = 0;
    for (uint32_t shard = 0; shard < job->replica->shard_count; shard++)
        held += job->replica->holds[shard] != NULL;
    bool settled = request->fill && request->view == view->digest && held == request->n_runs && !job->missing_shards;
    if (!request->repair)
        hx_replica_mark(job->contexts->replicas, job->replica, settled ? view->generation : 0);
    return HX_OK;
}

static hx_status lock_and_hold(hold_job *job, const hx_manifest *manifest)
{
    job->missing_shards = 0;
    HX_TRY(hx_replica_lock_or_add(job->contexts->replicas, manifest, hx_shard_count(job->chain), job->lacks_file,
                                  &job->replica));
    hx_view *view = hx_view_take(job->contexts->members);
    hx_status status = hold_shards(job, view);
    hx_view_release(view);
    hx_replica_unlock(job->contexts->replicas, job->replica);
    return status;
}

static hx_status hold(hold_job *job, const hx_manifest *manifest)
{
    hx_chain *chain;
    int64_t wait_ms = *job->is_behind ? 0 : DELETE_TIMEOUTS * job->contexts->node->timeout_ms;
    if (hx_delete_tracker_await(job->contexts->tracker, manifest->tenant, job->request->deletions,
                                hx_deadline_in_ms(wait_ms)) != HX_OK) {
        *job->is_behind = true;
        return HX_BUSY;
    }
    HX_TRY(hx_manifest_open(job->contexts->node->store, manifest, &chain));
    job->chain = chain;
    hx_status status = lock_and_hold(job, manifest);
    if (status == HX_NO_SPACE && !job->request->repair) { /* a context that has just gone may still have its holds */
        (void)hx_manifest_gc_collect(job->contexts->gc, manifest->tenant, manifest->info.name);
        status = lock_and_hold(job, manifest);
    }
    hx_chain_free(chain);
    return status;
}

static hx_status serve(hx_pool_contexts *contexts, const Helixkv__Internal__HoldRequest *request,
                       atomic_bool *is_behind, Helixkv__Internal__HoldResponse *response)
{
    hx_key key;
    hx_manifest manifest;
    if (request->key.len != sizeof key || !contexts->node->disk_bytes)
        return HX_FAIL(HX_INVALID, "a hold needs a manifest's key, and a member that has a disk tier");
    memcpy(&key, request->key.data, sizeof key);
    hold_job job = {contexts, request, is_behind,
                    .lacks_file = hx_replica_manifest(contexts->replicas, &key, false, &manifest) != HX_OK};
    response->wants_manifest = job.lacks_file && !request->manifest.len;
    if (response->wants_manifest)
        return HX_OK;
    if (job.lacks_file)
        HX_TRY(hx_manifest_read((hx_span){request->manifest.data, request->manifest.len}, &key, &manifest));
    hx_status status = hold(&job, &manifest);
    response->missing_runs = job.missing_shards;
    hx_manifest_free(&manifest);
    return status;
}

hx_status hx_hold_serve(hx_pool_contexts *contexts, const Helixkv__Internal__HoldRequest *request,
                        Helixkv__Internal__HoldResponse *response)
{
    atomic_bool is_behind = false;
    return serve(contexts, request, &is_behind, response);
}

/* ---- Many at once */

typedef struct hold_answer {
    Helixkv__Internal__HoldResponse message;
    hx_error error;
} hold_answer;

typedef struct hold_batch {
    hx_pool_contexts *contexts;
    const Helixkv__Internal__HoldManyRequest *request;
    hold_answer *answers;
    atomic_size_t next;
    atomic_bool is_behind;
} hold_batch;

static void serve_some(void *context, size_t thread)
{
    (void)thread;
    hold_batch *batch = context;
    for (size_t index; (index = batch->next++) < batch->request->n_holds;) {
        hold_answer *own = &batch->answers[index];
        hx_status status = serve(batch->contexts, batch->request->holds[index], &batch->is_behind, &own->message);
        if (status == HX_OK)
            continue;
        hx_error_save(&own->error, *hx_last_error() ? status : HX_FAIL(status, "it has failed"));
        own->message.error = own->error.text;
        own->message.is_busy = status == HX_BUSY || status == HX_CANCELLED;
    }
}

hx_status hx_hold_serve_many(hx_pool_contexts *contexts, const Helixkv__Internal__HoldManyRequest *request,
                             Helixkv__Internal__HoldManyResponse *response)
{
    size_t count = request->n_holds;
    if (count > HX_MAX_HOLDS)
        return HX_FAIL(HX_INVALID, "a call has at most %d holds", HX_MAX_HOLDS);
    if (!(response->holds =
              (Helixkv__Internal__HoldResponse **)calloc(count + 1, sizeof(void *) + sizeof(hold_answer))))
        return HX_OUT_OF_MEMORY();
    hold_batch batch = {contexts, request, .answers = (hold_answer *)(response->holds + count)};
    for (; response->n_holds < count; response->n_holds++)
        helixkv__internal__hold_response__init(response->holds[response->n_holds] =
                                                   &batch.answers[response->n_holds].message);
    uint64_t calls = ++contexts->repair_calls;
    if (calls <= MAX_REPAIR_CALLS)
        hx_for_each_peer(HX_MIN(count, REPAIR_THREADS / calls), serve_some, &batch);
    contexts->repair_calls--;
    return calls <= MAX_REPAIR_CALLS ? HX_OK : HX_FAIL(HX_BUSY, "busy: it is restoring other contexts");
}

#include "cluster/deletes/delete_broadcast.h"

#include "cluster/data/shards.h"
#include "cluster/deletes/delete_log.h"
#include "cluster/deletes/private.h"

/* About the most that a batch stands for, where a step has many. Its steps are a multiple of 8, for `deleted_bits`. */
enum { MAX_BATCH_BLOCKS = 1 << 20 };

typedef struct broadcast_job {
    const hx_delete *what;
    hx_view *view;
    Helixkv__Internal__ForgetRequest *batches; /* each is a delete of its own in the log */
    size_t batch_count, batch_steps;
    const hx_key *keys;
    hx_key *shard_keys;
    size_t count, step_blocks;

    pthread_mutex_t mutex; /* guards all below */
    uint8_t *deleted_bits;
    bool held;
    hx_error failure;
} broadcast_job;

static hx_status list_keys(broadcast_job *all)
{
    const hx_chain *chain = all->what->chain;
    size_t first = all->what->first_block;
    all->count = chain ? hx_prefix_blocks(hx_chain_steps(chain)) - first : 0;
    all->step_blocks = chain ? hx_step_layout_of(hx_chain_spec(chain)).blocks : 1;
    all->batch_steps = HX_MIN(hx_round_up(MAX_BATCH_BLOCKS / all->step_blocks + 1, 8), HX_DELETE_LOG_BLOCKS);
    if (!(all->deleted_bits = calloc(all->count * all->step_blocks / 8 + 1, 1)))
        return HX_OUT_OF_MEMORY();
    if (!chain)
        return HX_OK;
    all->keys = hx_chain_steps(chain)->keys + 1 + first;
    return hx_shard_list_keys(chain, (hx_range){(uint32_t)first, (uint32_t)all->count}, &all->shard_keys);
}

static bool has_groups(const broadcast_job *all)
{
    return all->what->chain && hx_spec_has_groups(hx_chain_spec(all->what->chain));
}

static Helixkv__Internal__ForgetRequest describe(const broadcast_job *all, size_t first, size_t most)
{
    const hx_delete *what = all->what;
    size_t count = HX_MIN(all->count - first, most);
    Helixkv__Internal__ForgetRequest request = HELIXKV__INTERNAL__FORGET_REQUEST__INIT;
    request.tenant = (char *)what->tenant;
    request.namespace_ = what->chain ? (char *)hx_chain_namespace(what->chain) : "";
    request.context = what->context ? (char *)what->context : "";
    request.purge = what->purge;
    request.whole = what->chain != NULL;
    if (what->namespace_digest)
        request.namespace_digest = (ProtobufCBinaryData){HX_KEY_BYTES, (uint8_t *)what->namespace_digest->bytes};
    if (has_groups(all)) {
        request.step_blocks = (uint32_t)all->step_blocks;
        request.first_step = (uint32_t)(what->first_block + first);
        request.resume_tokens = what->context ? (uint32_t)hx_chain_whole_tokens(what->chain) : 0;
    }
    if (count) {
        request.keys = (ProtobufCBinaryData){count * sizeof(hx_key), (uint8_t *)(all->keys + first)};
        request.run_keys = (ProtobufCBinaryData){count * sizeof(hx_key), (uint8_t *)(all->shard_keys + first)};
    }
    return request;
}

static hx_status send_batch(broadcast_job *all, hx_peer *peer, const Helixkv__Internal__ForgetRequest *request,
                            size_t first)
{
    Helixkv__Internal__ForgetResponse *response;
    size_t count = request->keys.len / sizeof(hx_key) * all->step_blocks;
    HX_TRY(hx_peer_ask(peer, HX_PEER_METHOD("Forget"), &request->base, &helixkv__internal__forget_response__descriptor,
                       all->what->deadline_ns, (void *)&response));
    pthread_mutex_lock(&all->mutex);
    all->held = all->held || response->held;
    for (size_t i = 0; i < HX_MIN(response->deleted_bits.len, hx_div_up(count, 8)); i++)
        all->deleted_bits[first * all->step_blocks / 8 + i] |= response->deleted_bits.data[i];
    pthread_mutex_unlock(&all->mutex);
    hx_message_free(&response->base);
    return HX_OK;
}

/* A member that cannot be reached learns of the delete from the log. */
static void note(broadcast_job *all, hx_status status)
{
    pthread_mutex_lock(&all->mutex);
    if (status != HX_OK && status != HX_UNAVAILABLE)
        hx_error_save(&all->failure, status);
    pthread_mutex_unlock(&all->mutex);
}

/* A context pins a prefix of a full group, so there the first step tells. A namespace with groups may have none. */
static void ask_if_held(void *context, size_t index)
{
    broadcast_job *all = context;
    hx_peer *peer = all->view->members[index].peer;
    size_t count = has_groups(all) ? all->count : 1;
    hx_status status = HX_OK;
    for (size_t first = 0; status == HX_OK && first < count && !peer->suspect; first += all->batch_steps) {
        Helixkv__Internal__ForgetRequest request = describe(all, first, HX_MIN(count, all->batch_steps));
        request.dry_run = true;
        status = send_batch(all, peer, &request, first);
    }
    note(all, status);
}

static void tell_member(void *context, size_t index)
{
    broadcast_job *all = context;
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < all->batch_count; i++)
        status = send_batch(all, all->view->members[index].peer, &all->batches[i], i * all->batch_steps);
    note(all, status);
}

static hx_status log_batches(hx_pool_deletes *deletes, broadcast_job *all)
{
    const hx_delete *what = all->what;
    all->batch_count = HX_MAX(hx_div_up(all->count, all->batch_steps), 1);
    if (!(all->batches = calloc(all->batch_count, sizeof *all->batches)))
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < all->batch_count; i++) {
        all->batches[i] = describe(all, i * all->batch_steps, all->batch_steps);
        HX_TRY(hx_delete_log_append(deletes, what->change, what->conditions, i ? 0 : what->condition_count,
                                    i ? INT64_MAX : what->deadline_ns, &all->batches[i]));
    }
    return HX_OK;
}

static hx_status send_all(hx_pool_deletes *deletes, broadcast_job *all)
{
    const hx_delete *what = all->what;
    HX_TRY(list_keys(all));
    if (what->chain && !what->context)
        hx_for_each_peer(all->view->count, ask_if_held, all);
    HX_TRY(hx_error_restore(&all->failure));
    if (all->held)
        return HX_FAIL(HX_INVALID, "block %zu%s belongs to a named context; delete that, or start at a later block",
                       what->first_block, has_groups(all) ? " or a later one" : "");
    HX_TRY(log_batches(deletes, all));
    hx_for_each_peer(all->view->count, tell_member, all);
    HX_TRY(hx_error_restore(&all->failure));
    if (hx_node_check_running(deletes->node) != HX_OK)
        return HX_FAIL(HX_UNAVAILABLE, "the server is stopping; the other members will finish the delete");
    return HX_OK;
}

hx_status hx_delete_broadcast(hx_pool_deletes *deletes, const hx_delete *what, size_t *deleted_out)
{
    (void)hx_members_refresh(deletes->members, HX_FRESH); /* one may just have joined */
    broadcast_job all = {what, hx_view_take(deletes->members), .mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_status status = send_all(deletes, &all);
    if (status == HX_OK) {
        *deleted_out = 0;
        for (size_t i = 0; i <= all.count * all.step_blocks / 8; i++)
            *deleted_out += (size_t)__builtin_popcount(all.deleted_bits[i]);
    }
    free(all.batches);
    free(all.shard_keys);
    free(all.deleted_bits);
    hx_view_release(all.view);
    return status;
}

hx_status hx_pool_blocks_delete(hx_pool_deletes *deletes, const hx_chain *chain, size_t first_block, bool purge,
                                int64_t deadline_ns, size_t *deleted_out)
{
    *deleted_out = 0;
    hx_delete what = {"delete blocks", hx_chain_spec(chain)->tenant, .chain = chain, .first_block = first_block,
                      .purge = purge,  .deadline_ns = deadline_ns};
    return first_block < hx_prefix_blocks(hx_chain_steps(chain)) ? hx_delete_broadcast(deletes, &what, deleted_out)
                                                                 : HX_OK;
}

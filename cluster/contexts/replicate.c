#include "cluster/contexts/replicate.h"

#include "cluster/data/shard_placement.h"

typedef struct hold_call {
    hx_peer *peer;
    uint32_t *shards;
    size_t shard_count;
    uint32_t missing_shards;
    hx_error error;
} hold_call;

typedef struct hold_plan {
    hx_delete_tracker *tracker;
    const hx_replication *wanted;
    uint64_t view; /* for the requests */
    hold_call *calls;
    size_t count;
    uint32_t call_of[HX_MAX_MEMBERS]; /* counted from 1 */
} hold_plan;

/* `shard` is NULL for the manifest. */
static hx_status assign(hold_plan *all, hx_owners owners, const uint32_t *shard)
{
    const hx_view *view = all->wanted->view;
    if (!all->wanted->repair && owners.count < view->replicas)
        return HX_FAIL(
            HX_UNAVAILABLE,
            "a named context needs %u members that take blocks, and %u can be reached; see `helixkv cluster status`",
            view->replicas, owners.count);
    for (uint32_t i = 0; i < owners.count; i++) {
        uint32_t *place = &all->call_of[owners.members[i]];
        *place = *place ? *place : (uint32_t)++all->count;
        hold_call *own = &all->calls[*place - 1];
        own->peer = view->members[owners.members[i]].peer;
        if (shard && !(own->shard_count & (own->shard_count + 1))) { /* full at 0, 1, 3, 7... */
            uint32_t *longer = reallocarray(own->shards, 2 * own->shard_count + 1, sizeof *longer);
            if (!longer)
                return HX_OUT_OF_MEMORY();
            own->shards = longer;
        }
        if (shard)
            own->shards[own->shard_count++] = *shard;
    }
    return HX_OK;
}

static hx_status ask(const hold_plan *all, hold_call *own)
{
    const hx_replication *wanted = all->wanted;
    if (own->peer->suspect)
        return HX_FAIL(HX_UNAVAILABLE, "the member at %s does not answer", own->peer->address.text);
    Helixkv__Internal__HoldRequest request = HELIXKV__INTERNAL__HOLD_REQUEST__INIT;
    request.key = (ProtobufCBinaryData){HX_KEY_BYTES, (uint8_t *)wanted->manifest->key.bytes};
    request.runs = own->shards;
    request.n_runs = own->shard_count;
    request.fill = wanted->fill;
    request.verify = wanted->verify;
    request.repair = wanted->repair;
    request.view = all->view;
    request.member = own->peer->id;
    request.deletions = hx_delete_tracker_known(all->tracker, wanted->manifest->tenant);
    for (bool sends_manifest = !wanted->fill;; sends_manifest = true) {
        if (sends_manifest)
            request.manifest =
                (ProtobufCBinaryData){wanted->manifest->bytes.size, (uint8_t *)wanted->manifest->bytes.bytes};
        Helixkv__Internal__HoldResponse *response;
        HX_TRY(hx_peer_ask(own->peer, HX_PEER_METHOD("Hold"), &request.base,
                           &helixkv__internal__hold_response__descriptor, wanted->deadline_ns, (void *)&response));
        bool again = response->wants_manifest && !sends_manifest;
        own->missing_shards = response->missing_runs;
        hx_message_free(&response->base);
        if (!again)
            return HX_OK;
    }
}

static void make_call(void *context, size_t index)
{
    hold_plan *all = context;
    hx_error_save(&all->calls[index].error, ask(all, &all->calls[index]));
}

static hx_status send_all(hold_plan *all)
{
    const hx_replication *wanted = all->wanted;
    HX_TRY(assign(all, hx_view_owners(wanted->view, &wanted->manifest->key, !wanted->repair), NULL));
    for (uint32_t shard = 0; shard < hx_shard_count(wanted->chain); shard++)
        if (!wanted->shards || wanted->shards[shard])
            HX_TRY(assign(all, hx_shard_owners(wanted->view, wanted->chain, shard, !wanted->repair), &shard));
    for (uint32_t i = 0; !wanted->repair && i < wanted->view->count; i++)
        all->view = wanted->view->members[i].peer->suspect ? 0 : all->view;
    hx_for_each_peer(all->count, make_call, all);
    for (size_t i = 0; i < all->count; i++)
        HX_TRY(hx_error_restore(&all->calls[i].error));
    for (size_t i = 0; i < all->count; i++)
        if (all->calls[i].missing_shards)
            return HX_FAIL(HX_NOT_FOUND, "not all of the blocks are cached in the pool; put the rest");
    return HX_OK;
}

hx_status hx_replicate(hx_delete_tracker *tracker, const hx_replication *wanted)
{
    hold_plan all = {tracker, wanted, wanted->view->digest,
                     .calls = calloc(wanted->view->count + 1, sizeof(hold_call))};
    if (!all.calls)
        return HX_OUT_OF_MEMORY();
    hx_status status = send_all(&all);
    for (size_t i = 0; i < all.count; i++)
        free(all.calls[i].shards);
    free(all.calls);
    return status;
}

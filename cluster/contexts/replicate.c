#include "cluster/contexts/replicate.h"

#include "cluster/data/shard_placement.h"

/* What one member is asked to hold of one context. */
typedef struct hold {
    Helixkv__Internal__HoldRequest request; /* owns its list of shards */
    const hx_replication *wanted;
    hx_peer *peer;
    bool is_open; /* the member has yet to answer it */
    hx_error error;
} hold;

typedef struct hold_plan {
    hx_delete_tracker *tracker;
    hold *holds;
    size_t count, capacity;
    hold **by_member;
    size_t starts[HX_MAX_MEMBERS + 1]; /* of each member's in that */
} hold_plan;

/* ---- Who holds what */

static void attach_manifest(hold *own)
{
    hx_span bytes = own->wanted->manifest->bytes;
    own->request.manifest = (ProtobufCBinaryData){bytes.size, (uint8_t *)bytes.bytes};
}

/* A member that stands in for a suspect cannot tell that it has all of its shards. */
static uint64_t view_digest(const hx_replication *wanted)
{
    for (uint32_t i = 0; !wanted->repair && i < wanted->view->count; i++)
        if (wanted->view->members[i].peer->suspect)
            return 0;
    return wanted->view->digest;
}

/* The context's holds are the plan's last. */
static hx_status find_hold(hold_plan *all, const hx_replication *wanted, hx_peer *peer, hold **hold_out)
{
    for (size_t i = all->count; i-- > 0 && all->holds[i].wanted == wanted;) {
        if (all->holds[i].peer == peer) {
            *hold_out = &all->holds[i];
            return HX_OK;
        }
    }
    if (all->count == all->capacity) {
        hold *longer = reallocarray(all->holds, 2 * all->capacity + HX_MAX_REPLICAS, sizeof *longer);
        if (!longer)
            return HX_OUT_OF_MEMORY();
        all->holds = longer;
        all->capacity = 2 * all->capacity + HX_MAX_REPLICAS;
    }
    hold *own = *hold_out = &all->holds[all->count++];
    *own = (hold){HELIXKV__INTERNAL__HOLD_REQUEST__INIT, wanted, peer, .is_open = true};
    own->request.key = (ProtobufCBinaryData){HX_KEY_BYTES, (uint8_t *)wanted->manifest->key.bytes};
    own->request.fill = wanted->fill;
    own->request.verify = wanted->verify;
    own->request.repair = wanted->repair;
    own->request.view = view_digest(wanted);
    own->request.member = peer->id;
    own->request.deletions = hx_delete_tracker_known(all->tracker, wanted->manifest->tenant);
    if (!wanted->fill)
        attach_manifest(own);
    return HX_OK;
}

static hx_status add_shard(Helixkv__Internal__HoldRequest *request, uint32_t shard)
{
    if (!(request->n_runs & (request->n_runs + 1))) { /* full at 0, 1, 3, 7... */
        uint32_t *longer = reallocarray(request->runs, 2 * request->n_runs + 1, sizeof *longer);
        if (!longer)
            return HX_OUT_OF_MEMORY();
        request->runs = longer;
    }
    request->runs[request->n_runs++] = shard;
    return HX_OK;
}

/* `shard` is NULL for the manifest. */
static hx_status assign(hold_plan *all, const hx_replication *wanted, hx_owners owners, const uint32_t *shard)
{
    const hx_view *view = wanted->view;
    if (!wanted->repair && owners.count < view->replicas)
        return HX_FAIL(
            HX_UNAVAILABLE,
            "a named context needs %u members that take blocks, and %u can be reached; see `helixkv cluster status`",
            view->replicas, owners.count);
    for (uint32_t i = 0; i < owners.count; i++) {
        hold *own;
        HX_TRY(find_hold(all, wanted, view->members[owners.members[i]].peer, &own));
        if (shard)
            HX_TRY(add_shard(&own->request, *shard));
    }
    return HX_OK;
}

static hx_status assign_context(hold_plan *all, const hx_replication *wanted)
{
    bool skips_suspects = !wanted->repair;
    HX_TRY(assign(all, wanted, hx_view_owners(wanted->view, &wanted->manifest->key, skips_suspects), NULL));
    for (uint32_t shard = 0; shard < hx_shard_count(wanted->chain); shard++)
        if (!wanted->shards || wanted->shards[shard])
            HX_TRY(assign(all, wanted, hx_shard_owners(wanted->view, wanted->chain, shard, skips_suspects), &shard));
    return HX_OK;
}

/* ---- Asking one member */

static void take_answer(hold *own, const Helixkv__Internal__HoldResponse *response)
{
    own->is_open = response->wants_manifest && !own->request.manifest.len;
    if (own->is_open)
        attach_manifest(own);
    else if (*response->error)
        hx_error_save(&own->error, HX_FAIL(response->is_busy ? HX_BUSY : HX_IO, "the member at %s: %s",
                                           own->peer->address.text, response->error));
    else if (response->missing_runs)
        hx_error_save(&own->error, HX_FAIL(HX_NOT_FOUND, "not all of the blocks are cached in the pool; put the rest"));
}

static void ask_for_one(hold *own)
{
    Helixkv__Internal__HoldResponse *response;
    hx_status status = HX_OK;
    if (own->peer->suspect)
        status = HX_FAIL(HX_UNAVAILABLE, "the member at %s does not answer", own->peer->address.text);
    while (status == HX_OK && own->is_open) {
        status =
            hx_peer_ask(own->peer, HX_PEER_METHOD("Hold"), &own->request.base,
                        &helixkv__internal__hold_response__descriptor, own->wanted->deadline_ns, (void *)&response);
        if (status == HX_OK) {
            take_answer(own, response);
            hx_message_free(&response->base);
        }
    }
    if (status != HX_OK)
        hx_error_save(&own->error, status);
}

/* For those that are open. `requests` has room for all. */
static hx_status ask_for_many(hold *const *holds, size_t count, Helixkv__Internal__HoldRequest **requests)
{
    hx_peer *peer = holds[0]->peer;
    Helixkv__Internal__HoldManyRequest request = HELIXKV__INTERNAL__HOLD_MANY_REQUEST__INIT;
    request.member = peer->id;
    request.holds = requests;
    for (size_t i = 0; i < count; i++)
        if (holds[i]->is_open)
            requests[request.n_holds++] = &holds[i]->request;
    if (!request.n_holds)
        return HX_OK;
    Helixkv__Internal__HoldManyResponse *response;
    HX_TRY(hx_peer_ask(peer, HX_PEER_METHOD("HoldMany"), &request.base,
                       &helixkv__internal__hold_many_response__descriptor, INT64_MAX, (void *)&response));
    bool is_whole = response->n_holds == request.n_holds;
    for (size_t i = 0; is_whole && i < request.n_holds; i++)
        take_answer(HX_CONTAINER(requests[i], hold, request), response->holds[i]);
    hx_message_free(&response->base);
    return is_whole ? HX_OK : HX_FAIL(HX_IO, "the member at %s left out some answers", peer->address.text);
}

/* The second call brings the manifests that the first asked for. */
static hx_status ask_in_batch(hold *const *holds, size_t count)
{
    Helixkv__Internal__HoldRequest **requests = (Helixkv__Internal__HoldRequest **)calloc(count, sizeof(void *));
    hx_status status = requests ? HX_OK : HX_OUT_OF_MEMORY();
    for (int call = 0; status == HX_OK && call < 2; call++)
        status = ask_for_many(holds, count, requests);
    free((void *)requests);
    return status;
}

static void ask_member(void *context, size_t index)
{
    const hold_plan *all = context;
    hold *const *holds = all->by_member + all->starts[index];
    size_t count = all->starts[index + 1] - all->starts[index];
    bool in_batch = holds[0]->wanted->repair && !holds[0]->peer->suspect;
    hx_status status = in_batch ? ask_in_batch(holds, count) : HX_UNSUPPORTED;
    for (size_t i = 0; i < count; i++) {
        if (holds[i]->is_open && status == HX_UNSUPPORTED) /* also for a member that has yet to be upgraded */
            ask_for_one(holds[i]);
        else if (holds[i]->is_open)
            hx_error_save(&holds[i]->error, status);
    }
}

/* ---- Asking all */

static int by_member(const void *a, const void *b)
{
    const hold *one = *(hold *const *)a, *other = *(hold *const *)b;
    if (one->peer->id != other->peer->id)
        return one->peer->id < other->peer->id ? -1 : 1;
    return (one > other) - (one < other);
}

static hx_status ask_all(hold_plan *all)
{
    if (!(all->by_member = (hold **)calloc(all->count + 1, sizeof(hold *))))
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < all->count; i++)
        all->by_member[i] = &all->holds[i];
    qsort((void *)all->by_member, all->count, sizeof(hold *), by_member);
    size_t members = 0;
    for (size_t i = 0; i < all->count; i++)
        if (!i || all->by_member[i]->peer->id != all->by_member[i - 1]->peer->id)
            all->starts[members++] = i;
    all->starts[members] = all->count;
    hx_for_each_peer(members, ask_member, all);
    return HX_OK;
}

hx_status hx_replicate_many(hx_delete_tracker *tracker, const hx_replication *wanted, size_t count,
                            hx_error *errors_out)
{
    hold_plan all = {.tracker = tracker};
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < count; i++) {
        errors_out[i].status = HX_OK;
        status = assign_context(&all, &wanted[i]);
    }
    if (status == HX_OK)
        status = ask_all(&all);
    for (const hold *own = all.holds; own && own < all.holds + all.count; own++) {
        /* Blocks may be missing only because another member has failed. */
        hx_error *error = &errors_out[own->wanted - wanted];
        if (own->error.status != HX_OK && (error->status == HX_OK || error->status == HX_NOT_FOUND))
            *error = own->error;
        free(own->request.runs);
    }
    free((void *)all.by_member);
    free(all.holds);
    return status;
}

hx_status hx_replicate(hx_delete_tracker *tracker, const hx_replication *wanted)
{
    hx_error error;
    HX_TRY(hx_replicate_many(tracker, wanted, 1, &error));
    return hx_error_restore(&error);
}

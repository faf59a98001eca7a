#include "cluster/data/find_steps.h"

#include "cluster/data/fetch.h"

/* What one request may ask about. It is more than any step has, and keeps both messages within their limit. */
enum { MAX_STEPS = 1 << 17, MAX_BLOCKS = 1 << 22 };

/* ---- A member's answer */

/* The caller frees the bytes. */
static hx_status answer(hx_store *store, const Helixkv__Internal__FindStepsRequest *request,
                        ProtobufCBinaryData *tiers_out)
{
    hx_key_list list = {request->tenant,
                        request->namespace_,
                        .of_shards = true,
                        .keys = (const hx_key *)request->run_keys.data,
                        .count = request->run_keys.len / sizeof(hx_key),
                        .step_blocks = request->step_blocks};
    size_t blocks = list.count * list.step_blocks;
    if (request->run_keys.len % sizeof(hx_key) || blocks > MAX_BLOCKS)
        return HX_FAIL(HX_INVALID, "a search for steps has whole keys, and at most %d blocks", MAX_BLOCKS);
    if (!request->named)
        HX_TRY(hx_store_await_deletes(store, request->tenant, request->deletions));
    uint8_t *tiers = calloc(blocks + 1, 1);
    if (!tiers)
        return HX_OUT_OF_MEMORY();
    hx_store_find_keys(store, &list, tiers, NULL);
    *tiers_out = (ProtobufCBinaryData){blocks, tiers};
    return HX_OK;
}

hx_status hx_find_steps_serve(hx_store *store, hx_call *call, const Helixkv__Internal__FindStepsRequest *request)
{
    Helixkv__Internal__FindStepsResponse response = HELIXKV__INTERNAL__FIND_STEPS_RESPONSE__INIT;
    HX_TRY(answer(store, request, &response.tiers));
    hx_status status = hx_message_send_last(call, &response.base);
    free(response.tiers.data);
    return status;
}

/* ---- Asking */

typedef struct member_query {
    uint32_t member;
    uint32_t *steps; /* counted from the search's first */
    size_t count, capacity;
} member_query;

typedef struct step_search {
    hx_store *store;
    const hx_view *view;
    Helixkv__Internal__FindStepsRequest request; /* but for its keys */
    hx_key *keys;
    member_query *queries; /* one for each member, until the empty ones are taken out */
    size_t query_count;
    int64_t patience_ms;

    pthread_mutex_t mutex; /* guards the tiers */
    hx_step_tiers *found;
} step_search;

static hx_status add_steps(member_query *query, hx_range steps)
{
    if (query->count + steps.count > query->capacity) {
        size_t capacity = 2 * (query->count + steps.count);
        uint32_t *longer = reallocarray(query->steps, capacity, sizeof *longer);
        if (!longer)
            return HX_OUT_OF_MEMORY();
        query->steps = longer;
        query->capacity = capacity;
    }
    for (uint32_t i = 0; i < steps.count; i++)
        query->steps[query->count++] = steps.first + i;
    return HX_OK;
}

/* The members are those that a fetch would try, less those that it would pass over. */
static hx_status assign_shards(step_search *search, const hx_chain *chain, bool everywhere)
{
    const hx_view *view = search->view;
    hx_range all = search->found->steps;
    uint32_t length = hx_shard_steps(chain), candidates[HX_MAX_MEMBERS];
    for (hx_range steps = {0}; steps.first < all.count; steps.first += steps.count) {
        uint32_t first = all.first + steps.first;
        steps.count = HX_MIN(length - first % length, all.count - steps.first);
        hx_shard_place place = hx_shard_place_of(chain, first / length);
        size_t count = hx_shard_candidates(view, &place, everywhere, candidates);
        for (size_t i = 0; i < count; i++) {
            const hx_peer *peer = view->members[candidates[i]].peer;
            if (!peer->suspect && !(search->patience_ms && peer->late))
                HX_TRY(add_steps(&search->queries[candidates[i]], steps));
        }
    }
    return HX_OK;
}

static void drop_empty_queries(step_search *search)
{
    for (uint32_t member = 0; member < search->view->count; member++) {
        search->queries[member].member = member;
        if (search->queries[member].count)
            search->queries[search->query_count++] = search->queries[member];
    }
}

/* Keeps the fastest tier of each block. */
static void merge(step_search *search, const uint32_t *steps, size_t count, ProtobufCBinaryData tiers)
{
    size_t step_blocks = search->found->layout.blocks;
    pthread_mutex_lock(&search->mutex);
    for (size_t i = 0; tiers.len == count * step_blocks && i < count; i++) {
        const uint8_t *given = tiers.data + i * step_blocks;
        uint8_t *known = search->found->tiers + steps[i] * step_blocks;
        for (size_t block = 0; block < step_blocks; block++)
            if (given[block] && (!known[block] || given[block] < known[block]))
                known[block] = given[block];
    }
    pthread_mutex_unlock(&search->mutex);
}

static hx_status ask(step_search *search, uint32_t member, const uint32_t *steps, size_t count, hx_key *keys)
{
    for (size_t i = 0; i < count; i++)
        keys[i] = search->keys[steps[i]];
    Helixkv__Internal__FindStepsRequest request = search->request;
    request.run_keys = (ProtobufCBinaryData){count * sizeof *keys, keys->bytes};
    if (member == search->view->self) {
        ProtobufCBinaryData tiers = {0};
        HX_TRY(answer(search->store, &request, &tiers));
        merge(search, steps, count, tiers);
        free(tiers.data);
        return HX_OK;
    }
    Helixkv__Internal__FindStepsResponse *response;
    hx_peer *peer = search->view->members[member].peer;
    int64_t deadline_ns = search->patience_ms ? hx_deadline_in_ms(search->patience_ms) : INT64_MAX;
    hx_status status = hx_peer_ask(peer, HX_PEER_METHOD("FindSteps"), &request.base,
                                   &helixkv__internal__find_steps_response__descriptor, deadline_ns, (void *)&response);
    if (search->patience_ms)
        hx_peer_note_lateness(peer, status);
    HX_TRY(status);
    merge(search, steps, count, response->tiers);
    hx_message_free(&response->base);
    return HX_OK;
}

static void run_query(void *context, size_t index)
{
    step_search *search = context;
    const member_query *query = &search->queries[index];
    size_t most = HX_MIN(HX_MIN(MAX_STEPS, MAX_BLOCKS / search->found->layout.blocks), query->count);
    hx_key *keys = malloc(most * sizeof *keys);
    for (size_t done = 0; keys && done < query->count; done += most)
        if (ask(search, query->member, query->steps + done, HX_MIN(most, query->count - done), keys) != HX_OK)
            break;
    free(keys);
}

static void run_search(step_search *search, const hx_chain *chain, bool everywhere)
{
    if (hx_shard_list_keys(chain, search->found->steps, &search->keys) != HX_OK)
        return;
    hx_status status = assign_shards(search, chain, everywhere);
    drop_empty_queries(search);
    hx_for_each_peer(status == HX_OK ? search->query_count : 0, run_query, search);
    for (size_t i = 0; i < search->query_count; i++)
        free(search->queries[i].steps);
    free(search->keys);
}

hx_step_tiers *hx_find_steps(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                             const hx_chain *chain, hx_range steps, bool everywhere)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    hx_step_layout layout = hx_step_layout_of(spec);
    hx_view *view = hx_view_take(members);
    step_search search = {node->store,
                          hx_view_for(view, true),
                          HELIXKV__INTERNAL__FIND_STEPS_REQUEST__INIT,
                          .queries = calloc(view->count + 1, sizeof(member_query)),
                          .patience_ms = hx_fetch_patience_ms(node, chain, HX_FETCH_LOOKUP),
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .found = calloc(1, sizeof(hx_step_tiers) + (size_t)steps.count * layout.blocks)};
    search.request.tenant = (char *)spec->tenant;
    search.request.namespace_ = (char *)hx_chain_namespace(chain);
    search.request.step_blocks = layout.blocks;
    search.request.deletions = hx_delete_tracker_known(tracker, spec->tenant);
    search.request.named = hx_chain_is_named(chain);
    if (search.found) {
        search.found->layout = layout;
        search.found->steps = steps;
    }
    if (search.found && search.queries)
        run_search(&search, chain, everywhere);
    free(search.queries);
    hx_view_release(view);
    return search.found;
}

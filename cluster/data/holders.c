#include "cluster/data/holders.h"

#include "cluster/data/shard_placement.h"

/* What one request may ask about. It is more than any step has, and keeps both messages within their limit. */
enum { MAX_STEPS = 1 << 17, MAX_BLOCKS = 1 << 22 };
/* A server takes 64 KiB of a new call unasked, and the rest a round trip later. So a long query is several calls. */
enum { UNASKED_STEPS = 1920, MAX_CALLS = 8 };

/* ---- A member's answer */

/* Both have a zeroed byte for each block. `children` may be NULL. */
static hx_status answer(hx_store *store, const Helixkv__Internal__FindStepsRequest *request, uint8_t *tiers,
                        uint8_t *children)
{
    hx_key_list list = {request->tenant,
                        request->namespace_,
                        .of_shards = true,
                        .keys = (const hx_key *)request->run_keys.data,
                        .count = request->run_keys.len / sizeof(hx_key),
                        .step_blocks = request->step_blocks};
    if (!request->named)
        HX_TRY(hx_store_await_deletes(store, request->tenant, request->deletions));
    hx_store_find_keys(store, &list, tiers, children);
    return HX_OK;
}

hx_status hx_find_steps_serve(hx_store *store, hx_call *call, const Helixkv__Internal__FindStepsRequest *request)
{
    size_t blocks = request->run_keys.len / sizeof(hx_key) * request->step_blocks;
    if (request->run_keys.len % sizeof(hx_key) || blocks > MAX_BLOCKS)
        return HX_FAIL(HX_INVALID, "a search for steps has whole keys, and at most %d blocks", MAX_BLOCKS);
    uint8_t *bytes = calloc(2 * blocks + 1, 1);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    Helixkv__Internal__FindStepsResponse response = HELIXKV__INTERNAL__FIND_STEPS_RESPONSE__INIT;
    response.tiers = (ProtobufCBinaryData){blocks, bytes};
    if (request->counts_children)
        response.children = (ProtobufCBinaryData){blocks, bytes + blocks};
    hx_status status = answer(store, request, response.tiers.data, response.children.data);
    if (status == HX_OK)
        status = hx_message_send_last(call, &response.base);
    free(bytes);
    return status;
}

/* ---- Asking */

/* All that one member is asked about, and its answer. */
struct hx_member_query {
    hx_key *keys;
    size_t count;
    uint8_t *tiers, *children;
};

typedef struct step_search {
    hx_holders *found;
    const hx_node *node;
    Helixkv__Internal__FindStepsRequest request; /* but for its keys */
    int64_t patience_ms;
    bool notes_lateness;
    uint32_t others[HX_MAX_MEMBERS];
} step_search;

static hx_range steps_of(const hx_holders *holders, uint32_t shard)
{
    uint32_t first = shard * holders->shard_steps;
    return (hx_range){first, HX_MIN(holders->shard_steps, holders->steps.first + holders->steps.count - first)};
}

static hx_status list_holding(hx_holders *holders, size_t *capacity, uint32_t shard, uint32_t member)
{
    size_t *count = &holders->ends[shard - holders->shards.first];
    if (*count == *capacity) {
        hx_holding *longer = reallocarray(holders->holdings, 2 * *capacity + HX_FORK_MEMBERS, sizeof *longer);
        if (!longer)
            return HX_OUT_OF_MEMORY();
        holders->holdings = longer;
        *capacity = 2 * *capacity + HX_FORK_MEMBERS;
    }
    holders->holdings[(*count)++] = (hx_holding){member, holders->queries[member].count};
    holders->queries[member].count += steps_of(holders, shard).count;
    return HX_OK;
}

/* The members are this one and those that a fetch would try, less those that it would pass over. */
static hx_status list_holdings(const step_search *search, const hx_chain *chain, bool everywhere)
{
    hx_holders *holders = search->found;
    const hx_view *view = holders->view;
    uint32_t candidates[HX_MAX_MEMBERS];
    size_t capacity = 0;
    for (uint32_t nth = 0, shard = holders->shards.first; nth < holders->shards.count; nth++, shard++) {
        holders->ends[nth] = nth ? holders->ends[nth - 1] : 0;
        HX_TRY(list_holding(holders, &capacity, shard, view->self));
        hx_shard_place place = hx_shard_place_of(chain, shard, hx_holders_keys(holders, shard));
        size_t count = hx_shard_candidates(view, &place, everywhere, candidates);
        for (size_t i = 0; i < count; i++) {
            const hx_peer *peer = view->members[candidates[i]].peer;
            if (candidates[i] != view->self && !peer->suspect && !(search->patience_ms && peer->late))
                HX_TRY(list_holding(holders, &capacity, shard, candidates[i]));
        }
    }
    return HX_OK;
}

static hx_status fill_queries(hx_holders *holders, bool counts_children)
{
    for (hx_member_query *query = holders->queries; query <= holders->queries + holders->view->count; query++) {
        size_t blocks = query->count * holders->layout.blocks;
        if (!blocks)
            continue;
        if (!(query->keys = calloc(query->count * sizeof(hx_key) + (1 + counts_children) * blocks, 1)))
            return HX_OUT_OF_MEMORY();
        query->tiers = (uint8_t *)(query->keys + query->count);
        query->children = counts_children ? query->tiers + blocks : NULL;
    }
    for (uint32_t shard = holders->shards.first; shard < holders->shards.first + holders->shards.count; shard++) {
        hx_holdings all = hx_holders_of(holders, shard);
        for (const hx_holding *own = all.first; own < all.end; own++)
            memcpy(holders->queries[own->member].keys + own->first_step, hx_holders_keys(holders, shard),
                   steps_of(holders, shard).count * sizeof(hx_key));
    }
    return HX_OK;
}

static Helixkv__Internal__FindStepsRequest request_for(const step_search *search, const hx_member_query *query,
                                                       hx_range steps)
{
    Helixkv__Internal__FindStepsRequest request = search->request;
    request.run_keys = (ProtobufCBinaryData){steps.count * sizeof(hx_key), query->keys[steps.first].bytes};
    return request;
}

static hx_status take_answer(const step_search *search, const hx_member_query *query, hx_range steps, hx_call *call)
{
    size_t step_blocks = search->request.step_blocks, first = steps.first * step_blocks,
           count = steps.count * step_blocks;
    Helixkv__Internal__FindStepsResponse *response;
    HX_TRY(hx_peer_receive_result(call, &helixkv__internal__find_steps_response__descriptor, (void *)&response));
    if (response->tiers.len == count)
        memcpy(query->tiers + first, response->tiers.data, count);
    if (query->children && response->children.len == count)
        memcpy(query->children + first, response->children.data, count);
    hx_message_free(&response->base);
    return HX_OK;
}

/* With one call for each `length` of the steps, all at once. */
static hx_status ask(const step_search *search, hx_peer *peer, const hx_member_query *query, hx_range steps,
                     uint32_t length)
{
    int64_t deadline_ns = search->patience_ms ? hx_deadline_in_ms(search->patience_ms) : INT64_MAX;
    hx_call *calls[MAX_CALLS];
    hx_range asked[MAX_CALLS];
    size_t count = 0;
    hx_status status = HX_OK;
    for (uint32_t done = 0; status == HX_OK && done < steps.count; done += length) {
        asked[count] = (hx_range){steps.first + done, HX_MIN(length, steps.count - done)};
        Helixkv__Internal__FindStepsRequest request = request_for(search, query, asked[count]);
        status = hx_call_start(peer->channel, HX_PEER_METHOD("FindSteps"), deadline_ns, search->node->stopping,
                               &calls[count]);
        if (status == HX_OK)
            status = hx_message_send_last(calls[count++], &request.base);
    }
    for (size_t i = 0; i < count; i++) {
        status = status == HX_OK ? take_answer(search, query, asked[i], calls[i]) : status;
        hx_call_free(calls[i]);
    }
    status = hx_peer_note_result(peer, status, deadline_ns);
    if (search->notes_lateness)
        hx_peer_note_lateness(peer, status);
    return status;
}

static void ask_other(void *context, size_t index)
{
    const step_search *search = context;
    const hx_member_query *query = &search->found->queries[search->others[index]];
    hx_peer *peer = search->found->view->members[search->others[index]].peer;
    uint32_t count = (uint32_t)query->count, most = HX_MIN(MAX_STEPS, MAX_BLOCKS / search->request.step_blocks);
    uint32_t length = (uint32_t)HX_MIN(HX_MAX(hx_div_up(count, MAX_CALLS), UNASKED_STEPS), most);
    for (uint32_t done = 0; done < count; done += MAX_CALLS * length)
        if (ask(search, peer, query, (hx_range){done, HX_MIN(MAX_CALLS * length, count - done)}, length) != HX_OK)
            break;
}

static hx_status run_search(step_search *search, const hx_chain *chain, hx_search_scope scope)
{
    hx_holders *holders = search->found;
    const hx_view *view = holders->view;
    if (!holders->ends || !holders->queries)
        return HX_OUT_OF_MEMORY();
    HX_TRY(hx_shard_list_keys(chain, holders->steps, &holders->keys));
    HX_TRY(list_holdings(search, chain, scope == HX_SEARCH_EVERYWHERE));
    HX_TRY(fill_queries(holders, scope == HX_SEARCH_TO_PUT));
    const hx_member_query *own = &holders->queries[view->self];
    if (!own->count)
        return HX_OK;
    Helixkv__Internal__FindStepsRequest request = request_for(search, own, (hx_range){0, (uint32_t)own->count});
    (void)answer(search->node->store, &request, own->tiers, own->children);
    if (scope == HX_SEARCH_TO_READ && !memchr(own->tiers, 0, own->count * holders->layout.blocks))
        return HX_OK;
    size_t count = 0;
    for (uint32_t member = 0; member < view->count; member++)
        if (member != view->self && holders->queries[member].count)
            search->others[count++] = member;
    hx_for_each_peer(count, ask_other, search);
    return HX_OK;
}

hx_holders *hx_holders_find(const hx_fetch_source *source, const hx_chain *chain, hx_range steps, hx_search_scope scope)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    hx_view *taken = hx_view_take(source->members);
    const hx_view *view = hx_view_for(taken, hx_spec_has_groups(spec));
    hx_holders *holders = hx_shard_is_placed_by_stored_key(view) ? malloc(sizeof *holders) : NULL;
    if (!holders) {
        hx_view_release(taken);
        return NULL;
    }
    uint32_t length = hx_shard_steps(chain), first = steps.first / length, end = steps.first + steps.count;
    hx_range shards = {first, steps.count ? (uint32_t)hx_div_up(end, length) - first : 0};
    *holders = (hx_holders){.users = 1,
                            .taken = taken,
                            .view = view,
                            .layout = hx_step_layout_of(spec),
                            .shard_steps = length,
                            .shards = shards,
                            .steps = {first * length, steps.count ? end - first * length : 0},
                            .ends = calloc(shards.count + 1, sizeof *holders->ends),
                            .queries = calloc(view->count + 1, sizeof *holders->queries)};
    step_search search = {holders, source->node, HELIXKV__INTERNAL__FIND_STEPS_REQUEST__INIT,
                          .patience_ms = hx_fetch_patience_ms(source->node, chain, HX_FETCH_LOOKUP)};
    search.notes_lateness = search.patience_ms && scope != HX_SEARCH_TO_LOCATE;
    search.request.tenant = (char *)spec->tenant;
    search.request.namespace_ = (char *)hx_chain_namespace(chain);
    search.request.step_blocks = holders->layout.blocks;
    search.request.deletions = hx_delete_tracker_known(source->tracker, spec->tenant);
    search.request.named = hx_chain_is_named(chain);
    search.request.counts_children = scope == HX_SEARCH_TO_PUT;
    if (run_search(&search, chain, scope) == HX_OK)
        return holders;
    hx_holders_release(holders);
    return NULL;
}

void hx_holders_release(hx_holders *holders)
{
    if (!holders || --holders->users)
        return;
    for (uint32_t member = 0; holders->queries && member <= holders->view->count; member++)
        free(holders->queries[member].keys);
    free(holders->queries);
    free(holders->holdings);
    free(holders->ends);
    free(holders->keys);
    hx_view_release(holders->taken);
    free(holders);
}

/* ---- The answers */

hx_holdings hx_holders_of(const hx_holders *holders, uint32_t shard)
{
    uint32_t nth = shard - holders->shards.first;
    assert(nth < holders->shards.count);
    return (hx_holdings){holders->holdings + (nth ? holders->ends[nth - 1] : 0),
                         holders->holdings + holders->ends[nth]};
}

const hx_key *hx_holders_keys(const hx_holders *holders, uint32_t shard)
{
    return holders->keys + (size_t)(shard - holders->shards.first) * holders->shard_steps;
}

bool hx_holders_cover(const hx_holders *holders, uint32_t group, hx_range blocks)
{
    uint32_t step_blocks = holders->layout.groups[group].count;
    return blocks.first >= holders->steps.first * step_blocks &&
           blocks.first + blocks.count <= (holders->steps.first + holders->steps.count) * step_blocks;
}

static uint32_t shard_length(const hx_holders *holders, uint32_t group)
{
    return holders->shard_steps * holders->layout.groups[group].count;
}

/* Of a block in its member's answer. */
static size_t place_of(const hx_holders *holders, const hx_holding *holding, uint32_t group, uint32_t block)
{
    hx_range own = holders->layout.groups[group];
    size_t step = holding->first_step + block / own.count % holders->shard_steps;
    return step * holders->layout.blocks + own.first + block % own.count;
}

hx_held_run hx_holding_run(const hx_holders *holders, const hx_holding *holding, uint32_t group, hx_range blocks)
{
    const hx_member_query *query = &holders->queries[holding->member];
    hx_held_run run = {.member = holding->member};
    for (; run.blocks < blocks.count; run.blocks++) {
        size_t place = place_of(holders, holding, group, blocks.first + run.blocks);
        if (!query->tiers[place])
            break;
        run.on_disk += query->tiers[place] > HX_DISK;
        run.children = query->children ? query->children[place] : 0;
    }
    return run;
}

hx_held_run hx_holders_longest(const hx_holders *holders, uint32_t group, hx_range blocks)
{
    hx_holdings all = hx_holders_of(holders, blocks.first / shard_length(holders, group));
    hx_held_run best = {0};
    for (const hx_holding *own = all.first; own < all.end; own++) {
        hx_held_run run = hx_holding_run(holders, own, group, blocks);
        uint32_t children = run.blocks == best.blocks ? HX_MAX(run.children, best.children) : run.children;
        if (run.blocks > best.blocks || (run.blocks == best.blocks && run.on_disk < best.on_disk))
            best = run;
        best.children = run.blocks == best.blocks ? children : best.children;
    }
    return best;
}

uint32_t hx_holders_count_on(const hx_holders *holders, const hx_peer *peer, uint32_t group, hx_range blocks)
{
    const hx_view *view = holders->view;
    hx_holdings all = hx_holders_of(holders, blocks.first / shard_length(holders, group));
    for (const hx_holding *own = all.first; own < all.end; own++)
        if (own->member < view->count && view->members[own->member].peer->id == peer->id)
            return hx_holding_run(holders, own, group, blocks).blocks;
    return 0;
}

uint32_t hx_holders_count_among(const hx_holders *holders, hx_owners members, uint32_t group, hx_range blocks)
{
    uint32_t held = 0;
    for (uint32_t i = 0; i < members.count; i++)
        held += hx_holders_count_on(holders, holders->view->members[members.members[i]].peer, group, blocks);
    return held;
}

uint32_t hx_holders_fork_step(const hx_holders *holders, uint32_t group, hx_range blocks)
{
    const hx_key *keys = hx_holders_keys(holders, blocks.first / shard_length(holders, group));
    uint32_t longest = hx_holders_longest(holders, group, blocks).blocks, best = 0, most = 0;
    for (uint32_t step = 0; step < longest / holders->layout.groups[group].count; step++) {
        hx_owners owners = hx_path_owners(holders->view, keys, step ? &keys[step] : NULL, true);
        uint32_t held = hx_holders_count_among(holders, owners, group, blocks);
        best = held > most ? step : best;
        most = HX_MAX(most, held);
        if (held == owners.count * longest)
            break;
    }
    return best;
}

uint32_t hx_holders_match(const hx_holders *holders, uint32_t group, hx_range blocks)
{
    uint32_t length = shard_length(holders, group), matched = 0;
    for (uint32_t found = 1; found && matched < blocks.count; matched += found) {
        uint32_t first = blocks.first + matched;
        hx_range in_shard = {first, HX_MIN(blocks.count - matched, length - first % length)};
        found = hx_holders_longest(holders, group, in_shard).blocks;
    }
    return matched;
}

hx_step_tiers *hx_holders_merge(const hx_holders *holders, hx_range steps)
{
    size_t step_blocks = holders->layout.blocks;
    hx_step_tiers *merged = calloc(1, sizeof *merged + steps.count * step_blocks);
    if (!merged)
        return NULL;
    merged->layout = holders->layout;
    merged->steps = steps;
    for (uint32_t step = steps.first; step < steps.first + steps.count; step++) {
        hx_holdings all = hx_holders_of(holders, step / holders->shard_steps);
        uint8_t *known = merged->tiers + (step - steps.first) * step_blocks;
        for (const hx_holding *own = all.first; own < all.end; own++) {
            const uint8_t *given =
                holders->queries[own->member].tiers + (own->first_step + step % holders->shard_steps) * step_blocks;
            for (size_t block = 0; block < step_blocks; block++)
                if (given[block] && (!known[block] || given[block] < known[block]))
                    known[block] = given[block];
        }
    }
    return merged;
}

#include "cluster/locate.h"

#include "cluster/data/chain_state.h"
#include "cluster/data/shard_placement.h"
#include "rpc/dataplane/convert.h"

/* A member gets its share of this to say what it has. A client can do without the answer, so it is short. */
enum { LOCATE_MS = 2000 };

typedef struct shard_place {
    Helixkv__V1__RunPlace message;
    hx_owners members;
} shard_place;

typedef struct locate_job {
    hx_cluster *cluster;
    const hx_chain *chain;
    const hx_view *view;
    const hx_holders *holders; /* or NULL */
    hx_range blocks;           /* that those are of */
    const Helixkv__V1__Part *get;
    bool reads_disk;
} locate_job;

/* Those that have the most of the blocks, and the most of those in memory first. Among equals it differs each time. */
static hx_owners list_holders(locate_job *job, uint32_t shard, hx_range blocks)
{
    hx_held_run best = hx_holders_longest(job->holders, 0, blocks);
    hx_holdings all = hx_holders_of(job->holders, shard);
    uint64_t ranks[HX_MAX_REPLICAS], seed = hx_mix((uint64_t)hx_now_ns());
    hx_owners listed = {0};
    job->reads_disk |= best.on_disk > 0;
    for (const hx_holding *own = all.first; best.blocks && own < all.end; own++) {
        hx_held_run run = hx_holding_run(job->holders, own, 0, blocks);
        if (run.blocks < best.blocks || run.member == job->view->count)
            continue;
        uint64_t rank = (uint64_t)(run.on_disk > best.on_disk) << 32 | (uint32_t)hx_mix(seed + run.member);
        if (listed.count == HX_MAX_REPLICAS && rank >= ranks[listed.count - 1])
            continue;
        uint32_t place = listed.count < HX_MAX_REPLICAS ? listed.count++ : listed.count - 1;
        for (; place && rank < ranks[place - 1]; place--) {
            ranks[place] = ranks[place - 1];
            listed.members[place] = listed.members[place - 1];
        }
        ranks[place] = rank;
        listed.members[place] = run.member;
    }
    return listed;
}

/* Those of its own placement, unless it is a fork or is still where the first release put it. */
static hx_owners list_owners(const locate_job *job, uint32_t shard, hx_range blocks)
{
    const hx_holders *holders = job->holders;
    const hx_key *keys = hx_holders_keys(holders, shard);
    hx_owners own = hx_path_owners(job->view, keys, NULL, true);
    hx_owners old = hx_view_owners(job->view, &hx_chain_keys(job->chain)[blocks.first + 1], true);
    uint32_t longest = hx_holders_longest(holders, 0, blocks).blocks;
    if (hx_holders_count_among(holders, own, 0, blocks) == own.count * longest)
        return own;
    if (hx_holders_count_among(holders, old, 0, blocks) == old.count * longest)
        return old;
    for (uint32_t i = 0; i < own.count; i++)
        if (hx_holders_count_on(holders, job->view->members[own.members[i]].peer, 0, blocks) == longest)
            return own;
    uint32_t fork = hx_holders_fork_step(holders, 0, blocks);
    return hx_path_owners(job->view, keys, fork ? &keys[fork] : NULL, true);
}

static hx_owners choose_members(locate_job *job, uint32_t shard)
{
    hx_range all = hx_shard_blocks(job->chain, shard);
    uint32_t first = HX_MAX(all.first, job->blocks.first);
    uint32_t end = HX_MIN(all.first + all.count, job->blocks.first + job->blocks.count);
    hx_range blocks = {first, end - first};
    hx_owners listed = {0};
    if (job->holders && first < end)
        listed = job->get ? list_holders(job, shard, blocks) : list_owners(job, shard, blocks);
    if (listed.count && job->get && !job->get->first_layer && !job->get->first_head) /* one slice stands for all */
        hx_hot_copies_note_read(hx_fetcher_hot_copies(job->cluster->fetcher), job->chain, job->holders, blocks, true);
    return listed.count ? listed : hx_shard_owners(job->view, job->chain, shard, true);
}

static hx_status send_places(hx_call *call, locate_job *job, Helixkv__V1__LocateResponse response)
{
    const hx_chain *chain = job->chain;
    shard_place *places = calloc(hx_shard_count(chain) + 1, sizeof *places);
    response.runs = (Helixkv__V1__RunPlace **)calloc(hx_shard_count(chain) + 1, sizeof(void *));
    char *addresses[HX_MAX_MEMBERS];
    uint32_t address_of[HX_MAX_MEMBERS] = {0}; /* counted from 1 */
    response.addresses = addresses;
    for (uint32_t shard = 0; places && response.runs && shard < hx_shard_count(chain); shard++) {
        shard_place *own = &places[shard];
        *own = (shard_place){HELIXKV__V1__RUN_PLACE__INIT, choose_members(job, shard)};
        for (uint32_t *member = own->members.members; member < own->members.members + own->members.count; member++) {
            if (!address_of[*member]) {
                addresses[response.n_addresses++] = job->view->members[*member].peer->address.text;
                address_of[*member] = (uint32_t)response.n_addresses;
            }
            *member = address_of[*member] - 1;
        }
        own->message.parent =
            (ProtobufCBinaryData){HX_KEY_BYTES, hx_chain_steps(chain)->keys[(size_t)shard * response.run_blocks].bytes};
        own->message.owners = own->members.members;
        own->message.n_owners = own->members.count;
        response.runs[response.n_runs++] = &own->message;
    }
    response.in_memory = job->get && job->holders && !job->reads_disk;
    hx_status status = places && response.runs ? hx_message_send_last(call, &response.base) : HX_OUT_OF_MEMORY();
    free(places);
    free((void *)response.runs);
    return status;
}

/* A get reads the blocks that this server has outside its share from here. */
static void find_holders(locate_job *job, uint64_t local_blocks)
{
    const Helixkv__V1__Part *get = job->get;
    uint64_t all = hx_chain_blocks(job->chain), first = get ? HX_MIN(get->first_block, all) : 0;
    uint64_t end = get && get->blocks ? first + HX_MIN(get->blocks, all - first) : all;
    first = get ? HX_MIN(HX_MAX(first, local_blocks), end) : 0;
    job->blocks = (hx_range){(uint32_t)first, (uint32_t)(end - first)};
    job->holders =
        hx_chain_search(hx_fetcher_source(job->cluster->fetcher), job->chain, job->blocks, HX_SEARCH_TO_LOCATE);
}

hx_status hx_locate_serve(hx_cluster *cluster, hx_call *call, const hx_grant *grant,
                          const Helixkv__V1__LocateRequest *request)
{
    const Helixkv__V1__Chain *given = request->chain;
    if (!given || given->n_extras || given->n_keys || given->run)
        return HX_FAIL(HX_INVALID, "only a chain of tokens, without extras, can be located");
    HX_TRY(hx_grant_check_namespace(grant, given->namespace_));
    HX_TRY(hx_store_check_context(cluster->node.store, grant->tenant, given->context));
    hx_chain *chain;
    HX_TRY(hx_chain_read(cluster->node.store, grant->tenant, given, &chain));
    hx_spec_message spec;
    Helixkv__V1__LocateResponse response = HELIXKV__V1__LOCATE_RESPONSE__INIT;
    response.spec = hx_spec_describe(hx_chain_spec(chain), &spec);
    bool has_groups = hx_spec_has_groups(hx_chain_spec(chain));
    response.block_bytes = has_groups ? 0 : hx_spec_block_bytes(hx_chain_spec(chain));
    response.run_blocks = hx_shard_steps(chain);
    response.deletions = hx_delete_tracker_known(cluster->tracker, grant->tenant);
    response.local_blocks = *given->context || has_groups ? 0 : hx_chain_lookup(chain).blocks;
    hx_view *view = hx_view_take(cluster->members);
    locate_job job = {.cluster = cluster, .chain = chain, .get = request->get};
    hx_chain_set_deadline(chain, HX_MIN(hx_call_deadline(call), hx_deadline_in_ms(LOCATE_MS)));
    if (!has_groups)
        find_holders(&job, response.local_blocks);
    job.view = job.holders ? job.holders->view : hx_view_for(view, has_groups);
    hx_status status = send_places(call, &job, response);
    hx_view_release(view);
    hx_chain_free(chain);
    return status;
}

#include "cluster/data/fetch_job.h"

#include "cluster/data/shard_placement.h"

/* Enough for the owners and spares of both placements. */
enum { MAX_LISTED = 2 * (HX_MAX_REPLICAS + 4) };

enum { SEARCH_MS = 60 * 1000 };

typedef struct member_list {
    uint16_t members[MAX_LISTED];
    uint8_t count, tried;
} member_list;

typedef struct opaque_block {
    hx_key key;
    uint32_t slot;
    member_list candidates;
} opaque_block;

typedef struct own_job {
    hx_fetch_job base;
    hx_shard_message *shard;
    hx_view *taken;
    const hx_view *view; /* that numbers the listed members */

    hx_shard_place place; /* these two for a shard, */
    member_list holders;
    size_t count; /* and these for opaque blocks, which leave the list as they arrive */
    opaque_block blocks[];
} own_job;

static void list_member(member_list *list, uint32_t member)
{
    if (list->count < MAX_LISTED)
        list->members[list->count++] = (uint16_t)member;
}

static own_job *add_job(const hx_member_read *read, const hx_chain *chain, uint32_t shard, hx_view *taken,
                        size_t opaque_blocks, hx_link *jobs)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    own_job *job = malloc(sizeof *job + opaque_blocks * sizeof *job->blocks);
    if (!job)
        return NULL;
    *job = (own_job){{.read = *read}, .taken = taken, .view = hx_view_for(taken, hx_spec_has_groups(spec))};
    if (hx_shard_describe(chain, hx_shard_step_range(chain, shard), hx_chain_is_named(chain),
                          hx_delete_tracker_known(read->source->tracker, spec->tenant), &job->shard) != HX_OK) {
        free(job);
        return NULL;
    }
    taken->users++;
    job->base.read.shard = &job->shard->chain;
    hx_list_insert_before(jobs, &job->base.link);
    return job;
}

void hx_fetch_job_free(hx_fetch_job *job)
{
    own_job *own = (own_job *)job;
    hx_view_release(own->taken);
    free(own->shard);
    free(own);
}

static hx_status ask(own_job *job, hx_peer *peer)
{
    hx_status status = hx_member_read_from(&job->base.read, peer);
    if (status != HX_OK)
        hx_error_save(&job->base.failure, status);
    return status;
}

/* ---- A shard */

/* This node's own blocks come first, since they cross no network. */
static void list_holders(own_job *job, const hx_holders *holders, uint32_t shard, uint32_t group, hx_range blocks)
{
    while (blocks.count && job->holders.count < MAX_LISTED) {
        hx_held_run run = hx_holding_run(holders, hx_holders_of(holders, shard).first, group, blocks);
        if (!run.blocks)
            run = hx_holders_longest(holders, group, blocks);
        if (!run.blocks)
            return;
        list_member(&job->holders, run.member);
        blocks = (hx_range){blocks.first + run.blocks, blocks.count - run.blocks};
    }
}

static hx_status make_shard_job(const hx_member_read *read, const hx_chain *chain, hx_range blocks, hx_view *taken,
                                const hx_holders *holders, hx_link *jobs)
{
    uint32_t length = hx_shard_length(chain), shard = blocks.first / length;
    own_job *job = add_job(read, chain, shard, taken, 0, jobs);
    if (!job)
        return HX_OUT_OF_MEMORY();
    job->base.read.blocks = (hx_range){blocks.first % length, blocks.count};
    hx_key stored;
    hx_shard_derive_keys(chain, (hx_range){hx_shard_step_range(chain, shard).first, 1}, &stored);
    job->place = hx_shard_place_of(chain, shard, &stored);
    if (holders)
        list_holders(job, holders, shard, hx_chain_spec(chain)->group, blocks);
    return HX_OK;
}

static bool wants_more(const own_job *job)
{
    return job->base.read.found < job->base.read.blocks.count && job->base.failure.status != HX_CANCELLED;
}

static void ask_candidates(own_job *job)
{
    const hx_fetch_source *source = job->base.read.source;
    if (source->node->disk_bytes)
        (void)ask(job, NULL);
    if (!wants_more(job))
        return;
    hx_view *taken = hx_view_take(source->members);
    const hx_view *view = hx_view_for(taken, job->shard->run.group != NULL);
    uint32_t candidates[HX_MAX_MEMBERS];
    size_t count = hx_shard_candidates(view, &job->place, *job->shard->chain.context, candidates);
    for (size_t i = 0; i < count && wants_more(job); i++)
        if (candidates[i] != view->self)
            (void)ask(job, view->members[candidates[i]].peer);
    hx_view_release(taken);
}

/* A member may lack any of a window's blocks and have the next, so one that was asked before may have more now. */
static void fetch_shard(own_job *job)
{
    const hx_member_read *read = &job->base.read;
    for (size_t i = 0; i < job->holders.count && wants_more(job); i++)
        (void)ask(job, hx_view_other(job->view, job->holders.members[i]));
    for (bool may_gain = true; may_gain && wants_more(job);) {
        uint32_t found_before = read->found;
        ask_candidates(job);
        may_gain = job->shard->run.group && read->found > found_before;
    }
    job->base.missing_slot = read->found < read->blocks.count ? read->found : UINT32_MAX;
}

/* ---- Opaque blocks */

/* UINT32_MAX if none is left. */
static uint32_t next_member(const opaque_block *block)
{
    const member_list *list = &block->candidates;
    return list->tried < list->count ? list->members[list->tried] : UINT32_MAX;
}

static hx_status group_by_member(const hx_member_read *read, const hx_chain *chain, uint32_t first, hx_view *taken,
                                 opaque_block *blocks, size_t count, hx_link *jobs)
{
    while (count) {
        uint32_t member = next_member(blocks);
        size_t own_count = 0, left = 0;
        for (size_t i = 0; i < count; i++)
            own_count += next_member(&blocks[i]) == member;
        own_job *job = add_job(read, chain, first, taken, own_count, jobs);
        if (!job)
            return HX_OUT_OF_MEMORY();
        for (size_t i = 0; i < count; i++)
            *(next_member(&blocks[i]) == member ? &job->blocks[job->count++] : &blocks[left++]) = blocks[i];
        count = left;
    }
    return HX_OK;
}

static hx_status make_opaque_jobs(const hx_member_read *read, const hx_chain *chain, hx_range range, hx_view *taken,
                                  const hx_holders *holders, hx_link *jobs)
{
    opaque_block *blocks = malloc(range.count * sizeof *blocks);
    if (!blocks)
        return HX_OUT_OF_MEMORY();
    uint32_t candidates[HX_MAX_MEMBERS];
    hx_key stored[HX_OPAQUE_BATCH_BLOCKS];
    hx_shard_derive_keys(chain, range, stored);
    for (uint32_t slot = 0, depth = range.first; slot < range.count; slot++, depth++) {
        blocks[slot] = (opaque_block){hx_chain_keys(chain)[depth + 1], .slot = slot};
        hx_held_run held = holders ? hx_holders_longest(holders, 0, (hx_range){depth, 1}) : (hx_held_run){0};
        if (held.blocks)
            list_member(&blocks[slot].candidates, held.member);
        hx_shard_place place = hx_shard_place_of(chain, depth, &stored[slot]);
        size_t count = hx_shard_candidates(taken, &place, false, candidates);
        if (held.blocks && count &&
            !hx_holders_count_on(holders, taken->members[*candidates].peer, 0, (hx_range){depth, 1}))
            read->source->search_until_ns = hx_deadline_in_ms(SEARCH_MS);
        for (size_t i = 0; i < count; i++)
            if (!held.blocks || candidates[i] != held.member)
                list_member(&blocks[slot].candidates, candidates[i]);
    }
    hx_status status = group_by_member(read, chain, range.first, taken, blocks, range.count, jobs);
    free(blocks);
    return status;
}

/* A member that has lacked one block probably lacks the later ones too, so it is their last choice from then on. */
static void pass_over(member_list *list, bool may_have_it)
{
    if (!may_have_it) {
        list->tried++;
        return;
    }
    uint16_t *next = list->members + list->tried, member = *next;
    memmove(next, next + 1, (list->count - list->tried - 1U) * sizeof *next);
    list->members[list->count - 1] = member;
}

/* For all the blocks whose next member it is. Its answer ends at the first that it lacks. */
static void ask_for_opaque(own_job *job, uint32_t member)
{
    ProtobufCBinaryData keys[HX_OPAQUE_BATCH_BLOCKS];
    uint32_t slots[HX_OPAQUE_BATCH_BLOCKS], asked = 0;
    for (opaque_block *block = job->blocks; block < job->blocks + job->count; block++) {
        if (next_member(block) != member)
            continue;
        keys[asked] = (ProtobufCBinaryData){HX_KEY_BYTES, block->key.bytes};
        slots[asked++] = block->slot;
    }
    hx_member_read *read = &job->base.read;
    job->shard->chain.keys = keys;
    job->shard->chain.n_keys = asked;
    read->blocks = (hx_range){0, asked};
    read->slots = slots;
    read->found = 0;
    bool has_failed = ask(job, hx_view_other(job->view, member)) != HX_OK;
    job->shard->chain.keys = NULL;
    read->slots = NULL;
    if (read->found && job->blocks->candidates.tried)
        read->source->search_until_ns = hx_deadline_in_ms(SEARCH_MS);
    size_t left = 0, nth = 0;
    for (opaque_block *block = job->blocks; block < job->blocks + job->count; block++) {
        if (next_member(block) == member) {
            if (nth++ < read->found)
                continue;
            pass_over(&block->candidates, !has_failed && nth > read->found + 1);
        }
        job->blocks[left++] = *block;
    }
    job->count = left;
}

static void fetch_opaque(own_job *job)
{
    while (job->count && next_member(job->blocks) != UINT32_MAX && job->base.failure.status != HX_CANCELLED)
        ask_for_opaque(job, next_member(job->blocks));
    job->base.missing_slot = job->count ? job->blocks->slot : UINT32_MAX;
}

/* ---- Either */

hx_status hx_fetch_jobs_make(const hx_member_read *read, const hx_chain *chain, hx_range blocks,
                             const hx_holders *holders, hx_link *jobs)
{
    hx_view *now = holders ? NULL : hx_view_take(read->source->members), *taken = holders ? holders->taken : now;
    hx_status status = hx_spec_has_tokens(hx_chain_spec(chain))
                           ? make_shard_job(read, chain, blocks, taken, holders, jobs)
                           : make_opaque_jobs(read, chain, blocks, taken, holders, jobs);
    hx_view_release(now);
    return status;
}

void hx_fetch_job_run(hx_fetch_job *job)
{
    own_job *own = (own_job *)job;
    (own->count ? fetch_opaque : fetch_shard)(own);
}

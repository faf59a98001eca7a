#include "base/arith.h"
#include "kvstore/context.h"
#include "tests/sim/sim.h"
#include "tests/support/faulty_io.h"

enum { JOIN_MS = 20 };

/* Drawn before the call, so that the store's answers do not change later ones. */
typedef struct call {
    int which, name;
    size_t step;
    sim_block block; /* one that the context needs */
    uint64_t seed;   /* for the rest */
} call;

static struct {
    hx_lease *lease;
    sim_block block;
    uint32_t version;
} held;

static uint32_t pick(call *now, size_t below)
{
    return (uint32_t)(test_random(&now->seed) % below);
}

static hx_range pick_range(call *now, size_t total)
{
    uint32_t first = pick(now, total);
    return (hx_range){first, 1 + pick(now, total - first)};
}

/* Without a fault, a call may fail only as `allowed`. A timeout is a hang. */
static bool worked(hx_status status, hx_status allowed)
{
    if (status != HX_OK)
        say("  failed: %s", hx_last_error());
    require(status == HX_OK || status == allowed || (has_suffered() && status != HX_TIMEOUT), "status %d: %s",
            (int)status, hx_last_error());
    return status == HX_OK;
}

static void new_version(const sim_blocks *blocks)
{
    sim.version++;
    EACH_BLOCK (block, *blocks)
        promised.blocks[block->id].newest = sim.version;
}

static hx_status append(call *now, hx_group_put *writing, const sim_block *block, const hx_slice *slice)
{
    char bytes[MAX_BLOCK_BYTES];
    size_t size = fill_slice(block, sim.version, slice, bytes), cut = pick(now, size);
    HX_TRY(hx_group_put_append(writing, bytes, cut));
    return hx_group_put_append(writing, bytes + cut, size - cut);
}

static hx_status put_blocks(call *now, hx_put_options options, size_t first_step, bool aborts)
{
    hx_chain *chain = open_chain(now->which);
    hx_selection selection = hx_select_all(hx_chain_spec(chain), first_step * STEP_TOKENS);
    sim_blocks blocks = needed_blocks(now->which, first_step, steps_of(now->which));
    hx_group_put *writing = NULL;
    blocks.count = aborts ? pick(now, blocks.count) : blocks.count;
    new_version(&blocks);
    options.deadline_ns = SOON;
    hx_status status = hx_group_put_start(chain, &selection, &options, &writing);
    EACH_BLOCK (block, blocks) {
        hx_slice whole = whole_of(block);
        status = status == HX_OK ? append(now, writing, block, &whole) : status;
    }
    if (status == HX_OK && !aborts)
        status = hx_group_put_finish(writing, &(hx_group_put_result){0});
    else
        hx_group_put_abort(writing);
    hx_chain_free(chain);
    return status;
}

static void put_cached(call *now)
{
    size_t first_step = pick(now, 4) ? 0 : now->step;
    worked(put_blocks(now, (hx_put_options){0}, first_step, !pick(now, 6)), HX_OK);
}

static void promise_durable(int which)
{
    sim_blocks blocks = blocks_of(which);
    EACH_BLOCK (block, blocks)
        promised.blocks[block->id].durable = true;
}

static void put_durable(call *now)
{
    if (worked(put_blocks(now, (hx_put_options){.durable = true}, 0, false), HX_NO_SPACE))
        promise_durable(now->which);
}

static void put_named(call *now)
{
    name_model *name = &promised.names[now->name];
    uint32_t bit = 1U << now->which;
    hx_context_options named = {context_names[now->name], pick(now, 4) || !sim.options.dram_bytes ? HX_DISK : HX_DRAM};
    hx_status status = put_blocks(now, (hx_put_options){.context = &named}, 0, false);
    if (worked(status, HX_NO_SPACE)) {
        *name = (name_model){bit, name->may_be_short & ~bit};
        promise_durable(now->which);
    } else if (has_suffered()) {
        name->may_be_short &= name->may_be;
        name->may_be |= bit;
    }
}

/* Two ranks, each with one head, take turns. */
static void put_slices(call *now)
{
    hx_chain *chain = open_chain(now->which);
    sim_blocks blocks = blocks_of(now->which);
    hx_group_put *ranks[2];
    hx_status status = HX_OK;
    new_version(&blocks);
    for (uint32_t rank = 0; rank < 2; rank++) {
        hx_selection selection = hx_select_all(hx_chain_spec(chain), 0);
        for (size_t group = 0; group < HX_MAX_GROUPS; group++)
            selection.groups[group].slice.heads = (hx_range){rank, 1};
        hx_put_options options = {.deadline_ns = SOON, .write_id = sim.version, .join_ms = JOIN_MS};
        assert_ok(hx_group_put_start(chain, &selection, &options, &ranks[rank]));
    }
    for (uint32_t turn = 0; turn < 2 * blocks.count && status == HX_OK; turn++) {
        const sim_block *block = &blocks.items[turn / 2];
        status = append(now, ranks[turn % 2], block, &(hx_slice){whole_of(block).layers, {turn % 2, 1}});
    }
    for (size_t rank = 0; rank < 2; rank++) {
        if (status == HX_OK)
            status = hx_group_put_finish(ranks[rank], &(hx_group_put_result){0});
        else
            hx_group_put_abort(ranks[rank]);
    }
    worked(status, HX_OK);
    hx_chain_free(chain);
}

static void get_whole(call *now)
{
    bool served[BLOCKS] = {false};
    read_context(now->which, served);
    observe();
    if (!has_suffered()) /* a drive that has failed may be set aside, with what is on it */
        check_kept(now->which, served);
}

static void get_named(call *now)
{
    bool served[BLOCKS] = {false};
    int which = check_name(now->name);
    if (which != ABSENT)
        read_context(which, served);
    observe();
    if (!has_suffered())
        check_named_is_whole(now->name, which, served);
}

static void resume(call *now)
{
    assert_ok(hx_store_await_loaded(store, SOON));
    hx_chain *chain = open_chain(now->which);
    size_t steps = hx_chain_lookup(chain).blocks * hx_chain_spec(chain)->block_tokens / STEP_TOKENS;
    hx_chain_free(chain);
    observe();
    check_match(now->which, steps, !has_suffered());
    sim_blocks blocks = needed_blocks(now->which, 0, steps);
    read_blocks(&blocks, (bool[BLOCKS]){false});
}

static void get_layers(call *now)
{
    hx_chain *chain = open_chain(now->which);
    const hx_chain *group = hx_chain_group(chain, now->block.group);
    sim_blocks possible = possible_blocks(now->which, 0);
    const sim_block *first = possible.items;
    while (first->id != now->block.id)
        first++;
    hx_slice whole = whole_of(first);
    hx_range blocks = {first->depth, 1 + pick(now, hx_chain_blocks(group) - first->depth)};
    hx_range layers = pick_range(now, whole.layers.count);
    hx_lease *lease;
    size_t ready = 0;
    assert_ok(hx_lease_start_window(group, blocks, layers, SOON, &lease));
    for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer++) {
        hx_slice row = {{layer, 1}, whole.heads};
        assert_ok(hx_lease_wait_layer(lease, layer, SOON, &ready));
        for (size_t i = 0; i < ready; i++)
            check_served(first + i, &row, joined(hx_lease_layers(lease, i, (hx_range){layer, 1})));
    }
    hx_slice part = {layers, pick_range(now, whole.heads.count)};
    assert_ok(hx_lease_wait(lease, SOON, &ready));
    for (size_t i = 0; i < ready; i++) {
        char bytes[MAX_BLOCK_BYTES];
        read_slice(lease, i, hx_chain_spec(group), part, bytes);
        check_served(first + i, &part, bytes);
    }
    hx_lease_release(lease);
    hx_chain_free(chain);
}

/* Either way, reads are left in flight for the next calls to meet. */
static void prefetch_or_give_up(call *now)
{
    hx_chain *chain = open_chain(now->which);
    hx_range steps = hx_scaled(pick_range(now, steps_of(now->which)), STEP_TOKENS);
    hx_selection selection = hx_select_all(hx_chain_spec(chain), steps.first);
    hx_lease *lease = NULL;
    if (pick(now, 2))
        assert_ok(hx_chain_prefetch_groups(chain, &selection, steps.first + steps.count, &(hx_match){0}));
    else
        assert_ok(hx_lease_start(hx_chain_group(chain, now->block.group), now->block.depth, 4, SOON, &lease));
    hx_lease_release(lease);
    hx_chain_free(chain);
}

static uint32_t held_version(void)
{
    hx_slice whole = whole_of(&held.block);
    return version_of(&held.block, &whole, joined(hx_lease_block(held.lease, 0)));
}

void release_held_lease(void)
{
    require(!held.version || held_version() == held.version, "a leased block changed");
    hx_lease_release(held.lease);
    held.lease = NULL;
    held.version = 0;
}

static void hold_lease(call *now)
{
    hx_chain *chain = open_chain(now->which);
    size_t ready;
    release_held_lease();
    assert_ok(hx_lease_start(hx_chain_group(chain, now->block.group), now->block.depth, 1, SOON, &held.lease));
    assert_ok(hx_lease_wait(held.lease, SOON, &ready));
    held.block = now->block;
    held.version = ready ? held_version() : 0;
    hx_chain_free(chain);
}

static void note_deleted(uint32_t index, bool surely, bool purged)
{
    block_model *block = &promised.blocks[index];
    block->durable = false;
    block->oldest = surely ? sim.version + 1 : block->oldest;
    block->purged_below = surely && purged ? sim.version + 1 : block->purged_below;
}

/* The contexts that may have a name, other than that one. */
static uint32_t named_besides(int index)
{
    uint32_t contexts = 0;
    for (int i = 0; i < NAMES; i++)
        contexts |= i == index ? 0 : promised.names[i].may_be;
    return contexts;
}

static void delete_blocks(call *now)
{
    hx_chain *chain = open_chain(now->which);
    sim_blocks blocks = possible_blocks(now->which, now->step);
    bool purge = !pick(now, 3), may_be_named = false;
    EACH_BLOCK (block, blocks)
        may_be_named = may_be_named || contexts_with(block->id) & named_besides(NAMES);
    hx_status status = hx_chain_delete(chain, now->step, purge, SOON, &(size_t){0});
    hx_chain_free(chain);
    if (may_be_named && status != HX_OK && strstr(hx_last_error(), "named context"))
        return;
    bool done = worked(status, purge ? HX_BUSY : HX_OK);
    say("  purge %d", purge);
    EACH_BLOCK (block, blocks)
        note_deleted(block->id, done, purge);
}

static void delete_named(call *now)
{
    name_model *name = &promised.names[now->name];
    bool purge = !pick(now, 2);
    hx_status status = hx_context_delete(store, HX_DEFAULT_TENANT, context_names[now->name], purge, SOON, &(size_t){0});
    if (status == HX_NOT_FOUND && name->may_be >> ABSENT & 1)
        return;
    bool done = worked(status, purge ? HX_BUSY : HX_OK);
    uint32_t own = name->may_be & ~(1U << ABSENT), others = named_besides(now->name);
    say("  purge %d", purge);
    for (uint32_t block = 0; block < BLOCKS; block++) {
        uint32_t users = contexts_with(block);
        if (contexts_through(block) & own) /* its earlier resume points may go too */
            note_deleted(block, done && (users & own) == own && !(users & others), purge);
    }
    name->may_be_short |= own;
    name->may_be = (done ? 0 : own) | 1U << ABSENT;
}

static void repin(call *now)
{
    hx_tier level = pick(now, 2) || !sim.options.dram_bytes ? HX_DISK : HX_DRAM;
    hx_status status = hx_context_update(store, HX_DEFAULT_TENANT, context_names[now->name], &level, NULL, SOON);
    if (status != HX_NOT_FOUND || !(promised.names[now->name].may_be >> ABSENT & 1))
        worked(status, HX_NO_SPACE);
}

static void flush_or_empty_dram(call *now)
{
    if (pick(now, 4))
        hx_store_evict_all(store, HX_DRAM);
    else
        worked(hx_store_flush(store, SOON), HX_OK);
}

void act(void)
{
#define ACTION(weight, function)                                                                                       \
    {                                                                                                                  \
        weight, #function, function                                                                                    \
    }
    static const struct {
        uint32_t weight; /* they add up to 100 */
        const char *name;
        void (*make)(call *now);
    } actions[] = {ACTION(20, put_cached), ACTION(14, put_durable),       ACTION(10, put_named),
                   ACTION(5, put_slices),  ACTION(4, get_whole),          ACTION(5, resume),
                   ACTION(4, get_named),   ACTION(5, get_layers),         ACTION(6, prefetch_or_give_up),
                   ACTION(3, hold_lease),  ACTION(12, delete_blocks),     ACTION(4, delete_named),
                   ACTION(2, repin),       ACTION(6, flush_or_empty_dram)};
#undef ACTION
    size_t index = 0;
    for (uint32_t left = choose(100); left >= actions[index].weight;)
        left -= actions[index++].weight;
    call now = {.which = (int)choose(CONTEXTS)};
    now.name = (int)choose(NAMES);
    now.step = choose(steps_of(now.which));
    sim_blocks blocks = blocks_of(now.which);
    now.block = blocks.items[choose(blocks.count)];
    now.seed = test_random(&sim.random);
    say("%s: context %d of %zu steps, step %zu, name '%s', after version %u", actions[index].name, now.which,
        steps_of(now.which), now.step, context_names[now.name], sim.version);
    actions[index].make(&now);
}

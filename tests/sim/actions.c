#include "base/arith.h"
#include "kvstore/context.h"
#include "tests/sim/sim.h"
#include "tests/support/faulty_io.h"

enum { JOIN_MS = 20 };

/* Drawn before the call, so that the store's answers do not change later ones. */
typedef struct call {
    int which, name;
    size_t depth;
    uint64_t seed; /* for the rest */
} call;

static struct {
    hx_lease *lease;
    int which;
    size_t depth;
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

static void new_version(int which)
{
    sim.version++;
    for (size_t depth = 0; depth < length_of(which); depth++)
        promised.blocks[block_of(which, depth)].newest = sim.version;
}

static hx_status append(call *now, hx_put *writing, size_t depth, const hx_slice *slice)
{
    char bytes[MAX_BLOCK_BYTES];
    size_t size = fill_slice(now->which, depth, sim.version, slice, bytes), cut = pick(now, size);
    HX_TRY(hx_put_append(writing, bytes, cut));
    return hx_put_append(writing, bytes + cut, size - cut);
}

/* Aborts it if `end` is short of the context. */
static hx_status put_blocks(call *now, hx_put_options options, size_t end)
{
    hx_chain *chain = open_chain(now->which);
    hx_slice whole = whole_of(now->which);
    hx_put *writing = NULL;
    new_version(now->which);
    options.deadline_ns = SOON;
    hx_status status = hx_put_start(chain, &options, &writing);
    for (size_t depth = options.first_block; status == HX_OK && depth < end; depth++)
        status = append(now, writing, depth, &whole);
    if (status == HX_OK && end == length_of(now->which))
        status = hx_put_finish(writing, &(hx_put_result){0});
    else
        hx_put_abort(writing);
    hx_chain_free(chain);
    return status;
}

static void put_cached(call *now)
{
    size_t first = pick(now, 4) ? 0 : now->depth, end = pick(now, 6) ? length_of(now->which) : now->depth;
    worked(put_blocks(now, (hx_put_options){.first_block = first}, end), HX_OK);
}

static void promise_durable(int which)
{
    for (size_t depth = 0; depth < length_of(which); depth++)
        promised.blocks[block_of(which, depth)].durable = true;
}

static void put_durable(call *now)
{
    if (worked(put_blocks(now, (hx_put_options){.durable = true}, length_of(now->which)), HX_NO_SPACE))
        promise_durable(now->which);
}

static void put_named(call *now)
{
    name_model *name = &promised.names[now->name];
    uint32_t bit = 1U << now->which;
    hx_context_options named = {context_names[now->name], pick(now, 4) || !sim.options.dram_bytes ? HX_DISK : HX_DRAM};
    hx_status status = put_blocks(now, (hx_put_options){.context = &named}, length_of(now->which));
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
    hx_slice slices[2];
    hx_put *ranks[2];
    hx_status status = HX_OK;
    new_version(now->which);
    for (uint32_t rank = 0; rank < 2; rank++) {
        slices[rank] = (hx_slice){whole_of(now->which).layers, {rank, 1}};
        hx_put_options options = {
            .deadline_ns = SOON, .slice = &slices[rank], .write_id = sim.version, .join_ms = JOIN_MS};
        assert_ok(hx_put_start(chain, &options, &ranks[rank]));
    }
    for (size_t turn = 0; turn < 2 * length_of(now->which) && status == HX_OK; turn++)
        status = append(now, ranks[turn % 2], turn / 2, &slices[turn % 2]);
    for (size_t rank = 0; rank < 2; rank++) {
        if (status == HX_OK)
            status = hx_put_finish(ranks[rank], &(hx_put_result){0});
        else
            hx_put_abort(ranks[rank]);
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

static void get_layers(call *now)
{
    hx_chain *chain = open_chain(now->which);
    hx_range blocks = pick_range(now, length_of(now->which)), layers = pick_range(now, spec_of(now->which)->layers);
    hx_lease *lease;
    size_t ready = 0;
    assert_ok(hx_lease_start_window(chain, blocks, layers, SOON, &lease));
    for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer++) {
        hx_slice row = {{layer, 1}, whole_of(now->which).heads};
        assert_ok(hx_lease_wait_layer(lease, layer, SOON, &ready));
        for (size_t i = 0; i < ready; i++)
            check_served(now->which, blocks.first + i, &row, joined(hx_lease_layers(lease, i, (hx_range){layer, 1})));
    }
    hx_slice part = {layers, pick_range(now, spec_of(now->which)->kv_heads)};
    assert_ok(hx_lease_wait(lease, SOON, &ready));
    for (size_t i = 0; i < ready; i++) {
        char bytes[MAX_BLOCK_BYTES];
        read_slice(lease, i, spec_of(now->which), part, bytes);
        check_served(now->which, blocks.first + i, &part, bytes);
    }
    hx_lease_release(lease);
    hx_chain_free(chain);
}

/* Either way, reads are left in flight for the next calls to meet. */
static void prefetch_or_give_up(call *now)
{
    hx_chain *chain = open_chain(now->which);
    hx_lease *lease = NULL;
    if (pick(now, 2))
        assert_ok(hx_chain_prefetch(chain, pick_range(now, length_of(now->which)), &(hx_match){0}));
    else
        assert_ok(hx_lease_start(chain, now->depth, 4, SOON, &lease));
    hx_lease_release(lease);
    hx_chain_free(chain);
}

void release_held_lease(void)
{
    hx_slice whole = whole_of(held.which);
    if (held.version)
        require(version_of(held.which, held.depth, &whole, joined(hx_lease_block(held.lease, 0))) == held.version,
                "a leased block changed");
    hx_lease_release(held.lease);
    held.lease = NULL;
    held.version = 0;
}

static void hold_lease(call *now)
{
    hx_chain *chain = open_chain(now->which);
    hx_slice whole = whole_of(now->which);
    size_t ready;
    release_held_lease();
    assert_ok(hx_lease_start(chain, now->depth, 1, SOON, &held.lease));
    assert_ok(hx_lease_wait(held.lease, SOON, &ready));
    held.which = now->which;
    held.depth = now->depth;
    held.version = ready ? version_of(now->which, now->depth, &whole, joined(hx_lease_block(held.lease, 0))) : 0;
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
    bool purge = !pick(now, 3), may_be_named = contexts_with(block_of(now->which, now->depth)) & named_besides(NAMES);
    hx_status status = hx_chain_delete(chain, now->depth, purge, SOON, &(size_t){0});
    hx_chain_free(chain);
    if (may_be_named && status != HX_OK && strstr(hx_last_error(), "named context"))
        return;
    bool done = worked(status, purge ? HX_BUSY : HX_OK);
    say("  purge %d", purge);
    for (size_t depth = now->depth; depth < length_of(now->which); depth++)
        note_deleted(block_of(now->which, depth), done, purge);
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
        if (users & own)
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
    } actions[] = {ACTION(20, put_cached),        ACTION(14, put_durable),        ACTION(10, put_named),
                   ACTION(5, put_slices),         ACTION(7, get_whole),           ACTION(4, get_named),
                   ACTION(7, get_layers),         ACTION(6, prefetch_or_give_up), ACTION(3, hold_lease),
                   ACTION(12, delete_blocks),     ACTION(4, delete_named),        ACTION(2, repin),
                   ACTION(6, flush_or_empty_dram)};
#undef ACTION
    size_t index = 0;
    for (uint32_t left = choose(100); left >= actions[index].weight;)
        left -= actions[index++].weight;
    call now = {.which = (int)choose(CONTEXTS)};
    now.name = (int)choose(NAMES);
    now.depth = choose(length_of(now.which));
    now.seed = test_random(&sim.random);
    say("%s: context %d of %zu blocks, depth %zu, name '%s', after version %u", actions[index].name, now.which,
        length_of(now.which), now.depth, context_names[now.name], sim.version);
    actions[index].make(&now);
}

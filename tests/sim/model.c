#include "tests/sim/model.h"

#include "base/arith.h"
#include "kvstore/context.h"
#include "tests/sim/peek.h"

enum { SECTOR = 512 };

const char *const context_names[NAMES] = {"a", "b", "c", "d"};
model promised;

void model_reset(void)
{
    promised = (model){0};
    for (size_t i = 0; i < BLOCKS; i++)
        promised.blocks[i].oldest = 1;
    for (size_t i = 0; i < NAMES; i++)
        promised.names[i].may_be = 1U << ABSENT;
}

model model_between(const model *before, const model *after)
{
    model both = {.has_namespaces = before->has_namespaces};
    bool evicted = before->evictions != after->evictions, damaged = before->damages != after->damages;
    uint32_t interrupted = 0;
    for (uint32_t i = 0; i < BLOCKS; i++) {
        const block_model *a = &before->blocks[i], *b = &after->blocks[i];
        bool lost_and_put_again = (evicted || damaged) && a->newest != b->newest; /* or it may have been */
        both.blocks[i] =
            (block_model){a->oldest, b->newest, a->purged_below, a->durable && b->durable && !lost_and_put_again};
        interrupted |= lost_and_put_again && damaged ? contexts_with(i) : 0;
    }
    for (size_t i = 0; i < NAMES; i++) {
        const name_model *a = &before->names[i], *b = &after->names[i];
        both.names[i] =
            (name_model){a->may_be | b->may_be, (a->may_be_short & a->may_be) | b->may_be_short | interrupted};
    }
    return both;
}

static void excuse_context(int which, excuses given)
{
    hx_chain *chain = open_chain(which);
    sim_blocks blocks = blocks_of(which);
    EACH_BLOCK (block, blocks) {
        if (peek_is_kept_on_disk(store, hx_chain_group(chain, block->group), block->depth))
            continue;
        promised.blocks[block->id].durable = false;
        for (size_t i = 0; given.damage && i < NAMES; i++)
            promised.names[i].may_be_short |= 1U << which;
    }
    hx_chain_free(chain);
}

void model_excuse(excuses given)
{
    promised.evictions += given.eviction;
    promised.damages += given.damage;
    for (int which = 0; which < CONTEXTS && (given.eviction || given.damage); which++)
        excuse_context(which, given);
}

#define BLOCK_FORMAT "block %u of group %u of context %d"
#define BLOCK_VALUES(block) (block)->depth, (block)->group, (block)->which

void check_served(const sim_block *block, const hx_slice *slice, const void *bytes)
{
    const block_model *allowed = &promised.blocks[block->id];
    uint32_t version = version_of(block, slice, bytes);
    require(version >= allowed->oldest, BLOCK_FORMAT " is back after its deletion", BLOCK_VALUES(block));
    require(version <= allowed->newest, BLOCK_FORMAT " has bytes that were never put", BLOCK_VALUES(block));
}

void read_blocks(const sim_blocks *blocks, bool *served)
{
    hx_chain *chain = blocks->count ? open_chain(blocks->items->which) : NULL;
    for (const sim_block *next = blocks->items, *end = next + blocks->count; next < end;) {
        hx_lease *lease;
        size_t count = 1, ready;
        while (next + count < end && next[count].group == next->group)
            count++;
        hx_slice whole = whole_of(next);
        assert_ok(hx_lease_start(hx_chain_group(chain, next->group), next->depth, count, SOON, &lease));
        assert_ok(hx_lease_wait(lease, SOON, &ready));
        for (size_t i = 0; i < ready; i++, next++) {
            check_served(next, &whole, joined(hx_lease_block(lease, i)));
            served[next->id] = true;
        }
        next += !ready;
        hx_lease_release(lease);
    }
    hx_chain_free(chain);
}

void read_context(int which, bool *served)
{
    assert_ok(hx_store_await_loaded(store, SOON)); /* until then a miss proves nothing */
    sim_blocks blocks = blocks_of(which);
    read_blocks(&blocks, served);
}

void check_match(int which, size_t steps, bool kept)
{
    sim_blocks blocks = needed_blocks(which, 0, steps);
    EACH_BLOCK (block, blocks)
        require(promised.blocks[block->id].oldest <= promised.blocks[block->id].newest,
                "%zu steps match without " BLOCK_FORMAT, steps, BLOCK_VALUES(block));
    for (size_t later = steps + 1; kept && later <= steps_of(which); later++) {
        bool whole = true;
        blocks = needed_blocks(which, 0, later);
        EACH_BLOCK (block, blocks)
            whole = whole && promised.blocks[block->id].durable;
        require(!whole, "context %d matches %zu steps, but %zu were put durably", which, steps, later);
    }
}

void check_kept(int which, const bool *served)
{
    sim_blocks blocks = blocks_of(which);
    EACH_BLOCK (block, blocks)
        require(served[block->id] || !promised.blocks[block->id].durable, BLOCK_FORMAT " was put durably, and is lost",
                BLOCK_VALUES(block));
}

int check_name(int index)
{
    hx_context_info info;
    hx_chain *chain = NULL;
    hx_status status = hx_context_open(store, HX_DEFAULT_TENANT, context_names[index], &info, &chain);
    require(status == HX_OK || status == HX_NOT_FOUND, "%s", hx_last_error());
    int which = status == HX_OK ? context_of(chain) : ABSENT;
    hx_chain_free(chain);
    require(promised.names[index].may_be >> which & 1, "the name '%s' has context %d (%d is none), which it may not",
            context_names[index], which, ABSENT);
    return which;
}

void check_named_is_whole(int index, int which, const bool *served)
{
    if (which == ABSENT || promised.names[index].may_be_short >> which & 1)
        return;
    sim_blocks blocks = blocks_of(which);
    EACH_BLOCK (block, blocks)
        require(served[block->id], BLOCK_FORMAT ", named '%s', is lost", BLOCK_VALUES(block), context_names[index]);
}

void check_purged(const char *path)
{
    char *bytes;
    size_t size;
    assert_ok(hx_file_read(path, HX_GIB, &bytes, &size));
    for (size_t at = 0; at + SECTOR <= size; at += SECTOR) { /* every head starts on one */
        stamp found;
        memcpy(&found, bytes + at, sizeof found);
        require(found.magic != STAMP_MAGIC || found.block >= BLOCKS ||
                    found.version >= promised.blocks[found.block].purged_below,
                "%s still holds version %u of a block in step %u of context %u at %zu, after its purge", path,
                found.version, found.block / STEP_BLOCKS % MAX_STEPS, found.block / STEP_BLOCKS / MAX_STEPS, at);
    }
    free(bytes);
}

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

uint32_t contexts_with(uint32_t block)
{
    uint32_t contexts = 0;
    for (int which = 0; which < CONTEXTS; which++)
        if (block % MAX_DEPTH < length_of(which) && block_of(which, block % MAX_DEPTH) == block)
            contexts |= 1U << which;
    return contexts;
}

static void excuse_context(int which, excuses given)
{
    hx_chain *chain = open_chain(which);
    for (size_t depth = 0; depth < length_of(which); depth++) {
        if (peek_is_kept_on_disk(store, chain, depth))
            continue;
        promised.blocks[block_of(which, depth)].durable = false;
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

void check_served(int which, size_t depth, const hx_slice *slice, const void *bytes)
{
    const block_model *block = &promised.blocks[block_of(which, depth)];
    uint32_t version = version_of(which, depth, slice, bytes);
    require(version >= block->oldest, "block %zu of context %d is back after its deletion", depth, which);
    require(version <= block->newest, "block %zu of context %d has bytes that were never put", depth, which);
}

void read_context(int which, bool *served)
{
    hx_chain *chain = open_chain(which);
    hx_slice whole = whole_of(which);
    for (size_t depth = 0; depth < length_of(which);) {
        hx_lease *lease;
        size_t ready;
        assert_ok(hx_lease_start(chain, depth, MAX_DEPTH, SOON, &lease));
        assert_ok(hx_lease_wait(lease, SOON, &ready));
        for (size_t i = 0; i < ready; i++, depth++) {
            check_served(which, depth, &whole, joined(hx_lease_block(lease, i)));
            served[block_of(which, depth)] = true;
        }
        depth += !ready;
        hx_lease_release(lease);
    }
    hx_chain_free(chain);
}

void check_kept(int which, const bool *served)
{
    for (size_t depth = 0; depth < length_of(which); depth++)
        require(served[block_of(which, depth)] || !promised.blocks[block_of(which, depth)].durable,
                "block %zu of context %d was put durably, and is lost", depth, which);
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
    for (size_t depth = 0; depth < length_of(which); depth++)
        require(served[block_of(which, depth)], "block %zu of context %d, named '%s', is lost", depth, which,
                context_names[index]);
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
                "%s still holds version %u of block %u of context %u at %zu, after its purge", path, found.version,
                found.block % MAX_DEPTH, found.block / MAX_DEPTH, at);
    }
    free(bytes);
}

#include "tests/sim/blocks.h"

#include "base/arith.h"

enum { LEFTOVER = 3, HEADS = 2 };

/* Heads are whole sectors. Layers are whole pages in some groups, and not in others. */
static const struct {
    const char *name;
    hx_group_list groups;
} SPACES[] = {{"aligned", {1, {{HX_GROUP_FULL, 2, HEADS, 32, 16, HX_FP16, 32, 0, 1}}}},
              {"unaligned", {1, {{HX_GROUP_FULL, 3, HEADS, 24, 16, HX_FP16, 24, 0, 1}}}},
              {"sliding",
               {3,
                {{HX_GROUP_FULL, 1, HEADS, 32, 16, HX_FP16, 32, 0, 1},
                 {HX_GROUP_WINDOW, 2, HEADS, 48, 8, HX_BF16, 16, 0, 1, 20},
                 {HX_GROUP_STATE, 3, HEADS, 1024, 16, HX_FP32, 0, 0, 1}}}},
              {"chunked",
               {4,
                {{HX_GROUP_STATE, 1, HEADS, 1536, 16, HX_RAW_BYTES, 0, 0, 1},
                 {HX_GROUP_WINDOW, 2, HEADS, 16, 16, HX_FP16, 16, 0, 1, 48, 1},
                 {HX_GROUP_FULL, 2, HEADS, 64, 16, HX_FP16, 0, 0, 4},
                 {HX_GROUP_FULL, 1, HEADS, 16, 16, HX_FP16, 16, 0, 1}}}}};

static size_t lengths[CONTEXTS], shared[CONTEXTS], first_space;
static uint32_t needed_by[BLOCKS], possible_in[BLOCKS];

static size_t space_of(int which)
{
    return (first_space + (size_t)which / FAMILY) % HX_COUNT(SPACES);
}

static const hx_group *group_of(const sim_block *block)
{
    return &SPACES[space_of(block->which)].groups.items[block->group];
}

static uint32_t step_id(int which, size_t step)
{
    size_t owner = (size_t)(step < shared[which] ? which - which % FAMILY : which);
    return (uint32_t)(owner * MAX_STEPS + step);
}

size_t steps_of(int which)
{
    return lengths[which];
}

/* Whether the token at `position` depends on that block. */
static bool is_needed(const hx_group *group, size_t depth, size_t position)
{
    size_t last = (depth + 1) * group->block_tokens - 1;
    if (last >= position)
        return false;
    if (group->kind == HX_GROUP_STATE)
        return last + 1 == position;
    if (group->kind == HX_GROUP_WINDOW && group->chunked)
        return last / group->window_tokens == position / group->window_tokens;
    return group->kind == HX_GROUP_FULL || position - last <= group->window_tokens;
}

sim_blocks possible_blocks(int which, size_t first_step)
{
    const hx_group_list *groups = &SPACES[space_of(which)].groups;
    sim_blocks list = {0};
    for (uint32_t group = 0, place = 0; group < groups->count; group++) {
        uint32_t each = STEP_TOKENS / groups->items[group].block_tokens;
        for (uint32_t depth = (uint32_t)first_step * each; depth < lengths[which] * each; depth++)
            list.items[list.count++] =
                (sim_block){which, group, depth, step_id(which, depth / each) * STEP_BLOCKS + place + depth % each};
        place += each;
    }
    return list;
}

sim_blocks needed_blocks(int which, size_t first_step, size_t end_step)
{
    sim_blocks list = possible_blocks(which, first_step);
    size_t count = 0;
    EACH_BLOCK (block, list)
        if (is_needed(group_of(block), block->depth, end_step * STEP_TOKENS))
            list.items[count++] = *block;
    list.count = count;
    return list;
}

sim_blocks blocks_of(int which)
{
    return needed_blocks(which, 0, lengths[which]);
}

void choose_contexts(uint64_t *seed)
{
    first_space = test_random(seed) % HX_COUNT(SPACES);
    memset(needed_by, 0, sizeof needed_by);
    memset(possible_in, 0, sizeof possible_in);
    for (int which = 0; which < CONTEXTS; which++) {
        lengths[which] = 1 + test_random(seed) % MAX_STEPS;
        shared[which] = test_random(seed) % (MAX_STEPS / 2);
        sim_blocks needed = blocks_of(which), possible = possible_blocks(which, 0);
        EACH_BLOCK (block, needed)
            needed_by[block->id] |= 1U << which;
        EACH_BLOCK (block, possible)
            possible_in[block->id] |= 1U << which;
    }
}

uint32_t contexts_with(uint32_t block)
{
    return needed_by[block];
}

uint32_t contexts_through(uint32_t block)
{
    return possible_in[block];
}

hx_status create_namespaces(void)
{
    for (size_t i = 0; i < HX_COUNT(SPACES); i++) {
        hx_namespace_spec spec = {0};
        HX_TRY(hx_spec_set_groups(&spec, &SPACES[i].groups));
        HX_TRY(hx_store_create_namespace(store, SPACES[i].name, &spec, SOON));
    }
    return HX_OK;
}

hx_slice whole_of(const sim_block *block)
{
    return (hx_slice){{0, group_of(block)->layers}, {0, HEADS}};
}

/* The leftover tokens tell apart contexts that have the same blocks. */
static size_t fill_tokens(int which, uint32_t *tokens_out)
{
    size_t count = lengths[which] * STEP_TOKENS + LEFTOVER;
    for (size_t i = 0; i < count; i++)
        tokens_out[i] = i < count - LEFTOVER ? step_id(which, i / STEP_TOKENS) : (uint32_t)which;
    return count;
}

hx_chain *open_chain(int which)
{
    uint32_t tokens[MAX_STEPS * STEP_TOKENS + LEFTOVER];
    hx_chain *chain;
    size_t count = fill_tokens(which, tokens);
    assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, SPACES[space_of(which)].name, tokens, count, NULL, 0, &chain));
    return chain;
}

int context_of(const hx_chain *chain)
{
    uint32_t expected[MAX_STEPS * STEP_TOKENS + LEFTOVER];
    size_t count;
    const uint32_t *tokens = hx_chain_tokens(chain, &count);
    uint32_t which = count ? tokens[count - 1] : CONTEXTS;
    require(which < CONTEXTS && fill_tokens((int)which, expected) == count &&
                !memcmp(tokens, expected, count * sizeof *tokens),
            "a named context has tokens that were never put");
    return (int)which;
}

size_t fill_slice(const sim_block *block, uint32_t version, const hx_slice *slice, char *bytes_out)
{
    stamp own = {STAMP_MAGIC, block->id, version};
    size_t head_bytes = hx_group_head_bytes(group_of(block));
    char *next = bytes_out;
    for (uint64_t layer = slice->layers.first; layer < slice->layers.first + slice->layers.count; layer++) {
        for (uint64_t head = slice->heads.first; head < slice->heads.first + slice->heads.count; head++) {
            uint64_t word = test_random(&(uint64_t){(uint64_t)version << 32 | own.block << 8 | layer << 4 | head});
            memcpy(next, &own, sizeof own);
            for (size_t at = sizeof own; at < head_bytes; at += sizeof word, word += STAMP_MAGIC)
                memcpy(next + at, &word, sizeof word);
            next += head_bytes;
        }
    }
    return (size_t)(next - bytes_out);
}

uint32_t version_of(const sim_block *block, const hx_slice *slice, const void *bytes)
{
    char expected[MAX_BLOCK_BYTES];
    stamp found;
    memcpy(&found, bytes, sizeof found);
    require(!memcmp(bytes, expected, fill_slice(block, found.version, slice, expected)),
            "wrong bytes in block %u of group %u of context %d", block->depth, block->group, block->which);
    return found.version;
}

#include "tests/sim/blocks.h"

#include "base/arith.h"

enum { TOKENS = HX_DEFAULT_BLOCK_TOKENS, LEFTOVER = 3 };

static const char *const SPACES[] = {"aligned", "unaligned"};
static const hx_namespace_spec SPECS[] = {{{{1}}, 2, 2, 32, TOKENS, HX_FP16}, {{{2}}, 3, 2, 24, TOKENS, HX_FP16}};

static size_t lengths[CONTEXTS], shared[CONTEXTS];

void choose_contexts(uint64_t *seed)
{
    for (int i = 0; i < CONTEXTS; i++) {
        lengths[i] = 1 + test_random(seed) % MAX_DEPTH;
        shared[i] = test_random(seed) % (MAX_DEPTH / 2);
    }
}

hx_status create_namespaces(void)
{
    for (size_t i = 0; i < HX_COUNT(SPACES); i++)
        HX_TRY(hx_store_create_namespace(store, SPACES[i], &SPECS[i], SOON));
    return HX_OK;
}

size_t length_of(int which)
{
    return lengths[which];
}

uint32_t block_of(int which, size_t depth)
{
    size_t owner = (size_t)(depth < shared[which] ? which - which % FAMILY : which);
    return (uint32_t)(owner * MAX_DEPTH + depth);
}

const hx_namespace_spec *spec_of(int which)
{
    return &SPECS[which / FAMILY % 2];
}

hx_slice whole_of(int which)
{
    return (hx_slice){{0, spec_of(which)->layers}, {0, spec_of(which)->kv_heads}};
}

/* The leftover tokens tell apart contexts that have the same blocks. */
static size_t fill_tokens(int which, uint32_t *tokens_out)
{
    size_t count = lengths[which] * TOKENS + LEFTOVER;
    for (size_t i = 0; i < count; i++)
        tokens_out[i] = i < count - LEFTOVER ? block_of(which, i / TOKENS) : (uint32_t)which;
    return count;
}

hx_chain *open_chain(int which)
{
    uint32_t tokens[MAX_DEPTH * TOKENS + LEFTOVER];
    hx_chain *chain;
    size_t count = fill_tokens(which, tokens);
    assert_ok(
        hx_chain_create(store, HX_DEFAULT_TENANT, SPACES[spec_of(which) - SPECS], tokens, count, NULL, 0, &chain));
    return chain;
}

int context_of(const hx_chain *chain)
{
    uint32_t expected[MAX_DEPTH * TOKENS + LEFTOVER];
    size_t count;
    const uint32_t *tokens = hx_chain_tokens(chain, &count);
    uint32_t which = count ? tokens[count - 1] : CONTEXTS;
    require(which < CONTEXTS && fill_tokens((int)which, expected) == count &&
                !memcmp(tokens, expected, count * sizeof *tokens),
            "a named context has tokens that were never put");
    return (int)which;
}

size_t fill_slice(int which, size_t depth, uint32_t version, const hx_slice *slice, char *bytes_out)
{
    stamp own = {STAMP_MAGIC, block_of(which, depth), version};
    size_t head_bytes = hx_spec_head_bytes(spec_of(which));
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

uint32_t version_of(int which, size_t depth, const hx_slice *slice, const void *bytes)
{
    char expected[MAX_BLOCK_BYTES];
    stamp found;
    memcpy(&found, bytes, sizeof found);
    require(!memcmp(bytes, expected, fill_slice(which, depth, found.version, slice, expected)),
            "wrong bytes in block %zu of context %d", depth, which);
    return found.version;
}

#include "rpc/events/batch.h"

enum { FIXARRAY = 0x90, FIXSTR = 0xa0, NIL = 0xc0, FLOAT64 = 0xcb, UINT16 = 0xcd, UINT32 = 0xce, UINT64 = 0xcf };
enum { ARRAY16 = 0xdc, MAX_FIXINT = 0x7f, MAX_FIXARRAY = 15 };
_Static_assert(HX_MAX_CHANGE_TOKENS <= UINT16_MAX && 1 + HX_TIERS * HX_MAX_CHANGES <= UINT16_MAX, "16-bit arrays");

static const char *const MEDIUMS[HX_TIERS] = {[HX_DEVICE] = "GPU", [HX_DRAM] = "CPU", [HX_DISK] = "DISK"};

/* ---- msgpack. Each returns the end of what it wrote. */

static uint8_t *put(uint8_t *out, unsigned type, uint64_t value, size_t bytes)
{
    *out++ = (uint8_t)type;
    while (bytes--)
        *out++ = (uint8_t)(value >> 8 * bytes);
    return out;
}

static uint8_t *put_nil(uint8_t *out)
{
    return put(out, NIL, 0, 0);
}

static uint8_t *put_number(uint8_t *out, uint32_t value)
{
    if (value <= MAX_FIXINT)
        return put(out, value, 0, 0);
    return value <= UINT16_MAX ? put(out, UINT16, value, 2) : put(out, UINT32, value, 4);
}

/* Always at full width: llm-d refuses a hash of any other type. */
static uint8_t *put_hash(uint8_t *out, uint64_t hash)
{
    return put(out, UINT64, hash, 8);
}

static uint8_t *put_array(uint8_t *out, size_t count)
{
    return count <= MAX_FIXARRAY ? put(out, FIXARRAY | count, 0, 0) : put(out, ARRAY16, count, 2);
}

/* Of under 32 bytes. */
static uint8_t *put_word(uint8_t *out, const char *word)
{
    out = put(out, FIXSTR | strlen(word), 0, 0);
    while (*word)
        *out++ = (uint8_t)*word++;
    return out;
}

/* ---- Events */

static uint8_t *put_hashes(uint8_t *out, const hx_changes *changes, hx_range group)
{
    out = put_array(out, group.count);
    for (size_t i = group.first; i < group.first + group.count; i++)
        out = put_hash(out, changes->items[i].hash);
    return out;
}

static uint8_t *put_stored(uint8_t *out, const hx_changes *changes, hx_range group, hx_tier tier)
{
    const hx_change *first = &changes->items[group.first];
    size_t block_tokens = changes->block_tokens;
    out = put_hashes(put_word(put_array(out, 7), "BlockStored"), changes, group);
    out = first->is_first ? put_nil(out) : put_hash(out, first->parent_hash);
    out = put_array(out, group.count * block_tokens);
    for (size_t i = 0; i < group.count * block_tokens; i++)
        out = put_number(out, changes->tokens[group.first * block_tokens + i]);
    out = put_nil(put_number(out, changes->block_tokens)); /* no adapter: one has a namespace of its own */
    return put_word(out, MEDIUMS[tier]);
}

static uint8_t *put_removed(uint8_t *out, const hx_changes *changes, hx_range group, hx_tier tier)
{
    return put_word(put_hashes(put_word(put_array(out, 3), "BlockRemoved"), changes, group), MEDIUMS[tier]);
}

/* The changes that can share events: all alike, and where they store, each block the child of the one before. */
static hx_range group_at(const hx_changes *changes, uint32_t first)
{
    uint32_t end = first + 1;
    for (; end < changes->count; end++) {
        const hx_change *next = &changes->items[end], *last = next - 1;
        if (next->gained != last->gained || next->lost != last->lost ||
            (next->gained && (next->is_first || next->parent_hash != last->hash)))
            break;
    }
    return (hx_range){first, end - first};
}

size_t hx_batch_encode(const hx_changes *changes, double unix_seconds, uint8_t bytes_out[HX_MAX_BATCH_BYTES])
{
    uint64_t time_bits;
    memcpy(&time_bits, &unix_seconds, sizeof time_bits);
    uint8_t *count_place = put(put_array(bytes_out, 3), FLOAT64, time_bits, 8), *out = put(count_place, ARRAY16, 0, 2);
    size_t events = changes->cleared;
    if (changes->cleared)
        out = put_word(put_array(out, 1), "AllBlocksCleared");
    for (uint32_t next = 0; next < changes->count;) {
        hx_range group = group_at(changes, next);
        const hx_change *like = &changes->items[next];
        /* Gains first: a router forgets a hash that no medium has. */
        for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
            out = like->gained >> tier & 1 ? put_stored(out, changes, group, tier) : out;
        for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
            out = like->lost >> tier & 1 ? put_removed(out, changes, group, tier) : out;
        events += (size_t)__builtin_popcount(like->gained | like->lost);
        next += group.count;
    }
    put(count_place, ARRAY16, events, 2);
    return (size_t)(put_nil(out) - bytes_out); /* no data-parallel rank: the router's own setting holds */
}

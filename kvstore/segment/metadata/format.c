#include "kvstore/segment/metadata/format.h"

#include "tiers/common/arena.h"

#include <assert.h>
#include <string.h>
#define XXH_STATIC_LINKING_ONLY /* for a state on the stack */
#include <xxhash.h>
#ifdef HX_XXHASH_DISPATCH
#include <xxh_x86dispatch.h> /* the same function, in the widest vectors that the CPU has */
#endif

/* Before the payload; a checksum of both follows it. */
typedef struct frame {
    char magic[4];
    uint16_t type;
    uint16_t payload_bytes;
    uint64_t sequence;
} frame;
static_assert(sizeof(frame) == 16, "a stored layout");

static const frame BLANK_FRAME = {.magic = {'H', 'X', 'K', 'C'}};

hx_segment_layout hx_segment_layout_of(const hx_namespace_spec *spec, uint32_t slots)
{
    hx_segment_layout layout = {.checksums = sizeof(hx_segment_header) + slots * sizeof(hx_key)};
    layout.tokens = layout.checksums + sizeof(uint64_t) * slots * spec->layers;
    layout.header_end = layout.tokens + sizeof(uint32_t) * slots * spec->block_tokens;
    layout.data = hx_round_up(layout.header_end, HX_DISK_ALIGNMENT);
    layout.stripe_bytes = slots * hx_spec_layer_bytes(spec);
    layout.data_end = layout.data + spec->layers * layout.stripe_bytes;
    layout.total_bytes = hx_round_up(layout.data_end, HX_DISK_ALIGNMENT);
    return layout;
}

uint64_t hx_checksum(const void *bytes, size_t size)
{
    return XXH3_64bits(bytes, size);
}

uint64_t hx_layer_seed(const hx_key *key, uint32_t layer)
{
    return XXH3_64bits_withSeed(key, sizeof *key, layer);
}

uint64_t hx_layer_checksum(const hx_key *key, uint32_t layer, hx_scatter bytes)
{
    uint64_t seed = hx_layer_seed(key, layer);
    if (!bytes.later_count)
        return XXH3_64bits_withSeed(bytes.bytes, bytes.size, seed);
    XXH3_state_t state = {0};
    XXH3_64bits_reset_withSeed(&state, seed);
    for (struct iovec range; hx_scatter_next(&bytes, &range);)
        XXH3_64bits_update(&state, range.iov_base, range.iov_len);
    return XXH3_64bits_digest(&state);
}

const uint32_t *hx_segment_tokens(const hx_namespace_spec *spec, const hx_segment_layout *layout,
                                  const hx_segment_header *header, size_t slot)
{
    return (const uint32_t *)((const char *)header + layout->tokens) + slot * spec->block_tokens;
}

bool hx_segment_key_is_of_tokens(const hx_namespace_spec *spec, const hx_segment_layout *layout,
                                 const hx_segment_header *header, size_t slot)
{
    if (hx_spec_has_groups(spec)) /* a step's tokens may lie in several segments */
        return header->magic[sizeof header->magic - 1] != HX_SEGMENT_OTHER_KEYS;
    const uint32_t *tokens = hx_segment_tokens(spec, layout, header, slot);
    hx_key key = hx_key_child(slot ? &header->keys[slot - 1] : &header->parent, tokens, spec->block_tokens, NULL, 0);
    return hx_key_equal(&key, &header->keys[slot]);
}

uint32_t hx_segment_intact_layers(const hx_namespace_spec *spec, const hx_segment_layout *layout, const char *bytes,
                                  size_t slot)
{
    const hx_key *key = &((const hx_segment_header *)bytes)->keys[slot];
    const uint64_t *checksums = (const uint64_t *)(bytes + layout->checksums) + slot * spec->layers;
    size_t layer_bytes = hx_spec_layer_bytes(spec);
    const char *first = bytes + layout->data + slot * layer_bytes;
    uint32_t layer = 0;
    while (layer < spec->layers &&
           checksums[layer] ==
               hx_layer_checksum(key, layer, hx_scatter_of(first + layer * layout->stripe_bytes, layer_bytes)))
        layer++;
    return layer;
}

static size_t payload_bytes(unsigned type)
{
    if (type == HX_RECORD_NAME || type == HX_RECORD_NAME_DELETED)
        return sizeof(hx_name_record);
    if (type == HX_RECORD_GROUP)
        return sizeof(hx_group);
    return type == HX_RECORD_SEGMENT ? sizeof(hx_segment_record) : 0;
}

size_t hx_record_encode(const hx_record *record, char *bytes_out)
{
    frame head = BLANK_FRAME;
    head.type = (uint16_t)record->type;
    head.payload_bytes = (uint16_t)payload_bytes(record->type);
    head.sequence = record->sequence;
    size_t covered = sizeof head + head.payload_bytes;
    memcpy(bytes_out, &head, sizeof head);
    memcpy(bytes_out + sizeof head, &record->name, head.payload_bytes);
    uint64_t checksum = hx_checksum(bytes_out, covered);
    memcpy(bytes_out + covered, &checksum, sizeof checksum);
    size_t length = covered + sizeof checksum;
    memcpy(bytes_out + length, bytes_out, length);
    return 2 * length;
}

size_t hx_record_decode(const char *bytes, size_t size, hx_record *record_out)
{
    frame head;
    uint64_t checksum;
    if (size < sizeof head || memcmp(bytes, BLANK_FRAME.magic, sizeof head.magic) != 0)
        return 0;
    memcpy(&head, bytes, sizeof head);
    size_t covered = sizeof head + head.payload_bytes;
    if (!head.payload_bytes || head.payload_bytes != payload_bytes(head.type) || size < covered + sizeof checksum)
        return 0;
    memcpy(&checksum, bytes + covered, sizeof checksum);
    if (checksum != hx_checksum(bytes, covered))
        return 0;
    *record_out = (hx_record){.type = (hx_record_type)head.type, .sequence = head.sequence};
    memcpy(&record_out->name, bytes + sizeof head, head.payload_bytes);
    return covered + sizeof checksum;
}

/* The bytes of a pack, which is one object with many blocks of a layer group. Its header has the end of each row, and
 * the rows follow as [layer][slot], so that a whole pack and one layer of it each take one range. A row is one layer of
 * one block: a checksum, and then its bytes as tiers/codec leaves them. Pure functions; any thread. */
#ifndef HX_KVSTORE_BUCKET_PACK_H
#define HX_KVSTORE_BUCKET_PACK_H

#include "kvstore/bucket/records.h"
#include "kvstore/segment/metadata/format.h"

#include <inttypes.h>
#include <stdio.h>

#define HX_PACK_FOLDER "packs/"
enum { HX_ROW_CHECKSUM_BYTES = sizeof(uint64_t) };

typedef struct hx_pack_name {
    char text[32];
} hx_pack_name;

static inline hx_pack_name hx_pack_name_of(uint64_t id)
{
    hx_pack_name name;
    snprintf(name.text, sizeof name.text, HX_PACK_FOLDER "%016" PRIx64, id);
    return name;
}

static inline size_t hx_pack_header_bytes(const hx_pack_record *pack)
{
    return sizeof(uint32_t) * pack->layers * pack->slots;
}

/* The most that a slot takes. */
static inline uint64_t hx_pack_slot_bytes(const hx_pack_record *pack)
{
    return (uint64_t)pack->layers * (sizeof(uint32_t) + HX_ROW_CHECKSUM_BYTES + pack->row_bytes);
}

/* Where a row lies in the object. It is empty if the header is damaged, or the slot was never filled. */
static inline hx_range hx_pack_row(const hx_pack_record *pack, const uint32_t *header, uint32_t layer, uint32_t slot)
{
    size_t row = (size_t)layer * pack->slots + slot;
    uint32_t start = row ? header[row - 1] : (uint32_t)hx_pack_header_bytes(pack), size = header[row] - start;
    bool is_sound = start < header[row] && header[row] <= pack->bytes && size > HX_ROW_CHECKSUM_BYTES &&
                    size - HX_ROW_CHECKSUM_BYTES <= pack->row_bytes;
    return (hx_range){start, is_sound ? size : 0};
}

static inline uint64_t hx_row_checksum_of(const hx_key *key, uint32_t layer, const char *row, size_t size)
{
    return hx_layer_checksum(key, layer, hx_scatter_of(row + HX_ROW_CHECKSUM_BYTES, size - HX_ROW_CHECKSUM_BYTES));
}

static inline bool hx_row_is_intact(const hx_key *key, uint32_t layer, const char *row, size_t size)
{
    uint64_t checksum = size ? hx_row_checksum_of(key, layer, row, size) : 0;
    return size && !memcmp(row, &checksum, sizeof checksum);
}

#endif

/* The bytes of a data directory, apart from how they are used. docs/reference/formats.md describes them.
 * Pure functions, which need no lock. */
#ifndef HX_KVSTORE_SEGMENT_METADATA_FORMAT_H
#define HX_KVSTORE_SEGMENT_METADATA_FORMAT_H

#include "base/scatter.h"
#include "kvstore/schema/spec.h"

#include <assert.h>

/* Version 2 only adds layer groups. A directory stays at 1 until it has some, so that older releases can open it. */
enum { HX_FIRST_FORMAT_VERSION = 1, HX_FORMAT_VERSION = 2, HX_MAX_SEGMENT_SLOTS = 64 };

/* A segment starts with this, then each slot's key, checksums[slot][layer] and tokens[slot][token], padded to a sector.
 * The blocks follow as [layer][slot], so that one layer of them all is one read. */
typedef struct hx_segment_header {
    char magic[8];
    uint64_t id;
    hx_key namespace_digest;
    hx_key parent; /* of slot 0; each later slot's parent is the slot before */
    uint32_t first_depth;
    uint32_t slots;
    hx_key keys[];
} hx_segment_header;
static_assert(sizeof(hx_segment_header) == 88, "a stored layout");
#define HX_SEGMENT_MAGIC                                                                                               \
    {                                                                                                                  \
        'H', 'X', 'K', 'V', 'R', 'U', 'N', '1'                                                                         \
    }

enum { HX_MAX_KEYS_END = sizeof(hx_segment_header) + HX_MAX_SEGMENT_SLOTS * sizeof(hx_key) };

static inline size_t hx_segment_keys_end(uint32_t slots)
{
    return sizeof(hx_segment_header) + slots * sizeof(hx_key);
}

/* In place of the magic's last byte: some key takes more than its tokens, and that more is not stored. */
enum { HX_SEGMENT_OTHER_KEYS = 'K' };

/* Offsets from the start of a segment. */
typedef struct hx_segment_layout {
    size_t checksums;
    size_t tokens;
    size_t header_end;
    size_t data;
    size_t stripe_bytes; /* one layer of every slot */
    size_t data_end;
    size_t total_bytes;
} hx_segment_layout;

hx_segment_layout hx_segment_layout_of(const hx_namespace_spec *spec, uint32_t slots);
uint64_t hx_checksum(const void *bytes, size_t size);
/* Tied to key and layer, so that good bytes in the wrong place fail too. */
uint64_t hx_layer_checksum(const hx_key *key, uint32_t layer, hx_scatter bytes);
/* That is the bytes' XXH3 under this seed. */
uint64_t hx_layer_seed(const hx_key *key, uint32_t layer);
/* Of a header that is whole. */
const uint32_t *hx_segment_tokens(const hx_namespace_spec *spec, const hx_segment_layout *layout,
                                  const hx_segment_header *header, size_t slot);
/* Whether a slot's key comes from its parent's and its tokens alone. With layer groups it takes the header's word. */
bool hx_segment_key_is_of_tokens(const hx_namespace_spec *spec, const hx_segment_layout *layout,
                                 const hx_segment_header *header, size_t slot);
/* How many of a slot's layers, from the first, pass their checksums. `bytes` is the whole segment. */
uint32_t hx_segment_intact_layers(const hx_namespace_spec *spec, const hx_segment_layout *layout, const char *bytes,
                                  size_t slot);

#define HX_CATALOG_FILE "catalog.log"

/* The catalog is a log of these. A name's or a segment's last record is its state. */
typedef enum hx_record_type {
    HX_RECORD_NAME = 1,
    HX_RECORD_NAME_DELETED = 2,
    HX_RECORD_SEGMENT = 3,
    HX_RECORD_GROUP = 4
} hx_record_type;

/* For a namespace with layer groups, the geometry is 0 but for `layers`, which counts the group records just before. */
typedef struct hx_name_record {
    hx_key fingerprint;
    uint32_t layers, kv_heads, head_dim, block_tokens;
    uint16_t dtype, latent_dim;
    char name[HX_MAX_NAME_BYTES + 4]; /* padded with NULs, as is the next */
    char tenant[HX_MAX_TENANT_BYTES + 1];
} hx_name_record;
static_assert(sizeof(hx_name_record) == 248, "a stored layout");

typedef struct hx_segment_record {
    uint64_t id;
    uint64_t offset;
    uint16_t slots;
    uint16_t drive;
    uint32_t first_depth;
    uint64_t live; /* with no bit left, the segment is gone */
    uint64_t header_checksum;
    hx_key namespace_digest;
} hx_segment_record;
static_assert(sizeof(hx_segment_record) == 72, "a stored layout");
/* No segment has this id. As the last record, it marks a clean stop, and its `offset` is the highest id of a segment
 * that is still unchecked. To a reader that does not know this, it is a segment that is gone. */
enum { HX_CLEAN_STOP_ID = 0 };

typedef struct hx_record {
    hx_record_type type;
    uint64_t sequence;
    union {
        hx_name_record name;
        hx_segment_record segment;
        hx_group group;
    };
} hx_record;

enum { HX_ENCODED_SEGMENT_RECORD = 2 * (24 + sizeof(hx_segment_record)) };
enum { HX_MAX_ENCODED_RECORD = 2 * (24 + sizeof(hx_name_record)) };

/* Writes the record twice over, so that damage to one copy neither loses a namespace nor undoes a deletion. Returns the
 * bytes written. */
size_t hx_record_encode(const hx_record *record, char *bytes_out);
/* Returns the length of the intact copy that starts here, or 0 if none does. */
size_t hx_record_decode(const char *bytes, size_t size, hx_record *record_out);

#endif

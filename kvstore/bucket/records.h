/* The bytes of a bucket's log. docs/reference/formats.md describes them. Pure functions; any thread. */
#ifndef HX_KVSTORE_BUCKET_RECORDS_H
#define HX_KVSTORE_BUCKET_RECORDS_H

#include "base/buffer.h"
#include "kvstore/schema/prefix.h"

enum { HX_MAX_PACK_SLOTS = 1024 };

/* Starts an entry. Its records follow, and then a checksum of it all. */
typedef struct hx_entry_header {
    char magic[8];
    uint64_t log_id, sequence;
    uint64_t checkpoint; /* the latest; if that is this entry, its records are the whole catalog */
    uint64_t previous;   /* the checksum of the entry before */
    uint64_t writer;
    uint64_t forgotten; /* in a checkpoint: the last entry whose deletes it no longer lists */
} hx_entry_header;
static_assert(sizeof(hx_entry_header) == 56, "a stored layout");

typedef enum hx_bucket_record_type {
    HX_CHANGE_RESERVE = 1, /* hx_pack_record */
    HX_CHANGE_COMMIT,      /* hx_commit_record */
    HX_CHANGE_EVICT,       /* packs' ids: their blocks go unless they are pinned, and a reservation is given up */
    HX_CHANGE_FREE,        /* ids of empty packs whose objects have been deleted */
    HX_CHANGE_DELETE,      /* hx_delete_record */
    HX_CHANGE_NAME,        /* hx_naming_record */
    HX_CHANGE_UNNAME       /* hx_unnaming_record */
} hx_bucket_record_type;

typedef struct hx_bucket_record {
    uint32_t type, size; /* of the payload, which zeros then pad to 8 */
    uint64_t payload[];
} hx_bucket_record;

typedef enum hx_pack_state { HX_PACK_RESERVED, HX_PACK_STORED, HX_PACK_ABANDONED } hx_pack_state;

/* Each slot's key follows. In a checkpoint, that of an empty slot is zeros. */
typedef struct hx_pack_record {
    uint64_t id, writer;
    uint64_t parent;   /* the pack that has the block before its first, or 0 */
    uint64_t replaces; /* the pack that it is a copy of, less what was deleted; or 0 */
    int64_t used_unix_us;
    uint64_t bytes;
    uint64_t most_bytes, most_record_bytes; /* of all packs with this one, by its writer's budget */
    uint64_t garbage_sequence;              /* in a checkpoint: the entry that first emptied a slot, or 0 */
    hx_key digest;                          /* of the layer group */
    uint32_t slots, layers, row_bytes;
    uint16_t state;
    uint16_t repairs; /* its blocks take the place of other copies, which are damaged */
} hx_pack_record;
static_assert(sizeof(hx_pack_record) == 120, "a stored layout");

typedef struct hx_commit_record {
    uint64_t id, bytes;
    uint64_t filled[HX_MAX_PACK_SLOTS / 64];
} hx_commit_record;

/* Keys follow. With none, it is about all of the layer group's blocks. */
typedef struct hx_delete_record {
    hx_key digest;
    uint64_t sequence, writer; /* in a checkpoint: of the entry that it was in */
} hx_delete_record;

/* The layer groups follow, then the tokens, and then the salt. Texts are padded with NULs. */
typedef struct hx_naming_record {
    uint64_t id;
    uint64_t replaces; /* unless 0, the id that the name must have */
    int64_t created_unix_ms, expires_unix_ms;
    uint64_t most_bytes, most_tenant_bytes, most_record_bytes; /* of all contexts, by its writer's budget */
    hx_key fingerprint;
    uint32_t layers, kv_heads, head_dim, block_tokens, dtype, latent_dim, group_count;
    uint32_t token_count, salt_bytes, padding;
    char tenant[HX_MAX_TENANT_BYTES + 1];
    char name[HX_MAX_NAME_BYTES + 4], namespace_name[HX_MAX_NAME_BYTES + 4];
} hx_naming_record;
static_assert(sizeof(hx_naming_record) == 456, "a stored layout");

typedef struct hx_unnaming_record {
    uint64_t id;            /* that the name must have; or 0, and then it must have been made */
    int64_t before_unix_ms; /* by this time */
    uint32_t deletes_blocks;
    char tenant[HX_MAX_TENANT_BYTES + 1], name[HX_MAX_NAME_BYTES + 4];
} hx_unnaming_record;
static_assert(sizeof(hx_unnaming_record) == 216, "a stored layout");

/* Adds a record whose payload is these pieces. */
hx_status hx_records_add(hx_buffer *records, hx_bucket_record_type type, const hx_digest_field *pieces, size_t count);
/* The record at `*offset`, which moves past it. NULL if the bytes end within it. */
const hx_bucket_record *hx_records_next(const void *records, size_t size, size_t *offset);

/* Adds one that has `fixed`, completed from the spec and the tokens and salt. */
hx_status hx_naming_record_add(hx_buffer *records, hx_naming_record fixed, const hx_namespace_spec *spec,
                               const hx_chain_source *source);
/* HX_CORRUPT unless these bytes are one that is within the limits. The next two need that. */
hx_status hx_naming_record_check(const hx_naming_record *record, size_t size);
hx_namespace_spec hx_naming_record_spec(const hx_naming_record *record);
/* It points into the record. */
hx_chain_source hx_naming_record_source(const hx_naming_record *record);

#endif

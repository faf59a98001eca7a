/* What a bucket holds: its packs of blocks, its named contexts and its latest deletes. Only the log's records change
 * it, so every server that has read the same entries has the same catalog, and accepts and refuses the same records.
 * It does no I/O. The bucket's lock guards it, but the thread that applies records may read it without. */
#ifndef HX_KVSTORE_BUCKET_CATALOG_H
#define HX_KVSTORE_BUCKET_CATALOG_H

#include "kvstore/bucket/records.h"

typedef struct hx_pack hx_pack;

typedef struct hx_pack_slot {
    hx_key key;
    struct hx_pack_slot *next; /* in the table, while it is live */
    hx_pack *pack;
    uint32_t pins; /* by named contexts */
    bool is_live;
    bool was_read, is_damaged; /* as far as this server knows */
} hx_pack_slot;

struct hx_pack {
    hx_pack_record record;
    hx_link link; /* oldest first */
    uint32_t live_slots, pinned_slots;
    uint64_t rewrite;          /* the id of the latest pack that was to replace it */
    uint64_t emptied_sequence; /* the entry after which it had no block, or 0 */
    /* This server's own: */
    _Atomic int64_t used_unix_us;
    int64_t seen_ns, retry_ns;
    uint32_t *header; /* of its object, or NULL */
    hx_pack_slot slots[];
};

typedef struct hx_bucket_context {
    hx_naming_record *record;
    size_t record_bytes;
    uint64_t bytes; /* of its blocks, shared or not */
    hx_key digest;  /* of its namespace */
    hx_buffer keys; /* that it pins: each group's in turn */
} hx_bucket_context;

/* A delete that servers have yet to apply to their own tiers. */
typedef struct hx_past_delete {
    hx_link link;
    size_t count;
    hx_delete_record record;
    hx_key keys[];
} hx_past_delete;

typedef struct hx_bucket_catalog {
    hx_link packs;
    void *packs_by_id; /* for tsearch */
    hx_pack_slot **table;
    size_t table_size, live_slots;
    uint64_t stored_blocks, pack_bytes, pinned_bytes, pack_record_bytes, header_bytes;

    hx_buffer contexts; /* of hx_bucket_context, by tenant and then name */
    uint64_t context_record_bytes;

    hx_link deletes; /* oldest first */
    uint64_t delete_bytes, forgotten;
} hx_bucket_catalog;

/* NULL when out of memory. */
hx_bucket_catalog *hx_bucket_catalog_create(void);
/* Takes NULL. */
void hx_bucket_catalog_free(hx_bucket_catalog *catalog);

/* These return NULL for none. A key has one slot at most in a stored pack, and may have others in reserved ones. */
hx_pack *hx_pack_find(const hx_bucket_catalog *catalog, uint64_t id);
hx_pack_slot *hx_slot_find(const hx_bucket_catalog *catalog, const hx_key *key, hx_pack_state state);
/* Marks it and the packs before it in its context, which then outlast it. Takes NULL. */
void hx_pack_touch(const hx_bucket_catalog *catalog, hx_pack *pack, int64_t unix_us);

static inline hx_pack *hx_pack_at(const hx_link *link)
{
    return HX_CONTAINER(link, hx_pack, link);
}

static inline size_t hx_bucket_context_count(const hx_bucket_catalog *catalog)
{
    return catalog->contexts.size / sizeof(hx_bucket_context);
}

static inline hx_bucket_context *hx_bucket_context_at(const hx_bucket_catalog *catalog, size_t place)
{
    return (hx_bucket_context *)catalog->contexts.bytes + place;
}

/* Where the name is, or would go. */
size_t hx_bucket_context_place(const hx_bucket_catalog *catalog, const char *tenant, const char *name);
/* It may have expired. */
hx_bucket_context *hx_bucket_context_find(const hx_bucket_catalog *catalog, const char *tenant, const char *name);
/* Whether the record is about this version of its name. */
bool hx_unnaming_matches(const hx_unnaming_record *record, const hx_naming_record *context);

/* ---- Changes */

/* After HX_CORRUPT or HX_NO_MEMORY the catalog is of no use. Any other failure refuses the record, and changes nothing.
 * A record that is repeated does no harm. */
hx_status hx_bucket_catalog_apply(hx_bucket_catalog *catalog, const hx_entry_header *entry,
                                  const hx_bucket_record *record);
/* Adds the records of a checkpoint. */
hx_status hx_bucket_catalog_save(const hx_bucket_catalog *catalog, hx_buffer *records);
/* Drops the oldest deletes, until the rest take at most this much. */
void hx_bucket_catalog_forget(hx_bucket_catalog *catalog, uint64_t most_bytes);

/* ---- Between the catalog's own files */

/* An all-zero key leaves its slot empty. */
hx_status hx_pack_add(hx_bucket_catalog *catalog, const hx_pack_record *record, const hx_key *keys, hx_pack **pack_out);
void hx_pack_remove(hx_bucket_catalog *catalog, hx_pack *pack);
/* The next live slot of this key after `slot`, or with NULL the first. */
hx_pack_slot *hx_slot_next(const hx_bucket_catalog *catalog, const hx_key *key, const hx_pack_slot *slot);
void hx_slot_set_pins(hx_bucket_catalog *catalog, hx_pack_slot *slot, uint32_t pins);
void hx_slot_empty(hx_bucket_catalog *catalog, hx_pack_slot *slot);

#endif

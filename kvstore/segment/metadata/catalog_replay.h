/* Reads a catalog into the last state of each name and segment. It changes no file, and needs no lock while no other
 * thread uses the names. */
#ifndef HX_KVSTORE_SEGMENT_METADATA_CATALOG_REPLAY_H
#define HX_KVSTORE_SEGMENT_METADATA_CATALOG_REPLAY_H

#include "kvstore/schema/namespace.h"
#include "kvstore/segment/metadata/format.h"

/* What the catalog says of one namespace digest. */
typedef struct hx_found_space {
    hx_key digest;
    uint64_t deleted_sequence; /* its last name went here, and with that all of its segments so far */
    hx_namespace *space;       /* NULL if it has no name in the end */
} hx_found_space;

/* As hx_segment_record. */
typedef struct hx_found_segment {
    uint64_t id, sequence, offset, live, header_checksum;
    const hx_found_space *of;
    uint32_t first_depth;
    uint16_t slots, drive;
} hx_found_segment;

typedef struct hx_replay {
    hx_found_segment *segments; /* those with a live slot, by id */
    size_t count;
    uint64_t file_bytes, last_sequence, last_segment_id;
    uint64_t last_unchecked_id; /* UINT64_MAX unless the stop was clean */
    size_t lost_records, skipped_bytes;
    void *spaces; /* a tsearch tree of hx_found_space */
} hx_replay;

/* Adds the names to `names`. HX_NOT_FOUND if there is no such file, which is then as an empty one. Destroy the replay
 * after a failure too. */
hx_status hx_replay_read(const char *path, hx_names *names, hx_replay *replay_out);
void hx_replay_destroy(hx_replay *replay);

#endif

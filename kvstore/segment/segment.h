/* Segments in memory: which of their slots still hold a block, and when their space can be reused. The disk owns them.
 * With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_SEGMENT_H
#define HX_KVSTORE_SEGMENT_SEGMENT_H

#include "kvstore/schema/namespace.h"
#include "tiers/common/arena.h"

typedef struct hx_disk hx_disk;

/* A set of drives has a bit for each. */
#define HX_ALL_DRIVES UINT32_MAX

/* Consecutive blocks of a context, stored together on disk. Its space is reused once it has neither blocks nor pins. */
typedef struct hx_segment {
    hx_link link;     /* among all, oldest first */
    hx_link by_share; /* among its drive's sparse segments, if it is one */
    hx_namespace *space;
    uint64_t offset;
    uint64_t id;
    uint64_t header_checksum;
    uint64_t live;       /* a bit for each slot that has a block */
    uint64_t unverified; /* and for each that has not been read since a restart */
    uint64_t unreadable; /* and for each of those whose last read met an I/O error */
    uint64_t unloaded;   /* a bit for each slot whose key the start has yet to load; it is not live until then */
    uint64_t syncs;      /* that its drive had begun when it was written */
    uint32_t pins;
    uint32_t purge_pins; /* those of them that read nothing */
    uint32_t first_depth;
    uint16_t slots;
    uint8_t drive;
    bool completed;    /* its write is over */
    bool unchecked;    /* see kvstore/segment/scrub.h */
    uint32_t blocks[]; /* the owner's number for each live slot, which this part never looks into; else 0 */
} hx_segment;

/* An empty segment with one pin, in room that the caller has taken on the drive. It owns that room even on failure. */
hx_status hx_segment_create(hx_disk *disk, hx_namespace *space, uint32_t slots, uint32_t drive, uint64_t offset,
                            hx_segment **segment_out);
/* Whether the catalog and the key database have room in the budget for another segment. */
bool hx_segment_metadata_fits(const hx_disk *disk, uint32_t slots);
/* Names may take half of that room, and so may the blocks that tenants pin. */
uint64_t hx_pins_that_fit(const hx_disk *disk);
uint64_t hx_names_that_fit(const hx_disk *disk); /* takes NULL */
/* For other files that count against that room. */
void hx_disk_charge_metadata(hx_disk *disk, int64_t bytes);
void hx_segment_unpin(hx_disk *disk, hx_segment *segment);
/* Needs no lock. */
hx_arena *hx_segment_arena(const hx_disk *disk, const hx_segment *segment);

/* Fills a slot with its owner's number, or empties it with 0. The segment must be pinned. The caller then records it
 * in the catalog. */
void hx_segment_set_slot(hx_disk *disk, hx_segment *segment, uint32_t slot, uint32_t block);

/* Walks all segments, oldest first, those that are made meanwhile included. The lock may be let go between steps. It
 * must not move until it has been ended. */
typedef struct hx_segment_cursor {
    hx_link link;
    hx_link *last; /* that it has passed */
} hx_segment_cursor;

void hx_segment_cursor_start(hx_disk *disk, hx_segment_cursor *cursor);
/* NULL at the end. The segment is not pinned. */
hx_segment *hx_segment_cursor_next(hx_disk *disk, hx_segment_cursor *cursor);
void hx_segment_cursor_end(hx_segment_cursor *cursor);

typedef struct hx_segment_contents {
    const hx_key *parent, *keys;
    const uint32_t *tokens;
    bool other_keys; /* see HX_SEGMENT_OTHER_KEYS */
    /* In a DRAM arena. With `blocks` it is room for the header; without, the whole segment with its layers in place. */
    char *staging;
    const hx_scatter *blocks; /* each slot's bytes, in ranges that are aligned as the drive needs; or NULL */
} hx_segment_contents;

/* These two need no lock. The first checksums the blocks and makes the header. The second starts the write: after
 * success, `done` is called as by an arena's submit, and the bytes are in use until then. */
void hx_segment_encode(hx_disk *disk, hx_segment *segment, const hx_segment_contents *contents);
hx_status hx_segment_write(hx_disk *disk, hx_segment *segment, const hx_segment_contents *contents, hx_done *done,
                           void *context);
/* Its write is over, well or not, and the next sync covers it. */
void hx_segment_complete(hx_disk *disk, hx_segment *segment);
bool hx_segment_is_synced(const hx_disk *disk, const hx_segment *segment);

/* After a drive's sync has failed: has the owner drop the blocks that it should have covered. Lets go of the lock
 * meanwhile. */
void hx_segments_drop_unsynced(hx_disk *disk, uint32_t drive);
/* At close, once the catalog is closed. It does not tell the owner, who must not look at a segment again. */
void hx_segments_destroy(hx_disk *disk);

#endif

/* Segments in memory: which of their slots still hold a block, and when their space can be reused. */
#ifndef HX_KVSTORE_SEGMENT_SEGMENT_H
#define HX_KVSTORE_SEGMENT_SEGMENT_H

#include "kvstore/state.h"

/* An empty segment with one pin, in room that the caller has taken on the drive. It owns that room even on failure. */
hx_status hx_segment_create(hx_store *store, hx_namespace *space, uint32_t slots, uint32_t drive, uint64_t offset,
                            hx_segment **segment_out);
/* Whether the catalog and the index have room in the budget for another segment. */
bool hx_segment_metadata_fits(const hx_store *store, uint32_t slots);
/* Names may take half of that room, and so may the blocks that tenants pin. */
uint64_t hx_pins_that_fit(const hx_store *store);
uint64_t hx_names_that_fit(const hx_store *store);
void hx_segment_unpin(hx_store *store, hx_segment *segment);
/* Needs no lock. */
hx_arena *hx_segment_arena(const hx_store *store, const hx_segment *segment);

/* Makes a slot the block's copy on disk, in place of any other. The caller then records the segments. */
void hx_segment_attach(hx_store *store, hx_segment *segment, uint32_t slot, hx_block *block);
/* Takes the block off the disk, and records that. */
void hx_segment_detach(hx_store *store, hx_block *block);
/* After a sync has failed: detaches the blocks that it should have covered. */
void hx_segments_drop_unsynced(hx_store *store);
/* At close, once the catalog is closed. */
void hx_segments_destroy(hx_store *store);

/* A power cut can leave a record without its bytes, so a block found at the start is unverified until it has been read.
 */
bool hx_block_is_unverified(const hx_block *block);
/* Whether it is on disk, and would be after a power cut. */
bool hx_block_is_durable(const hx_store *store, const hx_block *block);

#endif

/* Runs in memory: which of their slots still hold a block, and when their space can be reused. */
#ifndef HX_KVSTORE_RUN_H
#define HX_KVSTORE_RUN_H

#include "kvstore/state.h"

/* An empty run with one pin, in room that the caller has taken on the drive. It owns that room even on failure. */
hx_status hx_run_create(hx_store *store, hx_namespace *space, uint32_t slots, uint32_t drive, uint64_t offset,
                        hx_run **run_out);
/* Whether the catalog and the index have room in the budget for another run. */
bool hx_run_metadata_fits(const hx_store *store, uint32_t slots);
/* Names may take half of that room, and so may the blocks that tenants pin. */
uint64_t hx_pins_that_fit(const hx_store *store);
uint64_t hx_names_that_fit(const hx_store *store);
void hx_run_unpin(hx_store *store, hx_run *run);
/* Needs no lock. */
hx_tier *hx_run_tier(const hx_store *store, const hx_run *run);

/* Makes a slot the block's copy on disk, in place of any other. The caller then records the runs. */
void hx_run_attach(hx_store *store, hx_run *run, uint32_t slot, hx_block *block);
/* Takes the block off the disk, and records that. */
void hx_run_detach(hx_store *store, hx_block *block);
/* After a sync has failed: detaches the blocks that it should have covered. */
void hx_runs_drop_unsynced(hx_store *store);
/* At close, once the journal is closed. */
void hx_runs_destroy(hx_store *store);

/* A power cut can leave a record without its bytes, so a block found at the start is in doubt until it has been read.
 */
bool hx_block_is_in_doubt(const hx_block *block);
/* Whether it is on disk, and would be after a power cut. */
bool hx_block_is_durable(const hx_store *store, const hx_block *block);

#endif

/* Runs in memory: which of their slots still hold a block, and when their space can be reused. */
#ifndef HX_KVSTORE_RUN_H
#define HX_KVSTORE_RUN_H

#include "kvstore/state.h"

/* An empty run with one pin, which owns `extent` even on failure. */
hx_status hx_run_create(hx_store *store, hx_namespace *space, uint32_t slots, hx_extent *extent, hx_run **run_out);
/* Whether the catalog and the index have room in the budget for another run. */
bool hx_run_metadata_fits(const hx_store *store, uint32_t slots);
/* The same for another name. Names may take half of that room. */
bool hx_name_metadata_fits(const hx_store *store);
void hx_run_unpin(hx_store *store, hx_run *run);

/* Makes a slot the block's copy on disk. The caller then records the run. */
void hx_run_attach(hx_store *store, hx_run *run, uint32_t slot, hx_block *block);
/* Takes the block off the disk, and records that. */
void hx_run_detach(hx_store *store, hx_block *block);
/* At close, once the journal is closed. */
void hx_runs_destroy(hx_store *store);

#endif

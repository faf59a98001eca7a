/* A run that has yet to reach the disk: dirty blocks, each pinned in the memory tier that has it, and the steps that
 * write them. The writer decides when. */
#ifndef HX_KVSTORE_DRAFT_H
#define HX_KVSTORE_DRAFT_H

#include "kvstore/format.h"
#include "kvstore/state.h"

typedef struct hx_draft {
    hx_link link;
    hx_store *store;
    uint64_t ticket; /* drafts are numbered as they start */
    int64_t ripe_ns; /* until then it waits for more blocks */
    hx_namespace *space;
    hx_key parent;
    uint32_t first_depth;
    uint32_t count, capacity;
    bool released;   /* its blocks are no longer pinned or dirty */
    bool in_place;   /* its blocks are in DRAM, aligned as the drive needs */
    bool other_keys; /* see HX_RUN_OTHER_KEYS */
    hx_run *run;     /* once it has a place */
    /* The writer's, while it is on its way: */
    hx_tier *staging;
    uint64_t staging_offset, staging_bytes;
    uint32_t failed_syncs; /* the disk's count when it started */
    unsigned attempts, clearings;
    bool landed;
    hx_status status;
    hx_key keys[HX_MAX_RUN_SLOTS];
    hx_resident *sources[HX_MAX_RUN_SLOTS];
    uint32_t tokens[];
} hx_draft;

/* An empty draft that starts at this block of the chain, which is cached. NULL when out of memory. */
hx_draft *hx_draft_create(const hx_chain *chain, size_t depth);
/* Whether it ends just before this block of the chain. */
bool hx_draft_leads_to(const hx_draft *draft, const hx_chain *chain, size_t depth);
void hx_draft_add(hx_draft *draft, const hx_chain *chain, size_t depth, hx_resident *source);

/* What hx_draft_write needs: room for the header alone, where the drive can take the blocks from where they are. */
size_t hx_draft_staging_bytes(const hx_draft *draft);
/* Whether its run would be useless, as the block before it is not on disk or on its way there. */
bool hx_draft_lacks_parent(const hx_draft *draft);
/* Gives it a run, as hx_place_run does; blocks that this has no slot for go to a new draft, linked after it. Also
 * HX_NO_SPACE if it lacks its parent. */
hx_status hx_draft_place(hx_store *store, hx_draft *draft, bool can_wait, uint64_t *hole_bytes_out);
/* Without the lock: lays the run out in `staging`, which is in a DRAM tier, and starts writing it. After success,
 * `done` is called with the draft as hx_tier's submit does. */
hx_status hx_draft_write(hx_draft *draft, char *staging, hx_done *done);
/* Counts the write as dropped and lets go of its blocks, while the run may still be on its way to the drive. */
void hx_draft_abandon(hx_store *store, hx_draft *draft);
/* The same, but the blocks go to a new draft, which is in no list. NULL when out of memory. */
hx_draft *hx_draft_hand_over(hx_draft *draft);
/* Once its write is over: records its run, if it has one. A draft whose write failed may then be placed again. */
void hx_draft_leave_run(hx_store *store, hx_draft *draft);
/* Whether it has a block whose copy on disk could not be read. That copy may be durable, so this one must be synced
 * before it is finished. */
bool hx_draft_replaces(const hx_draft *draft);
/* Unlinks and frees it. If its bytes are `written`, the run joins the index; otherwise the write counts as dropped. For
 * one that replaces, it lets go of the lock meanwhile. */
void hx_draft_finish(hx_store *store, hx_draft *draft, bool written);

#endif

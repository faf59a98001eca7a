/* Ties the index's blocks to the disk's slots, and keeps the two in step. With the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_DISK_BLOCKS_H
#define HX_KVSTORE_TRANSFER_DISK_BLOCKS_H

#include "kvstore/index/block.h"
#include "kvstore/segment/owner.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"

/* At the start: completes the disk's owner, and gives the index its view of the disk. */
void hx_disk_blocks_connect(hx_transfers *transfers, hx_disk_owner *owner);

/* NULL if the slot is empty. */
hx_block *hx_block_in_slot(const hx_transfers *transfers, const hx_segment *segment, uint32_t slot);
/* Makes a slot the block's copy on disk, in place of any other. The caller then records the segments. */
void hx_block_attach_slot(hx_transfers *transfers, hx_segment *segment, uint32_t slot, hx_block *block);
/* Takes the block off the disk, and records that. */
void hx_block_detach_slot(hx_transfers *transfers, hx_block *block);
/* A power cut can leave a record without its bytes, so a block found at the start is unverified until it has been
 * read. */
bool hx_block_is_unverified(const hx_block *block);
/* Whether it is on disk, and would be after a power cut. */
bool hx_block_is_durable(const hx_transfers *transfers, const hx_block *block);

/* A block that cannot be read now stays on disk, since the fault may pass, until a new copy has been written. */
void hx_block_mark_unreadable(hx_block *block);
/* Its copy on disk failed its last read, or is on a drive whose reads have stalled. */
bool hx_block_is_unreadable(const hx_transfers *transfers, const hx_block *block);

#endif

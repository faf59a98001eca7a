/* Writes one pack of blocks to a bucket. It is reserved in the log first, which keeps the budget, and lets a later
 * delete take its blocks out. They become hits when it is committed. It belongs to one thread at a time. */
#ifndef HX_KVSTORE_BUCKET_UPLOAD_H
#define HX_KVSTORE_BUCKET_UPLOAD_H

#include "kvstore/bucket/bucket.h"

typedef struct hx_upload hx_upload;

/* For up to `most_blocks` of the spec's layer group, or as many as make a pack. */
hx_status hx_upload_create(hx_bucket *bucket, const hx_namespace_spec *spec, size_t most_blocks,
                           hx_upload **upload_out);
/* Takes NULL. A reservation that was not committed is given up. */
void hx_upload_free(hx_upload *upload);

size_t hx_upload_blocks(const hx_upload *upload);
bool hx_upload_is_full(const hx_upload *upload);
bool hx_upload_has(const hx_upload *upload, const hx_key *key);
/* Gives the next slot to this block. */
void hx_upload_add(hx_upload *upload, const hx_key *key);
/* Where a slot's bytes go. */
char *hx_upload_place(const hx_upload *upload, size_t slot);
/* Slots that are not filled are left out. */
void hx_upload_mark_filled(hx_upload *upload, hx_range slots);

/* These two block their thread. The first takes the key before its first block's, and evicts as needed, but nothing
 * that was last used at `unix_us`. */
hx_status hx_upload_reserve(hx_upload *upload, const hx_key *parent, int64_t unix_us);
hx_status hx_upload_commit(hx_upload *upload);

#endif

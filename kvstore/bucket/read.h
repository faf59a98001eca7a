/* Reads some layers of blocks from a bucket, in several ranges at once, and verifies each row before it is decoded. One
 * read takes the blocks that follow each other in one pack. It belongs to one thread at a time, which may be a fiber.
 */
#ifndef HX_KVSTORE_BUCKET_READ_H
#define HX_KVSTORE_BUCKET_READ_H

#include "kvstore/bucket/bucket.h"

typedef struct hx_bucket_read hx_bucket_read;

/* What the reads of one call share. Zeroed is new. */
typedef struct hx_read_session {
    uint64_t round; /* of the log, which tells of every delete before the call */
    int64_t unix_us;
} hx_read_session;

typedef struct hx_read_request {
    const hx_key *keys;
    size_t count;
    hx_range layers;
    uint32_t row_bytes;
    hx_read_session *session;
    uint32_t tenant; /* its number in the store */
    bool is_named;
    bool is_hit; /* for a client, and not only another rank's share of one */
    /* Unless NULL, each row's `row_part` goes to its place from here, and the read has no bytes of its own. */
    char *target;
    hx_range row_part;
    size_t block_stride, layer_stride;
} hx_read_request;

/* Starts on `*taken_out` leading blocks. HX_NOT_FOUND if there are none, and HX_BUSY if other reads have the memory.
 * `*was_read_out` says whether the first has been a hit before. */
hx_status hx_bucket_read_start(hx_bucket *bucket, const hx_read_request *request, hx_bucket_read **read_out,
                               size_t *taken_out, bool *was_read_out);
/* The layers of `*blocks_out` leading blocks, back to back and valid until the release; NULL with a target. Unless it
 * is named, a read that is slow has no blocks, well before the deadline. */
hx_status hx_bucket_read_await(hx_bucket_read *read, int64_t deadline_ns, const char **bytes_out, size_t *blocks_out);
/* Nothing is written to the target afterwards. It waits for one row at most. */
void hx_bucket_read_release(hx_bucket_read *read);

/* Around storing a finished read's blocks in the server's own tiers. It fails if they have been deleted since, and a
 * later delete waits for the end. */
hx_status hx_bucket_read_begin_copy(hx_bucket_read *read, int64_t deadline_ns);
void hx_bucket_read_end_copy(hx_bucket_read *read);

#endif

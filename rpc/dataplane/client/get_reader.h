/* Reads the responses of a Get or a GetLocal: verifies each one, holds the server to the shape that it announced, and
 * hands every byte on once. After a call that broke, it says what to ask for next, of the same server or another.
 * With layer groups, that is the rest of the same resume point. Offsets are in the whole result. One thread at a time.
 */
#ifndef HX_RPC_DATAPLANE_CLIENT_GET_READER_H
#define HX_RPC_DATAPLANE_CLIENT_GET_READER_H

#include "rpc/dataplane/client/get_groups.h"
#include "rpc/transport/message.h"

enum { HX_MAX_SPEC_BYTES = 128 };

/* A get's result, if all of it is cached. */
typedef struct hx_get_shape {
    uint64_t blocks, layers, row_bytes, block_tokens;
    uint8_t spec[HX_MAX_SPEC_BYTES]; /* packed */
} hx_get_shape;

/* Takes NULL, which fails. */
hx_status hx_get_shape_read(const Helixkv__V1__GetStart *start, hx_get_shape *shape_out);

/* Where the result goes. A callback's failure ends the call. */
typedef struct hx_get_target {
    /* For each call, with what its server announced. It refuses rows of another size than the reader has had. */
    hx_status (*check_shape)(void *context, const hx_get_shape *announced);
    /* In order. Not for bytes that the server itself has put in place. */
    hx_status (*write)(void *context, uint64_t offset, hx_span bytes);
    hx_status (*end_layer)(void *context, uint32_t layer, uint64_t matched_tokens); /* only `by_layer` */
    void *context;
    /* With groups, once and in place of `check_shape`. NULL where there can be none. */
    hx_status (*check_groups)(void *context, const hx_get_groups *announced);
    /* May be NULL, and may give NULL. Where these bytes belong, if that is one range which may hold wrong bytes until
     * they are delivered. A transport that can then reads them there, and `write` is not called for them. */
    void *(*place)(void *context, uint64_t offset, size_t size);
    /* May be NULL. In place of `write` for such bytes, once they are verified: all before `end` is delivered. */
    void (*placed)(void *context, uint64_t end);
} hx_get_target;

/* One call, whose request has been sent. All is borrowed. */
typedef struct hx_get_source {
    hx_call *call;
    const Helixkv__V1__Region *region; /* of a GetLocal, or NULL */
    const uint8_t *ring;               /* that region's bytes, if it is a ring */
    bool must_have_all;                /* a miss is HX_NOT_FOUND, and does not shorten the match */
} hx_get_source;

/* Its owner sets the first three fields and zeroes the rest, which it may read. */
typedef struct hx_get_reader {
    Helixkv__V1__Part part;
    bool by_layer;
    hx_get_target target;

    bool shaped;
    bool has_groups; /* then `groups` stands in place of `shape` and `matched_blocks` */
    bool lost;       /* the resume point is gone, so that nothing delivered is of use, whatever the call's status */
    hx_get_shape shape;
    hx_get_groups groups;
    uint64_t delivered;      /* what lies before this is never delivered again */
    uint64_t layers_done;    /* by layer */
    uint64_t matched_blocks; /* the most that can still match */

    /* Of the latest call. */
    bool started, ended; /* the server's first response has come, and its last */
    bool refused;        /* by `write`, `end_layer` or `check_groups` */
    bool damaged;        /* by the network, so that another call may do better */
    uint64_t first_offset, offset, moved_bytes;
    hx_part_message rest; /* with groups, what its part points to */
} hx_get_reader;

/* For an owner that knows the shape before the first call. */
void hx_get_reader_set_shape(hx_get_reader *reader, const hx_get_shape *shape);
void hx_get_reader_set_groups(hx_get_reader *reader, const hx_get_groups *groups);
/* Before each call but the first: the part that is missing, from the start of a block or a layer. False if nothing is.
 */
bool hx_get_reader_resume(hx_get_reader *reader, Helixkv__V1__Part *part_out);
/* Reads the call to its end. What was delivered before a failure is good, as each message is verified on its own. */
hx_status hx_get_reader_read(hx_get_reader *reader, const hx_get_source *source);

#endif

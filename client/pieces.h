/* Cuts a get into ranges of blocks that can be fetched at once: a pool's shards, which their owners have, or a share
 * for each connection to the server. Any thread may read a finished cut. */
#ifndef HX_CLIENT_PIECES_H
#define HX_CLIENT_PIECES_H

#include "base/arith.h"
#include "client/job.h"
#include "helixkv/v1/pool.pb-c.h"

typedef struct hx_get_piece {
    hx_range blocks; /* counted from the get's first */
    bool is_shard;   /* or else it is read from the server */
} hx_get_piece;

typedef struct hx_get_pieces {
    const hx_client_job *job;
    hx_namespace_spec spec; /* only if it has groups, and then the get is not cut here */
    hx_get_shape shape;
    hx_get_piece *items; /* adjacent, from the first block on */
    uint32_t count;      /* 0 if the get is best left whole to the server, which also words its errors */
    Helixkv__V1__LocateResponse *places; /* NULL outside a pool */
    int64_t locate_ns;                   /* how long that answer took */
    hx_endpoint **owners;                /* for its addresses */
} hx_get_pieces;

/* Free the result even if this fails. It borrows the job. */
hx_status hx_get_pieces_cut(const hx_client_job *job, hx_get_pieces *pieces_out);
void hx_get_pieces_free(hx_get_pieces *pieces);
/* How to read a piece. The route borrows from `pieces`. */
hx_get_route hx_get_piece_route(const hx_get_pieces *pieces, const hx_get_piece *piece);

#endif

/* A call on a chain's blocks, checked and ready to run, at once or in the background. One thread at a time. */
#ifndef HX_CLIENT_JOB_H
#define HX_CLIENT_JOB_H

#include "base/arith.h"
#include "client/connection.h"
#include "rpc/dataplane/client/get_reader.h"

/* How one try of a get with groups has gone. Any of its threads may set these. */
typedef struct hx_get_try {
    atomic_bool lost;      /* its resume point is gone, whatever its status says */
    atomic_bool handed_on; /* something that cannot be taken back: a layer, or bytes in order */
} hx_get_try;

typedef struct hx_client_job {
    hx_client_verb verb;
    hx_client_task task; /* with a canceller, once it runs */
    Helixkv__V1__Chain chain;
    hx_client_transfer transfer; /* its source and sink say only whether those below are set */
    hx_client_source source;
    hx_client_sink sink;
    /* NULL, or for a sink of our own: as hx_client_job_place, with the sink's `user`. */
    void *(*sink_place)(void *user, uint64_t offset, size_t size);
    hx_get_try *get_try; /* while a get runs */
} hx_client_job;

/* Both results borrow what `chain` points to. */
hx_status hx_chain_message(const hx_client_chain *chain, Helixkv__V1__Chain *message_out);
hx_status hx_client_job_read(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                             const hx_client_transfer *transfer, hx_client_job *job_out);
hx_status hx_client_job_run(const hx_client_job *job, hx_client_result *result_out);

/* In the terms that the caller's header has. */
void hx_client_job_write_result(hx_client_result result, hx_client_result *theirs_out);

/* ---- For the verbs' own files */

/* A lookup, of `part` unless that is NULL, or a prefetch. */
hx_status hx_client_job_match(const hx_client_job *job, Helixkv__V1__Part *part, hx_client_result *result_out);
hx_status hx_client_job_put(const hx_client_job *job, hx_client_result *result_out);

enum { HX_MAX_OWNERS_TRIED = 4 };
/* A smaller share of a connection would cost more than it gains. */
#define HX_MIN_SHARE_BYTES HX_MIB

/* For a get that is a piece of another. It takes gRPC, and asks the owners before the server. */
typedef struct hx_get_route {
    hx_get_shape shape;
    const hx_get_groups *groups; /* or NULL. It stands in place of the shape and the transfer's part. */
    Helixkv__V1__Run shard;
    hx_range shard_blocks;                    /* in the chain */
    hx_endpoint *owners[HX_MAX_OWNERS_TRIED]; /* the best first; each may be NULL */
    size_t owner_count;
    /* May be NULL. Called with the transfer's `user` before the server is asked for what an owner lacks. */
    hx_status (*before_miss)(void *user);
} hx_get_route;

/* A get over one connection at a time. `route` may be NULL. */
hx_status hx_client_job_get(const hx_client_job *job, const hx_get_route *route, hx_client_result *result_out);
/* Any get: over several connections, or from a pool's owners, where that can help. */
hx_status hx_client_job_parallel_get(const hx_client_job *job, hx_client_result *result_out);
/* The same in a namespace with groups, which is read from the server alone. */
hx_status hx_client_job_parallel_get_groups(const hx_client_job *job, const hx_namespace_spec *spec,
                                            hx_client_result *result_out);
/* Checks the room for a match with groups, and tells the caller of it. */
hx_status hx_client_job_announce(const hx_client_job *job, const hx_get_groups *groups);
/* Calls the transfer's `on_layer`, if it has one. */
hx_status hx_client_job_end_layer(const hx_client_job *job, uint32_t layer, uint64_t tokens);
/* Gives a get's bytes to its sink, or copies them to its buffer. Any thread. */
hx_status hx_client_job_deliver(const hx_client_job *job, uint64_t offset, hx_span bytes);
/* Where such bytes go, or NULL if they must be delivered. */
void *hx_client_job_place(const hx_client_job *job, uint64_t offset, size_t size);
/* Refuses a buffer that is too small for a get of `total_bytes`. */
hx_status hx_client_job_check_room(const hx_client_job *job, uint64_t total_bytes);

#endif

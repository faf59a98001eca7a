/* A call on a chain's blocks, checked and ready to run, at once or in the background. One thread at a time. */
#ifndef HX_CLIENT_JOB_H
#define HX_CLIENT_JOB_H

#include "base/arith.h"
#include "client/connection.h"
#include "rpc/dataplane/client/get_reader.h"

typedef struct hx_client_job {
    hx_client_verb verb;
    hx_client_task task; /* with a canceller, once it runs */
    Helixkv__V1__Chain chain;
    hx_client_transfer transfer; /* its source and sink say only whether those below are set */
    hx_client_source source;
    hx_client_sink sink;
} hx_client_job;

/* Both results borrow what `chain` points to. */
hx_status hx_chain_message(const hx_client_chain *chain, Helixkv__V1__Chain *message_out);
hx_status hx_client_job_read(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                             const hx_client_transfer *transfer, hx_client_job *job_out);
hx_status hx_client_job_run(const hx_client_job *job, hx_client_result *result_out);

/* In the terms that the caller's header has. */
void hx_client_job_write_result(hx_client_result result, hx_client_result *theirs_out);

/* ---- For the verbs' own files */

Helixkv__V1__Part hx_client_job_part(const hx_client_job *job);
/* A lookup or a prefetch. */
hx_status hx_client_job_match(const hx_client_job *job, hx_client_result *result_out);
hx_status hx_client_job_put(const hx_client_job *job, hx_client_result *result_out);

enum { HX_MAX_OWNERS_TRIED = 4 };

/* For a get that is a piece of another. It takes gRPC, and asks the owners before the server. */
typedef struct hx_get_route {
    hx_get_shape shape;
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
/* Gives a get's bytes to its sink, or copies them to its buffer. Any thread. */
hx_status hx_client_job_deliver(const hx_client_job *job, uint64_t offset, hx_span bytes);
/* Refuses a buffer that is too small for a get of `total_bytes`. */
hx_status hx_client_job_check_room(const hx_client_job *job, uint64_t total_bytes);

#endif

/* A call on a chain's blocks, checked and ready to run, at once or in the background. One thread at a time. */
#ifndef HX_CLIENT_JOB_H
#define HX_CLIENT_JOB_H

#include "client/connection.h"

typedef struct hx_job {
    hx_client_verb verb;
    hx_errand errand; /* with a canceller, once it runs */
    Helixkv__V1__Chain chain;
    hx_client_transfer transfer; /* its source and sink say only whether those below are set */
    hx_client_source source;
    hx_client_sink sink;
} hx_job;

/* Both results borrow what `chain` points to. */
hx_status hx_chain_message(const hx_client_chain *chain, Helixkv__V1__Chain *message_out);
hx_status hx_job_read(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                      const hx_client_transfer *transfer, hx_job *job_out);
hx_status hx_job_run(const hx_job *job, hx_client_result *result_out);

/* ---- For the verbs' own files */

Helixkv__V1__Part hx_job_part(const hx_job *job);
/* A lookup or a prefetch. */
hx_status hx_job_match(const hx_job *job, hx_client_result *result_out);
hx_status hx_job_put(const hx_job *job, hx_client_result *result_out);
/* A get over one connection. */
hx_status hx_job_get(const hx_job *job, hx_client_result *result_out);
/* A get over several, where that can help. */
hx_status hx_job_spread(const hx_job *job, hx_client_result *result_out);
/* Gives a get's bytes to its sink, or copies them to its buffer. Any thread. */
hx_status hx_job_deliver(const hx_job *job, uint64_t offset, hx_span bytes);
/* Refuses a buffer that is too small for a get of `total_bytes`. */
hx_status hx_job_check_room(const hx_job *job, uint64_t total_bytes);

#endif

/* One case's hold on the server: a namespace of its own, and clients that each have a connection and a buffer. A client
 * belongs to one thread at a time; all else is for the main thread. */
#ifndef HX_CLI_BENCH_SESSION_H
#define HX_CLI_BENCH_SESSION_H

#include "cli/bench/case.h"
#include "cli/bench/target.h"

typedef struct hx_bench_session hx_bench_session;

typedef struct hx_bench_client {
    const hx_bench_session *session;
    hx_client *connection;
    hx_client_buffer *buffer;
    char *bytes;           /* the buffer's: room for one context */
    uint64_t filled_bytes; /* how many of them hold some context's pattern */
    uint32_t *tokens;
} hx_bench_client;

struct hx_bench_session {
    hx_bench_target *target;
    const hx_bench_case *job;
    char name[HX_MAX_NAME_BYTES];
    bool created; /* the namespace may exist */
    hx_client *control;
    hx_bench_client *clients;
};

/* Starts the server, if it is ours, with these budgets. Close the session even if this fails. */
hx_status hx_bench_session_open(hx_bench_target *target, const hx_bench_case *job,
                                const uint64_t budget_bytes[HX_TIERS], hx_bench_session *session);
/* Restarts our own server, which keeps only what is on disk. */
hx_status hx_bench_session_restart(hx_bench_session *session, const uint64_t budget_bytes[HX_TIERS]);
/* Removes every block of the session. */
hx_status hx_bench_session_empty(hx_bench_session *session);
/* Deletes the namespace from the user's server, or stops ours and discards its data. */
hx_status hx_bench_session_close(hx_bench_session *session);

/* The buffer holds the context's first `size` bytes, and a put sends those from `from` on. On the local path, bytes
 * that took gRPC are HX_UNSUPPORTED. */
hx_status hx_bench_put(hx_bench_client *client, uint64_t context, uint64_t from, uint64_t size, bool durable,
                       uint64_t *new_bytes_out);
hx_status hx_bench_get(hx_bench_client *client, uint64_t context, uint64_t size, uint64_t *matched_bytes_out);
/* Whether the context's first block is. */
hx_status hx_bench_lookup(hx_bench_client *client, uint64_t context, uint64_t size, uint64_t *matched_bytes_out);

#endif

/* A trace of requests in Mooncake's JSON Lines format, read into memory. Once read, any thread may use it. */
#ifndef HX_PLAN_REPLAY_TRACE_H
#define HX_PLAN_REPLAY_TRACE_H

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct hx_trace_request {
    size_t first;    /* in the trace's `path` */
    uint32_t blocks; /* whole ones */
    uint32_t tokens;
    double at_s; /* since the first; it never falls */
} hx_trace_request;

/* Blocks are numbered from 0 as they first appear. A block is an id after one particular prefix, as in the store. */
typedef struct hx_trace {
    hx_trace_request *requests; /* in the file's order */
    size_t request_count;
    uint32_t *path;    /* every request's blocks, back to back */
    uint32_t *parents; /* of each block, or HX_TRACE_NO_PARENT */
    uint32_t block_count;
    uint32_t longest_blocks; /* of any request */
    uint64_t input_tokens;
    double first_timestamp;   /* as the file has it */
    size_t untimed_requests;  /* whose timestamp is missing, or no number */
    size_t backward_requests; /* whose timestamp is below the one before */
} hx_trace;

#define HX_TRACE_NO_PARENT UINT32_MAX

/* Zeroed is Mooncake's. */
typedef struct hx_trace_units {
    uint32_t id_tokens; /* that one of `hash_ids` stands for */
    double tick_ms;     /* one unit of `timestamp` */
} hx_trace_units;

/* A bad line is HX_INVALID, named by its number. After success, call hx_trace_free. */
hx_status hx_trace_read(const char *path, hx_trace_units units, hx_trace *trace_out);
/* The same requests, each sent to one of `servers` at random but repeatably. A block on one is not that on another.
 * After success, call hx_trace_free. */
hx_status hx_trace_spread(const hx_trace *trace, uint32_t servers, hx_trace *spread_out);
void hx_trace_free(hx_trace *trace);

#endif

/* Calls whose server is in the client's process. The server's end is a fiber that runs on the client's thread, while
 * the client waits for a message. So a call needs no thread, socket or checksum, and the client reads each response
 * where the server has it. Any thread. */
#ifndef HX_RPC_TRANSPORT_IN_PROCESS_H
#define HX_RPC_TRANSPORT_IN_PROCESS_H

#include "rpc/transport/transport.h"

typedef struct hx_in_process_server {
    /* Reads the requests and sends the responses. The client gets its result. */
    hx_status (*run)(void *context, hx_call *call);
    void *context;
    int64_t stall_ms;
} hx_in_process_server;

/* Gives the client's end, which borrows `server` and belongs to this thread. Freeing it waits for the server's end, so
 * the server never touches the caller's memory afterwards. */
hx_status hx_in_process_call_start(const hx_in_process_server *server, const char *method, int64_t deadline_ns,
                                   int64_t stall_ms, hx_call **call_out);

/* What such a call's Region stands for. Its handle starts with this struct's address. */
typedef struct hx_caller_memory {
    uint8_t *bytes; /* or else `read` */
    /* Fills all of `to`, in order of offset. The client keeps the reason for a failure. */
    bool (*read)(void *context, uint64_t offset, void *to, size_t size);
    void *context;
} hx_caller_memory;

#endif

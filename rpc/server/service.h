/* What a service gives the server, which knows none of them by name. The server copies these structs, and borrows what
 * they point to until it has stopped. */
#ifndef HX_RPC_SERVER_SERVICE_H
#define HX_RPC_SERVER_SERVICE_H

#include "rpc/access/tenants.h"
#include "rpc/http/http.h"
#include "rpc/transport/transport.h"

/* Each tenant has a worker pool for each class, and so have the members of the pool together. */
typedef enum hx_call_class {
    HX_CALL_SHORT,
    HX_CALL_LONG,   /* runs the model or waits for short calls, so it must not take their threads */
    HX_CALL_LOOKUP, /* a scheduler waits for it, so it must not queue behind transfers */
    HX_CALL_CLASSES
} hx_call_class;

/* gRPC methods for callers that have a grant. */
typedef struct hx_rpc_service {
    bool (*has_method)(const char *method); /* NULL takes all that no earlier service has */
    /* As a call arrives, before any message is read, so it must not wait. */
    hx_status (*authorize)(void *context, const char *method, const hx_grant *grant);
    /* On a worker: reads the requests and sends the responses. The server finishes the call with the result. */
    hx_status (*run)(void *context, hx_call *call, const hx_grant *grant);
    hx_call_class call_class;
    void *context;
    bool on_fiber; /* its calls keep the rules of base/fiber.h, and hold no thread while they wait */
} hx_rpc_service;

/* gRPC methods that need no grant, and bring threads of their own. */
typedef struct hx_open_service {
    /* For one arriving call at a time. Takes the call over if it is for this service, without waiting. */
    bool (*take)(void *context, hx_call *call);
    /* Ends its calls, and waits for them until the deadline. It may be called again. */
    void (*stop)(void *context, int64_t deadline_ns);
    void *context;
} hx_open_service;

/* HTTP paths for callers that have a grant. */
typedef struct hx_http_service {
    /* These two run on the HTTP listener's thread. The second answers with `status` and this thread's error text. */
    hx_status (*authorize)(const hx_http_request *request, const hx_grant *grant, hx_call_class *class_out);
    void (*refuse)(hx_http_request *request, hx_status status);
    /* On a worker. It always answers, and returns the failure that the client was told of, if any. */
    hx_status (*run)(void *context, hx_http_request *request, const hx_grant *grant, int64_t deadline_ns);
    void *context;
} hx_http_service;

/* What a server reports after the store's metrics. The server and its services add theirs before it starts. */
typedef struct hx_rpc_metrics {
    hx_metrics own;
    const hx_metrics *engine; /* borrowed; NULL without a model */
    hx_call_counters tenant_calls[HX_MAX_TENANTS];
} hx_rpc_metrics;

#endif

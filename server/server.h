/* A whole server process: opens the store, the pool, events and the model as the options say, listens, and closes all
 * of them again on SIGTERM or SIGINT. Main thread only. */
#ifndef HX_SERVER_SERVER_H
#define HX_SERVER_SERVER_H

#include "server/access.h"
#include "server/events.h"
#include "server/object.h"
#include "server/pool.h"

#define HX_SERVER_OPTIONS                                                                                              \
    HX_OPT_LISTEN, HX_OPT_SOCKET_ACCESS, HX_OPT_LOCAL_SOCKET, HX_OPT_HTTP, HX_ACCESS_OPTIONS, HX_OPT_STALL_TIMEOUT,    \
        HX_OPT_RECORD_TRACE, HX_POOL_OPTIONS, HX_EVENT_OPTIONS, HX_STORE_OPTIONS, HX_ENGINE_OPTIONS, HX_OPT_MAX_BATCH, \
        HX_OPT_MAX_QUEUE, HX_OPT_SERVED_MODEL_NAME, HX_OPT_CHAT_TEMPLATE, HX_OPT_PROCESS_TIMEOUT,                      \
        HX_TRANSPORT_OPTIONS, HX_OBJECT_OPTIONS

/* What a server that is ready has come to, with its real ports. All is borrowed for the callback. */
typedef struct hx_server_info {
    const hx_address *listen;
    const hx_address *http; /* or NULL */
    const hx_store_options *budgets;
    const char *model_namespace; /* NULL without --model */
    const char *model_name;      /* NULL unless it runs the model */
    const hx_events *events;
} hx_server_info;

/* Its failure stops the server. */
typedef hx_status hx_server_ready(const hx_options *options, const hx_server_info *info);

/* A usage check: the options go together, and the addresses are safe to listen on. */
hx_status hx_server_check(const hx_options *options);
/* Returns once the server has stopped. Under mpirun only the first process listens and calls `on_ready`. */
hx_status hx_server_run(const hx_options *options, hx_server_ready *on_ready);

#endif

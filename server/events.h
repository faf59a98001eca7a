/* serve's --events options: which namespaces are published, and where. Main thread only. */
#ifndef HX_SERVER_EVENTS_H
#define HX_SERVER_EVENTS_H

#include "base/options/options.h"
#include "rpc/access/tenants.h"
#include "rpc/events/publisher.h"

#define HX_EVENT_OPTIONS HX_OPT_EVENTS, HX_OPT_EVENTS_LISTEN, HX_OPT_EVENTS_CONNECT, HX_OPT_EVENTS_TOPIC

enum { HX_MAX_EVENT_LOGS = 64 };

typedef struct hx_events {
    uint32_t count;
    hx_event_log_name event_logs[HX_MAX_EVENT_LOGS]; /* for the store's options */
    hx_publisher_options places[HX_MAX_EVENT_LOGS];
    hx_publisher *publishers[HX_MAX_EVENT_LOGS];
} hx_events;

hx_status hx_events_from(const hx_options *options, hx_events *events_out);
/* NULL is a server without tenants. */
hx_status hx_events_check_tenants(const hx_events *events, const hx_tenants *tenants);
/* The store was opened with `event_logs`. Stop them even if this fails. */
hx_status hx_events_start(hx_events *events, hx_store *store);
void hx_events_stop(hx_events *events);

#endif

#include "server/events.h"

#include "base/log.h"
#include "server/access.h"

#include <limits.h>
#include <unistd.h>

enum { MAX_STALL_MS = 5000 }; /* the other subscribers wait with it */
static const char NAMESPACE_FIELD[] = "{namespace}";

/* One NS or TENANT=NS. */
static hx_status add_name(hx_events *events, const char *text, size_t size)
{
    if (events->count == HX_MAX_EVENT_LOGS)
        return HX_FAIL(HX_INVALID, "list at most %d namespaces", HX_MAX_EVENT_LOGS);
    const char *equals = memchr(text, '=', size), *name = equals ? equals + 1 : text;
    size_t tenant_bytes = equals ? (size_t)(equals - text) : 0, name_bytes = size - (size_t)(name - text);
    if (tenant_bytes > HX_MAX_TENANT_BYTES || name_bytes > HX_MAX_NAME_BYTES)
        return HX_FAIL(HX_INVALID, "'%.*s' is too long for NS or TENANT=NS", (int)size, text);
    hx_event_log_name *event_log = &events->event_logs[events->count++];
    memcpy(event_log->tenant, text, tenant_bytes);
    if (!strcmp(event_log->tenant, HX_DEFAULT_TENANT_NAME))
        memset(event_log->tenant, 0, sizeof event_log->tenant);
    memcpy(event_log->name, name, name_bytes);
    for (const hx_event_log_name *other = events->event_logs; other < event_log; other++)
        if (!memcmp(other, event_log, sizeof *event_log))
            return HX_FAIL(HX_INVALID, "'%.*s' is listed twice", (int)size, text);
    return hx_name_check("namespace", event_log->name);
}

static hx_status read_names(const char *list, hx_events *events)
{
    for (size_t size;; list += size + 1) {
        size = strcspn(list, ",");
        if (add_name(events, list, size) != HX_OK)
            return HX_FAIL(HX_INVALID, "--events: %s", hx_last_error());
        if (!list[size])
            return HX_OK;
    }
}

/* A router's name is left to ZeroMQ, which looks it up at each connection. */
static hx_status read_address(const hx_options *options, hx_option option, hx_address *address_out)
{
    hx_address address;
    hx_status status = hx_address_parse(hx_option_text(options, option), &address);
    if (status == HX_OK && (address.is_unix || (option == HX_OPT_EVENTS_CONNECT && !address.port)))
        status = HX_FAIL(HX_INVALID, "give HOST:PORT, not '%s'", hx_option_text(options, option));
    if (status == HX_OK && option == HX_OPT_EVENTS_LISTEN)
        status = hx_address_resolve(&address, address_out);
    else if (status == HX_OK)
        *address_out = address;
    if (status != HX_OK)
        return HX_FAIL(status, "--%s: %s", hx_option_table[option].name, hx_last_error());
    if (hx_address_is_local(address_out) || hx_access_allows_plaintext(options))
        return HX_OK;
    return HX_FAIL(HX_INVALID,
                   "--%s %s would send prompts beyond loopback in the clear, as KV events have no TLS; use 127.0.0.1, "
                   "or on a network that you trust add --allow-plaintext",
                   hx_option_table[option].name, hx_option_text(options, option));
}

/* llm-d splits a topic at each @, so those of a name become underscores. */
static hx_status make_topic(const char *pattern, const char *name, char topic_out[HX_MAX_TOPIC_BYTES + 1])
{
    size_t size = 0;
    while (*pattern) {
        bool is_field = !strncmp(pattern, NAMESPACE_FIELD, strlen(NAMESPACE_FIELD));
        size_t count = is_field ? strlen(name) : 1;
        if (size + count > HX_MAX_TOPIC_BYTES)
            return HX_FAIL(HX_INVALID, "--events-topic: a topic has at most %d bytes", HX_MAX_TOPIC_BYTES);
        for (size_t i = 0; i < count; i++)
            topic_out[size++] = (char)(!is_field ? *pattern : name[i] == '@' ? '_' : name[i]);
        pattern += is_field ? strlen(NAMESPACE_FIELD) : 1;
    }
    topic_out[size] = '\0';
    return HX_OK;
}

hx_status hx_events_from(const hx_options *options, hx_events *events_out)
{
    memset(events_out, 0, sizeof *events_out);
    if (!hx_option_given(options, HX_OPT_EVENTS))
        return HX_OK;
    HX_TRY(read_names(hx_option_text(options, HX_OPT_EVENTS), events_out));
    hx_publisher_options place = {
        .stall_ms = HX_MIN((int64_t)hx_option_number(options, HX_OPT_STALL_TIMEOUT) * 1000, MAX_STALL_MS)};
    HX_TRY(read_address(options, HX_OPT_EVENTS_LISTEN, &place.listen));
    if (hx_option_given(options, HX_OPT_EVENTS_CONNECT))
        HX_TRY(read_address(options, HX_OPT_EVENTS_CONNECT, &place.connect));
    uint32_t port = place.listen.port;
    if (port + 2 * events_out->count - 1 > UINT16_MAX)
        return HX_FAIL(HX_INVALID, "--events-listen: each namespace takes two ports; start at a lower one");
    char host[HOST_NAME_MAX + 1] = "", usual[sizeof host + 32];
    gethostname(host, HOST_NAME_MAX);
    snprintf(usual, sizeof usual, "kv@%s@%s", host, NAMESPACE_FIELD);
    const char *pattern = hx_option_text(options, HX_OPT_EVENTS_TOPIC);
    place.replay = place.listen;
    for (uint32_t i = 0; i < events_out->count; i++) {
        place.listen.port = (uint16_t)(port ? port + 2 * i : 0);
        place.replay.port = (uint16_t)(port ? port + 2 * i + 1 : 0);
        HX_TRY(make_topic(pattern ? pattern : usual, events_out->event_logs[i].name, place.topic));
        events_out->places[i] = place;
    }
    return HX_OK;
}

hx_status hx_events_check_tenants(const hx_events *events, const hx_tenants *tenants)
{
    for (const hx_event_log_name *event_log = events->event_logs; event_log < events->event_logs + events->count;
         event_log++) {
        bool known = !tenants && !*event_log->tenant;
        for (uint32_t i = 0; tenants && i < tenants->count; i++)
            known = known || !strcmp(tenants->quotas[i].tenant, event_log->tenant);
        if (!known && *event_log->tenant)
            return HX_FAIL(HX_INVALID, "--events: there is no tenant '%s'; see --tenants", event_log->tenant);
        if (!known)
            return HX_FAIL(HX_INVALID, "--events: say whose namespace '%s' is, as TENANT=%s", event_log->name,
                           event_log->name);
    }
    return HX_OK;
}

hx_status hx_events_start(hx_events *events, hx_store *store)
{
    for (uint32_t i = 0; i < events->count; i++) {
        hx_publisher_options *place = &events->places[i];
        const hx_event_log_name *event_log = &events->event_logs[i];
        HX_TRY(hx_publisher_start(hx_store_event_log(store, i), place, &events->publishers[i]));
        bool exists =
            hx_store_get_namespace(store, event_log->tenant, event_log->name, &(hx_namespace_info){0}) == HX_OK;
        hx_log(HX_LOG_INFO, "events of %s%s are at tcp://%s, with replay at port %u and the topic %s", event_log->name,
               exists ? "" : ", which does not exist yet,", hx_address_format(&place->listen).text, place->replay.port,
               place->topic);
    }
    if (events->count && !hx_address_is_local(&events->places[0].listen))
        hx_log(HX_LOG_WARNING, "anyone who reaches the ports of --events-listen can read those namespaces' prompts");
    return HX_OK;
}

void hx_events_stop(hx_events *events)
{
    for (uint32_t i = 0; i < events->count; i++)
        hx_publisher_stop(events->publishers[i]);
}

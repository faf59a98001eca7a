#include "server/services.h"

#include "base/file.h"
#include "rpc/api/engine_service.h"
#include "rpc/health/http_status.h"
#include "rpc/health/standard_services.h"
#include "rpc/http_api/api.h"
#include "rpc/server/server.h"
#include "rpc/store/store_service.h"
#include "rpc/transport/local/socket.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

/* docs/guides/operations.md and docs/guides/serving.md state these. */
enum { STATUS_BODY_BYTES = 8192, STATUS_CONNECTIONS = 256, STATUS_SILENCE_S = 10, MODEL_CONNECTIONS = 2048 };
/* The spare ones prepare requests or send replies, so that it is the scheduler's queue that fills. */
enum { MAX_MODEL_THREADS = 1024, SPARE_MODEL_THREADS = 16 };

struct hx_services {
    hx_rpc_metrics metrics;
    hx_local_calls local_calls;
    hx_store_service *store;
    hx_standard_services standard;
    hx_http_status status_pages;
    hx_rpc_server *server;
    hx_path local_socket;
};

static hx_call_quota model_quota(const hx_served_model *model)
{
    uint32_t wanted = model->max_requests + SPARE_MODEL_THREADS, threads = HX_MIN(wanted, MAX_MODEL_THREADS);
    return (hx_call_quota){threads, HX_MIN(wanted - threads, HX_MAX_WAITING_CALLS)};
}

static hx_http_options http_options(const hx_services_options *options)
{
    if (!options->model)
        return (hx_http_options){*options->http, NULL, STATUS_BODY_BYTES, STATUS_CONNECTIONS, STATUS_SILENCE_S};
    /* A body that is somewhat too large still gets an error in its API's shape. */
    return (hx_http_options){*options->http, options->credentials, 2 * (size_t)HX_API_MAX_BODY_BYTES, MODEL_CONNECTIONS,
                             (int)(options->stall_ms / 1000)};
}

static hx_status start_server(hx_services *own, hx_store *store, const hx_services_options *options)
{
    const hx_served_model *model = options->model;
    hx_http_options http = options->http ? http_options(options) : (hx_http_options){0};
    hx_http_route routes[HX_STATUS_ROUTES];
    own->status_pages = (hx_http_status){store, &own->metrics, options->guard_status ? options->tenants : NULL};
    hx_http_status_routes(&own->status_pages, routes);
    hx_rpc_server_options server = {
        .address = options->address,
        .stall_ms = options->stall_ms,
        .credentials = options->credentials,
        .ucx = options->ucx,
        .tenants = options->tenants,
        .member_authorization = options->pool ? options->pool->authorization : NULL,
        .store = store,
        .metrics = &own->metrics,
        .local_calls = &own->local_calls,
        .open_service = hx_standard_services_init(&own->standard, store, model != NULL, &own->metrics.own),
        .services = {hx_engine_service_methods(model), hx_pool_service_methods(options->pool),
                     hx_pool_service_peer_lookups(options->pool), hx_pool_service_peer_methods(options->pool),
                     hx_store_service_lookups(own->store), hx_store_service_methods(own->store)},
        .http = options->http ? &http : NULL,
        .http_routes = routes,
        .http_route_count = HX_STATUS_ROUTES,
    };
    if (model) {
        own->metrics.engine = hx_scheduler_metrics(model->scheduler);
        server.long_calls = model_quota(model);
        server.http_service = hx_api_service(model);
    }
    HX_TRY(hx_rpc_server_start(&server, &own->server));
    if (!options->address.is_unix || !(options->socket_mode & (S_IRWXG | S_IRWXO)) ||
        fchmodat(AT_FDCWD, options->address.host, options->socket_mode, AT_SYMLINK_NOFOLLOW) == 0)
        return HX_OK;
    hx_status status = hx_file_fail("give --socket-access to", options->address.host);
    hx_rpc_server_stop(own->server);
    return status;
}

/* Beside a path that is nearly too long there is none, and clients have only the socket's abstract name. */
static hx_local_file local_file(hx_services *own, const hx_services_options *options)
{
    if (options->local_socket)
        return (hx_local_file){options->local_socket, .is_advertised = true};
    bool is_beside = options->address.is_unix &&
                     hx_path_format(&own->local_socket, "%s" HX_LOCAL_SOCKET_SUFFIX, options->address.host) == HX_OK &&
                     hx_local_address_of_path(own->local_socket.text, &(hx_local_address){0}) == HX_OK;
    return (hx_local_file){.path = is_beside ? own->local_socket.text : NULL};
}

hx_status hx_services_start(hx_store *store, const hx_services_options *options, hx_services **services_out)
{
    hx_services *own = calloc(1, sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    if (options->pool)
        options->pool->add_metrics(options->pool->cluster, &own->metrics.own);
    hx_local_calls_init(&own->local_calls, options->stall_ms);
    hx_store_service_options store_options = {.store = store,
                                              .metrics = &own->metrics,
                                              .tenant_count = options->tenants ? options->tenants->count : 1,
                                              .join_ms = options->stall_ms,
                                              .local_file = local_file(own, options),
                                              .local_calls = &own->local_calls};
    hx_status status = hx_store_service_open(&store_options, &own->store);
    if (status == HX_OK && (status = start_server(own, store, options)) != HX_OK)
        hx_store_service_close(own->store);
    if (status == HX_OK)
        *services_out = own;
    else
        free(own);
    return status;
}

const hx_address *hx_services_address(const hx_services *services)
{
    return hx_rpc_server_address(services->server);
}

const hx_address *hx_services_http_address(const hx_services *services)
{
    return hx_rpc_server_http_address(services->server);
}

void hx_services_stop(hx_services *services)
{
    hx_rpc_server_stop(services->server);
    hx_store_service_close(services->store);
    free(services);
}

#include "server/server.h"

#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "kvstore/object_tier.h"
#include "kvstore/schema/index_size.h"
#include "server/processes.h"
#include "server/served_model.h"
#include "server/services.h"
#include "server/store_options.h"
#include "server/transports.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

hx_status hx_server_check(const hx_options *options)
{
    hx_address address;
    if (hx_option_given(options, HX_OPT_HTTP))
        HX_TRY(hx_access_resolve_http(options, &address));
    HX_TRY(hx_object_options_check(options));
    hx_events events;
    HX_TRY(hx_events_from(options, &events));
    HX_TRY(hx_access_resolve_listen(options, &address));
    HX_TRY(hx_server_transports_check(options, &address));
    return hx_server_pool_check(options, &address);
}

/* The usual soft limit is only 1,024, and gRPC stops accepting for good once it has run out of descriptors. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

typedef struct server_state {
    const hx_options *options;
    hx_server_ready *on_ready;
    hx_services_options services;
    hx_address http;
    hx_store_options store;
    hx_path data_dir;
    hx_events events;
    hx_server_pool pool;
    const char *model; /* or NULL */
    sigset_t stop_signals;
} server_state;

static void announce_index(const hx_store *store)
{
    uint64_t blocks = hx_metrics_get(hx_store_metrics(store), "max_blocks");
    hx_log(HX_LOG_INFO, "the index may take %s beside the budgets, for %" PRIu64 " blocks on disk (--max-blocks)",
           hx_size_format(blocks * HX_INDEX_BYTES_A_BLOCK).text, blocks);
}

static hx_status announce(const server_state *state, const hx_runtime *runtime, const hx_services *services)
{
    const hx_served_model *served = state->services.model;
    const char *model_namespace = state->model ? runtime->space.name : NULL;
    const char *scheme = served && state->services.credentials->tls ? "https" : "http";
    hx_address_text address = hx_address_format(hx_services_address(services));
    hx_log(HX_LOG_INFO, "%s", hx_store_describe(runtime->store));
    announce_index(runtime->store);
    if (model_namespace)
        hx_log(HX_LOG_INFO, "the model's namespace is %s", model_namespace);
    const hx_address *http = hx_services_http_address(services);
    hx_address_text http_text = http ? hx_address_format(http) : (hx_address_text){""};
    if (http)
        hx_log(HX_LOG_INFO, "metrics are at %s://%s/metrics", scheme, http_text.text);
    if (http && served)
        hx_log(HX_LOG_INFO, "the OpenAI API is at %s://%s/v1, with the model %s", scheme, http_text.text,
               served->ids[0].text);
    hx_log(HX_LOG_INFO, "listening on %s", address.text);
    hx_server_info info = {.listen = hx_services_address(services),
                           .http = http,
                           .budgets = &state->store,
                           .model_namespace = model_namespace,
                           .model_name = served ? served->ids[0].text : NULL,
                           .events = &state->events};
    return state->on_ready(state->options, &info);
}

static hx_status serve_until_stopped(const server_state *state, const hx_runtime *runtime)
{
    hx_services *services;
    HX_TRY(hx_services_start(runtime->store, &state->services, &services));
    hx_status status = hx_server_pool_join(state->options, &state->pool, hx_services_address(services));
    if (status == HX_OK)
        status = announce(state, runtime, services);
    if (status == HX_OK) {
        int signal_number;
        sigwait(&state->stop_signals, &signal_number);
        hx_log(HX_LOG_INFO, "stopping");
    }
    hx_store_stop_object_tier(runtime->store); /* while the pool still has the blocks that it is to write */
    hx_cluster_leave(state->pool.cluster);
    hx_services_stop(services);
    return status;
}

/* Without --http, the store may be all that the user wants, so that is served even if the model cannot be. */
static hx_status open_model(server_state *state, const hx_model *model, hx_runtime *runtime, hx_served_model *served)
{
    static const char WAY_OUT[] = "--device-mem 0 only registers its namespace";
    hx_status status = hx_served_model_open(state->options, model, &state->store, runtime, served);
    if (status != HX_OK && (state->services.http || hx_processes_world()))
        return HX_FAIL(status, "cannot run the model (%s): %s", WAY_OUT, hx_last_error());
    if (status == HX_OK)
        state->services.model = served;
    else
        hx_log(HX_LOG_WARNING, "serving the store without the model (%s): %s", WAY_OUT, hx_last_error());
    return HX_OK;
}

/* The pool may have given the model's name to another. */
static hx_status open_pool(server_state *state, const hx_model *model, hx_runtime *runtime)
{
    HX_TRY(hx_server_pool_open(state->options, &state->store, runtime->store, &state->pool));
    if (!state->pool.cluster)
        return HX_OK;
    state->services.pool = hx_cluster_service(state->pool.cluster);
    return model ? hx_model_register(runtime->store, hx_model_name_of(model->name), &model->spec, &runtime->space)
                 : HX_OK;
}

static hx_status open_and_serve(server_state *state, const hx_model *model)
{
    hx_runtime runtime;
    hx_served_model served = {0};
    hx_status status = hx_runtime_open(state->options, model, &state->store, &runtime);
    if (status == HX_OK)
        status = open_pool(state, model, &runtime);
    if (status == HX_OK)
        status = hx_events_start(&state->events, runtime.store);
    if (status == HX_OK && hx_serves_model(state->options))
        status = open_model(state, model, &runtime, &served);
    if (status == HX_OK)
        status = hx_store_start_object_tier(runtime.store);
    if (status == HX_OK)
        status = serve_until_stopped(state, &runtime);
    if (runtime.store)
        hx_store_stop_object_tier(runtime.store);
    hx_events_stop(&state->events);
    state->services.model = NULL;
    hx_served_model_close(&served);
    hx_server_pool_close(&state->pool);
    hx_runtime_close(&runtime);
    return status;
}

static hx_status load_and_serve(const hx_options *options, hx_server_ready *on_ready, hx_access_rules *rules)
{
    server_state state = {.options = options,
                          .on_ready = on_ready,
                          .services.stall_ms = (int64_t)hx_option_number(options, HX_OPT_STALL_TIMEOUT) * 1000,
                          .model = hx_option_text(options, HX_OPT_MODEL)};
    HX_TRY(hx_access_resolve_listen(options, &state.services.address));
    state.services.socket_mode = hx_access_socket_mode(options);
    state.services.local_socket = hx_option_text(options, HX_OPT_LOCAL_SOCKET);
    if (hx_option_given(options, HX_OPT_HTTP)) {
        HX_TRY(hx_access_resolve_http(options, &state.http));
        state.services.http = &state.http;
        state.services.guard_status = !hx_access_may_be_open(options, &state.http);
    }
    /* Before a download or a recovery that would be wasted. */
    HX_TRY(hx_address_check_free(&state.services.address));
    HX_TRY(hx_access_load(options, rules));
    state.services.tenants = rules->tenants;
    state.services.credentials = &rules->credentials;
    HX_TRY(hx_events_from(options, &state.events));
    HX_TRY(hx_events_check_tenants(&state.events, rules->tenants));
    hx_model model = {0};
    if (state.model)
        HX_TRY(hx_model_find(options, state.model, &model));
    HX_TRY(hx_store_options_from(options, &state.data_dir, &state.store));
    if (rules->tenants) {
        state.store.quotas = rules->tenants->quotas;
        state.store.quota_count = rules->tenants->count;
    }
    state.store.object = hx_object_options_from(options);
    HX_TRY(hx_object_check_not_left_out(&state.store));
    state.store.event_logs = state.events.event_logs;
    state.store.event_log_count = state.events.count;
    raise_descriptor_limit();
    /* For the files of RocksDB and the socket of gRPC, which take no mode. The model cache above is shared. */
    umask(S_IRWXG | S_IRWXO);

    hx_processes_block_stop_signals(&state.stop_signals);
    HX_TRY(hx_server_transports_open(options, &state.pool.transports));
    state.services.ucx = state.pool.transports.ucx;
    hx_status status = open_and_serve(&state, state.model ? &model : NULL);
    hx_server_transports_close(&state.pool.transports);
    return status;
}

static hx_status lead(const hx_options *options, hx_server_ready *on_ready)
{
    hx_access_rules rules = {0};
    hx_status status = load_and_serve(options, on_ready, &rules);
    hx_access_free(&rules);
    return status;
}

hx_status hx_server_run(const hx_options *options, hx_server_ready *on_ready)
{
    if (!hx_serves_model(options))
        return lead(options, on_ready);
    hx_status status = hx_processes_join(options, true);
    if (status == HX_OK)
        status = hx_processes_is_follower() ? hx_served_model_follow(options) : lead(options, on_ready);
    return hx_processes_leave(status);
}

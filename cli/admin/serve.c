/* helixkv serve: opens the store and serves it, and any model, until SIGTERM or SIGINT. */
#include "base/error.h"
#include "base/log.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "rpc/server/server.h"
#include "server/access.h"
#include "server/events.h"
#include "server/pool.h"
#include "server/processes.h"
#include "server/served_model.h"
#include "server/store_options.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

static hx_status resolve_listen(const hx_options *options, hx_address *numeric_out)
{
    hx_address address;
    hx_status status = hx_address_parse(hx_option_text(options, HX_OPT_LISTEN), &address);
    if (status == HX_OK)
        status = hx_address_resolve(&address, numeric_out);
    if (status != HX_OK)
        return HX_FAIL(status, "--listen: %s", hx_last_error());
    return hx_access_check(options, numeric_out);
}

/* Otherwise the port has only /metrics and /health, and takes no credentials, whatever gRPC does. */
static bool http_takes_credentials(const hx_options *options)
{
    return hx_serves_model(options) &&
           (hx_option_given(options, HX_OPT_TENANTS) || hx_option_given(options, HX_OPT_TLS_CLIENT_CA));
}

static bool may_be_open(const hx_options *options, const hx_address *numeric)
{
    return hx_address_is_local(numeric) || hx_option_number(options, HX_OPT_ALLOW_UNAUTHENTICATED);
}

static hx_status resolve_http(const hx_options *options, hx_address *numeric_out)
{
    hx_address address;
    hx_status status = hx_address_parse(hx_option_text(options, HX_OPT_HTTP), &address);
    if (status == HX_OK)
        status = address.is_unix ? HX_FAIL(HX_INVALID, "give HOST:PORT, not a Unix socket")
                                 : hx_address_resolve(&address, numeric_out);
    if (status != HX_OK)
        return HX_FAIL(status, "--http: %s", hx_last_error());
    if (http_takes_credentials(options))
        return hx_access_check_tokens(options, HX_OPT_HTTP, numeric_out);
    if (may_be_open(options, numeric_out))
        return HX_OK;
    if (hx_serves_model(options))
        return HX_FAIL(HX_INVALID,
                       "--http %s would let anyone who reaches it use the model and its contexts; listen on 127.0.0.1, "
                       "or add --tenants, --tls-client-ca or --allow-unauthenticated",
                       hx_address_format(&address).text);
    return HX_FAIL(HX_INVALID,
                   "--http %s would show the server's metrics and paths to anyone who reaches it; listen on "
                   "127.0.0.1, or add --allow-unauthenticated",
                   hx_address_format(&address).text);
}

static hx_status check(const hx_options *options)
{
    hx_address address;
    if (hx_option_given(options, HX_OPT_HTTP))
        HX_TRY(resolve_http(options, &address));
    hx_events events;
    HX_TRY(hx_events_from(options, &events));
    HX_TRY(resolve_listen(options, &address));
    return hx_pool_check(options, &address);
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

typedef struct plan {
    const hx_options *options;
    hx_rpc_server_options server;
    hx_address http;
    hx_store_options store;
    hx_path data_dir;
    hx_events events;
    hx_membership pool;
    const char *model; /* or NULL */
    sigset_t stop_signals;
} plan;

static hx_status announce(const plan *chosen, const hx_runtime *runtime, const hx_rpc_server *server)
{
    const hx_served_model *served = chosen->server.model;
    const char *model_namespace = chosen->model ? runtime->space.name : NULL;
    const char *scheme = served && chosen->server.credentials->tls ? "https" : "http";
    hx_address_text address = hx_address_format(hx_rpc_server_address(server));
    hx_log(HX_LOG_INFO, "%s", hx_store_describe(runtime->store));
    if (model_namespace)
        hx_log(HX_LOG_INFO, "the model's namespace is %s", model_namespace);
    const hx_address *http = hx_rpc_server_http_address(server);
    hx_address_text http_text = http ? hx_address_format(http) : (hx_address_text){""};
    if (http)
        hx_log(HX_LOG_INFO, "metrics are at %s://%s/metrics", scheme, http_text.text);
    if (http && served)
        hx_log(HX_LOG_INFO, "the OpenAI API is at %s://%s/v1, with the model %s", scheme, http_text.text,
               served->name.text);
    hx_log(HX_LOG_INFO, "listening on %s", address.text);
    if (!hx_option_number(chosen->options, HX_OPT_JSON))
        return HX_OK;
    const hx_store_options *budgets = &chosen->store;
    return hx_output_json(json_pack("{ss sI sI sI ss* ss* ss* so*}", "listen", address.text, "device_bytes",
                                    (json_int_t)budgets->device_bytes, "dram_bytes", (json_int_t)budgets->dram_bytes,
                                    "disk_bytes", (json_int_t)budgets->disk_bytes, "namespace", model_namespace, "http",
                                    http ? http_text.text : NULL, "model", served ? served->name.text : NULL, "events",
                                    hx_events_json(&chosen->events)));
}

static hx_status serve_until_stopped(const plan *chosen, const hx_runtime *runtime)
{
    hx_rpc_server *server;
    HX_TRY(hx_rpc_server_start(runtime->store, &chosen->server, &server));
    hx_status status = hx_membership_join(chosen->options, &chosen->pool, hx_rpc_server_address(server));
    if (status == HX_OK)
        status = announce(chosen, runtime, server);
    if (status == HX_OK) {
        int signal_number;
        sigwait(&chosen->stop_signals, &signal_number);
        hx_log(HX_LOG_INFO, "stopping");
    }
    hx_cluster_leave(chosen->pool.cluster);
    hx_rpc_server_stop(server);
    return status;
}

/* Without --http, the store may be all that the user wants, so that is served even if the model cannot be. */
static hx_status open_model(plan *chosen, const hx_model *model, hx_runtime *runtime, hx_served_model *served)
{
    static const char WAY_OUT[] = "--device-mem 0 only registers its namespace";
    hx_status status = hx_served_model_open(chosen->options, model, &chosen->store, runtime, served);
    if (status != HX_OK && (chosen->server.http || hx_processes_world()))
        return HX_FAIL(status, "cannot run the model (%s): %s", WAY_OUT, hx_last_error());
    if (status == HX_OK)
        chosen->server.model = served;
    else
        hx_log(HX_LOG_WARNING, "serving the store without the model (%s): %s", WAY_OUT, hx_last_error());
    return HX_OK;
}

/* The pool may have given the model's name to another. */
static hx_status open_pool(plan *chosen, const hx_model *model, hx_runtime *runtime)
{
    HX_TRY(hx_membership_open(chosen->options, &chosen->store, runtime->store, &chosen->pool));
    if (!chosen->pool.cluster)
        return HX_OK;
    chosen->server.pool = hx_cluster_service(chosen->pool.cluster);
    return model ? hx_model_register(runtime->store, hx_model_name_of(model->name), &model->spec, &runtime->space)
                 : HX_OK;
}

static hx_status open_and_serve(plan *chosen, const hx_model *model)
{
    hx_runtime runtime;
    hx_served_model served = {0};
    hx_status status = hx_runtime_open(chosen->options, model, &chosen->store, &runtime);
    if (status == HX_OK)
        status = open_pool(chosen, model, &runtime);
    if (status == HX_OK)
        status = hx_events_start(&chosen->events, runtime.store);
    if (status == HX_OK && hx_serves_model(chosen->options))
        status = open_model(chosen, model, &runtime, &served);
    if (status == HX_OK)
        status = serve_until_stopped(chosen, &runtime);
    hx_events_stop(&chosen->events);
    chosen->server.model = NULL;
    hx_served_model_close(&served);
    hx_membership_close(&chosen->pool);
    hx_runtime_close(&runtime);
    return status;
}

static hx_status load_and_serve(const hx_options *options, hx_access_rules *rules)
{
    plan chosen = {.options = options,
                   .server.stall_ms = (int64_t)hx_option_number(options, HX_OPT_STALL_TIMEOUT) * 1000,
                   .model = hx_option_text(options, HX_OPT_MODEL)};
    HX_TRY(resolve_listen(options, &chosen.server.address));
    if (hx_option_given(options, HX_OPT_HTTP)) {
        HX_TRY(resolve_http(options, &chosen.http));
        chosen.server.http = &chosen.http;
        chosen.server.guard_status = !may_be_open(options, &chosen.http);
    }
    /* Before a download or a recovery that would be wasted. */
    HX_TRY(hx_address_check_free(&chosen.server.address));
    HX_TRY(hx_access_load(options, rules));
    chosen.server.tenants = rules->tenants;
    chosen.server.credentials = &rules->credentials;
    HX_TRY(hx_events_from(options, &chosen.events));
    HX_TRY(hx_events_check_tenants(&chosen.events, rules->tenants));
    hx_model model = {0};
    if (chosen.model)
        HX_TRY(hx_model_find(options, chosen.model, &model));
    HX_TRY(hx_store_options_from(options, &chosen.data_dir, &chosen.store));
    if (hx_serves_model(options))
        HX_TRY(hx_served_model_budget(options, &model, &chosen.store));
    if (rules->tenants) {
        chosen.store.quotas = rules->tenants->quotas;
        chosen.store.quota_count = rules->tenants->count;
    }
    chosen.store.event_logs = chosen.events.feeds;
    chosen.store.event_log_count = chosen.events.count;
    raise_descriptor_limit();
    /* For the files of RocksDB and the socket of gRPC, which take no mode. The model cache above is shared. */
    umask(S_IRWXG | S_IRWXO);

    /* Threads inherit the mask, so from here on only sigwait sees these signals. */
    sigemptyset(&chosen.stop_signals);
    sigaddset(&chosen.stop_signals, SIGTERM);
    sigaddset(&chosen.stop_signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &chosen.stop_signals, NULL);
    return open_and_serve(&chosen, chosen.model ? &model : NULL);
}

static hx_status lead(const hx_options *options)
{
    hx_access_rules rules = {0};
    hx_status status = load_and_serve(options, &rules);
    hx_access_free(&rules);
    return status;
}

static hx_status run(const hx_options *options)
{
    return hx_serves_model(options) ? hx_processes_run(options, true, lead, hx_served_model_follow) : lead(options);
}

const hx_command hx_serve_command = {
    .name = "serve",
    .summary = "Serve the store over gRPC, and with --model an OpenAI-compatible API",
    .example = "serve --dram 8GiB --disk 200GB --data-dir /mnt/nvme/helixkv",
    .options = HX_OPTION_LIST(HX_OPT_LISTEN, HX_OPT_HTTP, HX_ACCESS_OPTIONS, HX_OPT_STALL_TIMEOUT, HX_OPT_RECORD_TRACE,
                              HX_POOL_OPTIONS, HX_EVENT_OPTIONS, HX_STORE_OPTIONS, HX_ENGINE_OPTIONS, HX_OPT_MAX_BATCH,
                              HX_OPT_MAX_QUEUE, HX_OPT_PROCESS_TIMEOUT, HX_COMMON_OPTIONS),
    .check = check,
    .run = run,
};

/* A store in a client's process: the server's store and its service, with no listener. */
#include "base/error.h"
#include "base/log.h"
#include "client/store_module.h"
#include "rpc/store/store_service.h"
#include "rpc/transport/in_process.h"
#include "server/runtime.h"
#include "server/store_options.h"

#include <stdlib.h>

static const hx_option SETTINGS[] = {HX_STORE_OPTIONS, HX_OPT_DEVICE, HX_OPT_STALL_TIMEOUT, HX_OPT_RECORD_TRACE,
                                     HX_OPT_LOG_LEVEL, HX_OPT_CONFIG, HX_OPT_NONE};

struct hx_embedded_store {
    hx_options options;
    hx_path data_dir;
    hx_store_options budgets;
    hx_runtime runtime;
    hx_rpc_metrics metrics;
    hx_store_service *service; /* or NULL */
    hx_rpc_service methods;
    const hx_grant *grant;
    hx_in_process_server server;
};

static hx_status run_call(void *context, hx_call *call)
{
    const hx_embedded_store *own = context;
    return own->methods.run(own->methods.context, call, own->grant);
}

static hx_status read_settings(const char *const *settings, hx_options *options_out)
{
    size_t count = 0;
    while (settings && settings[count])
        count++;
    HX_TRY(hx_options_parse(SETTINGS, (char *const *)settings, count, options_out));
    if (options_out->help || options_out->operand)
        return HX_FAIL(HX_INVALID, "'%s' is not a setting; give flags of `helixkv serve`, such as --dram=8GiB",
                       options_out->help ? "--help" : options_out->operand);
    return HX_OK;
}

static hx_status start(hx_embedded_store *own, const char *const *settings)
{
    const hx_options *options = &own->options;
    HX_TRY(read_settings(settings, &own->options));
    hx_log_set_level(hx_option_given(options, HX_OPT_LOG_LEVEL)
                         ? (hx_log_level)hx_option_number(options, HX_OPT_LOG_LEVEL)
                         : HX_LOG_WARNING);
    HX_TRY(hx_store_options_from(options, &own->data_dir, &own->budgets));
    HX_TRY(hx_runtime_open(options, NULL, &own->budgets, &own->runtime));
    int64_t stall_ms = (int64_t)hx_option_number(options, HX_OPT_STALL_TIMEOUT) * 1000;
    hx_store_service_options service = {
        .store = own->runtime.store, .metrics = &own->metrics, .join_ms = stall_ms, .in_process = true};
    HX_TRY(hx_store_service_open(&service, &own->service));
    own->methods = hx_store_service_methods(own->service);
    own->server = (hx_in_process_server){run_call, own, stall_ms};
    return hx_tenants_authenticate(NULL, "", 0, &own->grant);
}

static void close_store(hx_embedded_store *own)
{
    if (own->service)
        hx_store_service_close(own->service);
    hx_runtime_close(&own->runtime);
    hx_options_free(&own->options);
    free(own);
}

static hx_status open_store(const char *const *settings, hx_embedded_store **store_out)
{
    hx_embedded_store *own = calloc(1, sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    hx_error outcome;
    hx_error_save(&outcome, start(own, settings));
    if (outcome.status == HX_OK)
        *store_out = own;
    else
        close_store(own);
    return hx_error_restore(&outcome);
}

static hx_status start_call(hx_embedded_store *own, const char *method, int64_t deadline_ns, int64_t stall_ms,
                            hx_call **call_out)
{
    return hx_in_process_call_start(&own->server, method, deadline_ns, stall_ms, call_out);
}

__attribute__((visibility("default"))) const hx_store_module hx_store_module_entry = {
    HX_VERSION, HX_STORE_INTERFACE_BYTES, open_store, close_store, start_call, hx_last_error};

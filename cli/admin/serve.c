/* helixkv serve: runs a server until SIGTERM or SIGINT. */
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "server/server.h"

/* NULL without any. */
static json_t *describe_events(const hx_events *events)
{
    json_t *list = events->count ? json_array() : NULL;
    for (uint32_t i = 0; i < events->count; i++) {
        const hx_publisher_options *place = &events->places[i];
        const hx_event_log_name *event_log = &events->event_logs[i];
        json_array_append_new(list, json_pack("{ss ss* ss ss ss}", "namespace", event_log->name, "tenant",
                                              *event_log->tenant ? event_log->tenant : NULL, "listen",
                                              hx_address_format(&place->listen).text, "replay",
                                              hx_address_format(&place->replay).text, "topic", place->topic));
    }
    return list;
}

static hx_status print_ready(const hx_options *options, const hx_server_info *info)
{
    if (!hx_option_number(options, HX_OPT_JSON))
        return HX_OK;
    const hx_store_options *budgets = info->budgets;
    hx_address_text http = info->http ? hx_address_format(info->http) : (hx_address_text){""};
    return hx_output_json(json_pack("{ss sI sI sI ss* ss* ss* so*}", "listen", hx_address_format(info->listen).text,
                                    "device_bytes", (json_int_t)budgets->device_bytes, "dram_bytes",
                                    (json_int_t)budgets->dram_bytes, "disk_bytes", (json_int_t)budgets->disk_bytes,
                                    "namespace", info->model_namespace, "http", info->http ? http.text : NULL, "model",
                                    info->model_name, "events", describe_events(info->events)));
}

static hx_status run(const hx_options *options)
{
    return hx_server_run(options, print_ready);
}

const hx_command hx_serve_command = {
    .name = "serve",
    .summary = "Serve the store over gRPC, and with --model OpenAI's and Anthropic's APIs",
    .example = "serve --dram 8GiB --disk 200GB --data-dir /mnt/nvme/helixkv",
    .options = HX_OPTION_LIST(HX_SERVER_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_server_check,
    .run = run,
};

/* helixkv stats: prints a server's counters and gauges. */
#include "base/error.h"
#include "base/size.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/remote.h"

#include <inttypes.h>
#include <string.h>

static hx_status add_metric(void *report, const char *name, uint64_t value)
{
    return json_object_set_new(report, name, json_integer((json_int_t)value)) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

static void print_metrics(json_t *report)
{
    const char *name;
    json_t *value;
    json_object_foreach(report, name, value)
    {
        uint64_t count = (uint64_t)json_integer_value(value);
        if (json_is_real(value))
            printf("%-32s %14.3f", name, json_real_value(value));
        else
            printf("%-32s %14" PRIu64, name, count);
        if (strstr(name, "bytes") && count)
            printf("  (%s)", hx_size_format(count).text);
        putchar('\n');
    }
}

static hx_status stats(const hx_remote *remote)
{
    json_t *report = json_object();
    hx_status status = hx_client_stats(remote->client, add_metric, report);
    double written = json_number_value(json_object_get(report, "disk_written_bytes"));
    double admitted = json_number_value(json_object_get(report, "disk_admitted_bytes"));
    if (admitted > 0)
        json_object_set_new(report, "disk_write_amplification", json_real(written / admitted));
    if (status == HX_OK && hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(report);
    if (status == HX_OK)
        print_metrics(report);
    json_decref(report);
    return status;
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, stats);
}

const hx_command hx_stats_command = {
    .name = "stats",
    .summary = "Print a server's counters and the use of each tier",
    .example = "stats --server 127.0.0.1:7470 --json",
    .options = HX_OPTION_LIST(HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run,
};

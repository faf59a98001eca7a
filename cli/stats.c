/* helixkv stats: prints a server's counters and gauges. */
#include "base/error.h"
#include "base/size.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/remote.h"

#include <inttypes.h>
#include <string.h>

static hx_status print_metric(void *user, const char *name, uint64_t value)
{
    (void)user;
    printf("%-32s %14" PRIu64, name, value);
    if (strstr(name, "bytes") && value)
        printf("  (%s)", hx_size_format(value).text);
    putchar('\n');
    return HX_OK;
}

static hx_status add_metric(void *report, const char *name, uint64_t value)
{
    return json_object_set_new(report, name, json_integer((json_int_t)value)) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status stats(const hx_remote *remote)
{
    if (!hx_option_number(remote->options, HX_OPT_JSON))
        return hx_client_stats(remote->client, print_metric, NULL);
    json_t *report = json_object();
    hx_status status = hx_client_stats(remote->client, add_metric, report);
    if (status == HX_OK)
        return hx_output_json(report);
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

/* helixkv topology: shows how this host is wired, and where a layout's ranks would run. */
#include "base/error.h"
#include "base/log.h"
#include "cli/admin/topology_report.h"
#include "cli/common/command.h"
#include "gpu/topology/placement.h"

#include <stdlib.h>

static hx_status check(const hx_options *options)
{
    return hx_place_check((uint32_t)hx_option_number(options, HX_OPT_KVP),
                          (uint32_t)hx_option_number(options, HX_OPT_TPA));
}

/* Over the GPUs that the driver lists, or all on the bus if it could not be asked. */
static hx_status place(uint32_t kvp, hx_topology_report *report)
{
    const hx_topology *topology = report->topology;
    hx_bus_id bus_ids[HX_TOPOLOGY_MAX_GPUS];
    uint32_t count = 0;
    for (uint32_t i = 0; i < topology->gpu_count; i++)
        if (topology->gpus[i].has_driver || *topology->nvml_problem)
            bus_ids[count++] = topology->gpus[i].pcie.bus_id;
    if (!count) {
        hx_log(HX_LOG_INFO, "there is no GPU to place ranks on; they would share the CPU's cores");
        return HX_OK;
    }
    HX_TRY(hx_place_ranks(topology, bus_ids, count, kvp, report->tpa, report->places));
    report->ranks = kvp * report->tpa;
    for (hx_place *at = report->places; at < report->places + report->ranks; at++)
        at->gpu = (uint32_t)(hx_topology_find_gpu(topology, bus_ids[at->gpu]) - topology->gpus);
    return HX_OK;
}

static hx_status run(const hx_options *options)
{
    hx_topology *topology;
    HX_TRY(hx_topology_discover(&topology));
    hx_topology_report report = {.topology = topology, .tpa = (uint32_t)hx_option_number(options, HX_OPT_TPA)};
    hx_status status = HX_OK;
    if (hx_option_given(options, HX_OPT_KVP) || hx_option_given(options, HX_OPT_TPA))
        status = place((uint32_t)hx_option_number(options, HX_OPT_KVP), &report);
    if (status == HX_OK && hx_option_number(options, HX_OPT_JSON))
        status = hx_topology_print_json(&report);
    else if (status == HX_OK)
        hx_topology_print_text(&report);
    free(topology);
    return status;
}

const hx_command hx_topology_command = {
    .name = "topology",
    .summary = "Show GPUs, their links, NUMA nodes and drives, and where a layout's ranks would run",
    .example = "topology --kvp 4 --tpa 2",
    .options = HX_OPTION_LIST(HX_OPT_KVP, HX_OPT_TPA, HX_COMMON_OPTIONS),
    .check = check,
    .run = run,
};

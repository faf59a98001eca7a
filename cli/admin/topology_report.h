/* The two forms in which `helixkv topology` prints. Main thread only. */
#ifndef HX_CLI_ADMIN_TOPOLOGY_REPORT_H
#define HX_CLI_ADMIN_TOPOLOGY_REPORT_H

#include "gpu/topology/route.h"

typedef struct hx_topology_report {
    const hx_topology *topology;
    uint32_t tpa;
    uint32_t ranks;                  /* 0 without a layout or a GPU */
    hx_place places[HX_MAX_DEVICES]; /* here `gpu` indexes the topology's GPUs */
} hx_topology_report;

static inline const char *hx_route_name(hx_route_kind kind)
{
    static const char *const names[HX_ROUTE_KINDS] = {
        [HX_ROUTE_NVLINK] = "nvlink",           [HX_ROUTE_NVSWITCH] = "nvswitch",
        [HX_ROUTE_PCIE_SWITCH] = "pcie-switch", [HX_ROUTE_SAME_NODE] = "same-node",
        [HX_ROUTE_CROSS_NODE] = "cross-node",   [HX_ROUTE_UNKNOWN] = "unknown"};
    return names[kind];
}

void hx_topology_print_text(const hx_topology_report *report);
hx_status hx_topology_print_json(const hx_topology_report *report);

#endif

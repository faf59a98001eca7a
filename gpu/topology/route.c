#include "gpu/topology/route.h"

#include "base/arith.h"

/* Where the driver does not say: any NVLink since Volta, and 16 lanes of PCIe 3. */
enum { ASSUMED_NVLINK_GB_PER_S = 25, ASSUMED_PCIE_GB_PER_S = 16 };

static hx_route_kind pcie_kind(const hx_attachment *one, const hx_attachment *other)
{
    if (one->bridge_count && other->bridge_count && one->bridges[0] == other->bridges[0])
        return HX_ROUTE_PCIE_SWITCH;
    if (one->numa_node == HX_ANY_NODE || other->numa_node == HX_ANY_NODE)
        return HX_ROUTE_UNKNOWN;
    return one->numa_node == other->numa_node ? HX_ROUTE_SAME_NODE : HX_ROUTE_CROSS_NODE;
}

static hx_route best_route(const hx_topology *topology, const hx_gpu_info *one, const hx_gpu_info *other)
{
    uint32_t direct = HX_MAX(one->peer_nvlinks[other - topology->gpus], other->peer_nvlinks[one - topology->gpus]);
    uint32_t switched = HX_MIN(one->switch_nvlinks, other->switch_nvlinks), links = HX_MAX(direct, switched);
    if (links)
        return (hx_route){.kind = direct >= switched ? HX_ROUTE_NVLINK : HX_ROUTE_NVSWITCH,
                          .nvlinks = links,
                          .gb_per_s = links * HX_MIN(one->nvlink_gb_per_s, other->nvlink_gb_per_s)};
    bool rated = one->pcie_lanes && other->pcie_lanes;
    return (hx_route){.kind = pcie_kind(&one->pcie, &other->pcie),
                      .gb_per_s = rated ? HX_MIN(one->pcie.gb_per_s, other->pcie.gb_per_s) : 0};
}

hx_route hx_route_between(const hx_topology *topology, const hx_gpu_info *one, const hx_gpu_info *other)
{
    /* PCIe also carries the KV loads, and peer traffic through a CPU gets a fraction of the link. */
    static const double slowdown[HX_ROUTE_KINDS] = {
        [HX_ROUTE_NVLINK] = 1,    [HX_ROUTE_NVSWITCH] = 1,   [HX_ROUTE_PCIE_SWITCH] = 2,
        [HX_ROUTE_SAME_NODE] = 3, [HX_ROUTE_CROSS_NODE] = 6, [HX_ROUTE_UNKNOWN] = 6};
    hx_route route = one && other ? best_route(topology, one, other) : (hx_route){.kind = HX_ROUTE_UNKNOWN};
    double assumed = route.nvlinks ? route.nvlinks * ASSUMED_NVLINK_GB_PER_S : ASSUMED_PCIE_GB_PER_S;
    route.cost = (uint32_t)(1e6 * slowdown[route.kind] / (route.gb_per_s > 0 ? route.gb_per_s : assumed));
    return route;
}

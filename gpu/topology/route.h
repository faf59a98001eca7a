/* How two GPUs reach each other. Pure functions. */
#ifndef HX_GPU_TOPOLOGY_ROUTE_H
#define HX_GPU_TOPOLOGY_ROUTE_H

#include "gpu/topology/topology.h"

typedef enum hx_route_kind {
    HX_ROUTE_NVLINK,
    HX_ROUTE_NVSWITCH,
    HX_ROUTE_PCIE_SWITCH, /* below one root port */
    HX_ROUTE_SAME_NODE,   /* over PCIe, through one NUMA node's CPU */
    HX_ROUTE_CROSS_NODE,  /* over PCIe and the link between nodes */
    HX_ROUTE_UNKNOWN,
    HX_ROUTE_KINDS
} hx_route_kind;

typedef struct hx_route {
    hx_route_kind kind;
    uint32_t nvlinks;
    double gb_per_s; /* rated, of the slower end; 0 if unknown */
    uint32_t cost;   /* a guess at the microseconds for a gigabyte, only for ranking routes */
} hx_route;

/* Between two different GPUs of the topology. Either may be NULL, for one that it does not hold. Symmetric. */
hx_route hx_route_between(const hx_topology *topology, const hx_gpu_info *one, const hx_gpu_info *other);

#endif

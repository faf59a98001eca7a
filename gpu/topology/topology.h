/* What this host holds and how it is wired: GPUs, NUMA nodes and drives. A topology is plain data that any thread may
 * read. Speeds are in one direction, and a size or speed of 0 is unknown. Items past a limit are left out. */
#ifndef HX_GPU_TOPOLOGY_TOPOLOGY_H
#define HX_GPU_TOPOLOGY_TOPOLOGY_H

#include "gpu/device/device.h"
#include "gpu/topology/bus_id.h"

enum {
    HX_TOPOLOGY_MAX_GPUS = 128,
    HX_TOPOLOGY_MAX_NODES = 256,
    HX_TOPOLOGY_MAX_DRIVES = 256,
    HX_TOPOLOGY_MAX_BRIDGES = 8,
    HX_TOPOLOGY_TEXT_BYTES = 96
};

/* Where a device is plugged in. */
typedef struct hx_attachment {
    hx_bus_id bus_id;                           /* HX_NO_BUS_ID for a drive that is not on PCI */
    hx_bus_id bridges[HX_TOPOLOGY_MAX_BRIDGES]; /* the root port, then the ports of any switches on the way down */
    uint32_t bridge_count;
    double gb_per_s;
    int numa_node; /* the nearest that has CPUs, or HX_ANY_NODE */
} hx_attachment;

typedef struct hx_gpu_info {
    hx_attachment pcie;
    bool has_driver; /* NVML lists it; without that, all that follows is unknown */
    char name[HX_TOPOLOGY_TEXT_BYTES];
    uint64_t memory_bytes;
    /* With these, pcie.gb_per_s is the rated speed. Without, it is the present one, which drops when a GPU idles. */
    uint32_t pcie_generation, pcie_lanes;
    double c2c_gb_per_s;                        /* of its coherent link to the host, or 0 with none */
    double nvlink_gb_per_s;                     /* of each link */
    uint32_t nvlinks, switch_nvlinks;           /* those that are up, and those of them that go to NVSwitches */
    uint8_t peer_nvlinks[HX_TOPOLOGY_MAX_GPUS]; /* straight to each GPU of the topology */
} hx_gpu_info;

typedef struct hx_numa_info {
    int id;
    uint64_t memory_bytes;
    uint32_t cpus; /* hardware threads. A node with none, such as a GPU's memory on Grace, is no place for DRAM. */
} hx_numa_info;

typedef struct hx_drive_info {
    hx_attachment pcie;
    char name[HX_TOPOLOGY_TEXT_BYTES], model[HX_TOPOLOGY_TEXT_BYTES];
    uint64_t size_bytes;
} hx_drive_info;

typedef struct hx_topology {
    uint32_t gpu_count, node_count, drive_count;
    hx_gpu_info gpus[HX_TOPOLOGY_MAX_GPUS];    /* in bus order */
    hx_numa_info nodes[HX_TOPOLOGY_MAX_NODES]; /* by id */
    hx_drive_info drives[HX_TOPOLOGY_MAX_DRIVES];
    char nvml_problem[2 * HX_TOPOLOGY_TEXT_BYTES]; /* why NVML told nothing, or "" */
} hx_topology;

/* Asks hwloc, and NVML if it is there. The caller frees the result with free(). Any thread. */
hx_status hx_topology_discover(hx_topology **topology_out);
/* NULL if it has no such GPU. */
const hx_gpu_info *hx_topology_find_gpu(const hx_topology *topology, hx_bus_id bus_id);

#endif

/* The two sources of a topology. Private to this folder. */
#ifndef HX_GPU_TOPOLOGY_SCAN_H
#define HX_GPU_TOPOLOGY_SCAN_H

#include "gpu/topology/memory_nodes.h"
#include "gpu/topology/topology.h"

/* Fills an empty topology with nodes, drives, and the NVIDIA GPUs on the PCI buses. */
hx_status hx_scan_hwloc(hx_topology *topology);
/* Then adds what the driver knows, or sets `nvml_problem`. */
void hx_scan_nvml(hx_topology *topology);
/* Adds the nodes that this process may use, or none if hwloc fails. */
void hx_scan_memory_nodes(hx_memory_nodes *nodes);

/* The GPU at `bus_id`, inserted in order if it is new; NULL if there is no room. Inserting moves later GPUs, so add all
 * of them before counting links. */
hx_gpu_info *hx_scan_add_gpu(hx_topology *topology, hx_bus_id bus_id);
/* Copies a name from a device, as printable ASCII without trailing spaces. NULL is empty. */
void hx_scan_set_text(char text_out[HX_TOPOLOGY_TEXT_BYTES], const char *from);

#endif

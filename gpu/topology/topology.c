#include "gpu/topology/topology.h"

#include "base/error.h"
#include "gpu/topology/scan.h"

#include <stdlib.h>
#include <string.h>

hx_status hx_topology_discover(hx_topology **topology_out)
{
    hx_topology *topology = calloc(1, sizeof *topology);
    if (!topology)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_scan_hwloc(topology);
    if (status != HX_OK) {
        free(topology);
        return status;
    }
    hx_scan_nvml(topology);
    *topology_out = topology;
    return HX_OK;
}

/* The index of the first GPU at or after `bus_id`. */
static uint32_t gpu_position(const hx_topology *topology, hx_bus_id bus_id)
{
    uint32_t index = 0;
    while (index < topology->gpu_count && topology->gpus[index].pcie.bus_id < bus_id)
        index++;
    return index;
}

const hx_gpu_info *hx_topology_find_gpu(const hx_topology *topology, hx_bus_id bus_id)
{
    uint32_t index = gpu_position(topology, bus_id);
    return index < topology->gpu_count && topology->gpus[index].pcie.bus_id == bus_id ? &topology->gpus[index] : NULL;
}

hx_gpu_info *hx_scan_add_gpu(hx_topology *topology, hx_bus_id bus_id)
{
    uint32_t index = gpu_position(topology, bus_id);
    hx_gpu_info *gpu = topology->gpus + index;
    if (hx_topology_find_gpu(topology, bus_id))
        return gpu;
    if (topology->gpu_count == HX_TOPOLOGY_MAX_GPUS)
        return NULL;
    memmove(gpu + 1, gpu, (topology->gpu_count++ - index) * sizeof *gpu);
    *gpu = (hx_gpu_info){.pcie = {.bus_id = bus_id, .numa_node = HX_ANY_NODE}};
    return gpu;
}

void hx_scan_set_text(char text_out[HX_TOPOLOGY_TEXT_BYTES], const char *from)
{
    size_t length = from ? strnlen(from, HX_TOPOLOGY_TEXT_BYTES - 1) : 0;
    while (length > 0 && from[length - 1] == ' ')
        length--;
    for (size_t i = 0; i < length; i++)
        text_out[i] = (char)(from[i] >= ' ' && from[i] <= '~' ? from[i] : '?');
    text_out[length] = '\0';
}

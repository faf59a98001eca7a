/* GPUs and their links, from NVML. A query that a GPU does not support leaves its answer unknown. */
#include "base/arith.h"
#include "gpu/topology/nvml_abi.h"
#include "gpu/topology/scan.h"

#include <dlfcn.h>
#include <stdio.h>

#define LIBRARY "libnvidia-ml.so.1"

typedef struct nvml_api {
#define DECLARE(result, name, parameters) result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
    NVML_FUNCTIONS(DECLARE)
#undef DECLARE
} nvml_api;

/* 0 where the GPU or the driver has no such field. */
static uint64_t read_field(const nvml_api *nvml, nvml_device *device, uint32_t id, uint32_t link)
{
    nvml_field field = {.id = id, .link = link};
    if (nvml->nvmlDeviceGetFieldValues(device, 1, &field) != NVML_OK || field.result != NVML_OK)
        return 0;
    bool wide = field.value_type == NVML_VALUE_ULONG || field.value_type == NVML_VALUE_ULONG_LONG;
    return wide ? field.value.wide : field.value.narrow;
}

static hx_bus_id bus_id_in(const nvml_pci *pci)
{
    return hx_bus_id_make(pci->domain, pci->bus, pci->device, 0);
}

static bool link_is_up(const nvml_api *nvml, nvml_device *device, uint32_t link)
{
    /* Hopper and later answer through the field, and earlier GPUs through the function. An idle link may sleep. */
    uint64_t field = read_field(nvml, device, NVML_FIELD_LINK_STATE, link);
    unsigned state;
    return field == NVML_LINK_UP || field == NVML_LINK_ASLEEP ||
           (nvml->nvmlDeviceGetNvLinkState(device, link, &state) == NVML_OK && state == NVML_LINK_UP);
}

static void add_nvlink(const nvml_api *nvml, nvml_device *device, uint32_t link, const hx_topology *topology,
                       hx_gpu_info *gpu)
{
    uint64_t mb_per_s = read_field(nvml, device, NVML_FIELD_LINK_SPEED, link);
    if (!mb_per_s)
        mb_per_s = read_field(nvml, device, NVML_FIELD_COMMON_LINK_SPEED, 0);
    gpu->nvlink_gb_per_s = (double)mb_per_s / 1000;
    gpu->nvlinks++;

    nvml_pci remote;
    unsigned type;
    const hx_gpu_info *peer = NULL;
    if (nvml->nvmlDeviceGetNvLinkRemotePciInfo_v2(device, link, &remote) == NVML_OK)
        peer = hx_topology_find_gpu(topology, bus_id_in(&remote));
    if (nvml->nvmlDeviceGetNvLinkRemoteDeviceType(device, link, &type) != NVML_OK)
        type = NVML_REMOTE_UNKNOWN;
    /* A switch in another tray, or outside a virtual machine, may have neither a type nor an address. */
    if (type == NVML_REMOTE_SWITCH || (type == NVML_REMOTE_UNKNOWN && !peer))
        gpu->switch_nvlinks++;
    else if (peer)
        gpu->peer_nvlinks[peer - topology->gpus]++;
}

static void read_host_links(const nvml_api *nvml, nvml_device *device, hx_gpu_info *gpu)
{
    /* By generation, less the cost of line coding. */
    static const double lane_gb_per_s[] = {0, 0.25, 0.5, 0.985, 1.969, 3.938, 7.563, 15.125};
    unsigned generation, lanes;
    if (nvml->nvmlDeviceGetMaxPcieLinkGeneration(device, &generation) == NVML_OK &&
        nvml->nvmlDeviceGetMaxPcieLinkWidth(device, &lanes) == NVML_OK && generation && lanes) {
        gpu->pcie_generation = generation;
        gpu->pcie_lanes = lanes;
        gpu->pcie.gb_per_s = lanes * lane_gb_per_s[HX_MIN(generation, HX_COUNT(lane_gb_per_s) - 1)];
    }
    uint64_t links = read_field(nvml, device, NVML_FIELD_C2C_LINKS, 0);
    for (uint32_t link = 0; link < links; link++)
        if (read_field(nvml, device, NVML_FIELD_C2C_STATE, link) == NVML_LINK_UP)
            gpu->c2c_gb_per_s += (double)read_field(nvml, device, NVML_FIELD_C2C_SPEED, link) / 1000;
}

static void describe(const nvml_api *nvml, nvml_device *device, const hx_topology *topology, hx_gpu_info *gpu)
{
    char name[HX_TOPOLOGY_TEXT_BYTES];
    nvml_memory memory;
    gpu->has_driver = true;
    if (nvml->nvmlDeviceGetName(device, name, sizeof name) == NVML_OK)
        hx_scan_set_text(gpu->name, name);
    if (nvml->nvmlDeviceGetMemoryInfo(device, &memory) == NVML_OK)
        gpu->memory_bytes = memory.total_bytes;
    read_host_links(nvml, device, gpu);
    for (uint32_t link = 0; link < NVML_MAX_LINKS; link++)
        if (link_is_up(nvml, device, link))
            add_nvlink(nvml, device, link, topology, gpu);
}

/* NULL for a GPU that is lost, or closed to this process. */
static hx_gpu_info *add_gpu(const nvml_api *nvml, unsigned index, hx_topology *topology, nvml_device **device_out)
{
    nvml_pci pci;
    if (nvml->nvmlDeviceGetHandleByIndex_v2(index, device_out) != NVML_OK ||
        nvml->nvmlDeviceGetPciInfo_v3(*device_out, &pci) != NVML_OK)
        return NULL;
    return hx_scan_add_gpu(topology, bus_id_in(&pci));
}

static int scan(const nvml_api *nvml, hx_topology *topology)
{
    int result = nvml->nvmlInit_v2();
    if (result != NVML_OK)
        return result;
    unsigned count = 0;
    nvml_device *device;
    result = nvml->nvmlDeviceGetCount_v2(&count);
    /* All GPUs first, since a link may lead to one that hwloc does not see. */
    for (unsigned index = 0; index < count; index++)
        add_gpu(nvml, index, topology, &device);
    for (unsigned index = 0; index < count; index++) {
        hx_gpu_info *gpu = add_gpu(nvml, index, topology, &device);
        if (gpu)
            describe(nvml, device, topology, gpu);
    }
    nvml->nvmlShutdown();
    return result;
}

/* The name of a function that the library lacks, or NULL. */
static const char *find_functions(void *library, nvml_api *nvml_out)
{
#define FIND(result, name, parameters)                                                                                 \
    nvml_out->name = dlsym(library, #name);                                                                            \
    if (!nvml_out->name)                                                                                               \
        return #name;
    NVML_FUNCTIONS(FIND)
#undef FIND
    return NULL;
}

void hx_scan_nvml(hx_topology *topology)
{
    char *problem = topology->nvml_problem;
    size_t size = sizeof topology->nvml_problem;
    /* Never unloaded, since NVML may leave threads and exit handlers behind. */
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_NODELETE);
    if (!library) {
        snprintf(problem, size, "cannot load " LIBRARY ", which comes with NVIDIA's driver");
        return;
    }
    nvml_api nvml;
    const char *missing = find_functions(library, &nvml);
    int result = missing ? NVML_OK : scan(&nvml, topology);
    if (missing)
        snprintf(problem, size, LIBRARY " has no %s; update NVIDIA's driver", missing);
    else if (result != NVML_OK)
        snprintf(problem, size, "NVML failed: %s; see whether nvidia-smi works", nvml.nvmlErrorString(result));
    dlclose(library);
}

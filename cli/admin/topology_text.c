/* A topology as text for people. */
#include "base/size.h"
#include "cli/admin/topology_report.h"

#include <stdio.h>

static void print_nodes(const hx_topology *topology)
{
    puts("NUMA nodes");
    for (const hx_numa_info *node = topology->nodes; node < topology->nodes + topology->node_count; node++) {
        printf("  %3d  %s, ", node->id, hx_size_format(node->memory_bytes).text);
        if (node->cpus)
            printf("%u CPU%s\n", node->cpus, node->cpus == 1 ? "" : "s");
        else
            puts("no CPUs (device or expansion memory)");
    }
}

/* Ends a device's first line, and gives its way down from the root port on the next. */
static void print_attachment(const hx_attachment *pcie)
{
    if (pcie->numa_node != HX_ANY_NODE)
        printf(", near node %d", pcie->numa_node);
    putchar('\n');
    if (pcie->bus_id == HX_NO_BUS_ID)
        return;
    printf("       PCIe ");
    for (uint32_t i = 0; i < pcie->bridge_count; i++)
        printf("%s > ", hx_bus_id_format(pcie->bridges[i]).text);
    printf("%s", hx_bus_id_format(pcie->bus_id).text);
    if (pcie->gb_per_s > 0)
        printf(", %.1f GB/s", pcie->gb_per_s);
    putchar('\n');
}

static void print_gpu(const hx_gpu_info *gpu, uint32_t index)
{
    printf("  %3u  %s", index, gpu->has_driver ? gpu->name : "NVIDIA GPU that the driver does not list");
    if (gpu->memory_bytes)
        printf(", %s", hx_size_format(gpu->memory_bytes).text);
    if (gpu->pcie_lanes)
        printf(", PCIe %u x%u", gpu->pcie_generation, gpu->pcie_lanes);
    print_attachment(&gpu->pcie);
    if (gpu->c2c_gb_per_s > 0)
        printf("       C2C to the host, coherent, %.0f GB/s\n", gpu->c2c_gb_per_s);
    if (!gpu->nvlinks)
        return;
    printf("       NVLink x%u", gpu->nvlinks);
    if (gpu->nvlink_gb_per_s > 0)
        printf(", %.1f GB/s each", gpu->nvlink_gb_per_s);
    if (gpu->switch_nvlinks)
        printf(", %u to NVSwitch", gpu->switch_nvlinks);
    putchar('\n');
}

static bool same_route(hx_route one, hx_route other)
{
    return one.kind == other.kind && one.nvlinks == other.nvlinks && one.cost == other.cost;
}

/* One line for each range of peers that are reached alike, which stays short for a whole rack. */
static void print_routes(const hx_topology *topology, uint32_t from)
{
    const hx_gpu_info *gpus = topology->gpus;
    for (uint32_t first = from + 1, end; first < topology->gpu_count; first = end) {
        hx_route route = hx_route_between(topology, gpus + from, gpus + first);
        end = first + 1;
        while (end < topology->gpu_count && same_route(route, hx_route_between(topology, gpus + from, gpus + end)))
            end++;
        char peers[24];
        snprintf(peers, sizeof peers, end - first > 1 ? "%u-%u" : "%u", first, end - 1);
        printf("  %3u to %-6s %s", from, peers, hx_route_name(route.kind));
        if (route.nvlinks)
            printf(" x%u", route.nvlinks);
        if (route.gb_per_s > 0)
            printf(", %.0f GB/s", route.gb_per_s);
        putchar('\n');
    }
}

static void print_gpus(const hx_topology *topology)
{
    puts(topology->gpu_count ? "\nGPUs" : "\nGPUs: none");
    for (uint32_t i = 0; i < topology->gpu_count; i++)
        print_gpu(&topology->gpus[i], i);
    if (*topology->nvml_problem)
        printf("  (%s)\n", topology->nvml_problem);
    if (topology->gpu_count > 1)
        puts("\nRoutes between GPUs, with rated speeds in one direction");
    for (uint32_t i = 0; i < topology->gpu_count; i++)
        print_routes(topology, i);
}

static void print_drives(const hx_topology *topology)
{
    puts(topology->drive_count ? "\nDrives" : "\nDrives: none");
    for (const hx_drive_info *drive = topology->drives; drive < topology->drives + topology->drive_count; drive++) {
        printf("  %s%s%s", drive->name, *drive->model ? ", " : "", drive->model);
        if (drive->size_bytes)
            printf(", %s", hx_size_format(drive->size_bytes).text);
        print_attachment(&drive->pcie);
    }
}

static void print_places(const hx_topology_report *report)
{
    puts("\nPlacement\n  rank  kvp  tpa  GPU  node");
    for (uint32_t rank = 0; rank < report->ranks; rank++) {
        const hx_place *place = &report->places[rank];
        printf("  %4u %4u %4u %4u ", rank, rank / report->tpa, rank % report->tpa, place->gpu);
        if (place->numa_node == HX_ANY_NODE)
            puts("  any");
        else
            printf("%5d\n", place->numa_node);
    }
}

void hx_topology_print_text(const hx_topology_report *report)
{
    print_nodes(report->topology);
    print_gpus(report->topology);
    print_drives(report->topology);
    if (report->ranks)
        print_places(report);
}

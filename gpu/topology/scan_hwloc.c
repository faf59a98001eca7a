/* NUMA nodes, drives and the PCI tree, from hwloc. */
#include "base/arith.h"
#include "base/error.h"
#include "gpu/topology/scan.h"

#include <errno.h>
#include <hwloc.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NVIDIA_VENDOR = 0x10de, VGA_CLASS = 0x0300, ACCELERATOR_3D_CLASS = 0x0302, NVME_CLASS = 0x0108 };

/* The node that a CPU belongs to. hwloc also hangs nodes that have no CPUs beside those they are near, marked as a
 * GPU's only where it can read the driver's files. It sorts them by id, and Linux numbers nodes with CPUs first. */
static int home_node(hwloc_obj_t cpu)
{
    for (hwloc_obj_t above = cpu; above; above = above->parent)
        for (hwloc_obj_t node = above->memory_first_child; node; node = node->next_sibling)
            if (!node->subtype || strcmp(node->subtype, "GPUMemory") != 0)
                return (int)node->os_index;
    return HX_ANY_NODE;
}

static uint32_t cpus_of_node(hwloc_topology_t machine, int id)
{
    uint32_t count = 0;
    for (hwloc_obj_t cpu = NULL; (cpu = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_PU, cpu));)
        count += home_node(cpu) == id;
    return count;
}

static int nearest_node(hwloc_topology_t machine, hwloc_obj_t device)
{
    hwloc_obj_t near = hwloc_get_non_io_ancestor_obj(machine, device);
    int id = home_node(hwloc_get_obj_inside_cpuset_by_type(machine, near->cpuset, HWLOC_OBJ_PU, 0));
    /* A device hangs from the root when the firmware does not say where it is. */
    bool unknown = !near->parent && (int)cpus_of_node(machine, id) < hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_PU);
    return unknown ? HX_ANY_NODE : id;
}

static hx_bus_id bus_id_of(const struct hwloc_pcidev_attr_s *pci)
{
    return hx_bus_id_make(pci->domain, pci->bus, pci->dev, pci->func);
}

static void list_bridges(hwloc_obj_t device, hx_attachment *attachment)
{
    /* The walk ends at the host bridge, which has no address. Of a longer chain the top is kept. */
    for (hwloc_obj_t above = device->parent;
         above->type == HWLOC_OBJ_BRIDGE && above->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI;
         above = above->parent) {
        memmove(attachment->bridges + 1, attachment->bridges, sizeof attachment->bridges - sizeof(hx_bus_id));
        attachment->bridges[0] = bus_id_of(&above->attr->bridge.upstream.pci);
        attachment->bridge_count += attachment->bridge_count < HX_TOPOLOGY_MAX_BRIDGES;
    }
}

static hx_attachment attachment_of(hwloc_topology_t machine, hwloc_obj_t device)
{
    hx_attachment attachment = {.bus_id = HX_NO_BUS_ID, .numa_node = nearest_node(machine, device)};
    if (device->type == HWLOC_OBJ_PCI_DEVICE) {
        attachment.bus_id = bus_id_of(&device->attr->pcidev);
        attachment.gb_per_s = device->attr->pcidev.linkspeed;
        list_bridges(device, &attachment);
    }
    return attachment;
}

static int by_id(const void *left, const void *right)
{
    return ((const hx_numa_info *)left)->id - ((const hx_numa_info *)right)->id;
}

static void add_nodes(hwloc_topology_t machine, hx_topology *topology)
{
    for (hwloc_obj_t node = NULL; (node = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_NUMANODE, node));) {
        hx_numa_info info = {(int)node->os_index, node->attr->numanode.local_memory,
                             cpus_of_node(machine, (int)node->os_index)};
        /* Grace has several empty nodes for each GPU, kept for its partitions. */
        if ((info.cpus || info.memory_bytes) && topology->node_count < HX_TOPOLOGY_MAX_NODES)
            topology->nodes[topology->node_count++] = info;
    }
    qsort(topology->nodes, topology->node_count, sizeof(hx_numa_info), by_id);
}

static void add_drive(hx_topology *topology, hx_attachment pcie, const char *name, const char *model, uint64_t bytes)
{
    if (topology->drive_count == HX_TOPOLOGY_MAX_DRIVES)
        return;
    hx_drive_info *drive = &topology->drives[topology->drive_count++];
    *drive = (hx_drive_info){.pcie = pcie, .size_bytes = bytes};
    hx_scan_set_text(drive->name, name);
    hx_scan_set_text(drive->model, model);
}

static void add_block_devices(hwloc_topology_t machine, hx_topology *topology)
{
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_osdev(machine, device));) {
        const char *size_kib = hwloc_obj_get_info_by_name(device, "Size");
        /* A dax device is memory. */
        if (device->attr->osdev.type != HWLOC_OBJ_OSDEV_BLOCK || !device->name || !strncmp(device->name, "dax", 3))
            continue;
        add_drive(topology, attachment_of(machine, device->parent), device->name,
                  hwloc_obj_get_info_by_name(device, "Model"), size_kib ? strtoull(size_kib, NULL, 10) * HX_KIB : 0);
    }
}

static void add_pci_devices(hwloc_topology_t machine, hx_topology *topology)
{
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_pcidev(machine, device));) {
        const struct hwloc_pcidev_attr_s *pci = &device->attr->pcidev;
        /* hwloc does not tie a multipath NVMe block device to its controller, nor list it. */
        if (pci->class_id == NVME_CLASS && !device->io_first_child)
            add_drive(topology, attachment_of(machine, device), "nvme", NULL, 0);
        if (pci->vendor_id != NVIDIA_VENDOR || (pci->class_id != VGA_CLASS && pci->class_id != ACCELERATOR_3D_CLASS))
            continue;
        hx_gpu_info *gpu = hx_scan_add_gpu(topology, bus_id_of(pci));
        if (gpu)
            gpu->pcie = attachment_of(machine, device);
    }
}

static int load(hwloc_topology_t machine, enum hwloc_type_filter_e devices)
{
    /* These start GPU runtimes or open displays. Naming one that is not installed fails, harmlessly. */
    static const char *const unwanted[] = {"cuda", "gl", "levelzero", "nvml", "opencl", "rsmi"};
    for (size_t i = 0; i < HX_COUNT(unwanted); i++)
        hwloc_topology_set_components(machine, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, unwanted[i]);
    hwloc_topology_set_io_types_filter(machine, devices);
    /* A container's CPU set would otherwise hide which node a GPU is near. */
    hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    return hwloc_topology_load(machine);
}

hx_status hx_scan_hwloc(hx_topology *topology)
{
    hwloc_topology_t machine;
    if (hwloc_topology_init(&machine) != 0)
        return HX_OUT_OF_MEMORY();
    hx_status status = HX_OK;
    if (load(machine, HWLOC_TYPE_FILTER_KEEP_IMPORTANT) == 0) {
        add_nodes(machine, topology);
        add_block_devices(machine, topology);
        add_pci_devices(machine, topology);
    } else {
        status = HX_FAIL(HX_IO, "hwloc cannot read this host's topology: %s; check /sys and any HWLOC_* variables",
                         strerror(errno));
    }
    hwloc_topology_destroy(machine);
    return status;
}

/* NULL if the cpuset forbids it, or if there are too many. */
static hx_memory_node *find_or_add_node(hwloc_topology_t machine, int id, hx_memory_nodes *nodes)
{
    for (uint32_t i = 0; i < nodes->count; i++)
        if (nodes->items[i].id == id)
            return &nodes->items[i];
    if (id == HX_ANY_NODE || nodes->count == HX_MAX_MEMORY_NODES ||
        !hwloc_bitmap_isset(hwloc_topology_get_allowed_nodeset(machine), (unsigned)id))
        return NULL;
    hwloc_obj_t node = hwloc_get_numanode_obj_by_os_index(machine, (unsigned)id);
    nodes->items[nodes->count] = (hx_memory_node){.id = id, .memory_bytes = node->attr->numanode.local_memory};
    return &nodes->items[nodes->count++];
}

void hx_scan_memory_nodes(hx_memory_nodes *nodes)
{
    cpu_set_t allowed[HX_MAX_CPUS / CPU_SETSIZE];
    hwloc_topology_t machine;
    if (sched_getaffinity(getpid(), sizeof allowed, allowed) != 0 || hwloc_topology_init(&machine) != 0)
        return;
    bool loaded = load(machine, HWLOC_TYPE_FILTER_KEEP_NONE) == 0;
    for (hwloc_obj_t cpu = NULL; loaded && (cpu = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_PU, cpu));) {
        hx_memory_node *node = find_or_add_node(machine, home_node(cpu), nodes);
        if (!node || cpu->os_index >= HX_MAX_CPUS)
            continue;
        nodes->node_of_cpu[cpu->os_index] = (int16_t)node->id;
        node->runs_here |= CPU_ISSET_S(cpu->os_index, sizeof allowed, allowed) != 0;
    }
    hwloc_topology_destroy(machine);
}

/* A topology as JSON. What is unknown is null. A failed allocation travels up as NULL, which json_pack refuses. */
#include "cli/admin/topology_report.h"
#include "cli/common/output.h"

static json_t *count_or_null(uint64_t count)
{
    return count ? json_integer((json_int_t)count) : json_null();
}

static json_t *speed_or_null(double gb_per_s)
{
    return gb_per_s > 0 ? json_real(gb_per_s) : json_null();
}

static json_t *text_or_null(const char *text)
{
    return *text ? json_string(text) : json_null();
}

static json_t *node_or_null(int numa_node)
{
    return numa_node == HX_ANY_NODE ? json_null() : json_integer(numa_node);
}

static void append(json_t **array, json_t *item)
{
    if (json_array_append_new(*array, item) == 0)
        return;
    json_decref(*array);
    *array = NULL;
}

/* Adds the attachment's keys to `device`. */
static json_t *attached(const hx_attachment *pcie, json_t *device)
{
    json_t *bridges = json_array();
    for (uint32_t i = 0; i < pcie->bridge_count; i++)
        append(&bridges, json_string(hx_bus_id_format(pcie->bridges[i]).text));
    json_t *keys =
        json_pack("{so so so so}", "bus_id", text_or_null(hx_bus_id_format(pcie->bus_id).text), "bridges", bridges,
                  "pcie_gb_per_s", speed_or_null(pcie->gb_per_s), "numa_node", node_or_null(pcie->numa_node));
    if (json_object_update_new(device, keys) == 0)
        return device;
    json_decref(device);
    return NULL;
}

static json_t *gpu_json(const hx_gpu_info *gpu)
{
    return attached(&gpu->pcie, json_pack("{so sb so so so so si si so}", "name", text_or_null(gpu->name), "has_driver",
                                          gpu->has_driver, "memory_bytes", count_or_null(gpu->memory_bytes),
                                          "pcie_generation", count_or_null(gpu->pcie_generation), "pcie_lanes",
                                          count_or_null(gpu->pcie_lanes), "c2c_gb_per_s",
                                          speed_or_null(gpu->c2c_gb_per_s), "nvlinks", gpu->nvlinks, "switch_nvlinks",
                                          gpu->switch_nvlinks, "nvlink_gb_per_s", speed_or_null(gpu->nvlink_gb_per_s)));
}

static json_t *routes_json(const hx_topology *topology)
{
    json_t *routes = json_array();
    for (uint32_t from = 0; from < topology->gpu_count; from++) {
        for (uint32_t to = from + 1; to < topology->gpu_count; to++) {
            hx_route route = hx_route_between(topology, &topology->gpus[from], &topology->gpus[to]);
            append(&routes, json_pack("{s[ii] ss si so}", "gpus", from, to, "kind", hx_route_name(route.kind),
                                      "nvlinks", route.nvlinks, "gb_per_s", speed_or_null(route.gb_per_s)));
        }
    }
    return routes;
}

hx_status hx_topology_print_json(const hx_topology_report *report)
{
    const hx_topology *topology = report->topology;
    json_t *nodes = json_array(), *gpus = json_array(), *drives = json_array(), *places = json_array();
    for (const hx_numa_info *node = topology->nodes; node < topology->nodes + topology->node_count; node++)
        append(&nodes, json_pack("{si sI si}", "id", node->id, "memory_bytes", (json_int_t)node->memory_bytes, "cpus",
                                 node->cpus));
    for (uint32_t i = 0; i < topology->gpu_count; i++)
        append(&gpus, gpu_json(&topology->gpus[i]));
    for (const hx_drive_info *drive = topology->drives; drive < topology->drives + topology->drive_count; drive++)
        append(&drives,
               attached(&drive->pcie, json_pack("{ss so so}", "name", drive->name, "model", text_or_null(drive->model),
                                                "size_bytes", count_or_null(drive->size_bytes))));
    for (uint32_t rank = 0; rank < report->ranks; rank++)
        append(&places,
               json_pack("{si si si so}", "kvp_rank", rank / report->tpa, "tpa_rank", rank % report->tpa, "gpu",
                         report->places[rank].gpu, "numa_node", node_or_null(report->places[rank].numa_node)));
    return hx_output_json(json_pack("{so so so so so so}", "numa_nodes", nodes, "gpus", gpus, "routes",
                                    routes_json(topology), "drives", drives, "placement", places, "nvml_problem",
                                    text_or_null(topology->nvml_problem)));
}

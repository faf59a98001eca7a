/* A libnvidia-ml.so.1 that answers from the JSON file named by STAND_IN_NVML, which machines.py writes. A query whose
 * key is absent is not supported, as on a GPU without that feature. A device is its JSON object. */
#include "gpu/topology/nvml_abi.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#define DECLARE(result, name, parameters) result name parameters; /* NOLINT(bugprone-macro-parentheses) */
NVML_FUNCTIONS(DECLARE)

enum { NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };

static json_t *gpus;

static json_t *member(const nvml_device *device, const char *key)
{
    return json_object_get((const json_t *)device, key);
}

static json_t *link_member(const nvml_device *device, unsigned link, const char *key)
{
    return json_object_get(json_array_get(member(device, "links"), link), key);
}

static int give_number(const json_t *value, unsigned *number_out)
{
    if (!json_is_integer(value))
        return NOT_SUPPORTED;
    *number_out = (unsigned)json_integer_value(value);
    return NVML_OK;
}

static int give_address(json_t *address, nvml_pci *pci_out)
{
    int domain, bus;
    if (json_unpack(address, "[ii]", &domain, &bus) != 0)
        return NOT_SUPPORTED;
    *pci_out = (nvml_pci){.domain = (uint32_t)domain, .bus = (uint32_t)bus};
    return NVML_OK;
}

int nvmlInit_v2(void)
{
    gpus = json_load_file(getenv("STAND_IN_NVML"), 0, NULL);
    return gpus ? NVML_OK : DRIVER_NOT_LOADED;
}

int nvmlShutdown(void)
{
    json_decref(gpus);
    gpus = NULL;
    return NVML_OK;
}

const char *nvmlErrorString(int result)
{
    return result == DRIVER_NOT_LOADED ? "Driver Not Loaded" : "Unknown Error";
}

int nvmlDeviceGetCount_v2(unsigned *count_out)
{
    *count_out = (unsigned)json_array_size(gpus);
    return NVML_OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, nvml_device **device_out)
{
    *device_out = (nvml_device *)json_array_get(gpus, index);
    return member(*device_out, "lost") ? GPU_IS_LOST : NVML_OK;
}

int nvmlDeviceGetName(nvml_device *device, char *name_out, unsigned size)
{
    snprintf(name_out, size, "%s", json_string_value(member(device, "name")));
    return NVML_OK;
}

int nvmlDeviceGetPciInfo_v3(nvml_device *device, nvml_pci *pci_out)
{
    return give_address(member(device, "address"), pci_out);
}

int nvmlDeviceGetMemoryInfo(nvml_device *device, nvml_memory *memory_out)
{
    *memory_out = (nvml_memory){.total_bytes = (uint64_t)json_integer_value(member(device, "memory"))};
    return NVML_OK;
}

int nvmlDeviceGetMaxPcieLinkGeneration(nvml_device *device, unsigned *generation_out)
{
    return give_number(member(device, "generation"), generation_out);
}

int nvmlDeviceGetMaxPcieLinkWidth(nvml_device *device, unsigned *lanes_out)
{
    return give_number(member(device, "lanes"), lanes_out);
}

int nvmlDeviceGetFieldValues(nvml_device *device, int count, nvml_field *fields)
{
    for (nvml_field *field = fields; field < fields + count; field++) {
        char id[16];
        snprintf(id, sizeof id, "%u", field->id);
        field->value_type = NVML_VALUE_UINT;
        field->value.wide = UINT64_MAX; /* what is not written must not be read */
        json_t *by_link = json_object_get(member(device, "fields"), id);
        field->result = give_number(json_array_get(by_link, field->link), &field->value.narrow);
    }
    return NVML_OK;
}

int nvmlDeviceGetNvLinkState(nvml_device *device, unsigned link, unsigned *state_out)
{
    return give_number(link_member(device, link, "state"), state_out);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(nvml_device *device, unsigned link, nvml_pci *pci_out)
{
    return give_address(link_member(device, link, "remote"), pci_out);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(nvml_device *device, unsigned link, unsigned *type_out)
{
    return give_number(link_member(device, link, "type"), type_out);
}

/* The part of the binary interface of libnvidia-ml.so.1 that is used here, so that building needs no NVIDIA header. */
#ifndef HX_GPU_TOPOLOGY_NVML_ABI_H
#define HX_GPU_TOPOLOGY_NVML_ABI_H

#include <stdint.h>

enum { NVML_OK = 0, NVML_MAX_LINKS = 36, NVML_LINK_UP = 1, NVML_LINK_ASLEEP = 2 };
enum { NVML_REMOTE_GPU = 0, NVML_REMOTE_SWITCH = 2, NVML_REMOTE_UNKNOWN = 0xff };
enum { NVML_VALUE_UINT = 1, NVML_VALUE_ULONG = 2, NVML_VALUE_ULONG_LONG = 3 };

/* Speeds are in MB/s. */
enum {
    NVML_FIELD_COMMON_LINK_SPEED = 90,
    NVML_FIELD_LINK_SPEED = 164,
    NVML_FIELD_LINK_STATE = 165,
    NVML_FIELD_C2C_LINKS = 170,
    NVML_FIELD_C2C_STATE = 171,
    NVML_FIELD_C2C_SPEED = 172
};

typedef struct nvml_device nvml_device;

typedef struct nvml_pci {
    char short_text[16];
    uint32_t domain, bus, device, product, subsystem;
    char text[32];
} nvml_pci;

typedef struct nvml_memory {
    uint64_t total_bytes, free_bytes, used_bytes;
} nvml_memory;

typedef struct nvml_field {
    uint32_t id, link;
    int64_t time_us, latency_us;
    int32_t value_type, result;
    union {
        uint32_t narrow;
        uint64_t wide;
    } value;
} nvml_field;

/* X(result, name, parameters) for each function. */
#define NVML_FUNCTIONS(X)                                                                                              \
    X(int, nvmlInit_v2, (void))                                                                                        \
    X(int, nvmlShutdown, (void))                                                                                       \
    X(const char *, nvmlErrorString, (int result))                                                                     \
    X(int, nvmlDeviceGetCount_v2, (unsigned *count_out))                                                               \
    X(int, nvmlDeviceGetHandleByIndex_v2, (unsigned index, nvml_device **device_out))                                  \
    X(int, nvmlDeviceGetName, (nvml_device * device, char *name_out, unsigned size))                                   \
    X(int, nvmlDeviceGetPciInfo_v3, (nvml_device * device, nvml_pci * pci_out))                                        \
    X(int, nvmlDeviceGetMemoryInfo, (nvml_device * device, nvml_memory * memory_out))                                  \
    X(int, nvmlDeviceGetMaxPcieLinkGeneration, (nvml_device * device, unsigned *generation_out))                       \
    X(int, nvmlDeviceGetMaxPcieLinkWidth, (nvml_device * device, unsigned *lanes_out))                                 \
    X(int, nvmlDeviceGetFieldValues, (nvml_device * device, int count, nvml_field *fields))                            \
    X(int, nvmlDeviceGetNvLinkState, (nvml_device * device, unsigned link, unsigned *state_out))                       \
    X(int, nvmlDeviceGetNvLinkRemotePciInfo_v2, (nvml_device * device, unsigned link, nvml_pci *pci_out))              \
    X(int, nvmlDeviceGetNvLinkRemoteDeviceType, (nvml_device * device, unsigned link, unsigned *type_out))

#endif

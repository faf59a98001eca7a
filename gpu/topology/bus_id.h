/* PCI addresses, which are how hwloc, NVML and CUDA name the same device. Any thread. */
#ifndef HX_GPU_TOPOLOGY_BUS_ID_H
#define HX_GPU_TOPOLOGY_BUS_ID_H

#include <stdint.h>

/* Sorts in bus order. */
typedef uint64_t hx_bus_id;

#define HX_NO_BUS_ID UINT64_MAX

typedef struct hx_bus_id_text {
    char text[24];
} hx_bus_id_text;

hx_bus_id hx_bus_id_make(uint32_t domain, uint32_t bus, uint32_t device, uint32_t function);
/* Reads "0000:3B:00.0", in either case and with a domain of any width. HX_NO_BUS_ID for other text. */
hx_bus_id hx_bus_id_parse(const char *text);
/* As lspci -D prints it, or "" for HX_NO_BUS_ID. Use as `hx_bus_id_format(id).text` within one expression. */
hx_bus_id_text hx_bus_id_format(hx_bus_id id);

#endif

/* Reads a client's description of its paged KV tensors. docs/reference/protocols.md has the protocol. Any thread. */
#ifndef HX_RPC_DATAPLANE_DEVICE_BUFFER_H
#define HX_RPC_DATAPLANE_DEVICE_BUFFER_H

#include "gpu/ipc/imported.h"

/* docs/reference/protocols.md states these. */
enum { HX_MAX_DEVICE_TENSORS = 1024, HX_MAX_DEVICE_BUFFER_BYTES = 96 << 10, HX_DEVICE_BUFFER_CHARGE_BYTES = 32 << 20 };

/* The options point into the rest. */
typedef struct hx_device_buffer {
    hx_imported_options options;
    bool has_planes; /* so its regions have `block_numbers` */
    char pci_bus_id[32];
    hx_exported_tensor tensors[HX_MAX_DEVICE_TENSORS];
} hx_device_buffer;

/* From an encoded DeviceBuffer, whose tensors are in a memfd or else on a GPU. Release the result with free. */
hx_status hx_device_buffer_read(const uint8_t *bytes, size_t size, bool in_memfd, hx_device_buffer **buffer_out);

#endif

#include "rpc/dataplane/device_buffer.h"

#include "base/error.h"
#include "helixkv/v1/store.pb-c.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static hx_status convert(const Helixkv__V1__DeviceBuffer *given, hx_device_buffer *buffer)
{
    if (!given->n_tensors || given->n_tensors > HX_MAX_DEVICE_TENSORS || given->n_axes > HX_MAX_ROW_AXES)
        return HX_FAIL(HX_INVALID, "a device buffer has 1 to %d tensors and at most %d axes, not %zu and %zu",
                       HX_MAX_DEVICE_TENSORS, HX_MAX_ROW_AXES, given->n_tensors, given->n_axes);
    snprintf(buffer->pci_bus_id, sizeof buffer->pci_bus_id, "%s", given->pci_bus_id);
    buffer->options = (hx_imported_options){
        .pci_bus_id = buffer->pci_bus_id,
        .tensors = buffer->tensors,
        .layers = (uint32_t)given->n_tensors,
        .shape = {.axis_count = given->n_axes, .run_bytes = given->run_bytes, .tensor_bytes = given->tensor_bytes},
        .staging_bytes = HX_DEVICE_STAGING_BYTES};
    for (size_t i = 0; i < given->n_axes; i++)
        buffer->options.shape.axes[i] = (hx_axis){given->axes[i]->count, given->axes[i]->stride_bytes};
    for (size_t i = 0; i < given->n_tensors; i++) {
        ProtobufCBinaryData handle = given->tensors[i]->ipc_handle;
        if (handle.len != sizeof(hx_ipc_handle))
            return HX_FAIL(HX_INVALID, "a CUDA IPC handle has %zu bytes, not %zu", sizeof(hx_ipc_handle), handle.len);
        memcpy(&buffer->tensors[i].allocation, handle.data, handle.len);
        buffer->tensors[i].offset = given->tensors[i]->offset;
    }
    return HX_OK;
}

hx_status hx_device_buffer_read(const uint8_t *bytes, size_t size, hx_device_buffer **buffer_out)
{
    Helixkv__V1__DeviceBuffer *given =
        size <= HX_MAX_DEVICE_BUFFER_BYTES ? helixkv__v1__device_buffer__unpack(NULL, size, bytes) : NULL;
    if (!given)
        return HX_FAIL(HX_INVALID, "the byte 2 and the ticket must be followed by a DeviceBuffer of at most %d bytes",
                       HX_MAX_DEVICE_BUFFER_BYTES);
    hx_device_buffer *buffer = malloc(sizeof *buffer);
    hx_status status = buffer ? convert(given, buffer) : HX_OUT_OF_MEMORY();
    helixkv__v1__device_buffer__free_unpacked(given, NULL);
    if (status == HX_OK)
        *buffer_out = buffer;
    else
        free(buffer);
    return status;
}

#include "rpc/dataplane/device_buffer.h"

#include "base/error.h"
#include "helixkv/v1/store.pb-c.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static hx_status add_plane(hx_device_buffer *buffer, const Helixkv__V1__DeviceBuffer__Plane *given, bool in_memfd)
{
    hx_page_layout *layout = &buffer->options.layout;
    size_t first = (size_t)layout->plane_count * layout->layers;
    if (!given->n_tensors || first + given->n_tensors > HX_MAX_DEVICE_TENSORS || given->n_axes > HX_MAX_ROW_AXES)
        return HX_FAIL(HX_INVALID, "a device buffer has 1 to %d tensors and at most %d axes, not %zu and %zu",
                       HX_MAX_DEVICE_TENSORS, HX_MAX_ROW_AXES, first + given->n_tensors, given->n_axes);
    if (first && given->n_tensors != layout->layers)
        return HX_FAIL(HX_INVALID, "every plane needs a tensor for each of the %u layers", layout->layers);
    layout->layers = (uint32_t)given->n_tensors;
    hx_plane *plane = &layout->planes[layout->plane_count++];
    *plane = (hx_plane){.tensor_bytes = given->tensor_bytes,
                        .page_stride_bytes = given->page_stride_bytes,
                        .block_stride_bytes = given->block_stride_bytes,
                        .head_stride_bytes = given->head_stride_bytes,
                        .axis_count = (uint32_t)given->n_axes,
                        .run_bytes = given->run_bytes};
    for (size_t i = 0; i < given->n_axes; i++)
        plane->axes[i] = (hx_axis){given->axes[i]->count, given->axes[i]->stride_bytes};
    for (size_t i = 0; i < given->n_tensors; i++) {
        ProtobufCBinaryData handle = given->tensors[i]->ipc_handle;
        if (in_memfd && handle.len)
            return HX_FAIL(HX_INVALID, "a tensor in a memfd has no CUDA IPC handle");
        if (!in_memfd && handle.len != sizeof(hx_ipc_handle))
            return HX_FAIL(HX_INVALID, "a CUDA IPC handle has %zu bytes, not %zu", sizeof(hx_ipc_handle), handle.len);
        if (!in_memfd)
            memcpy(&buffer->tensors[first + i].allocation, handle.data, handle.len);
        buffer->tensors[first + i].offset = given->tensors[i]->offset;
    }
    return HX_OK;
}

/* Without planes a row is one plane of one head, and a block's offset serves as its number. */
static Helixkv__V1__DeviceBuffer__Plane whole_row(const Helixkv__V1__DeviceBuffer *given)
{
    Helixkv__V1__DeviceBuffer__Plane plane = HELIXKV__V1__DEVICE_BUFFER__PLANE__INIT;
    plane.n_tensors = given->n_tensors;
    plane.tensors = given->tensors;
    plane.tensor_bytes = given->tensor_bytes;
    plane.n_axes = given->n_axes;
    plane.axes = given->axes;
    plane.run_bytes = given->run_bytes;
    plane.page_stride_bytes = 1;
    return plane;
}

static hx_status convert(const Helixkv__V1__DeviceBuffer *given, bool in_memfd, hx_device_buffer *buffer)
{
    buffer->has_planes = given->n_planes > 0;
    if (buffer->has_planes ? given->n_tensors || given->tensor_bytes || given->n_axes || given->run_bytes
                           : given->heads || given->page_blocks)
        return HX_FAIL(HX_INVALID,
                       "a device buffer has planes, heads and page_blocks, or else tensors, axes and a run");
    if (given->n_planes > HX_MAX_PLANES)
        return HX_FAIL(HX_INVALID, "a device buffer has at most %d planes, not %zu", HX_MAX_PLANES, given->n_planes);
    snprintf(buffer->pci_bus_id, sizeof buffer->pci_bus_id, "%s", given->pci_bus_id);
    buffer->options = (hx_imported_options){
        .pci_bus_id = buffer->pci_bus_id,
        .layout = {.heads = buffer->has_planes ? given->heads : 1, .page_blocks = HX_MAX(given->page_blocks, 1)},
        .tensors = buffer->tensors};
    for (size_t i = 0; i < given->n_planes; i++)
        HX_TRY(add_plane(buffer, given->planes[i], in_memfd));
    Helixkv__V1__DeviceBuffer__Plane row = whole_row(given);
    return buffer->has_planes ? HX_OK : add_plane(buffer, &row, in_memfd);
}

hx_status hx_device_buffer_read(const uint8_t *bytes, size_t size, bool in_memfd, hx_device_buffer **buffer_out)
{
    Helixkv__V1__DeviceBuffer *given =
        size <= HX_MAX_DEVICE_BUFFER_BYTES ? helixkv__v1__device_buffer__unpack(NULL, size, bytes) : NULL;
    if (!given)
        return HX_FAIL(HX_INVALID, "the byte 2 and the ticket must be followed by a DeviceBuffer of at most %d bytes",
                       HX_MAX_DEVICE_BUFFER_BYTES);
    hx_device_buffer *buffer = malloc(sizeof *buffer);
    hx_status status = buffer ? convert(given, in_memfd, buffer) : HX_OUT_OF_MEMORY();
    helixkv__v1__device_buffer__free_unpacked(given, NULL);
    if (status == HX_OK)
        *buffer_out = buffer;
    else
        free(buffer);
    return status;
}

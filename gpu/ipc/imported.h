/* Another process's KV tensors on a GPU, opened by CUDA IPC, and the copies into and out of them.
 *
 * Bytes pass through a pinned buffer whose halves take turns, so the host fills or empties one while the GPU works on
 * the other. The store's own memory therefore needs no pinning, and is never at the mercy of a client's GPU.
 *
 * Any thread, one at a time. */
#ifndef HX_GPU_IPC_IMPORTED_H
#define HX_GPU_IPC_IMPORTED_H

#include "gpu/device/device.h"
#include "gpu/ipc/row_map.h"

typedef struct hx_imported hx_imported;

typedef struct hx_exported_tensor {
    hx_ipc_handle allocation;
    uint64_t offset;
} hx_exported_tensor;

typedef struct hx_imported_options {
    const char *pci_bus_id;
    const hx_exported_tensor *tensors; /* one for each layer, and at least one */
    uint32_t layers;
    hx_row_shape shape;
    size_t staging_bytes; /* pinned, for both halves */
} hx_imported_options;

/* Checks each tensor against the size that the driver gives for its allocation, and tries a copy. */
hx_status hx_imported_open(const hx_imported_options *options, hx_imported **imported_out);
/* Takes NULL. */
void hx_imported_close(hx_imported *own);
uint32_t hx_imported_layers(const hx_imported *own);
uint64_t hx_imported_row_bytes(const hx_imported *own);

/* Starts a transfer, which either writes or reads. Its bytes run [block][layer][row], and each block's rows start at
 * its offset in every tensor. The offsets are borrowed until the next begin. Flush the transfer before it. */
hx_status hx_imported_begin(hx_imported *own, const uint64_t *block_offsets, size_t block_count);
/* In any order. The bytes are free on return, and reach the tensors by the next flush. */
hx_status hx_imported_write(hx_imported *own, uint64_t offset, const void *bytes, size_t size);
/* The transfer's next bytes, at least one. `*size` is the most that are wanted, and may be lowered. They are valid
 * until the next call. */
hx_status hx_imported_read(hx_imported *own, size_t *size, const void **bytes_out);
/* Waits until nothing touches the tensors. After a failure, here or above, they must be opened again. */
hx_status hx_imported_flush(hx_imported *own);

#endif

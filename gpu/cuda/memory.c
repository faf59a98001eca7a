#include "gpu/cuda/memory.h"

#include "base/arith.h"
#include "base/size.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/kernels/weight_rows.h"
#include "gpu/cuda/stream.h"

#include <assert.h>
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* There are only a few for each rank: the store and the engine divide them up themselves. */
typedef struct allocation {
    hx_link link;
    uint32_t rank;
    char *start;
    size_t bytes;
} allocation;

/* With the mutex held. NULL for host memory. */
static allocation *allocation_at(const hx_cuda *cuda, const void *address)
{
    HX_LIST_EACH (link, &cuda->allocations) {
        allocation *each = HX_CONTAINER(link, allocation, link);
        if ((uintptr_t)address - (uintptr_t)each->start < each->bytes)
            return each;
    }
    return NULL;
}

hx_status hx_cuda_free_bytes(hx_gpu *gpu, uint32_t rank, uint64_t *bytes_out)
{
    const hx_cuda_device *device = hx_cuda_device_of(gpu, rank);
    size_t free_bytes = 0, total_bytes, sharers = 1;
    HX_TRY(hx_cuda_enter(device));
    HX_TRY(HX_CUDA(device, cudaMemGetInfo(&free_bytes, &total_bytes)));
    for (uint32_t other = 0; other < gpu->devices; other++)
        sharers += other != rank && hx_cuda_device_of(gpu, other)->ordinal == device->ordinal;
    *bytes_out = free_bytes / sharers;
    return HX_OK;
}

/* Running out leaves the device in use. */
static hx_status allocate(const hx_cuda_device *device, allocation *wanted)
{
    HX_TRY(hx_cuda_enter(device));
    cudaError_t error = cudaMalloc((void **)&wanted->start, wanted->bytes);
    if (error != cudaErrorMemoryAllocation)
        return hx_cuda_check(device, error, "cudaMalloc");
    cudaGetLastError();
    return HX_FAIL(HX_NO_MEMORY, "GPU %d has no room for %s more; lower --device-mem, or use more GPUs with --tpa",
                   device->ordinal, hx_size_format(wanted->bytes).text);
}

hx_status hx_cuda_alloc(hx_gpu *gpu, uint32_t rank, size_t bytes, void **memory_out)
{
    hx_cuda *cuda = (hx_cuda *)gpu;
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE); /* CUDA aligns only to 256 */
    allocation *added = malloc(sizeof *added);
    if (!added)
        return HX_OUT_OF_MEMORY();
    *added = (allocation){.rank = rank, .bytes = HX_MIN(bytes, SIZE_MAX - page_bytes) + page_bytes};
    hx_status status = allocate(&cuda->devices[rank], added);
    if (status != HX_OK) {
        free(added);
        return status;
    }
    pthread_mutex_lock(&cuda->allocations_mutex);
    hx_list_insert_before(&cuda->allocations, &added->link);
    pthread_mutex_unlock(&cuda->allocations_mutex);
    *memory_out = added->start + -(uintptr_t)added->start % page_bytes;
    return HX_OK;
}

void hx_cuda_free(hx_gpu *gpu, uint32_t rank, void *memory, size_t bytes)
{
    (void)bytes;
    hx_cuda *cuda = (hx_cuda *)gpu;
    pthread_mutex_lock(&cuda->allocations_mutex);
    allocation *found = allocation_at(cuda, memory);
    assert(found && found->rank == rank);
    hx_list_remove(&found->link);
    pthread_mutex_unlock(&cuda->allocations_mutex);
    if (hx_cuda_can_release(&cuda->devices[rank]))
        HX_CUDA(&cuda->devices[rank], cudaFree(found->start));
    free(found);
}

bool hx_cuda_reaches(const hx_cuda_device *device, const void *address)
{
    hx_cuda *cuda = device->cuda;
    if (cuda->all_reachable)
        return true;
    pthread_mutex_lock(&cuda->allocations_mutex);
    const allocation *found = allocation_at(cuda, address);
    bool reaches = !found || device->reachable >> found->rank & 1;
    pthread_mutex_unlock(&cuda->allocations_mutex);
    return reaches;
}

/* How much of its allocation lies from `memory` on, or 0. Only the driver knows, and the module does not link it. */
static size_t allocated_bytes(const void *memory)
{
    __typeof__(cuMemGetAddressRange) *get_range = NULL;
    CUdeviceptr start;
    size_t bytes;
    cudaError_t error = cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", (void **)&get_range,
                                                         CUDART_VERSION / 1000 * 1000, cudaEnableDefault, NULL);
    if (error != cudaSuccess || !get_range || get_range(&start, &bytes, (uintptr_t)memory) != CUDA_SUCCESS)
        return 0;
    return start + bytes - (uintptr_t)memory;
}

hx_status hx_cuda_import(hx_gpu *gpu, uint32_t rank, const hx_ipc_handle *handle, void **memory_out, size_t *bytes_out)
{
    const hx_cuda_device *device = hx_cuda_device_of(gpu, rank);
    cudaIpcMemHandle_t given;
    _Static_assert(sizeof given == sizeof *handle, "handles cross the interface as they are");
    memcpy(&given, handle, sizeof given);
    HX_TRY(hx_cuda_enter(device));
    void *memory;
    cudaError_t error = cudaIpcOpenMemHandle(&memory, given, cudaIpcMemLazyEnablePeerAccess);
    size_t bytes = error == cudaSuccess ? allocated_bytes(memory) : 0;
    cudaGetLastError();
    if (error != cudaSuccess)
        return HX_FAIL(HX_INVALID, "GPU %d cannot open a CUDA IPC handle: %s", device->ordinal,
                       cudaGetErrorString(error));
    if (!bytes) {
        hx_cuda_unimport(gpu, rank, memory);
        return HX_FAIL(HX_UNSUPPORTED, "the NVIDIA driver does not give the size of a shared allocation");
    }
    *memory_out = memory;
    *bytes_out = bytes;
    return HX_OK;
}

/* Also after a failure, unless work may still run: the mapping would keep its owner's memory taken after it has gone.
 */
void hx_cuda_unimport(hx_gpu *gpu, uint32_t rank, void *memory)
{
    const hx_cuda_device *device = hx_cuda_device_of(gpu, rank);
    if (!device->cuda->hung && cudaSetDevice(device->ordinal) == cudaSuccess)
        cudaIpcCloseMemHandle(memory);
    cudaGetLastError();
}

size_t hx_cuda_matrix_bytes(const hx_gpu *gpu, const hx_matrix *matrix)
{
    (void)gpu;
    return matrix->outputs * hx_cuda_row_bytes(matrix);
}

/* cudaMemcpy2D would not do: from pageable memory it may return before the bytes have reached the device. */
hx_status hx_cuda_matrix_write(hx_gpu *gpu, uint32_t rank, const hx_matrix *matrix, uint32_t first_output,
                               uint32_t count, const void *rows, size_t pitch_bytes)
{
    const hx_cuda_device *device = hx_cuda_device_of(gpu, rank);
    size_t value_bytes = matrix->inputs * hx_dtype_bytes(matrix->dtype), row_bytes = hx_cuda_row_bytes(matrix);
    HX_TRY(hx_cuda_enter(device));
    if (count == 0)
        return HX_OK;
    char *padded = NULL;
    if (row_bytes > value_bytes) {
        if (!(padded = calloc(count, row_bytes)))
            return HX_OUT_OF_MEMORY();
        for (size_t i = 0; i < count; i++)
            memcpy(padded + i * row_bytes, (const char *)rows + i * pitch_bytes, value_bytes);
    }
    HX_CUDA(device, cudaMemcpy2DAsync(hx_cuda_row(matrix, first_output), row_bytes, padded ? padded : rows,
                                      padded ? row_bytes : pitch_bytes, row_bytes, count, cudaMemcpyHostToDevice,
                                      device->upload));
    hx_cuda_await_stream(device, device->upload);
    free(padded);
    return hx_cuda_health(device->cuda);
}

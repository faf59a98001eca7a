#include "gpu/cuda/direct_storage.h"

#include "gpu/cuda/cufile_abi.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/library/library.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FUNCTIONS(EACH)                                                                                                \
    EACH(cuFileDriverOpen)                                                                                             \
    EACH(cuFileDriverGetProperties)                                                                                    \
    EACH(cuFileBufRegister)                                                                                            \
    EACH(cuFileBufDeregister) EACH(cuFileHandleRegister) EACH(cuFileHandleDeregister) EACH(cuFileRead)
HX_CUDA_LIBRARY(cufile, FUNCTIONS, "cuFile", "libcufile.so.0", "do without GPUDirect Storage");

struct hx_gpu_file {
    int fd;
    void *handle;
};

static const char *problem; /* why cuFile is of no use, or NULL */

/* It is never closed. Without GPUDirect Storage cuFile still opens, and then copies through a buffer of its own, which
 * is slower than the store's reads. Starting it takes time and leaves a log, so that needs some sign of it first. */
static void open_driver(void)
{
    hx_cufile_properties properties = {0};
    if (access("/dev/nvidia-fs0", F_OK) != 0 && !getenv("CUFILE_ENV_PATH_JSON"))
        problem = "the nvidia-fs driver is not loaded";
    else if ((problem = hx_cuda_library_load(&cufile_library, NULL, 0)))
        return;
    else if (cufile.cuFileDriverOpen().error != HX_CUFILE_SUCCESS ||
             cufile.cuFileDriverGetProperties(&properties).error != HX_CUFILE_SUCCESS)
        problem = "cuFile does not start; see its cufile.log";
    else if (!properties.storage_flags)
        problem = "cuFile supports none of this host's storage; check gdscheck -p";
}

hx_status hx_cuda_direct_register(hx_gpu *gpu, void *memory, size_t bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    HX_TRY(hx_cuda_enter(hx_cuda_device_of(gpu, 0)));
    pthread_once(&once, open_driver);
    if (problem)
        return HX_FAIL(HX_UNSUPPORTED, "%s", problem);
    int error = cufile.cuFileBufRegister(memory, bytes, 0).error;
    if (error != HX_CUFILE_SUCCESS)
        return HX_FAIL(HX_UNSUPPORTED, "cuFile cannot register this GPU's memory (error %d)", error);
    return HX_OK;
}

void hx_cuda_direct_deregister(hx_gpu *gpu, void *memory)
{
    if (hx_cuda_enter(hx_cuda_device_of(gpu, 0)) == HX_OK)
        cufile.cuFileBufDeregister(memory);
}

hx_status hx_cuda_file_open(const char *path, hx_gpu_file **file_out)
{
    hx_cufile_description description = {HX_CUFILE_OPAQUE_FD, {open(path, O_RDONLY | O_DIRECT | O_CLOEXEC)}, NULL};
    if (description.handle.fd < 0)
        return HX_FAIL(HX_UNSUPPORTED, "cannot open %s with O_DIRECT: %s", path, strerror(errno));
    hx_gpu_file *file = malloc(sizeof *file);
    int error = file ? cufile.cuFileHandleRegister(&file->handle, &description).error : HX_CUFILE_SUCCESS;
    if (file && error == HX_CUFILE_SUCCESS) {
        file->fd = description.handle.fd;
        *file_out = file;
        return HX_OK;
    }
    close(description.handle.fd);
    free(file);
    return error ? HX_FAIL(HX_UNSUPPORTED, "cuFile refuses %s (error %d)", path, error) : HX_OUT_OF_MEMORY();
}

void hx_cuda_file_close(hx_gpu_file *file)
{
    cufile.cuFileHandleDeregister(file->handle);
    close(file->fd);
    free(file);
}

hx_status hx_cuda_file_read(hx_gpu *gpu, void *memory, const hx_direct_read *read)
{
    HX_TRY(hx_cuda_enter(hx_cuda_device_of(gpu, 0)));
    ssize_t result = cufile.cuFileRead(read->file->handle, memory, read->bytes, (off_t)read->file_offset,
                                       (off_t)read->memory_offset);
    if (result == -1)
        return HX_FAIL(HX_IO, "cuFileRead failed: %s", strerror(errno));
    return result == (ssize_t)read->bytes ? HX_OK : HX_FAIL(HX_IO, "cuFileRead gave %zd of %zu", result, read->bytes);
}

/* The part of cuFile's ABI that the module calls, since a toolkit need not have its header. A test compares this with
 * NVIDIA's own. */
#ifndef HX_GPU_CUDA_CUFILE_ABI_H
#define HX_GPU_CUDA_CUFILE_ABI_H

#include <stddef.h>
#include <sys/types.h>

enum { HX_CUFILE_SUCCESS = 0, HX_CUFILE_OPAQUE_FD = 1 };

typedef struct hx_cufile_result {
    int error, cuda_error;
} hx_cufile_result;

typedef struct hx_cufile_properties {
    unsigned major_version, minor_version;
    size_t poll_bytes, direct_io_bytes;
    unsigned storage_flags; /* a bit for each kind of storage that can reach a GPU directly */
    unsigned control_flags;
    unsigned rest[64]; /* with room for what later releases add */
} hx_cufile_properties;

typedef struct hx_cufile_description {
    int type;
    union {
        int fd;
        void *pointer;
    } handle;
    const void *operations;
} hx_cufile_description;

hx_cufile_result cuFileDriverOpen(void);
hx_cufile_result cuFileDriverGetProperties(hx_cufile_properties *properties);
hx_cufile_result cuFileBufRegister(const void *memory, size_t bytes, int flags);
hx_cufile_result cuFileBufDeregister(const void *memory);
hx_cufile_result cuFileHandleRegister(void **handle, hx_cufile_description *description);
void cuFileHandleDeregister(void *handle);
ssize_t cuFileRead(void *handle, void *memory, size_t bytes, off_t file_offset, off_t memory_offset);

#endif

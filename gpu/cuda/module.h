/* The one symbol that the CUDA module exports. This header needs no CUDA toolkit. */
#ifndef HX_GPU_CUDA_MODULE_H
#define HX_GPU_CUDA_MODULE_H

#include "gpu/device/backend.h"

#define HX_CUDA_MODULE_FILE "libhelixkv_cuda.so"
#define HX_CUDA_MODULE_SYMBOL "hx_cuda_exports"
/* Catches most changes to the interface between two releases. */
#define HX_CUDA_INTERFACE_BYTES (sizeof(hx_backend) + sizeof(hx_gpu) + sizeof(hx_work) + sizeof(hx_gpu_options))

/* The program's side of gpu/comm/world.h, which a module cannot call by name. */
typedef struct hx_cuda_world {
    hx_world *handle; /* or NULL */
    uint32_t index, count;
    hx_status (*check)(const hx_world *world);
    hx_status (*gather)(hx_world *world, const void *own, size_t bytes, void *all_out);
} hx_cuda_world;

typedef struct hx_cuda_module {
    const char *version;
    size_t interface_bytes;
    /* Before the others. The program's error text is thread-local and hidden, so the module cannot set it itself. */
    void (*send_errors_to)(void (*set_error)(const char *text));
    hx_status (*find)(hx_gpu_survey *survey_out);
    hx_status (*open)(const hx_gpu_options *options, const hx_gpu_survey *survey, const hx_cuda_world *world,
                      hx_gpu **gpu_out);
} hx_cuda_module;

#endif

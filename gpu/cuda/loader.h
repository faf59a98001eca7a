/* Loads the CUDA back end, which is a module so that one binary runs with or without a driver. Any thread. */
#ifndef HX_GPU_CUDA_LOADER_H
#define HX_GPU_CUDA_LOADER_H

#include "gpu/device/device.h"

/* HX_NOT_FOUND if this host has no driver or no GPU. Any other failure means GPUs that cannot be used. */
hx_status hx_cuda_find(hx_gpu_survey *survey_out);
hx_status hx_cuda_open(const hx_gpu_options *options, const hx_gpu_survey *survey, hx_gpu **gpu_out);

#endif

/* The host back end: CPU cores as devices. A stream is a thread, and a compute stream leads a team of them. */
#ifndef HX_GPU_HOST_HOST_H
#define HX_GPU_HOST_HOST_H

#include "gpu/device/device.h"

hx_status hx_host_open(const hx_gpu_options *options, hx_gpu **gpu_out);

#endif

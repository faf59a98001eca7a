/* Chooses a back end and opens its devices. gpu/device/device.h has all that is done with them afterwards. Any thread.
 */
#ifndef HX_GPU_GPU_H
#define HX_GPU_GPU_H

#include "gpu/device/device.h"

/* Resolves "auto" (or NULL), "cpu" or "cuda", and lists the visible GPUs that are new enough, without opening them.
 * "auto" logs a warning if there are GPUs that it cannot use. */
hx_status hx_gpu_find(const char *backend, hx_gpu_survey *survey_out);

/* The caller closes it with hx_gpu_close. */
hx_status hx_gpu_open(const hx_gpu_options *options, hx_gpu **gpu_out);

#endif

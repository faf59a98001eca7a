/* What the conformance suite needs of a back end, with every failure fatal. The suite uses no test library, so that it
 * builds on a GPU machine that has only the CUDA toolkit. */
#ifndef HX_TESTS_GPU_RIG_H
#define HX_TESTS_GPU_RIG_H

#include "base/arith.h"
#include "gpu/gpu.h"
#include "tests/support/random.h"

enum { RIG_DEVICES = 4 };

/* Device memory is handed out in order, and only reclaimed by rig_reset. */
typedef struct rig {
    hx_gpu *gpu;
    hx_stream *compute[RIG_DEVICES], *transfer[RIG_DEVICES];
    hx_event *events[RIG_DEVICES];
    char *memory[RIG_DEVICES], *pinned;
    size_t used_bytes[RIG_DEVICES], pinned_bytes;
    uint64_t seed; /* of the random inputs; rig_reset sets it */
} rig;

/* Exits with the cause unless the call succeeded. */
#define MUST(call) rig_must(call, #call)
void rig_must(hx_status status, const char *call);
/* Counts and prints one check. */
void rig_check(bool passed, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Fails only if the back end is not there. */
hx_status rig_open(const hx_gpu_options *options, rig *on);
void rig_close(rig *on);
void rig_reset(rig *on, uint64_t seed);

/* Waits for the device's compute stream. */
void rig_finish(rig *on, uint32_t device);
void *rig_pinned(rig *on, size_t bytes);
/* Device memory that holds these bytes, or with NULL holds NaNs of every width. Done on return. */
void *rig_put(rig *on, uint32_t device, const void *bytes, size_t size);
/* Reads device memory once the compute stream's work is done. The result is pinned. */
void *rig_get(rig *on, uint32_t device, const void *memory, size_t size);

/* On device 0, uniform in [-scale, scale). */
float *rig_floats(rig *on, size_t count, float scale);
hx_matrix rig_matrix(rig *on, hx_dtype dtype, uint32_t outputs, uint32_t inputs);
/* Into blocks in host memory. `x` is a row's keys and then its values. */
void rig_store_token(const hx_kv_view *kv, void *const *blocks, uint32_t local_token, const float *x);
void rig_launch(rig *on, hx_kernel kernel);

typedef struct rig_output {
    const float *values;
    size_t count;
} rig_output;

/* The first value whose |difference| / max(1, |wanted|) is not within the tolerance, or else the count. */
size_t rig_first_difference(rig_output got, rig_output want, float tolerance);

/* The suite's parts. `reference` is the host's scalar kernels. */
void check_kernels(rig *subject, rig *reference);
void check_experts(rig *subject, rig *reference);
void check_sampling(rig *subject, rig *reference);
void check_products(rig *on);
void check_large_products(rig *on); /* for cuda_accuracy, as they take longer */
void check_streams(rig *on);

#endif

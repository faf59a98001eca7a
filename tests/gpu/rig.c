#include "tests/gpu/rig.h"
#include "gpu/gpu.h"

#include "base/clock.h"
#include "base/error.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_BYTES (24 * HX_MIB)
#define PINNED_BYTES (64 * HX_MIB)
enum { ALIGNMENT = 256, PATIENCE_MS = 300000 };

void rig_must(hx_status status, const char *call)
{
    if (status == HX_OK)
        return;
    printf("FAILED %s: %s\n", call, hx_last_error());
    exit(1);
}

hx_status rig_open(const hx_gpu_options *options, rig *on)
{
    *on = (rig){0};
    HX_TRY(hx_gpu_open(options, &on->gpu));
    MUST(hx_gpu_host_alloc(on->gpu, hx_gpu_numa_node(on->gpu, 0), PINNED_BYTES, (void **)&on->pinned));
    for (uint32_t device = 0; device < options->devices; device++) {
        MUST(hx_gpu_alloc(on->gpu, device, DEVICE_BYTES, (void **)&on->memory[device]));
        MUST(hx_stream_open(on->gpu, device, HX_COMPUTE_STREAM, &on->compute[device]));
        MUST(hx_stream_open(on->gpu, device, HX_TRANSFER_STREAM, &on->transfer[device]));
        MUST(hx_event_open(on->gpu, device, &on->events[device]));
    }
    return HX_OK;
}

void rig_close(rig *on)
{
    for (uint32_t device = 0; device < hx_gpu_devices(on->gpu); device++) {
        hx_stream_close(on->compute[device]);
        hx_stream_close(on->transfer[device]);
        hx_event_close(on->events[device]);
        hx_gpu_free(on->gpu, device, on->memory[device], DEVICE_BYTES);
    }
    hx_gpu_host_free(on->gpu, on->pinned, PINNED_BYTES);
    hx_gpu_close(on->gpu);
}

void rig_reset(rig *on, uint64_t seed)
{
    for (uint32_t device = 0; device < hx_gpu_devices(on->gpu); device++) {
        rig_finish(on, device);
        on->used_bytes[device] = 0;
    }
    on->pinned_bytes = 0;
    on->seed = seed;
}

void rig_finish(rig *on, uint32_t device)
{
    MUST(hx_stream_record(on->compute[device], on->events[device]));
    MUST(hx_event_wait(on->events[device], hx_deadline_in_ms(PATIENCE_MS)));
}

static void *take(char *memory, size_t *used_bytes, size_t capacity_bytes, size_t bytes)
{
    void *taken = memory + *used_bytes;
    *used_bytes += hx_round_up(bytes, ALIGNMENT);
    MUST(*used_bytes <= capacity_bytes ? HX_OK : HX_FAIL(HX_NO_SPACE, "the case is too large for the rig"));
    return taken;
}

void *rig_pinned(rig *on, size_t bytes)
{
    return take(on->pinned, &on->pinned_bytes, PINNED_BYTES, bytes);
}

void *rig_put(rig *on, uint32_t device, const void *bytes, size_t size)
{
    size_t pinned_before = on->pinned_bytes;
    void *staged = rig_pinned(on, size),
         *memory = take(on->memory[device], &on->used_bytes[device], DEVICE_BYTES, size);
    if (bytes)
        memcpy(staged, bytes, size);
    else
        memset(staged, 0xff, size);
    MUST(hx_stream_copy(on->compute[device], &(hx_copy){memory, staged, size}, 1));
    rig_finish(on, device);
    on->pinned_bytes = pinned_before;
    return memory;
}

void *rig_get(rig *on, uint32_t device, const void *memory, size_t size)
{
    void *bytes = rig_pinned(on, size);
    MUST(hx_stream_copy(on->compute[device], &(hx_copy){bytes, memory, size}, 1));
    rig_finish(on, device);
    return bytes;
}

float *rig_floats(rig *on, size_t count, float scale)
{
    float *values = rig_pinned(on, count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = scale * test_uniform(&on->seed);
    return rig_put(on, 0, values, count * sizeof(float));
}

/* Written in two parts from wider rows, as a rank's share of a tensor is. */
hx_matrix rig_matrix(rig *on, hx_dtype dtype, uint32_t outputs, uint32_t inputs)
{
    hx_matrix matrix = {.dtype = dtype, .outputs = outputs, .inputs = inputs};
    size_t columns = inputs + 3, pitch = columns * hx_dtype_bytes(dtype);
    char *rows = rig_pinned(on, outputs * pitch);
    for (size_t i = 0; i < outputs * columns; i++)
        hx_dtype_store(dtype, rows, i, test_uniform(&on->seed));
    matrix.data = rig_put(on, 0, NULL, hx_gpu_matrix_bytes(on->gpu, &matrix));
    uint32_t first = outputs / 3;
    MUST(hx_gpu_matrix_write(on->gpu, 0, &matrix, first, outputs - first, rows + first * pitch, pitch));
    MUST(hx_gpu_matrix_write(on->gpu, 0, &matrix, 0, first, rows, pitch));
    if (dtype == HX_FP8) { /* blocks of any size, and a share that starts inside one */
        uint32_t block_inputs = inputs < 100 ? 7 : 128;
        matrix.scales = (hx_scales){NULL, block_inputs, outputs % block_inputs};
        matrix.scales.data = rig_matrix(on, HX_FP32, outputs, hx_scales_of(&matrix).inputs).data;
    }
    return matrix;
}

void rig_store_token(const hx_kv_view *kv, void *const *blocks, uint32_t local_token, const float *x)
{
    for (uint32_t row = 0; row < hx_kv_planes(kv) * kv->kv_heads; row++, x += kv->head_dim) {
        uint32_t plane = row / kv->kv_heads, head = row % kv->kv_heads;
        float largest = 0x1p-64F, scale = 1;
        for (size_t i = 0; kv->dtype == HX_FP8 && i < kv->head_dim; i++)
            largest = fmaxf(largest, fabsf(x[i]));
        if (kv->dtype == HX_FP8)
            scale = *hx_kv_scale_at(kv, blocks, head, plane, local_token) = largest / 448;
        char *stored = hx_kv_at(kv, blocks, head, plane, local_token);
        for (size_t i = 0; i < kv->head_dim; i++)
            hx_dtype_store(kv->dtype, stored, i, x[i] / scale);
    }
}

void rig_launch(rig *on, hx_kernel kernel)
{
    MUST(hx_stream_launch(on->compute[0], &kernel));
}

size_t rig_first_difference(rig_output got, rig_output want, float tolerance)
{
    size_t i = 0;
    while (i < want.count && (got.values[i] == want.values[i] ||
                              (isfinite(want.values[i]) &&
                               fabsf(got.values[i] - want.values[i]) <= tolerance * fmaxf(1, fabsf(want.values[i])))))
        i++;
    return i;
}

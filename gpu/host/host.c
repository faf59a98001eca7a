#include "gpu/host/host.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/size.h"
#include "gpu/device/pages.h"
#include "gpu/host/graph.h"
#include "gpu/host/stream.h"
#include "gpu/host/vector/vector.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024, OVERLAP_BYTES = 128 << 10 };

static void host_close(hx_gpu *gpu)
{
    free(gpu);
}

static hx_status host_alloc(hx_gpu *gpu, uint32_t device, size_t bytes, void **memory_out)
{
    (void)gpu, (void)device;
    HX_TRY(hx_pages_map(bytes, memory_out));
    hx_pages_touch(*memory_out, bytes);
    return HX_OK;
}

static void host_free(hx_gpu *gpu, uint32_t device, void *memory, size_t bytes)
{
    (void)gpu, (void)device;
    hx_pages_unmap(memory, bytes);
}

static size_t matrix_bytes(const hx_gpu *gpu, const hx_matrix *matrix)
{
    uint32_t panel_outputs = ((const hx_host *)gpu)->kernels->panel_outputs;
    return hx_round_up(matrix->outputs, panel_outputs) * matrix->inputs * hx_dtype_bytes(matrix->dtype);
}

static hx_status matrix_write(hx_gpu *gpu, uint32_t device, const hx_matrix *matrix, uint32_t first_output,
                              uint32_t count, const void *rows, size_t pitch_bytes)
{
    (void)device;
    hx_panel_write(matrix, ((hx_host *)gpu)->kernels->panel_outputs, first_output, count, rows, pitch_bytes);
    return HX_OK;
}

static const hx_backend host_backend = {
    .close = host_close,
    .alloc = host_alloc,
    .free = host_free,
    .matrix_bytes = matrix_bytes,
    .matrix_write = matrix_write,
    .stream_open = hx_host_stream_open,
    .stream_close = hx_host_stream_close,
    .submit = hx_host_submit,
    .collective = hx_host_collective,
    .event_open = hx_host_event_open,
    .event_close = hx_host_event_close,
    .event_wait = hx_host_event_wait,
    .graph_begin = hx_host_graph_begin,
    .graph_end = hx_host_graph_end,
    .graph_launch = hx_host_graph_launch,
    .graph_close = hx_host_graph_close,
};

/* The set with this name, or with NULL the fastest that this CPU runs. */
static hx_status find_kernels(const char *name, const hx_host_kernels **kernels_out)
{
    const hx_host_kernels *usable[3];
    size_t count = 0;
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA has F16C. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f"))
        usable[count++] = &hx_avx512_kernels;
    if (avx2)
        usable[count++] = &hx_avx2_kernels;
#elif defined(__aarch64__)
    usable[count++] = &hx_neon_kernels;
#endif
    usable[count++] = &hx_scalar_kernels;
    for (size_t i = 0; i < count; i++) {
        if (!name || !strcmp(name, usable[i]->name)) {
            *kernels_out = usable[i];
            return HX_OK;
        }
    }
    return HX_FAIL(HX_UNSUPPORTED, "this CPU cannot run %s kernels; the best it has is %s", name, usable[0]->name);
}

hx_status hx_host_open(const hx_gpu_options *options, hx_gpu **gpu_out)
{
    if (options->threads > MAX_THREADS)
        return HX_FAIL(HX_INVALID, "--threads %u is more than the limit of %d", options->threads, MAX_THREADS);
    const hx_host_kernels *kernels;
    HX_TRY(find_kernels(options->kernels, &kernels));
    hx_host *host = calloc(1, sizeof *host);
    if (!host)
        return HX_OUT_OF_MEMORY();
    uint32_t threads = options->threads ? options->threads : hx_host_cores();
    host->base = (hx_gpu){.backend = &host_backend,
                          .devices = options->devices,
                          .uses_host_memory = true,
                          .coherent = true,
                          .overlap_bytes = OVERLAP_BYTES};
    for (uint32_t device = 0; device < options->devices; device++)
        host->base.numa_nodes[device] = options->places ? options->places[device].numa_node : HX_ANY_NODE;
    host->kernels = kernels;
    host->on_link = options->on_link;
    host->threads = HX_MAX(threads, options->devices);
    snprintf(host->base.description, sizeof host->base.description, "cpu (%s, %u thread%s)", kernels->name,
             host->threads, host->threads == 1 ? "" : "s");
    *gpu_out = &host->base;
    return HX_OK;
}

/* Owns what a stream's kernels share, and sends each kernel to its file. */
#include "gpu/cuda/kernels/launcher.h"

#include <stdlib.h>
#include <string.h>

namespace
{

/* Useful scratch grows with the work that the GPU runs at once: 66 MiB on an H100. The floor holds one row of logits
 * over half a million tokens. */
constexpr size_t SCRATCH_BYTES_PER_MULTIPROCESSOR = 512 * HX_KIB, MIN_SCRATCH_BYTES = 4 * HX_MIB;

/* For checking a card: with few multiprocessors, small cases reach the loops that otherwise take long contexts. */
const char *read_overrides(hx_cuda_launcher *launcher)
{
    constexpr unsigned long MOST_MULTIPROCESSORS = 1024;
    const char *count = getenv("HX_CUDA_MULTIPROCESSORS"), *wgmma = getenv("HX_CUDA_WGMMA");
    if (wgmma && strcmp(wgmma, "0") != 0 && strcmp(wgmma, "1") != 0)
        return "HX_CUDA_WGMMA must be 0 or 1, or unset";
    launcher->uses_wgmma = !wgmma || *wgmma == '1';
    if (!count)
        return nullptr;
    char *end;
    unsigned long multiprocessors = strtoul(count, &end, 10);
    if (*end || multiprocessors < 1 || multiprocessors > MOST_MULTIPROCESSORS)
        return "HX_CUDA_MULTIPROCESSORS must be a number from 1 to 1024, or unset";
    launcher->multiprocessors = multiprocessors;
    return nullptr;
}

const char *acquire(hx_cuda_launcher *launcher)
{
    int device, multiprocessors;
    if (const char *why = hx::failure(cudaGetDevice(&device)))
        return why;
    if (const char *why = hx::failure(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device)))
        return why;
    launcher->multiprocessors = multiprocessors;
    if (const char *why = read_overrides(launcher))
        return why;
    multiprocessors = HX_MAX(multiprocessors, static_cast<int>(launcher->multiprocessors));
    launcher->scratch_bytes = HX_MAX(multiprocessors * SCRATCH_BYTES_PER_MULTIPROCESSOR, MIN_SCRATCH_BYTES);
    if (const char *why = hx::failure(cudaMalloc(&launcher->scratch, launcher->scratch_bytes)))
        return why;
    if (const char *why = hx::open_attention(launcher))
        return why;
    return hx::open_products(launcher);
}

} // namespace

const char *hx_cuda_launcher_open(cudaStream_t stream, hx_cuda_launcher **launcher_out)
{
    auto *launcher = static_cast<hx_cuda_launcher *>(calloc(1, sizeof(hx_cuda_launcher)));
    if (!launcher)
        return "out of host memory";
    launcher->stream = stream;
    if (const char *why = acquire(launcher)) {
        hx_cuda_launcher_close(launcher);
        return why;
    }
    *launcher_out = launcher;
    return nullptr;
}

void hx_cuda_launcher_close(hx_cuda_launcher *launcher)
{
    if (!launcher)
        return;
    hx::close_products(launcher);
    cudaFree(launcher->scratch);
    free(launcher);
}

const char *hx_cuda_launch(hx_cuda_launcher *launcher, const hx_kernel *kernel)
{
    if (kernel->rows == 0)
        return nullptr;
    switch (kernel->kind) {
    case HX_EMBED:
        return hx::embed(*launcher, kernel->embed, kernel->rows);
    case HX_NORM:
    case HX_SWIGLU:
    case HX_DISPATCH:
        return hx::produce(*launcher, *kernel);
    case HX_MATMUL:
    case HX_STACK_MATMUL:
        return hx::matmul(*launcher, *kernel);
    case HX_ROPE:
        return hx::rope(*launcher, kernel->rope, kernel->rows);
    case HX_ATTENTION:
        return hx::attention(*launcher, kernel->attention, kernel->rows);
    case HX_MERGE:
        return hx::merge(*launcher, kernel->merge, kernel->rows);
    case HX_ROUTE:
        return hx::route(*launcher, kernel->route, kernel->rows);
    case HX_COMBINE:
        return hx::combine(*launcher, kernel->combine, kernel->rows);
    case HX_ARGMAX:
        return hx::argmax(*launcher, kernel->argmax, kernel->rows);
    case HX_SAMPLE:
        return hx::sample(*launcher, kernel->sample, kernel->rows);
    case HX_KERNEL_KINDS:
        break;
    }
    return "no such kernel";
}

/* Matrix products, by cuBLAS.
 *
 * cuBLAS wants both factors in one type, and activations rounded to bf16 would keep only 8 bits. So with 16-bit weights
 * each row goes in as two, its rounding and what that lost, and their products are added. Both are in one call, so the
 * weights are still read once. A row is first scaled by a power of two, which brings any outlier within fp16's range.
 */
#include "gpu/cuda/kernels/launcher.h"
#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/reduce.h"

#include <cublas_v2.h>

namespace hx
{
namespace
{

constexpr size_t TERMS = 2, ALIGNMENT = 256;

__global__ void __launch_bounds__(MAX_ROW_THREADS)
    split_kernel(const float *in, hx_matrix weights, uint16_t *terms, float *scales)
{
    size_t row = blockIdx.x, width = weights.inputs;
    in += row * width;
    terms += row * TERMS * width;
    float largest = 0x1p-100F; /* keeps the scale finite */
    for (uint32_t i = threadIdx.x; i < width; i += blockDim.x)
        largest = fmaxf(largest, fabsf(in[i]));
    int exponent = ilogbf(fminf(reduce_block(largest, largest_of()), 0x1p127F)) - 14;
    float scale = ldexpf(1, -exponent);
    for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) {
        terms[i] = narrow(weights.dtype, in[i] * scale);
        terms[width + i] = narrow(weights.dtype, narrowing_error(weights.dtype, in[i] * scale));
    }
    if (threadIdx.x == 0)
        scales[row] = ldexpf(1, exponent);
}

/* out = scale * the sum of a row's `terms` products + bias. `products` may be `out`, and `scales` NULL. */
__global__ void finish_kernel(hx_matmul args, const float *products, uint32_t terms, const float *scales)
{
    size_t row = blockIdx.x, column = cell_column(), width = args.weights.outputs;
    if (column >= width)
        return;
    float sum = 0;
    for (uint32_t term = 0; term < terms; term++)
        sum += products[(row * terms + term) * width + column];
    args.out[row * width + column] = sum * (scales ? scales[row] : 1) + (args.bias ? args.bias[column] : 0);
}

const char *blas_failure(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusName(status);
}

/* `in` is in the weights' dtype. cuBLAS is column-major, so it sees each of the three matrices transposed. */
const char *gemm(const hx_cuda_launcher &launcher, const hx_matrix &weights, const void *in, size_t rows, float *out)
{
    const float one = 1, zero = 0;
    cudaDataType type = weights.dtype == HX_FP16 ? CUDA_R_16F : weights.dtype == HX_BF16 ? CUDA_R_16BF : CUDA_R_32F;
    int outputs = static_cast<int>(weights.outputs), inputs = static_cast<int>(weights.inputs);
    return blas_failure(cublasGemmEx(launcher.blas, CUBLAS_OP_T, CUBLAS_OP_N, outputs, static_cast<int>(rows), inputs,
                                     &one, weights.data, type, inputs, in, type, inputs, &zero, out, CUDA_R_32F,
                                     outputs, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

const char *finish(const hx_cuda_launcher &launcher, const hx_matmul &args, uint32_t rows, const float *products,
                   uint32_t terms, const float *scales)
{
    return HX_LAUNCH(cell_geometry(launcher.stream, rows, args.weights.outputs), finish_kernel, args, products, terms,
                     scales);
}

/* As many rows at a time as the scratch memory holds. */
const char *multiply_in_terms(const hx_cuda_launcher &launcher, hx_matmul args, uint32_t rows)
{
    const hx_matrix &weights = args.weights;
    size_t term_bytes = TERMS * sizeof(uint16_t) * weights.inputs, product_floats = TERMS * weights.outputs;
    size_t fit = (launcher.scratch_bytes - ALIGNMENT) / (term_bytes + (product_floats + 1) * sizeof(float));
    if (fit == 0)
        return "a row of this matrix product is larger than the scratch memory";
    size_t batch = hx_div_up(rows, hx_div_up(rows, fit));
    auto *terms = static_cast<uint16_t *>(launcher.scratch);
    float *products =
        static_cast<float *>(launcher.scratch) + hx_round_up(batch * term_bytes, ALIGNMENT) / sizeof(float);
    float *scales = products + batch * product_floats;
    const char *why = nullptr;
    for (size_t done = 0; done < rows && !why; done += batch) {
        uint32_t count = HX_MIN(batch, rows - done);
        why = HX_LAUNCH(geometry(launcher.stream, count, row_threads(weights.inputs), REDUCE_SHARED_BYTES),
                        split_kernel, args.in, weights, terms, scales);
        why = why ? why : gemm(launcher, weights, terms, TERMS * count, products);
        why = why ? why : finish(launcher, args, count, products, TERMS, scales);
        args.in += static_cast<size_t>(count) * weights.inputs;
        args.out += static_cast<size_t>(count) * weights.outputs;
    }
    return why;
}

} // namespace

/* With a workspace of its own cuBLAS allocates nothing while a graph is recorded. Half the scratch size is the 32 MiB
 * that it recommends for an H100. Setting the stream forgets the workspace, so that comes first. */
const char *open_blas(hx_cuda_launcher *launcher)
{
    size_t bytes = launcher->scratch_bytes / 2;
    cublasHandle_t blas;
    if (const char *why = blas_failure(cublasCreate(&blas)))
        return why;
    launcher->blas = blas;
    if (const char *why = failure(cudaMalloc(&launcher->blas_workspace, bytes)))
        return why;
    if (const char *why = blas_failure(cublasSetStream(blas, launcher->stream)))
        return why;
    return blas_failure(cublasSetWorkspace(blas, launcher->blas_workspace, bytes));
}

void close_blas(hx_cuda_launcher *launcher)
{
    if (launcher->blas)
        cublasDestroy(launcher->blas);
    cudaFree(launcher->blas_workspace);
}

const char *matmul(const hx_cuda_launcher &launcher, const hx_matmul &args, uint32_t rows)
{
    if (args.weights.outputs == 0)
        return nullptr;
    if (args.weights.inputs == 0)
        return finish(launcher, args, rows, nullptr, 0, nullptr);
    if (args.weights.dtype == HX_FP16 || args.weights.dtype == HX_BF16)
        return multiply_in_terms(launcher, args, rows);
    /* cuBLAS takes fp8 weights only with fp8 activations, which would change the answer. */
    hx_stack_matmul alone = {{args.weights, 1, 0},      nullptr, args.in, args.out, {0, args.weights.inputs},
                             {0, args.weights.outputs}, 0};
    const char *why = args.weights.dtype == HX_FP8 ? stack_matmul(launcher, alone, rows)
                                                   : gemm(launcher, args.weights, args.in, rows, args.out);
    return why || !args.bias ? why : finish(launcher, args, rows, args.out, 1, nullptr);
}

} // namespace hx

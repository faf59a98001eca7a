/* A stand-in for the few cuBLAS calls that the kernels make. It refuses what the real one does, and also any product
 * with no workspace, for which the real one may allocate in the middle of a graph. */
#include "tests/cuda/runtime/emulated.h"
#include "tests/cuda/simt/widening.h"

#include <cublas_v2.h>
#include <vector>

struct cublasContext {
    int device;
    cudaStream_t stream;
    void *workspace;
};

namespace
{

/* Column-major, with the inner dimension of the product down each column. */
struct factor {
    const void *data;
    size_t columns, stride;
};

struct product {
    cudaDataType type;
    factor a, b;
    size_t depth;
    float alpha, beta, *c;
    size_t c_stride;
};

std::vector<float> widened(const product &job, const factor &from)
{
    const float *widen = simt::widening_table(job.type == CUDA_R_16F ? HX_FP16 : HX_BF16);
    std::vector<float> values(from.columns * job.depth);
    for (size_t column = 0; column < from.columns; column++)
        for (size_t i = 0, at = column * from.stride; i < job.depth; i++, at++)
            values[column * job.depth + i] = job.type == CUDA_R_32F
                                                 ? static_cast<const float *>(from.data)[at]
                                                 : widen[static_cast<const uint16_t *>(from.data)[at]];
    return values;
}

void run_product(void *argument)
{
    const product &job = *static_cast<product *>(argument);
    std::vector<float> a = widened(job, job.a), b = widened(job, job.b);
    for (size_t row = 0; row < job.a.columns; row++) {
        for (size_t column = 0; column < job.b.columns; column++) {
            const float *left = a.data() + row * job.depth, *right = b.data() + column * job.depth;
            float sum = 0, &out = job.c[column * job.c_stride + row];
#pragma omp simd reduction(+ : sum)
            for (size_t i = 0; i < job.depth; i++)
                sum += left[i] * right[i];
            out = job.alpha * sum + (job.beta == 0 ? 0 : job.beta * out);
        }
    }
}

bool misaligned(const void *address, size_t bytes)
{
    return reinterpret_cast<uintptr_t>(address) % bytes != 0;
}

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    int device;
    if (cudaGetDevice(&device) != cudaSuccess)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasContext{device, nullptr, nullptr};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId)
{
    *handle = {handle->device, streamId, nullptr};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t workspaceSizeInBytes)
{
    if (misaligned(workspace, 256))
        return CUBLAS_STATUS_INVALID_VALUE;
    handle->workspace = workspaceSizeInBytes ? workspace : nullptr;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusName(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_INVALID_VALUE   ? "CUBLAS_STATUS_INVALID_VALUE"
           : status == CUBLAS_STATUS_NOT_SUPPORTED ? "CUBLAS_STATUS_NOT_SUPPORTED"
                                                   : "CUBLAS_STATUS_EXECUTION_FAILED";
}

/* Of the real one's cases it has A transposed times B, both fp16, bf16 or fp32, summed and stored in fp32. */
cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                            int k, const void *alpha, const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C, cudaDataType Ctype, int ldc,
                            cublasComputeType_t computeType, cublasGemmAlgo_t algo)
{
    if (transa != CUBLAS_OP_T || transb != CUBLAS_OP_N || algo != CUBLAS_GEMM_DEFAULT || Atype != Btype ||
        (Atype != CUDA_R_16F && Atype != CUDA_R_16BF && Atype != CUDA_R_32F) || Ctype != CUDA_R_32F ||
        computeType != CUBLAS_COMPUTE_32F)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    size_t value_bytes = Atype == CUDA_R_32F ? 4 : 2;
    if (m < 0 || n < 0 || k < 0 || lda < std::max(k, 1) || ldb < std::max(k, 1) || ldc < std::max(m, 1) || !alpha ||
        !beta || misaligned(A, value_bytes) || misaligned(B, value_bytes) || misaligned(C, sizeof(float)))
        return CUBLAS_STATUS_INVALID_VALUE;
    int device;
    if (cudaGetDevice(&device) != cudaSuccess || device != handle->device || !handle->workspace)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    auto size = [](int value) { return static_cast<size_t>(value); };
    auto *job = new product{Atype,
                            {A, size(m), size(lda)},
                            {B, size(n), size(ldb)},
                            size(k),
                            *static_cast<const float *>(alpha),
                            *static_cast<const float *>(beta),
                            static_cast<float *>(C),
                            size(ldc)};
    hx_emulated_enqueue(handle->stream, run_product, job, [](void *it) { delete static_cast<product *>(it); });
    return cudaGetLastError() == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

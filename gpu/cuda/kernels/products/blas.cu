/* Products with one matrix and many rows, by cuBLASLt: in 16 bits, or in fp8 with a scale for every 128 inputs of each
 * factor. cuBLASLt is column-major, so it sees each of the three matrices transposed.
 *
 * Planning allocates nothing and needs no GPU work, so it is safe while a graph is recorded. The library caches its own
 * choices of algorithm. */
#include "gpu/cuda/kernels/products/products.h"
#include "gpu/cuda/kernels/weight_rows.h"
#include "gpu/cuda/library/library.h"

namespace hx
{
namespace
{

#define FUNCTIONS(EACH)                                                                                                \
    EACH(cublasLtCreate)                                                                                               \
    EACH(cublasLtDestroy)                                                                                              \
    EACH(cublasLtGetStatusName)                                                                                        \
    EACH(cublasLtMatmul)                                                                                               \
    EACH(cublasLtMatmulAlgoGetHeuristic)                                                                               \
    EACH(cublasLtMatmulDescInit_internal)                                                                              \
    EACH(cublasLtMatmulDescSetAttribute)                                                                               \
    EACH(cublasLtMatmulPreferenceInit_internal)                                                                        \
    EACH(cublasLtMatmulPreferenceSetAttribute)                                                                         \
    EACH(cublasLtMatrixLayoutInit_internal)
#define LIBRARY_FILE(major) "libcublasLt.so." HX_CUDA_QUOTED(major)
HX_CUDA_LIBRARY(lt, FUNCTIONS, "cuBLASLt", LIBRARY_FILE(CUBLAS_VER_MAJOR), "use --device cpu");

/* CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F, which CUDA 12.8's header lacks and its library refuses. */
constexpr int32_t SCALE_EACH_GROUP = 4;
#if CUBLAS_VERSION >= 120900
static_assert(SCALE_EACH_GROUP == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
#endif

constexpr size_t TENSOR_ALIGNMENT = 16, FULL_ALIGNMENT = 256;
constexpr uint32_t SCALE_THREADS = 128, THREAD_GROUPS = 8;

/* From [output][block] to [group][output]. A thread reads about one 32-byte sector. */
__global__ void weight_scales_kernel(hx_matrix weights, float *scales)
{
    follow_previous_kernel();
    uint32_t output = blockIdx.x * SCALE_THREADS + threadIdx.x;
    if (output >= weights.outputs)
        return;
    const float *own = hx_cuda_row_scales(&weights, output);
    uint32_t first = blockIdx.y * THREAD_GROUPS, last = weights.inputs / FP8_GROUP - 1;
    float values[THREAD_GROUPS];
#pragma unroll
    for (uint32_t i = 0; i < THREAD_GROUPS; i++)
        values[i] = own[hx_scale_block_of(&weights.scales, HX_MIN(first + i, last) * FP8_GROUP)];
#pragma unroll
    for (uint32_t i = 0; i < THREAD_GROUPS; i++)
        if (first + i <= last)
            scales[static_cast<size_t>(first + i) * weights.outputs + output] = values[i];
}

/* A block is a row. cuBLASLt cannot scale rows in fp16, nor add a float32 bias in fp8. Either may be NULL. */
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    finish_kernel(float *out, size_t stride, uint32_t outputs, const float *scales, const float *bias)
{
    follow_previous_kernel();
    float scale = scales ? scales[blockIdx.x] : 1;
    if (scale == 1 && !bias)
        return;
    out += blockIdx.x * stride;
    for (uint32_t i = threadIdx.x; i < outputs; i += blockDim.x)
        out[i] = out[i] * scale + (bias ? bias[i] : 0);
}

const char *blas_failure(cublasStatus_t status)
{
    if (status == CUBLAS_STATUS_ALLOC_FAILED)
        return failure(cudaErrorMemoryAllocation);
    return status == CUBLAS_STATUS_SUCCESS ? nullptr : lt.cublasLtGetStatusName(status);
}

/* Half the scratch size is the 32 MiB that NVIDIA recommends for an H100. */
size_t workspace_bytes(const hx_cuda_launcher &launcher)
{
    return launcher.scratch_bytes / 2;
}

float *first_out(const product &job, const input_rows &in)
{
    return job.out + in.rows.first * job.out_strides.row;
}

uint32_t alignment_of(const void *address)
{
    uintptr_t bits = reinterpret_cast<uintptr_t>(address) | FULL_ALIGNMENT;
    return bits & -bits;
}

/* Without these alignments cuBLASLt has no fp8 kernels, and only slow 16-bit ones. */
bool has_fast_kernels(const product &job, const input_rows &in)
{
    const hx_matrix &weights = job.weights.first;
    if (weights.dtype == HX_FP32 || !weights.inputs || !weights.outputs ||
        alignment_of(first_out(job, in)) < TENSOR_ALIGNMENT ||
        (weights.outputs | job.out_strides.row) * sizeof(float) % TENSOR_ALIGNMENT)
        return false;
    return weights.dtype != HX_FP8 || weights.outputs % TENSOR_ALIGNMENT == 0;
}

template <typename T> bool set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, T value)
{
    return lt.cublasLtMatmulDescSetAttribute(operation, name, &value, sizeof(T)) == CUBLAS_STATUS_SUCCESS;
}

template <typename T> bool set(cublasLtMatmulPreference_t wishes, cublasLtMatmulPreferenceAttributes_t name, T value)
{
    return lt.cublasLtMatmulPreferenceSetAttribute(wishes, name, &value, sizeof(T)) == CUBLAS_STATUS_SUCCESS;
}

bool describe_matrix(cublasLtMatrixLayout_t layout, hx_dtype dtype, size_t width, size_t rows, size_t pitch)
{
    cudaDataType type = dtype == HX_BF16   ? CUDA_R_16BF
                        : dtype == HX_FP16 ? CUDA_R_16F
                        : dtype == HX_FP8  ? CUDA_R_8F_E4M3
                                           : CUDA_R_32F;
    return lt.cublasLtMatrixLayoutInit_internal(layout, sizeof *layout, type, width, rows,
                                                static_cast<int64_t>(pitch)) == CUBLAS_STATUS_SUCCESS;
}

/* The sums run over the weights' padding too. */
bool describe(const product &job, const input_rows &in, blas_plan *plan)
{
    const hx_matrix &weights = job.weights.first;
    size_t depth = hx_cuda_row_bytes(&weights) / hx_dtype_bytes(weights.dtype);
    cublasLtMatmulDesc_t operation = &plan->operation;
    bool described = lt.cublasLtMatmulDescInit_internal(operation, sizeof *operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) ==
                         CUBLAS_STATUS_SUCCESS &&
                     set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T) &&
                     describe_matrix(&plan->weights, weights.dtype, depth, weights.outputs, depth) &&
                     describe_matrix(&plan->in, weights.dtype, depth, in.rows.count, in.pitch) &&
                     describe_matrix(&plan->out, HX_FP32, weights.outputs, in.rows.count, job.out_strides.row);
    if (!described || weights.dtype != HX_FP8)
        return described;
    return set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, SCALE_EACH_GROUP) &&
           set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, SCALE_EACH_GROUP) &&
           set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, plan->weight_scales) &&
           set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, in.scales);
}

bool choose_algorithm(const hx_cuda_launcher &launcher, const product &job, const input_rows &in, blas_plan *plan)
{
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t best = {};
    uint32_t out_alignment = alignment_of(first_out(job, in));
    int found = 0;
    bool chosen =
        lt.cublasLtMatmulPreferenceInit_internal(&wishes, sizeof wishes) == CUBLAS_STATUS_SUCCESS &&
        set<uint64_t>(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes(launcher)) &&
        set(&wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(job.weights.first.data)) &&
        set(&wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment) &&
        set(&wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment) &&
        lt.cublasLtMatmulAlgoGetHeuristic(launcher.blas, &plan->operation, &plan->weights, &plan->in, &plan->out,
                                          &plan->out, &wishes, 1, &best, &found) == CUBLAS_STATUS_SUCCESS;
    plan->algorithm = best.algo;
    return chosen && found > 0 && best.state == CUBLAS_STATUS_SUCCESS;
}

} // namespace

const char *open_blas(hx_cuda_launcher *launcher)
{
    cublasLtHandle_t blas;
    if (const char *why = hx_cuda_library_load(&lt_library, nullptr, 0))
        return why;
    if (const char *why = blas_failure(lt.cublasLtCreate(&blas)))
        return why;
    launcher->blas = blas;
    return failure(cudaMalloc(&launcher->blas_workspace, workspace_bytes(*launcher)));
}

void close_blas(hx_cuda_launcher *launcher)
{
    if (launcher->blas)
        lt.cublasLtDestroy(launcher->blas);
    cudaFree(launcher->blas_workspace);
}

size_t blas_scale_bytes(const hx_matrix &weights)
{
    return sizeof(float) * weights.outputs * (weights.inputs / FP8_GROUP);
}

bool plan_blas(const hx_cuda_launcher &launcher, const product &job, const input_rows &in, float *weight_scales,
               blas_plan *plan_out)
{
    plan_out->weight_scales = weight_scales;
    return has_fast_kernels(job, in) && describe(job, in, plan_out) && choose_algorithm(launcher, job, in, plan_out);
}

const char *multiply_by_blas(const hx_cuda_launcher &launcher, const product &job, const input_rows &in,
                             blas_plan *plan)
{
    const hx_matrix &weights = job.weights.first;
    const float one = 1, zero = 0, *row_scales = in.dtype == HX_FP16 ? in.scales : nullptr;
    float *out = first_out(job, in);
    if (weights.dtype == HX_FP8) {
        dim3 grid(hx_div_up(weights.outputs, SCALE_THREADS), hx_div_up(weights.inputs / FP8_GROUP, THREAD_GROUPS));
        if (const char *why = HX_LAUNCH(overlapping(launcher, geometry(launcher.stream, grid, SCALE_THREADS)),
                                        weight_scales_kernel, weights, plan->weight_scales))
            return why;
    }
    const char *why =
        blas_failure(lt.cublasLtMatmul(launcher.blas, &plan->operation, &one, weights.data, &plan->weights, in.values,
                                       &plan->in, &zero, out, &plan->out, out, &plan->out, &plan->algorithm,
                                       launcher.blas_workspace, workspace_bytes(launcher), launcher.stream));
    if (why || (!row_scales && !job.bias))
        return why;
    return HX_LAUNCH(overlapping(launcher, geometry(launcher.stream, in.rows.count, row_threads(weights.outputs))),
                     finish_kernel, out, job.out_strides.row, weights.outputs, row_scales, job.bias);
}

} // namespace hx

/* A stand-in for cuBLASLt's products of A transposed and B into float32, built as a library of that name. It refuses
 * what NVIDIA's manual says that the real one does, and ends the process on what it does not emulate.
 *
 * It rounds as tensor cores are known to: the products of one instruction are added to the running sum, which is cut
 * toward zero. In fp8 that sum keeps 14 bits, and is added to a float32 one after every 128 inputs. */
#include "tests/cuda/runtime/emulated.h"
#include "tests/cuda/simt/widening.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

struct cublasLtContext {
    int device, capability;
};

namespace
{

constexpr int32_t SCALE_SCALAR = 0, SCALE_VEC128 = 4;
constexpr size_t GROUP = 128, COLUMNS = 16, FULL_ALIGNMENT = 256;

struct layout {
    cudaDataType type;
    uint64_t rows, columns;
    int64_t pitch;
};

struct operation {
    cublasComputeType_t compute;
    cudaDataType scale_type;
    int32_t transposed[2], scale_modes[2];
    const float *scales[2];
};

/* Also what an algorithm needs: all that it was allowed to. */
struct preference {
    uint64_t workspace_bytes;
    uint32_t alignments[4];
};

template <typename Inner, typename Opaque> Inner &inside(Opaque *opaque)
{
    static_assert(sizeof(Inner) <= sizeof(Opaque));
    return *reinterpret_cast<Inner *>(opaque);
}

[[noreturn]] void not_emulated(const char *what)
{
    fprintf(stderr, "emulator: misuse: cuBLASLt: %s is not emulated\n", what);
    abort();
}

template <typename T> cublasStatus_t assign(T &attribute, const void *value, size_t bytes)
{
    if (!value || bytes != sizeof(T))
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(static_cast<void *>(&attribute), value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

bool misaligned(const void *address, size_t bytes)
{
    return reinterpret_cast<uintptr_t>(address) % bytes != 0;
}

size_t value_bytes(cudaDataType type)
{
    return type == CUDA_R_32F ? 4 : type == CUDA_R_8F_E4M3 ? 1 : 2;
}

struct product {
    operation how;
    layout a, b, d;
    const void *a_data, *b_data;
    float *d_data, alpha;
};

cublasStatus_t check_fp8(const cublasLtContext &gpu, const product &job, const preference &given)
{
    const operation &how = job.how;
    if (how.scale_modes[0] != SCALE_VEC128 || how.scale_modes[1] != SCALE_VEC128)
        not_emulated("fp8 without a scale for every 128 inputs of both factors");
    if (!how.scales[0] || !how.scales[1] || misaligned(how.scales[0], 16) || misaligned(how.scales[1], 16))
        return CUBLAS_STATUS_INVALID_VALUE;
    bool aligned = job.a.rows % 16 == 0 && job.a.pitch % 16 == 0 && job.b.pitch % 16 == 0 && job.d.pitch % 4 == 0 &&
                   job.d.rows % 4 == 0 && job.d.columns % 4 == 0 &&
                   *std::min_element(given.alignments, given.alignments + 4) >= 16;
    return gpu.capability == 90 && aligned ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t check(const cublasLtContext &gpu, const product &job, const preference &given)
{
    const operation &how = job.how;
    if (how.transposed[0] != CUBLAS_OP_T || how.transposed[1] != CUBLAS_OP_N || job.d.type != CUDA_R_32F)
        not_emulated("anything but A transposed times B into float32");
    for (const layout &each : {job.a, job.b, job.d})
        if (!each.rows || !each.columns || each.pitch < static_cast<int64_t>(each.rows) || each.pitch > INT32_MAX ||
            each.columns > INT32_MAX)
            return CUBLAS_STATUS_INVALID_VALUE;
    if (job.a.rows != job.b.rows || job.a.columns != job.d.rows || job.b.columns != job.d.columns)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (how.compute != CUBLAS_COMPUTE_32F || how.scale_type != CUDA_R_32F || job.a.type != job.b.type)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (job.a.type == CUDA_R_8F_E4M3)
        return check_fp8(gpu, job, given);
    if (job.a.type != CUDA_R_16F && job.a.type != CUDA_R_16BF)
        not_emulated("this type of factor");
    bool scaled =
        how.scales[0] || how.scales[1] || how.scale_modes[0] != SCALE_SCALAR || how.scale_modes[1] != SCALE_SCALAR;
    return scaled ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_SUCCESS;
}

void widen_column(const layout &matrix, const void *data, size_t column, float *to, size_t step)
{
    size_t first = column * matrix.pitch;
    const float *table = simt::widening_table(matrix.type == CUDA_R_16F ? HX_FP16 : HX_BF16);
    for (size_t i = 0; i < matrix.rows; i++)
        to[i * step] = matrix.type == CUDA_R_8F_E4M3 ? hx_dtype_load(HX_FP8, data, first + i)
                                                     : table[static_cast<const uint16_t *>(data)[first + i]];
}

/* One column of A by COLUMNS of B, which are interleaved. The running sums keep `bits` bits. */
void accumulate(const float *a, const float *b, size_t depth, size_t instruction_depth, int bits, double *sums)
{
    uint64_t kept = UINT64_MAX << (53 - bits);
    for (size_t first = 0; first < depth; first += instruction_depth) {
        float terms[COLUMNS] = {};
        for (size_t k = first; k < std::min(depth, first + instruction_depth); k++)
#pragma omp simd
            for (size_t n = 0; n < COLUMNS; n++)
                terms[n] += a[k] * b[k * COLUMNS + n];
        for (size_t n = 0; n < COLUMNS; n++)
            sums[n] = __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, sums[n] + terms[n]) & kept);
    }
}

void multiply_columns(const product &job, const float *a, const float *b, size_t m, size_t first_n)
{
    size_t depth = job.a.rows, count = std::min(COLUMNS, job.d.columns - first_n);
    bool fp8 = job.a.type == CUDA_R_8F_E4M3;
    float totals[COLUMNS] = {};
    for (size_t first = 0, span = fp8 ? GROUP : depth; first < depth; first += span) {
        double sums[COLUMNS] = {};
        accumulate(a + first, b + first * COLUMNS, std::min(span, depth - first), fp8 ? 32 : 16, fp8 ? 14 : 24, sums);
        for (size_t n = 0, group = first / GROUP; n < count; n++)
            totals[n] += static_cast<float>(sums[n]) * (fp8 ? job.how.scales[0][group * job.d.rows + m] *
                                                                  job.how.scales[1][group * job.d.columns + first_n + n]
                                                            : 1);
    }
    for (size_t n = 0; n < count; n++)
        job.d_data[(first_n + n) * job.d.pitch + m] = job.alpha * totals[n];
}

void run_product(void *argument)
{
    const product &job = *static_cast<product *>(argument);
    size_t depth = job.a.rows;
    std::vector<float> a(depth), b((job.d.columns + COLUMNS) * depth);
    for (size_t n = 0; n < job.d.columns; n++)
        widen_column(job.b, job.b_data, n, &b[(n - n % COLUMNS) * depth + n % COLUMNS], COLUMNS);
    for (size_t m = 0; m < job.d.rows; m++) {
        widen_column(job.a, job.a_data, m, a.data(), 1);
        for (size_t n = 0; n < job.d.columns; n += COLUMNS)
            multiply_columns(job, a.data(), &b[n * depth], m, n);
    }
}

void check_range(const layout &matrix, const void *data)
{
    hx_emulated_check_range(data, ((matrix.columns - 1) * matrix.pitch + matrix.rows) * value_bytes(matrix.type));
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle)
{
    int device;
    cudaDeviceProp gpu;
    if (cudaGetDevice(&device) != cudaSuccess || cudaGetDeviceProperties(&gpu, device) != cudaSuccess)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *lightHandle = new cublasLtContext{device, gpu.major * 10 + gpu.minor};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle)
{
    delete lightHandle;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasLtGetStatusName(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_INVALID_VALUE     ? "CUBLAS_STATUS_INVALID_VALUE"
           : status == CUBLAS_STATUS_NOT_SUPPORTED   ? "CUBLAS_STATUS_NOT_SUPPORTED"
           : status == CUBLAS_STATUS_NOT_INITIALIZED ? "CUBLAS_STATUS_NOT_INITIALIZED"
                                                     : "CUBLAS_STATUS_EXECUTION_FAILED";
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t matLayout, size_t size, cudaDataType type,
                                                 uint64_t rows, uint64_t cols, int64_t ld)
{
    if (size < sizeof *matLayout)
        return CUBLAS_STATUS_ALLOC_FAILED;
    inside<layout>(matLayout) = {type, rows, cols, ld};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmulDesc, size_t size,
                                               cublasComputeType_t computeType, cudaDataType_t scaleType)
{
    if (size < sizeof *matmulDesc)
        return CUBLAS_STATUS_ALLOC_FAILED;
    inside<operation>(matmulDesc) = {computeType, scaleType, {}, {}, {}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc, cublasLtMatmulDescAttributes_t attr,
                                              const void *buf, size_t sizeInBytes)
{
    auto &how = inside<operation>(matmulDesc);
    switch (attr) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
    case CUBLASLT_MATMUL_DESC_TRANSB:
        return assign(how.transposed[attr == CUBLASLT_MATMUL_DESC_TRANSB], buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_MODE:
    case CUBLASLT_MATMUL_DESC_B_SCALE_MODE:
        return assign(how.scale_modes[attr == CUBLASLT_MATMUL_DESC_B_SCALE_MODE], buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER:
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER:
        return assign(how.scales[attr == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER], buf, sizeInBytes);
    default:
        not_emulated("this attribute");
    }
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t pref, size_t size)
{
    if (size < sizeof *pref)
        return CUBLAS_STATUS_ALLOC_FAILED;
    inside<preference>(pref) = {0, {FULL_ALIGNMENT, FULL_ALIGNMENT, FULL_ALIGNMENT, FULL_ALIGNMENT}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr, const void *buf,
                                                    size_t sizeInBytes)
{
    auto &wishes = inside<preference>(pref);
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return assign(wishes.workspace_bytes, buf, sizeInBytes);
    if (attr < CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES || attr > CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)
        not_emulated("this preference");
    return assign(wishes.alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], buf, sizeInBytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
                                              int *returnAlgoCount)
{
    if (Cdesc != Ddesc)
        not_emulated("a C that is not D");
    const auto &wishes = inside<::preference>(preference);
    product job = {inside<operation>(operationDesc),
                   inside<layout>(Adesc),
                   inside<layout>(Bdesc),
                   inside<layout>(Ddesc),
                   {},
                   {},
                   {},
                   1};
    cublasStatus_t status = requestedAlgoCount > 0 ? check(*lightHandle, job, wishes) : CUBLAS_STATUS_INVALID_VALUE;
    /* The caller would take it for a lack of kernels, and go a slower way. */
    if (status == CUBLAS_STATUS_INVALID_VALUE)
        not_emulated("an invalid product");
    *returnAlgoCount = status == CUBLAS_STATUS_SUCCESS;
    if (*returnAlgoCount) {
        *heuristicResultsArray = {{}, wishes.workspace_bytes, status, 1, {}};
        inside<::preference>(&heuristicResultsArray->algo) = wishes;
    }
    return status;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc, const void *alpha,
                              const void *A, cublasLtMatrixLayout_t Adesc, const void *B, cublasLtMatrixLayout_t Bdesc,
                              const void *beta, const void *C, cublasLtMatrixLayout_t Cdesc, void *D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo, void *workspace,
                              size_t workspaceSizeInBytes, cudaStream_t stream)
{
    if (!algo || C != D || Cdesc != Ddesc || *static_cast<const float *>(beta) != 0)
        not_emulated("a product with no algorithm, or with a C");
    const auto &needs = inside<const preference>(algo);
    product job = {inside<operation>(computeDesc),
                   inside<layout>(Adesc),
                   inside<layout>(Bdesc),
                   inside<layout>(Ddesc),
                   A,
                   B,
                   static_cast<float *>(D),
                   *static_cast<const float *>(alpha)};
    if (cublasStatus_t status = check(*lightHandle, job, needs))
        return status;
    if (workspaceSizeInBytes < needs.workspace_bytes || misaligned(workspace, FULL_ALIGNMENT))
        return CUBLAS_STATUS_INVALID_VALUE;
    const void *matrices[] = {A, B, C, D};
    for (size_t i = 0; i < 4; i++)
        if (misaligned(matrices[i], needs.alignments[i]))
            return CUBLAS_STATUS_NOT_SUPPORTED;
    int device;
    if (cudaGetDevice(&device) != cudaSuccess || device != lightHandle->device)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    check_range(job.a, A);
    check_range(job.b, B);
    check_range(job.d, D);
    if (needs.workspace_bytes)
        hx_emulated_check_range(workspace, needs.workspace_bytes);
    if (hx_emulated_load_kernel(reinterpret_cast<const void *>(run_product), stream) != cudaSuccess)
        return CUBLAS_STATUS_ALLOC_FAILED;
    hx_emulated_enqueue(stream, run_product, new product(job), [](void *it) { delete static_cast<product *>(it); });
    return cudaGetLastError() == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

/* What the files of the matrix products share. Functions queue work and fail as those of gpu/cuda/kernels/kernels.h do.
 *
 * Tensor cores take no float32 activations. So one kernel first writes a product's input rows to the scratch memory in
 * a narrow type (inputs.cu), and on the way does the norm, SwiGLU or dispatch that makes them. They are then multiplied
 * by cuBLASLt (blas.cu) or by a grouped kernel (grouped.cu, grouped_fp8.cu). product.cu chooses. */
#ifndef HX_GPU_CUDA_KERNELS_PRODUCTS_PRODUCTS_H
#define HX_GPU_CUDA_KERNELS_PRODUCTS_PRODUCTS_H

#include "gpu/cuda/kernels/overlap.h"

#include <cublasLt.h>

namespace hx
{

/* Narrow rows are padded with zeros to a multiple of this many values. */
constexpr uint32_t PIECE_INPUTS = 16;
/* Rows in fp8 are whole groups of this many values, within which neither their scale nor a weight's changes. */
constexpr uint32_t FP8_GROUP = 128;

/* How rows of `width` floats are made. */
struct row_source {
    enum { COPY, NORM, SWIGLU, DISPATCH } kind;
    uint32_t width;
    uint32_t matrices; /* each has rows of its own */
    const float *in;   /* for a norm, its addend or NULL */
    hx_strides strides;

    float *residual;
    const float *norm_weight;
    float epsilon;

    const hx_expert_choice *choices;
    uint32_t chosen, choice_count;

    uint32_t carried; /* floats that follow a row, and are copied to `carried_out` */
    float *carried_out;
    hx_strides carried_strides;
};

/* Some of a source's rows, [matrix][row]. A value stands for itself times its scale. */
struct input_rows {
    hx_range rows;
    hx_dtype dtype;
    uint32_t pitch; /* in values */
    void *values;
    float *scales; /* in fp16, one for each row; in fp8, [group][row]; otherwise NULL */
};

struct product {
    hx_stack weights;
    const hx_row_range *ranges; /* as in hx_stack_matmul */
    uint32_t range_count;
    uint32_t rows_each; /* how many rows a matrix is likely to get */
    const float *bias;
    float *out;
    hx_strides out_strides;
};

/* inputs.cu. `producer` is a norm, a SwiGLU, or a dispatch whose slots have been assigned. */
row_source source_of(const hx_kernel &producer);
const char *write_inputs(const hx_cuda_launcher &launcher, const row_source &source, const input_rows &to);

/* grouped.cu. It takes any product, with inputs in grouped_input_dtype. */
const char *open_grouped(hx_cuda_launcher *launcher);
hx_dtype grouped_input_dtype(const hx_matrix &weights);
const char *multiply_grouped(const hx_cuda_launcher &launcher, const product &job, const input_rows &in);

/* grouped_fp8.cu. Where the launcher uses wgmma, it takes products in fp8 with one matrix or with ranges. */
const char *open_grouped_fp8(const hx_cuda_launcher &launcher);
const char *multiply_grouped_fp8(const hx_cuda_launcher &launcher, const product &job, const input_rows &in);

/* blas.cu. It takes products with one matrix, whose inputs are in the weights' dtype: 16 bits, or fp8. */
struct blas_plan {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weights, in, out;
    cublasLtMatmulAlgo_t algorithm;
    float *weight_scales;
};

const char *open_blas(hx_cuda_launcher *launcher);
void close_blas(hx_cuda_launcher *launcher);
/* Whether cuBLASLt has a kernel for it on this GPU. For fp8, `weight_scales` has room for blas_scale_bytes. This works
 * on the host alone. */
bool plan_blas(const hx_cuda_launcher &launcher, const product &job, const input_rows &in, float *weight_scales,
               blas_plan *plan_out);
size_t blas_scale_bytes(const hx_matrix &weights);
const char *multiply_by_blas(const hx_cuda_launcher &launcher, const product &job, const input_rows &in,
                             blas_plan *plan);

} // namespace hx
#endif

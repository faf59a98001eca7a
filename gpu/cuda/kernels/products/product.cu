/* Chooses how a product runs, and cuts it into passes whose inputs fit the scratch memory. */
#include "gpu/cuda/kernels/products/products.h"
#include "gpu/cuda/kernels/weight_rows.h"

namespace hx
{
namespace
{

constexpr size_t ALIGNMENT = 256;
/* Up to these many rows, memory bounds a product. The grouped kernel fetches weights while its inputs are still being
 * made, and leaves those in 16 bits. */
constexpr uint32_t MOST_GROUPED_ROWS = 8, MOST_WIDENED_FP8_ROWS = 32;
constexpr uint32_t FP8_ROW_MULTIPLE = 8; /* for cuBLASLt's scales */
constexpr size_t MOST_PASS_ROWS = 65536; /* keeps grids within their limits */

input_rows place_inputs(const hx_cuda_launcher &launcher, const row_source &source, hx_range rows, hx_dtype dtype)
{
    uint32_t pitch = hx_round_up(source.width, PIECE_INPUTS);
    size_t bytes = hx_round_up(hx_dtype_bytes(dtype) * source.matrices * rows.count * pitch, ALIGNMENT);
    float *scales = static_cast<float *>(launcher.scratch) + bytes / sizeof(float);
    return {rows, dtype, pitch, launcher.scratch, dtype == HX_BF16 ? nullptr : scales};
}

/* Zero if not even one row fits. */
uint32_t pass_rows(const hx_cuda_launcher &launcher, const row_source &source, uint32_t rows)
{
    size_t row_bytes = source.matrices * (hx_round_up(source.width, PIECE_INPUTS) * sizeof(uint16_t) + sizeof(float));
    size_t fit = HX_MIN((launcher.scratch_bytes - ALIGNMENT) / row_bytes, MOST_PASS_ROWS);
    if (fit < FP8_ROW_MULTIPLE || rows <= fit)
        return HX_MIN(fit, rows);
    size_t passes = hx_div_up(rows, hx_round_down(fit, FP8_ROW_MULTIPLE));
    return hx_round_up(hx_div_up(rows, passes), FP8_ROW_MULTIPLE);
}

bool suits_fp8_arithmetic(const product &job)
{
    const hx_matrix &weights = job.weights.first;
    return weights.dtype == HX_FP8 && job.rows_each > MOST_WIDENED_FP8_ROWS && (job.ranges || job.weights.count == 1) &&
           weights.outputs && weights.inputs && weights.inputs % FP8_GROUP == 0 &&
           hx_cuda_scales_align(&weights, FP8_GROUP);
}

/* If cuBLASLt should take the first of these rows, plans that and says which. Inputs in fp8 fill little more than half
 * of the scratch memory, so its last quarter is free for the weights' scales. */
bool choose_blas(const hx_cuda_launcher &launcher, const product &job, const row_source &source, hx_range rows,
                 input_rows *in_out, blas_plan *plan_out)
{
    const hx_matrix &weights = job.weights.first;
    size_t spare_bytes = hx_round_down(launcher.scratch_bytes / 4, ALIGNMENT);
    if (job.ranges || job.weights.count != 1 || rows.count <= MOST_GROUPED_ROWS)
        return false;
    if (weights.dtype == HX_FP8) {
        if (!suits_fp8_arithmetic(job) || blas_scale_bytes(weights) > spare_bytes)
            return false;
        rows.count = hx_round_down(rows.count, FP8_ROW_MULTIPLE);
    }
    *in_out = place_inputs(launcher, source, rows, weights.dtype);
    float *spare = static_cast<float *>(launcher.scratch) + 3 * spare_bytes / sizeof(float);
    return plan_blas(launcher, job, *in_out, spare, plan_out);
}

/* Takes all or most of these rows, and leaves them at how many. */
const char *multiply_pass(const hx_cuda_launcher &launcher, const product &job, const row_source &source,
                          hx_range *rows)
{
    input_rows in;
    blas_plan plan;
    bool by_blas = choose_blas(launcher, job, source, *rows, &in, &plan);
    if (!by_blas) {
        bool in_fp8 = launcher.uses_wgmma && suits_fp8_arithmetic(job);
        in = place_inputs(launcher, source, *rows, in_fp8 ? HX_FP8 : grouped_input_dtype(job.weights.first));
    }
    *rows = in.rows;
    if (const char *why = write_inputs(launcher, source, in))
        return why;
    if (by_blas)
        return multiply_by_blas(launcher, job, in, &plan);
    return in.dtype == HX_FP8 ? multiply_grouped_fp8(launcher, job, in) : multiply_grouped(launcher, job, in);
}

const char *multiply(const hx_cuda_launcher &launcher, product job, const row_source &source, uint32_t rows)
{
    uint32_t most = pass_rows(launcher, source, rows);
    if (most == 0)
        return "a row of this matrix product is larger than the scratch memory";
    for (hx_range pass = {0, 0}; pass.first < rows; pass.first += pass.count) {
        pass.count = HX_MIN(most, rows - pass.first);
        job.rows_each = job.ranges ? hx_div_up(rows, job.range_count) : pass.count;
        if (const char *why = multiply_pass(launcher, job, source, &pass))
            return why;
    }
    return nullptr;
}

product product_of(const hx_kernel &kernel)
{
    if (kernel.kind == HX_MATMUL) {
        const hx_matmul &args = kernel.matmul;
        return {{args.weights, 1, 0}, nullptr, 0, 0, args.bias, args.out, {0, args.weights.outputs}};
    }
    const hx_stack_matmul &args = kernel.stack_matmul;
    return {args.weights, args.ranges, hx_stack_ranges(&args, kernel.rows), 0, nullptr, args.out, args.out_strides};
}

row_source own_inputs(const hx_kernel &kernel)
{
    row_source source = {};
    if (kernel.kind == HX_MATMUL) {
        source.strides.row = source.width = kernel.matmul.weights.inputs;
        source.matrices = 1;
        source.in = kernel.matmul.in;
        return source;
    }
    const hx_stack_matmul &args = kernel.stack_matmul;
    source.width = args.weights.first.inputs;
    source.matrices = args.ranges ? 1 : args.weights.count;
    source.in = args.in;
    source.strides = args.in_strides;
    source.carried = args.carried;
    source.carried_out = args.out + args.weights.first.outputs;
    source.carried_strides = args.out_strides;
    return source;
}

} // namespace

const char *open_products(hx_cuda_launcher *launcher)
{
    const char *why = open_blas(launcher);
    why = why ? why : open_grouped(launcher);
    return why ? why : open_grouped_fp8(*launcher);
}

void close_products(hx_cuda_launcher *launcher)
{
    close_blas(launcher);
}

const char *matmul(const hx_cuda_launcher &launcher, const hx_kernel &kernel)
{
    product job = product_of(kernel);
    return job.weights.count ? multiply(launcher, job, own_inputs(kernel), kernel.rows) : nullptr;
}

const char *produce(const hx_cuda_launcher &launcher, const hx_kernel &producer)
{
    float *out = producer.kind == HX_NORM     ? producer.norm.out
                 : producer.kind == HX_SWIGLU ? producer.swiglu.out
                                              : producer.dispatch.out;
    row_source source = source_of(producer);
    uint32_t rows = producer.rows;
    if (producer.kind == HX_DISPATCH) {
        if (const char *why = assign_slots(launcher, producer.dispatch, rows))
            return why;
        rows = hx_dispatch_slots(&producer.dispatch, rows);
    }
    return rows ? write_inputs(launcher, source, {{0, rows}, HX_FP32, source.width, out, nullptr}) : nullptr;
}

} // namespace hx

const char *hx_cuda_launch_fused(hx_cuda_launcher *launcher, const hx_kernel *producer, const hx_kernel *product)
{
    if (producer->kind == HX_DISPATCH)
        if (const char *why = hx::assign_slots(*launcher, producer->dispatch, producer->rows))
            return why;
    return hx::multiply(*launcher, hx::product_of(*product), hx::source_of(*producer), product->rows);
}

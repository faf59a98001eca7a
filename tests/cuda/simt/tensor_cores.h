/* Stands in for gpu/cuda/kernels/tensor_cores.h. It is the last part of simt.h, and no other file includes it. */
#ifndef HX_TESTS_CUDA_SIMT_TENSOR_CORES_H
#define HX_TESTS_CUDA_SIMT_TENSOR_CORES_H

namespace simt
{

/* One lane's operands of a warpgroup product. */
struct product {
    hx_dtype dtype;
    bool by_rows, adds;
    uint32_t columns;
    const uint4 *a;
    uint64_t b;
    float2 *c;
};

uint32_t shared_address(const void *pointer);
uint4 load_matrices(bool transposed, uint32_t row_address, site where);
void publish_shared(site where = caller());
void begin_products(site where = caller());
void start_product(const product &operands, site where);
void commit_products(site where = caller());
void await_products(uint32_t newest, site where);

/* The scheduler calls these. */
void start_block_products();
void note_warp_writes();
void pass_barrier();

} // namespace simt

namespace hx
{

using simt::begin_products;
using simt::commit_products;
using simt::publish_shared;
using simt::shared_address;

inline float power_of_two(float exponent)
{
    return exponent < -126 ? 0 : exp2f(exponent);
}

template <bool TRANSPOSED> uint4 load_matrices(uint32_t row_address, simt::site where = simt::caller())
{
    return simt::load_matrices(TRANSPOSED, row_address, where);
}

template <uint32_t THREADS> void meet_from_anywhere(simt::site where = simt::caller())
{
    if (THREADS != blockDim.x)
        simt::fail("only barriers for the whole block are emulated", where);
    simt::meet_warp([](void *const *) {}, nullptr, where);
    simt::meet_block(simt::caller());
}

template <typename Registers> void pin_registers(Registers &)
{
}

template <hx_dtype DTYPE, bool BY_ROWS, uint32_t COUNT>
void start_product(const uint4 &a, uint64_t b, float2 (&c)[COUNT], bool adds, simt::site where = simt::caller())
{
    simt::start_product({DTYPE, BY_ROWS, adds, 4 * COUNT, &a, b, c}, where);
}

template <uint32_t NEWEST> void await_products(simt::site where = simt::caller())
{
    simt::await_products(NEWEST, where);
}

} // namespace hx
#endif

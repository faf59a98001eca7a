/* Batches of copies. Their order is not promised, so they run last to first. */
#include "tests/cuda/runtime/emulator.h"

static bool are_valid(size_t count, const struct cudaMemcpyAttributes *attrs, const size_t *attrsIdxs, size_t numAttrs)
{
    bool valid = numAttrs && numAttrs <= count && attrsIdxs[0] == 0 && attrsIdxs[numAttrs - 1] < count;
    for (size_t i = 0; valid && i < numAttrs; i++) {
        valid = attrs[i].srcAccessOrder != cudaMemcpySrcAccessOrderInvalid && (!i || attrsIdxs[i] > attrsIdxs[i - 1]) &&
                !(attrs[i].flags & ~(unsigned)cudaMemcpyFlagPreferOverlapWithCompute);
        if (valid && attrs[i].srcAccessOrder != cudaMemcpySrcAccessOrderStream)
            misuse("only copies in stream order are emulated");
    }
    return valid;
}

#if CUDART_VERSION < 13000
cudaError_t cudaMemcpyBatchAsync(void **dsts, void **srcs, size_t *sizes, size_t count,
                                 struct cudaMemcpyAttributes *attrs, size_t *attrsIdxs, size_t numAttrs,
                                 size_t *failIdx __attribute__((unused)), cudaStream_t stream)
#else
cudaError_t cudaMemcpyBatchAsync(void *const *dsts, const void *const *srcs, const size_t *sizes, size_t count,
                                 struct cudaMemcpyAttributes *attrs, size_t *attrsIdxs, size_t numAttrs,
                                 cudaStream_t stream)
#endif
{
    RUNTIME_CALL();
    if (!stream || !are_valid(count, attrs, attrsIdxs, numAttrs))
        return reply(cudaErrorInvalidValue);
    cudaError_t error = cudaSuccess;
    while (error == cudaSuccess && count--)
        error = sizes[count] ? cudaMemcpyAsync(dsts[count], srcs[count], sizes[count], cudaMemcpyDefault, stream)
                             : reply(cudaErrorInvalidValue);
    return error;
}

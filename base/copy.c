#include "base/copy.h"

#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

enum { LINE_BYTES = 64, AHEAD_BYTES = 2048, MIN_STREAMED_BYTES = 4096 };

/* Memory is the limit, so wider vectors gain little. */
void hx_copy_streaming(void *to, const void *from, size_t size)
{
    char *out = to;
    const char *in = from;
    size_t done = size < MIN_STREAMED_BYTES ? size : -(uintptr_t)to % LINE_BYTES;
    memcpy(out, in, done);
    if (done == size)
        return;
    for (; size - done >= LINE_BYTES; done += LINE_BYTES) {
        if (size - done > AHEAD_BYTES) /* the CPU's own prefetch stops at each page */
            _mm_prefetch(in + done + AHEAD_BYTES, _MM_HINT_T0);
#pragma GCC unroll 4
        for (size_t i = 0; i < LINE_BYTES; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(out + done + i), _mm_loadu_si128((const __m128i *)(in + done + i)));
    }
    memcpy(out + done, in + done, size - done);
    _mm_sfence(); /* or a later store, such as a lock's release, could be seen before these */
}
#else
/* Arm cores notice a run of whole lines and stream it by themselves. */
void hx_copy_streaming(void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
}
#endif

/* Lossless compression of KV. A value's high byte holds its sign and exponent, which vary little, and its low bytes are
 * nearly random. So the bytes are split into planes, and zstd takes each plane that it can shorten.
 * docs/reference/formats.md gives the bytes. A codec belongs to one thread at a time. */
#ifndef HX_TIERS_CODEC_CODEC_H
#define HX_TIERS_CODEC_CODEC_H

#include "base/error.h"

#include <stddef.h>

typedef struct hx_codec hx_codec;

hx_status hx_codec_open(hx_codec **codec_out);
/* Takes NULL. */
void hx_codec_close(hx_codec *codec);

/* `value_bytes` is 1, 2 or 4, and `to` has room for `size`. Returns how many bytes it wrote. That is `size` exactly if
 * they are a plain copy. */
size_t hx_codec_encode(hx_codec *codec, const void *from, size_t size, unsigned value_bytes, void *to);
/* HX_CORRUPT unless the encoded bytes give exactly `size`. Whatever they are, it stays within both buffers. */
hx_status hx_codec_decode(hx_codec *codec, const void *from, size_t encoded_size, void *to, size_t size);

#endif

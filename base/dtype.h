/* The floating-point formats of weights and KV, and scalar conversions between them. */
#ifndef HX_BASE_DTYPE_H
#define HX_BASE_DTYPE_H

#include "helixkv/status.h"

#include <stddef.h>
#include <stdint.h>

/* These numbers are stored on disk and hashed into keys. The last two are no dtypes: they stand in a layer group of
 * plain bytes, and in an opaque namespace. */
typedef enum hx_dtype { HX_FP16 = 1, HX_BF16 = 2, HX_FP32 = 3, HX_FP8 = 4, HX_RAW_BYTES = 5, HX_OPAQUE = 255 } hx_dtype;

/* fp8 is E4M3, torch's float8_e4m3fn. It has no infinity, and so little range that its values come with scales. */
#define HX_FP8_MAX 448.0F

/* 0 for a number that is no dtype. */
size_t hx_dtype_bytes(hx_dtype dtype);
const char *hx_dtype_name(hx_dtype dtype);
/* Takes fp16, bf16, fp32 and fp8, and torch's names for them. */
hx_status hx_dtype_parse(const char *name, hx_dtype *dtype_out);

/* `values` need not be aligned. */
float hx_dtype_load(hx_dtype dtype, const void *values, size_t index);
/* Rounds to nearest even. fp16 and fp8 saturate, since one infinite key or value would spoil every later token. */
void hx_dtype_store(hx_dtype dtype, void *values, size_t index, float value);

#endif

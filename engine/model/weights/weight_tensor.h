/* A weight tensor and, if it is in fp8, the scales of its blocks. Any thread. */
#ifndef HX_ENGINE_MODEL_WEIGHTS_WEIGHT_TENSOR_H
#define HX_ENGINE_MODEL_WEIGHTS_WEIGHT_TENSOR_H

#include "base/arith.h"
#include "engine/model/checkpoint/checkpoint.h"
#include "engine/model/config/model_config.h"

/* In fp8, a weight is its value times its block's scale. Blocks start at the first row and column, and the last may
 * be short. */
typedef struct hx_weight_tensor {
    hx_tensor values, scales;
    hx_scale_block block;
} hx_weight_tensor;

/* `block` is the config's. */
hx_status hx_weight_tensor_find(const hx_checkpoint *checkpoint, const char *name, hx_tensor_shape shape,
                                hx_scale_block block, hx_weight_tensor *tensor_out);

/* Whole rows, at least one, which the caller frees. In the tensor's own dtype they are as stored; the only other is
 * fp32, which has the scales applied. */
hx_status hx_weight_tensor_read(const hx_weight_tensor *tensor, hx_range rows, hx_dtype dtype, void **rows_out);
/* For each of those rows, the scales of its blocks. */
hx_status hx_weight_tensor_read_scales(const hx_weight_tensor *tensor, hx_range rows, float **scales_out);

#endif

/* A model's tensors, in one safetensors file or several. Bytes are read on request and never mapped, so that weights
 * are in memory once. Any thread. */
#ifndef HX_ENGINE_MODEL_CHECKPOINT_CHECKPOINT_H
#define HX_ENGINE_MODEL_CHECKPOINT_CHECKPOINT_H

#include "base/dtype.h"

#include <stdbool.h>

typedef struct hx_checkpoint hx_checkpoint;

/* Row-major; a vector has one row. Valid while its checkpoint is open. */
typedef struct hx_tensor {
    hx_dtype dtype;
    uint32_t rows;
    uint32_t columns;
    int fd;
    const char *path;
    uint64_t offset; /* of the first value in the file */
} hx_tensor;

/* Checks every header, and that every tensor lies within its file. */
hx_status hx_checkpoint_open(const char *model_dir, hx_checkpoint **checkpoint_out);
void hx_checkpoint_close(hx_checkpoint *checkpoint);

bool hx_checkpoint_has(const hx_checkpoint *checkpoint, const char *name);
/* Fails if the tensor is missing, has another shape, or is not bf16, fp16, fp32 or fp8. */
hx_status hx_checkpoint_find(const hx_checkpoint *checkpoint, const char *name, uint32_t rows, uint32_t columns,
                             hx_tensor *tensor_out);

/* A matrix that may be one plane of a tensor with three dimensions. */
typedef struct hx_tensor_shape {
    uint32_t rows, columns;
    uint32_t planes, plane; /* zeros for a tensor by itself */
} hx_tensor_shape;

hx_status hx_checkpoint_find_part(const hx_checkpoint *checkpoint, const char *name, hx_tensor_shape shape,
                                  hx_tensor *tensor_out);

#endif

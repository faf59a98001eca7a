/* The one reader of safetensors headers, for a model's weights and for exported contexts. It says where each tensor
 * lies, and callers read the bytes. Once open, any thread. */
#ifndef HX_ENGINE_MODEL_CHECKPOINT_SAFETENSORS_H
#define HX_ENGINE_MODEL_CHECKPOINT_SAFETENSORS_H

#include "base/dtype.h"

enum { HX_SHAPE_DIMENSIONS = 3 };

typedef struct hx_safetensors hx_safetensors;

/* It belongs to its file, as does all that it points to. */
typedef struct hx_raw_tensor {
    const char *name, *path;
    char dtype_name[16]; /* as in the file */
    hx_dtype dtype;      /* 0 for any other, whose `bytes` have not been checked against its shape */
    size_t dimensions;
    uint64_t shape[HX_SHAPE_DIMENSIONS]; /* the first ones */
    uint64_t rows, columns;              /* the last dimension is the columns */
    int fd;
    uint64_t offset, bytes; /* in the file */
} hx_raw_tensor;

/* Checks the header, and that the tensors fill the rest of the file. `remedy` ends an error about damage. */
hx_status hx_safetensors_open(const char *path, const char *remedy, hx_safetensors **file_out);
/* Takes NULL. */
void hx_safetensors_close(hx_safetensors *file);

const char *hx_safetensors_path(const hx_safetensors *file);
size_t hx_safetensors_count(const hx_safetensors *file);
/* In the order of their names. */
const hx_raw_tensor *hx_safetensors_at(const hx_safetensors *file, size_t index);
/* These two give NULL if there is none. */
const hx_raw_tensor *hx_safetensors_find(const hx_safetensors *file, const char *name);
const char *hx_safetensors_metadata(const hx_safetensors *file, const char *key);

/* As the format spells it. */
const char *hx_safetensors_dtype_name(hx_dtype dtype);

#endif

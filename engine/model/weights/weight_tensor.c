#include "engine/model/weights/weight_tensor.h"

#include "base/error.h"
#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FP8_NAN = 0x7f, FP8_SIGN = 0x80 };

hx_status hx_weight_tensor_find(const hx_checkpoint *checkpoint, const char *name, hx_tensor_shape shape,
                                hx_scale_block block, hx_weight_tensor *tensor_out)
{
    hx_weight_tensor tensor = {.block = block};
    HX_TRY(hx_checkpoint_find_part(checkpoint, name, shape, &tensor.values));
    if (tensor.values.dtype == HX_FP8) {
        if (!block.rows)
            return HX_FAIL(HX_INVALID,
                           "%s: tensor %s is F8_E4M3, but there is no quantization_config; check that config.json "
                           "belongs to these weights",
                           tensor.values.path, name);
        char scales_name[192];
        snprintf(scales_name, sizeof scales_name, "%s_scale_inv", name);
        shape.rows = hx_div_up(shape.rows, block.rows);
        shape.columns = hx_div_up(shape.columns, block.columns);
        HX_TRY(hx_checkpoint_find_part(checkpoint, scales_name, shape, &tensor.scales));
    }
    *tensor_out = tensor;
    return HX_OK;
}

static hx_status read_stored(const hx_tensor *tensor, hx_range rows, void **rows_out)
{
    size_t pitch = tensor->columns * hx_dtype_bytes(tensor->dtype);
    void *bytes = malloc(rows.count * pitch);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    hx_status status =
        hx_file_read_at(tensor->fd, tensor->path, bytes, rows.count * pitch, tensor->offset + rows.first * pitch);
    /* The kernels' quick widening would take it for a number. */
    if (status == HX_OK && tensor->dtype == HX_FP8 &&
        (memchr(bytes, FP8_NAN, rows.count * pitch) || memchr(bytes, FP8_NAN | FP8_SIGN, rows.count * pitch)))
        status = HX_FAIL(HX_CORRUPT, "%s has fp8 weights that are not numbers; download it again", tensor->path);
    if (status != HX_OK) {
        free(bytes);
        return status;
    }
    *rows_out = bytes;
    return HX_OK;
}

/* Rows of floats, for which each stored row stands `repeats` times. */
static hx_status read_floats(const hx_tensor *tensor, hx_range rows, uint32_t repeats, float **rows_out)
{
    uint32_t first = rows.first / repeats, last = (rows.first + rows.count - 1) / repeats;
    size_t width = tensor->columns;
    void *stored = NULL;
    HX_TRY(read_stored(tensor, (hx_range){first, last - first + 1}, &stored));
    float *values = calloc(rows.count * width, sizeof *values);
    for (size_t row = 0; values && row < rows.count; row++) {
        size_t from = ((rows.first + row) / repeats - first) * width;
        for (size_t i = 0; i < width; i++)
            values[row * width + i] = hx_dtype_load(tensor->dtype, stored, from + i);
    }
    free(stored);
    if (!values)
        return HX_OUT_OF_MEMORY();
    *rows_out = values;
    return HX_OK;
}

hx_status hx_weight_tensor_read_scales(const hx_weight_tensor *tensor, hx_range rows, float **scales_out)
{
    return read_floats(&tensor->scales, rows, tensor->block.rows, scales_out);
}

static hx_status apply_scales(const hx_weight_tensor *tensor, hx_range rows, float *values)
{
    float *scales = NULL;
    HX_TRY(hx_weight_tensor_read_scales(tensor, rows, &scales));
    for (size_t row = 0; row < rows.count; row++)
        for (size_t i = 0; i < tensor->values.columns; i++)
            *values++ *= scales[row * tensor->scales.columns + i / tensor->block.columns];
    free(scales);
    return HX_OK;
}

hx_status hx_weight_tensor_read(const hx_weight_tensor *tensor, hx_range rows, hx_dtype dtype, void **rows_out)
{
    if (dtype == tensor->values.dtype)
        return read_stored(&tensor->values, rows, rows_out);
    float *values = NULL;
    HX_TRY(read_floats(&tensor->values, rows, 1, &values));
    hx_status status = tensor->values.dtype == HX_FP8 ? apply_scales(tensor, rows, values) : HX_OK;
    if (status != HX_OK) {
        free(values);
        return status;
    }
    *rows_out = values;
    return HX_OK;
}

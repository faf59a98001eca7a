/* Weights in panels, which every kernel set reads. */
#include "gpu/host/kernels/kernels.h"

#include "base/arith.h"

#include <string.h>

/* `size` is a constant where this is inlined, which makes each memcpy one move. */
static inline void scatter(char *to, size_t step_bytes, const char *from, size_t count, size_t size)
{
    for (size_t i = 0; i < count; i++)
        memcpy(to + i * step_bytes, from + i * size, size);
}

void hx_panel_write(const hx_matrix *matrix, uint32_t panel_outputs, uint32_t first_output, uint32_t count,
                    const void *rows, size_t pitch_bytes)
{
    size_t size = hx_dtype_bytes(matrix->dtype);
    for (uint32_t row = 0; row < count; row++) {
        char *to = (char *)matrix->data + hx_panel_index(matrix, panel_outputs, first_output + row, 0) * size;
        const char *from = (const char *)rows + row * pitch_bytes;
        if (size == 1)
            scatter(to, panel_outputs, from, matrix->inputs, 1);
        else if (size == 2)
            scatter(to, panel_outputs * size, from, matrix->inputs, 2);
        else
            scatter(to, panel_outputs * size, from, matrix->inputs, 4);
    }
}

float hx_panel_weight(const hx_matrix *matrix, uint32_t panel_outputs, uint32_t output, uint32_t input)
{
    float value = hx_dtype_load(matrix->dtype, matrix->data, hx_panel_index(matrix, panel_outputs, output, input));
    if (matrix->dtype != HX_FP8)
        return value;
    hx_matrix scales = hx_scales_of(matrix);
    return value * hx_panel_weight(&scales, panel_outputs, output, hx_scale_block_of(&matrix->scales, input));
}

void hx_panel_embed(const hx_kernel *kernel, uint32_t panel_outputs)
{
    const hx_embed *embed = &kernel->embed;
    const hx_matrix *table = &embed->table;
    for (uint32_t row = 0; row < kernel->rows; row++) {
        uint32_t output = embed->tokens[row] - embed->first_token;
        float *out = embed->out + (size_t)row * table->inputs;
        for (size_t i = 0; i < table->inputs; i++)
            out[i] = output < table->outputs ? hx_panel_weight(table, panel_outputs, output, i) : 0;
    }
}

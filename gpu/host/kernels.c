#include "gpu/host/kernels.h"

#include "base/arith.h"
#include "base/error.h"

#include <string.h>

#if defined(__x86_64__)
extern const hx_host_kernels hx_avx512_kernels, hx_avx2_kernels;
#elif defined(__aarch64__)
extern const hx_host_kernels hx_neon_kernels;
#endif

hx_status hx_host_kernels_find(const char *name, const hx_host_kernels **kernels_out)
{
    const hx_host_kernels *usable[3];
    size_t count = 0;
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA has F16C. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f"))
        usable[count++] = &hx_avx512_kernels;
    if (avx2)
        usable[count++] = &hx_avx2_kernels;
#elif defined(__aarch64__)
    usable[count++] = &hx_neon_kernels;
#endif
    usable[count++] = &hx_scalar_kernels;
    for (size_t i = 0; i < count; i++) {
        if (!name || !strcmp(name, usable[i]->name)) {
            *kernels_out = usable[i];
            return HX_OK;
        }
    }
    return HX_FAIL(HX_UNSUPPORTED, "this CPU cannot run %s kernels; the best it has is %s", name, usable[0]->name);
}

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

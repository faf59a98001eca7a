/* What a set of host kernels is, the plain scalar set that the others are tested against, and the layout of weights.
 * A kernel runs on its stream's thread, and owns nothing. */
#ifndef HX_GPU_HOST_KERNELS_KERNELS_H
#define HX_GPU_HOST_KERNELS_KERNELS_H

#include "gpu/device/kernel.h"
#include "gpu/host/threads/team.h"

#include <stdbool.h>

typedef void hx_host_kernel(const hx_kernel *kernel, hx_team *team);

typedef struct hx_host_kernels {
    const char *name;
    uint32_t panel_outputs; /* see hx_panel_index */
    hx_host_kernel *run[HX_KERNEL_KINDS];
} hx_host_kernels;

extern const hx_host_kernels hx_scalar_kernels;
hx_host_kernel hx_scalar_route, hx_scalar_dispatch, hx_scalar_stack_matmul, hx_scalar_combine, hx_scalar_sample;

/* For HX_SAMPLE. The first keeps the `most` largest of the logits that it is offered in token order. The second turns
 * them, and the chosen token's, into log-probabilities. */
void hx_list_if_likely(hx_choice *choice, uint32_t most, hx_candidate offered);
void hx_normalise_logprobs(hx_choice *choice, const float *logits, float largest, hx_tally all);

/* Where a weight lies. A matrix is cut into panels of `panel_outputs` outputs, each stored input by input, so that one
 * vector step advances many sums and each sum still runs over its inputs in order, for one row or for hundreds. In a
 * bf16 panel the two halves interleave: a shift and a mask then widen them. */
static inline size_t hx_panel_index(const hx_matrix *matrix, uint32_t panel_outputs, uint32_t output, uint32_t input)
{
    uint32_t slot = output % panel_outputs, half = panel_outputs / 2;
    if (matrix->dtype == HX_BF16 && half)
        slot = slot % half * 2 + slot / half;
    return ((size_t)(output / panel_outputs) * matrix->inputs + input) * panel_outputs + slot;
}

/* With its scale, if it has one. */
float hx_panel_weight(const hx_matrix *matrix, uint32_t panel_outputs, uint32_t output, uint32_t input);
void hx_panel_write(const hx_matrix *matrix, uint32_t panel_outputs, uint32_t first_output, uint32_t count,
                    const void *rows, size_t pitch_bytes);
/* HX_EMBED, which only gathers. */
void hx_panel_embed(const hx_kernel *kernel, uint32_t panel_outputs);

#endif

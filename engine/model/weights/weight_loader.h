/* Cuts a rank's matrices and vectors out of a checkpoint's tensors. There are two walks over a rank's weights: the
 * first only checks and measures them, and the second, given memory, loads them. A loader borrows all that it points
 * to. One thread. */
#ifndef HX_ENGINE_MODEL_WEIGHTS_WEIGHT_LOADER_H
#define HX_ENGINE_MODEL_WEIGHTS_WEIGHT_LOADER_H

#include "base/error.h"
#include "base/log.h"
#include "engine/model/checkpoint/checkpoint.h"
#include "engine/model/weights/weights.h"

enum { HX_WEIGHT_ALIGNMENT = 256, HX_MAX_PARTS = 3 };

typedef struct hx_loader {
    hx_gpu *gpu;
    uint32_t rank; /* in this process */
    const hx_checkpoint *checkpoint;
    const hx_model_config *config;
    char prefix[48]; /* of the tensors' names */
    char *matrices;
    size_t matrix_bytes;
    float *vectors, *host_vectors; /* gathered on the host, and copied at once */
    size_t vector_floats;
    hx_progress *progress;
    size_t loaded_bytes, total_bytes;
} hx_loader;

/* Whether this is the first rank over all processes. */
static inline bool hx_loader_is_first(const hx_loader *loader)
{
    return loader->rank == 0 && hx_world_index(hx_gpu_world(loader->gpu)) == 0;
}

/* Some rows of a tensor that has `rows` in all. */
typedef struct hx_tensor_rows {
    const char *name; /* without ".weight" or ".bias"; NULL for no part */
    uint32_t rows;
    hx_range wanted;
    bool alternate; /* the wanted rows are two apart */
} hx_tensor_rows;

/* Where the parts of repeat n are. */
typedef enum hx_repetition {
    HX_SINGLE,
    HX_BY_HEAD,   /* n * `head_rows` rows further on */
    HX_BY_EXPERT, /* in the tensors "mlp.experts.n.NAME.weight" */
    HX_BY_PLANE   /* in plane n of the tensors "mlp.experts.NAME", which have one for each expert */
} hx_repetition;

/* A matrix: its parts' wanted rows one under another, keeping `inputs` of their `columns`. */
typedef struct hx_recipe {
    hx_tensor_rows parts[HX_MAX_PARTS];
    uint32_t columns;
    hx_range inputs;
    bool has_bias;
    hx_repetition repetition;
    hx_range repeats;
    uint32_t head_rows;
} hx_recipe;

/* All of one tensor. */
hx_recipe hx_whole_tensor(const char *name, uint32_t rows, uint32_t columns);

hx_status hx_load_vector(hx_loader *loader, const char *name, const char *suffix, uint32_t width,
                         const float **vector_out);
/* A matrix keeps its tensors' dtype. Where they differ it is in fp32. Repeats lie one under another. */
hx_status hx_load_linear(hx_loader *loader, const hx_recipe *recipe, hx_linear *linear_out);
/* A matrix for each repeat. */
hx_status hx_load_stack(hx_loader *loader, const hx_recipe *recipe, hx_stack *stack_out);
/* The same for one part, with its rows as the inputs and all its columns as the outputs. fp8 becomes fp32. */
hx_status hx_load_transposed_stack(hx_loader *loader, const hx_recipe *recipe, hx_stack *stack_out);

/* weights_attention.c. `replica` is the same layer of a rank that has loaded what Helix repeats, in
 * memory that this one can read, or NULL. */
hx_status hx_load_attention(hx_loader *loader, const hx_share *share, const hx_layer_weights *replica,
                            hx_layer_weights *layer);
/* weights_ffn.c */
hx_status hx_load_ffn(hx_loader *loader, const hx_share *share, bool has_experts, hx_layer_weights *layer);

#endif

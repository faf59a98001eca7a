#include "engine/model/weights/weight_loader.h"

#include "engine/model/weights/weight_tensor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define READ_BYTES HX_MIB

/* One part of one repeat. */
typedef struct recipe_piece {
    hx_weight_tensor tensor;
    hx_range rows;
    uint32_t step; /* from one wanted row to the next */
} recipe_piece;

hx_recipe hx_whole_tensor(const char *name, uint32_t rows, uint32_t columns)
{
    return (hx_recipe){
        .parts = {{.name = name, .rows = rows, .wanted = {0, rows}}}, .columns = columns, .inputs = {0, columns}};
}

static size_t part_count(const hx_recipe *recipe)
{
    size_t count = 0;
    while (count < HX_MAX_PARTS && recipe->parts[count].name)
        count++;
    return count;
}

static uint32_t repeat_count(const hx_recipe *recipe)
{
    return recipe->repetition == HX_SINGLE ? 1 : recipe->repeats.count;
}

/* Pieces are numbered through the parts of one repeat, and then those of the next. */
static size_t piece_count(const hx_recipe *recipe)
{
    return repeat_count(recipe) * part_count(recipe);
}

static hx_status find_piece(const hx_loader *loader, const hx_recipe *recipe, size_t index, recipe_piece *piece_out)
{
    size_t parts = HX_MAX(part_count(recipe), 1);
    const hx_tensor_rows *part = &recipe->parts[index % parts];
    uint32_t repeat = recipe->repeats.first + (uint32_t)(index / parts);
    hx_tensor_shape shape = {.rows = part->rows, .columns = recipe->columns};
    char name[160];
    if (recipe->repetition == HX_BY_EXPERT) {
        snprintf(name, sizeof name, "%smlp.experts.%u.%s.weight", loader->prefix, repeat, part->name);
    } else if (recipe->repetition == HX_BY_PLANE) {
        snprintf(name, sizeof name, "%smlp.experts.%s", loader->prefix, part->name);
        shape.planes = loader->config->experts.routing.experts;
        shape.plane = repeat;
    } else {
        snprintf(name, sizeof name, "%s%s.weight", loader->prefix, part->name);
    }
    piece_out->rows = (hx_range){part->wanted.first + repeat * recipe->head_rows, part->wanted.count};
    piece_out->step = part->alternate ? 2 : 1;
    return hx_weight_tensor_find(loader->checkpoint, name, shape, loader->config->fp8_block, &piece_out->tensor);
}

static hx_status load_vector(hx_loader *loader, const hx_recipe *recipe, const char *suffix, const float **vector_out)
{
    loader->vector_floats = hx_round_up(loader->vector_floats, HX_WEIGHT_ALIGNMENT / sizeof(float));
    *vector_out = loader->vectors ? loader->vectors + loader->vector_floats : NULL;
    const hx_tensor_rows *end = recipe->parts + part_count(recipe);
    for (const hx_tensor_rows *part = recipe->parts; part < end; loader->vector_floats += part++->wanted.count) {
        char name[160];
        hx_weight_tensor tensor;
        void *values = NULL;
        snprintf(name, sizeof name, "%s%s.%s", loader->prefix, part->name, suffix);
        HX_TRY(hx_weight_tensor_find(loader->checkpoint, name, (hx_tensor_shape){.rows = 1, .columns = part->rows},
                                     loader->config->fp8_block, &tensor));
        if (!loader->vectors)
            continue;
        HX_TRY(hx_weight_tensor_read(&tensor, (hx_range){0, 1}, HX_FP32, &values));
        for (size_t i = 0; i < part->wanted.count; i++)
            loader->host_vectors[loader->vector_floats + i] =
                ((const float *)values)[part->wanted.first + (part->alternate ? 2 * i : i)];
        free(values);
    }
    return HX_OK;
}

hx_status hx_load_vector(hx_loader *loader, const char *name, const char *suffix, uint32_t width,
                         const float **vector_out)
{
    hx_recipe recipe = hx_whole_tensor(name, width, 1);
    return load_vector(loader, &recipe, suffix, vector_out);
}

/* Finds every piece, which checks it, and gives the shape of one repeat. */
static hx_status measure(const hx_loader *loader, const hx_recipe *recipe, hx_matrix *matrix_out)
{
    hx_matrix matrix = {.dtype = HX_FP32, .inputs = recipe->inputs.count};
    for (size_t i = 0; i < piece_count(recipe); i++) {
        recipe_piece each;
        HX_TRY(find_piece(loader, recipe, i, &each));
        matrix.dtype = i == 0 || each.tensor.values.dtype == matrix.dtype ? each.tensor.values.dtype : HX_FP32;
    }
    for (size_t i = 0; i < part_count(recipe); i++)
        matrix.outputs += recipe->parts[i].wanted.count;
    uint32_t block_inputs = loader->config->fp8_block.columns;
    if (matrix.dtype == HX_FP8)
        matrix.scales = (hx_scales){NULL, block_inputs, recipe->inputs.first % block_inputs};
    *matrix_out = matrix;
    return HX_OK;
}

/* Takes the memory for `count` matrices, each followed by its scales. */
static hx_stack place(hx_loader *loader, hx_matrix matrix, uint32_t count)
{
    hx_matrix scales = hx_scales_of(&matrix);
    size_t value_bytes = hx_round_up(hx_gpu_matrix_bytes(loader->gpu, &matrix), HX_WEIGHT_ALIGNMENT);
    size_t pitch_bytes = value_bytes + hx_round_up(hx_gpu_matrix_bytes(loader->gpu, &scales), HX_WEIGHT_ALIGNMENT);
    if (loader->matrices) {
        matrix.data = loader->matrices + loader->matrix_bytes;
        matrix.scales.data = matrix.dtype == HX_FP8 ? (char *)matrix.data + value_bytes : NULL;
    }
    loader->matrix_bytes += count * pitch_bytes;
    return (hx_stack){matrix, count, pitch_bytes};
}

/* Sets some outputs from `rows`, which are `pitch` values apart, and frees those. */
static hx_status write_rows(hx_loader *loader, const hx_matrix *matrix, hx_range outputs, void *rows, size_t pitch,
                            size_t first_column)
{
    size_t size = hx_dtype_bytes(matrix->dtype);
    hx_status status = hx_gpu_matrix_write(loader->gpu, loader->rank, matrix, outputs.first, outputs.count,
                                           (char *)rows + first_column * size, pitch * size);
    free(rows);
    loader->loaded_bytes += outputs.count * size * matrix->inputs;
    hx_progress_update(loader->progress, loader->loaded_bytes / HX_MIB, loader->total_bytes / HX_MIB);
    return status;
}

static hx_status copy_piece(hx_loader *loader, const recipe_piece *from, uint32_t first_column, const hx_matrix *matrix,
                            uint32_t first_output)
{
    const hx_weight_tensor *tensor = &from->tensor;
    size_t pitch = (size_t)tensor->values.columns * from->step;
    for (uint32_t done = 0, count; matrix->inputs && done < from->rows.count; done += count) {
        count = (uint32_t)HX_MIN(from->rows.count - done, hx_div_up(READ_BYTES, pitch * hx_dtype_bytes(matrix->dtype)));
        hx_range rows = {from->rows.first + done * from->step, (count - 1) * from->step + 1};
        hx_range outputs = {first_output + done, count};
        void *values = NULL;
        HX_TRY(hx_weight_tensor_read(tensor, rows, matrix->dtype, &values));
        HX_TRY(write_rows(loader, matrix, outputs, values, pitch, first_column));
        if (matrix->dtype != HX_FP8)
            continue;
        hx_matrix scales = hx_scales_of(matrix);
        float *factors = NULL;
        HX_TRY(hx_weight_tensor_read_scales(tensor, rows, &factors));
        HX_TRY(write_rows(loader, &scales, outputs, factors, (size_t)tensor->scales.columns * from->step,
                          first_column / tensor->block.columns));
    }
    return HX_OK;
}

/* Fills the stack's matrices in turn. */
static hx_status copy_pieces(hx_loader *loader, const hx_recipe *recipe, const hx_stack *stack)
{
    for (uint32_t i = 0, index = 0, output = 0; loader->matrices && stack->first.outputs && i < piece_count(recipe);
         i++) {
        recipe_piece each;
        HX_TRY(find_piece(loader, recipe, i, &each));
        hx_matrix matrix = hx_stack_at(stack, index);
        HX_TRY(copy_piece(loader, &each, recipe->inputs.first, &matrix, output));
        output = (output + each.rows.count) % matrix.outputs;
        index += output == 0 && each.rows.count;
    }
    return HX_OK;
}

hx_status hx_load_linear(hx_loader *loader, const hx_recipe *recipe, hx_linear *linear_out)
{
    hx_matrix matrix;
    HX_TRY(measure(loader, recipe, &matrix));
    matrix.outputs *= repeat_count(recipe);
    hx_stack stack = place(loader, matrix, 1);
    *linear_out = (hx_linear){stack.first, NULL};
    HX_TRY(copy_pieces(loader, recipe, &stack));
    return recipe->has_bias ? load_vector(loader, recipe, "bias", &linear_out->bias) : HX_OK;
}

hx_status hx_load_stack(hx_loader *loader, const hx_recipe *recipe, hx_stack *stack_out)
{
    hx_matrix matrix;
    HX_TRY(measure(loader, recipe, &matrix));
    *stack_out = place(loader, matrix, repeat_count(recipe));
    return copy_pieces(loader, recipe, stack_out);
}

static hx_status copy_transposed(hx_loader *loader, const recipe_piece *from, const hx_matrix *matrix)
{
    size_t size = hx_dtype_bytes(matrix->dtype), outputs = matrix->outputs, inputs = matrix->inputs;
    void *rows = NULL;
    HX_TRY(hx_weight_tensor_read(&from->tensor, from->rows, matrix->dtype, &rows));
    char *columns = malloc(outputs * inputs * size);
    for (size_t output = 0; columns && output < outputs; output++)
        for (size_t input = 0; input < inputs; input++)
            memcpy(columns + (output * inputs + input) * size, (char *)rows + (input * outputs + output) * size, size);
    free(rows);
    return columns ? write_rows(loader, matrix, (hx_range){0, matrix->outputs}, columns, inputs, 0)
                   : HX_OUT_OF_MEMORY();
}

hx_status hx_load_transposed_stack(hx_loader *loader, const hx_recipe *recipe, hx_stack *stack_out)
{
    hx_matrix plain;
    HX_TRY(measure(loader, recipe, &plain));
    hx_matrix matrix = {
        .dtype = plain.dtype == HX_FP8 ? HX_FP32 : plain.dtype, .outputs = recipe->columns, .inputs = plain.outputs};
    *stack_out = place(loader, matrix, repeat_count(recipe));
    for (uint32_t i = 0; loader->matrices && i < stack_out->count; i++) {
        recipe_piece each;
        HX_TRY(find_piece(loader, recipe, i, &each));
        matrix = hx_stack_at(stack_out, i);
        HX_TRY(copy_transposed(loader, &each, &matrix));
    }
    return HX_OK;
}

/* Matrix products against sums in double precision, at shapes that reach each of a GPU's ways to multiply.
 *
 * Most cases use small whole numbers and powers of two, which every way holds exactly, so that one missing term shows.
 * The others use random values, and hold rounding to the bounds of docs/internals/engine.md. */
#include "tests/gpu/rig.h"

#include <math.h>
#include <string.h>

enum { GROUP = 128, LARGEST_INPUT = 7, LARGEST_WEIGHT = 3 };

typedef enum input_kind { EXACT, OUTLIERS, FROM_NORM, FROM_SWIGLU } input_kind;

typedef struct product_shape {
    uint32_t rows, outputs, inputs;
    uint32_t block, skipped; /* of fp8's scales */
    uint32_t matrices;       /* heads or experts; 0 for a plain product */
    uint32_t chosen;         /* experts for each row, out of twice as many as this rank has */
} product_shape;

typedef struct product_case {
    rig *on;
    product_shape size;
    hx_dtype dtype;
    input_kind kind;
    hx_stack stack;
    float *weights, *bias; /* on the host, with their scales applied */
    double error;
} product_case;

static float whole_number(rig *on, int largest)
{
    return (float)((int)(test_random(&on->seed) % (2 * largest + 1)) - largest);
}

/* Rounds the values in place. */
static void *put_matrix(rig *on, hx_matrix matrix, float *values)
{
    size_t count = (size_t)matrix.outputs * matrix.inputs;
    void *rows = rig_pinned(on, count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        hx_dtype_store(matrix.dtype, rows, i, values[i]);
        values[i] = hx_dtype_load(matrix.dtype, rows, i);
    }
    matrix.data = rig_put(on, 0, NULL, hx_gpu_matrix_bytes(on->gpu, &matrix));
    MUST(hx_gpu_matrix_write(on->gpu, 0, &matrix, 0, matrix.outputs, rows,
                             matrix.inputs * hx_dtype_bytes(matrix.dtype)));
    return matrix.data;
}

static hx_matrix make_matrix(const product_case *test, float *values)
{
    rig *on = test->on;
    const product_shape *size = &test->size;
    hx_matrix matrix = {NULL, test->dtype, size->outputs, size->inputs, {NULL, size->block, size->skipped}};
    size_t count = (size_t)size->outputs * size->inputs, blocks = hx_scales_of(&matrix).inputs;
    for (size_t i = 0; i < count; i++)
        values[i] = test->kind == EXACT ? whole_number(on, LARGEST_WEIGHT) : test_uniform(&on->seed);
    matrix.data = put_matrix(on, matrix, values);
    if (test->dtype != HX_FP8)
        return matrix;
    float *scales = rig_pinned(on, size->outputs * blocks * sizeof(float));
    for (size_t i = 0; i < size->outputs * blocks; i++)
        scales[i] = test->kind == EXACT ? exp2f(whole_number(on, 1)) : 1.5F + test_uniform(&on->seed);
    matrix.scales.data = put_matrix(on, hx_scales_of(&matrix), scales);
    for (size_t i = 0; i < count; i++)
        values[i] *= scales[i / size->inputs * blocks + (size->skipped + i % size->inputs) / size->block];
    return matrix;
}

/* The rig hands out memory in order, so the matrices are evenly spaced. */
static void make_weights(product_case *test)
{
    size_t each = (size_t)test->size.outputs * test->size.inputs;
    uint32_t count = HX_MAX(test->size.matrices, 1);
    test->weights = rig_pinned(test->on, count * each * sizeof(float));
    test->stack = (hx_stack){make_matrix(test, test->weights), count, 0};
    for (uint32_t i = 1; i < count; i++)
        test->stack.pitch_bytes =
            (size_t)((char *)make_matrix(test, test->weights + i * each).data - (char *)test->stack.first.data) / i;
}

/* Some rows are far outside fp16's range. Each group of exact ones has a 7, which makes all its values exact in fp8. */
static float *make_rows(const product_case *test, size_t rows, size_t width)
{
    static const float sizes[] = {1, 0x1p40F, 1, 0x1p-40F, 4};
    float *values = rig_pinned(test->on, rows * width * sizeof(float));
    for (size_t row = 0; row < rows; row++) {
        float size = test->kind == FROM_SWIGLU ? sqrtf(sizes[row % 5]) : sizes[row % 5], *to = values + row * width;
        for (size_t i = 0; i < width; i++) {
            if (test->kind != EXACT)
                to[i] = size * test_uniform(&test->on->seed) * (test->kind == OUTLIERS && i == row ? 3e4F : 1);
            else
                to[i] = size * (float)(1 + (row + i / GROUP) % 2) *
                        (i % GROUP ? whole_number(test->on, LARGEST_INPUT) : LARGEST_INPUT);
        }
    }
    return values;
}

/* Unlike fmax, this keeps a NaN. */
static void note_error(product_case *test, double error)
{
    test->error = isnan(test->error) || test->error > error ? test->error : error;
}

/* For exact inputs, the largest error against an output's terms. Otherwise, the length of a row's errors against its
 * own. */
static void compare_row(product_case *test, size_t matrix, const float *in, const float *out)
{
    double errors = 0, squares = 0;
    for (size_t output = 0; output < test->size.outputs; output++) {
        const float *weights = test->weights + (matrix * test->size.outputs + output) * test->size.inputs;
        double sum = test->bias ? test->bias[output] : 0, magnitude = fabs(sum) + 1e-30;
        for (size_t i = 0; i < test->size.inputs; i++) {
            sum += (double)in[i] * weights[i];
            magnitude += fabs((double)in[i] * weights[i]);
        }
        if (test->kind == EXACT)
            note_error(test, fabs(out[output] - sum) / magnitude);
        errors += (out[output] - sum) * (out[output] - sum);
        squares += sum * sum;
    }
    if (test->kind != EXACT && test->size.outputs)
        note_error(test, sqrt(errors / squares));
}

static float *put_floats(rig *on, const float *values, size_t count)
{
    return rig_put(on, 0, values, count * sizeof(float));
}

/* Leaves in `rows` what the norm should make of them, and in `sums` what its residual should become. */
static hx_kernel norm_of(const product_case *test, float *rows, float *sums)
{
    size_t width = test->size.inputs, count = test->size.rows * width;
    const float *addend = make_rows(test, test->size.rows, width), *weight = make_rows(test, 1, width);
    float *on_device = put_floats(test->on, addend, count);
    hx_norm norm = {put_floats(test->on, rows, count),
                    on_device,
                    put_floats(test->on, weight, width),
                    on_device,
                    test->size.inputs,
                    1e-2F};
    for (size_t first = 0; first < count; first += width) {
        double squares = 0;
        for (size_t i = first; i < first + width; i++) {
            sums[i] = rows[i] + addend[i];
            squares += (double)sums[i] * sums[i];
        }
        for (size_t i = 0; i < width; i++)
            rows[first + i] = (float)(sums[first + i] / sqrt(squares / (double)width + norm.epsilon) * weight[i]);
    }
    return (hx_kernel){HX_NORM, test->size.rows, .norm = norm};
}

static hx_kernel swiglu_of(const product_case *test, float *rows)
{
    size_t width = test->size.inputs, count = test->size.rows * width;
    const float *both = make_rows(test, test->size.rows, 2 * width);
    for (size_t i = 0; i < count; i++) {
        const float *gate = both + i / width * 2 * width + i % width;
        rows[i] = (float)(*gate / (1 + exp(-(double)*gate)) * gate[width]);
    }
    hx_swiglu swiglu = {put_floats(test->on, both, 2 * count), put_floats(test->on, NULL, count), test->size.inputs};
    return (hx_kernel){HX_SWIGLU, test->size.rows, .swiglu = swiglu};
}

/* From a recorded graph, as a decode step runs. `producer` may be NULL. */
static void replay(rig *on, const hx_kernel *producer, const hx_kernel *product)
{
    hx_graph *graph;
    MUST(hx_graph_begin(on->compute, 1, &graph));
    MUST(producer ? hx_stream_launch_fused(on->compute[0], producer, product)
                  : hx_stream_launch(on->compute[0], product));
    MUST(hx_graph_end(graph));
    MUST(hx_graph_launch(graph));
    rig_finish(on, 0);
    hx_graph_close(graph);
}

/* The row after the last must stay as it was. */
static const float *read_outputs(product_case *test, const float *out, size_t rows)
{
    const float *values = rig_get(test->on, 0, out, (rows + 1) * test->size.outputs * sizeof(float));
    for (size_t i = 0; i < test->size.outputs; i++)
        note_error(test, isnan(values[rows * test->size.outputs + i]) ? 0 : INFINITY);
    return values;
}

static void multiply_plainly(product_case *test)
{
    rig *on = test->on;
    size_t rows = test->size.rows, width = test->size.inputs, outputs = test->size.outputs;
    float *in = make_rows(test, rows, width), *sums = rig_pinned(on, rows * width * sizeof(float));
    hx_matmul args = {.weights = test->stack.first, .out = put_floats(on, NULL, (rows + 1) * outputs)};
    if (test->kind == EXACT && (rows + test->dtype) % 2) {
        test->bias = make_rows(test, 1, outputs);
        args.bias = put_floats(on, test->bias, outputs);
    }
    bool normalises = test->kind == FROM_NORM, fused = normalises || test->kind == FROM_SWIGLU;
    hx_kernel producer = normalises ? norm_of(test, in, sums) : fused ? swiglu_of(test, in) : (hx_kernel){0};
    args.in = normalises ? producer.norm.out : fused ? producer.swiglu.out : put_floats(on, in, rows * width);
    replay(on, fused ? &producer : NULL, &(hx_kernel){HX_MATMUL, test->size.rows, .matmul = args});
    const float *out = read_outputs(test, args.out, rows);
    for (size_t row = 0; row < rows; row++)
        compare_row(test, 0, in + row * width, out + row * outputs);
    size_t bytes = rows * width * sizeof(float);
    if (normalises && memcmp(rig_get(on, 0, producer.norm.residual, bytes), sums, bytes) != 0)
        note_error(test, INFINITY);
}

/* From [row][head] to [head][row]. */
static void multiply_by_heads(product_case *test)
{
    size_t rows = test->size.rows, heads = test->size.matrices, width = test->size.inputs, outputs = test->size.outputs;
    const float *in = make_rows(test, rows * heads, width);
    hx_stack_matmul args = {.weights = test->stack,
                            .in = put_floats(test->on, in, rows * heads * width),
                            .out = put_floats(test->on, NULL, (rows * heads + 1) * outputs),
                            .in_strides = {width, heads * width},
                            .out_strides = {rows * outputs, outputs}};
    replay(test->on, NULL, &(hx_kernel){HX_STACK_MATMUL, test->size.rows, .stack_matmul = args});
    const float *out = read_outputs(test, args.out, rows * heads);
    for (size_t i = 0; i < rows * heads; i++)
        compare_row(test, i % heads, in + i * width, out + (i % heads * rows + i / heads) * outputs);
}

/* Every row chooses expert 2, and no row expert 3. This rank's begin at 1. */
static hx_expert_choice *make_choices(const product_case *test)
{
    const product_shape *size = &test->size;
    hx_expert_choice *choices = rig_pinned(test->on, sizeof *choices * size->rows * size->chosen), *next = choices;
    for (uint32_t row = 0; row < size->rows; row++) {
        uint32_t all = 2 * size->matrices, wanted = size->chosen - 1, left = all - 2;
        for (uint32_t expert = 0; expert < all; expert++) {
            bool drawn = expert / 2 != 1 && test_random(&test->on->seed) % left-- < wanted;
            wanted -= drawn;
            if (drawn || expert == 2)
                *next++ = (hx_expert_choice){expert, 1, 0};
        }
    }
    return choices;
}

static void multiply_by_experts(product_case *test)
{
    rig *on = test->on;
    const product_shape *size = &test->size;
    size_t count = (size_t)size->rows * size->chosen, bytes = count * sizeof(hx_expert_choice);
    const float *in = make_rows(test, size->rows, size->inputs);
    hx_dispatch dispatch = {rig_put(on, 0, make_choices(test), bytes),
                            size->chosen,
                            1,
                            size->matrices,
                            size->inputs,
                            put_floats(on, in, (size_t)size->rows * size->inputs),
                            put_floats(on, NULL, count * size->inputs),
                            rig_put(on, 0, NULL, size->matrices * sizeof(hx_row_range))};
    hx_stack_matmul args = {test->stack,       dispatch.ranges,
                            dispatch.out,      put_floats(on, NULL, (count + 1) * size->outputs),
                            {0, size->inputs}, {0, size->outputs}};
    replay(on, &(hx_kernel){HX_DISPATCH, size->rows, .dispatch = dispatch},
           &(hx_kernel){HX_STACK_MATMUL, hx_dispatch_slots(&dispatch, size->rows), .stack_matmul = args});
    const hx_expert_choice *choices = rig_get(on, 0, dispatch.choices, bytes);
    size_t used = 0, slot = 0;
    for (size_t i = 0; i < count; i++)
        used += choices[i].slot != HX_NO_SLOT;
    const float *out = read_outputs(test, args.out, used);
    for (uint32_t expert = 0; expert < size->matrices; expert++) {
        for (size_t i = 0; i < count; i++) {
            if (choices[i].expert != expert + 1)
                continue;
            note_error(test, choices[i].slot == slot && slot < used ? 0 : INFINITY);
            compare_row(test, expert, in + i / size->chosen * size->inputs, out + slot++ * size->outputs);
        }
    }
    note_error(test, slot == used ? 0 : INFINITY);
}

/* More than 32 rows of fp8 may themselves be rounded to fp8. */
static double bound_of(const product_case *test)
{
    if (test->kind == EXACT)
        return 0x1p-23;
    if (hx_gpu_uses_host_memory(test->on->gpu))
        return 1e-5;
    if (test->dtype == HX_FP8 && test->size.rows > 32 && test->size.inputs % GROUP == 0)
        return 0x1p-4;
    return test->dtype == HX_FP16 ? 0x1p-11 : test->dtype == HX_BF16 ? 0x1p-8 : 0x1p-7;
}

static void check_product(rig *on, product_shape size, hx_dtype dtype, input_kind kind)
{
    static const char *const kinds[] = {"whole numbers", "outliers", "a norm", "a SwiGLU"};
    rig_reset(on, size.rows + size.inputs);
    size.block = size.block ? size.block : GROUP;
    product_case test = {on, size, dtype, kind};
    make_weights(&test);
    (size.chosen ? multiply_by_experts : size.matrices ? multiply_by_heads : multiply_plainly)(&test);
    rig_check(test.error <= bound_of(&test), "product of %u rows of %s with %u x %u x %u in %s: error %.2g, bound %.2g",
              size.rows, kinds[kind], test.stack.count, size.outputs, size.inputs, hx_dtype_name(dtype), test.error,
              bound_of(&test));
}

void check_products(rig *on)
{
    static const product_shape every_dtype[] = {
        {5, 20, 1900, 96, 48},        /* more inputs than the pipeline holds */
        {19, 35, 1100, 64, 16},       /* outputs that cuBLASLt does not take */
        {44, 48, 1152},               /* rows that it takes, in fp8 all but four */
        {35, 150, 330, 96, 37},       /* a share that starts inside a piece */
        {3, 17, 40, 16, 0, 3},        /* heads */
        {3, 20, 300, 32, 0, 9, 4},    /* experts, with a few rows each */
        {40, 33, 70, 128, 112, 12, 3} /* and with tens */
    };
    /* Each has enough tiles for the largest kind, on a GPU of up to 160 multiprocessors. */
    static const product_shape heads = {33, 5, 20, 16, 0, 80}, experts = {300, 130, 40, 16, 0, 40, 3};
    /* One scale for each output, one that a rank's share cuts, and blocks of two groups. */
    static const product_shape scalings[] = {
        {40, 16, 256, 1 << 20, 77}, {40, 16, 256, 128, 64}, {41, 144, 384, 256, 128}};
    /* fp8 arithmetic that cuBLASLt does not take: experts, and an odd number of outputs. */
    static const product_shape in_fp8[] = {{135, 20, 256, 256, 128, 4, 3}, {71, 131, 512}};
    static const product_shape rounded[] = {{3, 64, 250}, {40, 64, 256}};
    for (hx_dtype dtype = HX_FP16; dtype <= HX_FP8; dtype++) {
        for (size_t i = 0; i < HX_COUNT(every_dtype); i++)
            check_product(on, every_dtype[i], dtype, EXACT);
        for (input_kind kind = OUTLIERS; kind <= FROM_SWIGLU; kind++)
            for (size_t i = 0; i < HX_COUNT(rounded); i++)
                check_product(on, rounded[i], dtype, kind);
    }
    for (size_t i = 0; i < HX_COUNT(scalings); i++)
        check_product(on, scalings[i], HX_FP8, EXACT);
    for (size_t i = 0; i < HX_COUNT(in_fp8); i++)
        check_product(on, in_fp8[i], HX_FP8, EXACT);
    check_product(on, heads, HX_BF16, EXACT);
    check_product(on, experts, HX_FP8, EXACT);
    check_product(on, (product_shape){140, 130, 330, 64}, HX_FP8, EXACT);
    check_product(on, (product_shape){2, 64, 4200}, HX_FP16, FROM_NORM);
    check_product(on, (product_shape){2, 0, 30}, HX_BF16, FROM_NORM); /* a rank with no share still adds */
}

void check_large_products(rig *on)
{
    /* More inputs than an emulated GPU's scratch memory holds at once. */
    check_product(on, (product_shape){301, 4, 7200}, HX_FP16, EXACT);
    check_product(on, (product_shape){301, 64, 7168}, HX_FP8, FROM_NORM);
    check_product(on, (product_shape){150, 3, 7200, .matrices = 2}, HX_BF16, EXACT);
    check_product(on, (product_shape){150, 3, 4800, .matrices = 3, .chosen = 4}, HX_FP16, EXACT);
    check_product(on, (product_shape){150, 3, 4864, .matrices = 3, .chosen = 4}, HX_FP8, EXACT);
    check_product(on, (product_shape){80, 64, 1024, .matrices = 3, .chosen = 3}, HX_FP8, OUTLIERS);
    check_product(on, (product_shape){2100, 3, 5, .matrices = 6, .chosen = 4}, HX_BF16, EXACT);
    /* Sums as long as a real model's, in each kind of tile. */
    for (hx_dtype dtype = HX_FP16; dtype <= HX_FP8; dtype++) {
        check_product(on, (product_shape){1, 64, 14336}, dtype, FROM_SWIGLU);
        check_product(on, (product_shape){40, 64, 4096}, dtype, FROM_NORM);
        check_product(on, (product_shape){33, 20, 330, .matrices = 80}, dtype, EXACT);
    }
}

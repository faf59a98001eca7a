/* Attention for whole batches and long contexts, against float64 and the error bounds of docs/internals/engine.md:
 * `attention_check cpu|cuda [--long | CASE]`. The status is 77 if the back end is not there.
 *
 * On CUDA every case runs with grids sized for several numbers of multiprocessors, and with both prefill kernels. */
#include "base/error.h"
#include "tests/gpu/attention_batch.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SKIPPED = 77, THREADS = 3 };

/* Sequences are {tokens before the step, rows, copies}. No rows means padding. */
static const batch_shape cases[] = {
    {"decode", HX_BF16, 128, 2, 4, .sequences = {{3000, 1}, {0, 1}, {70, 1, 3}, {1500, 1}, {0, 0, 2}}},
    {"long decode", HX_FP16, 128, 1, 8, .sequences = {{70000, 1}}},
    {"many decodes", HX_FP8, 64, 1, 3, .kvp = 2, .sequences = {{3, 1, 40}, {0, 0, 3}, {4000, 1}, {90, 1, 30}}},
    {"prefill", HX_BF16, 128, 1, 4, .sequences = {{1900, 70}}},
    {"first prefill", HX_FP16, 64, 2, 1, .sequences = {{0, 700}}},
    {"fp8 prefill", HX_FP8, 128, 1, 3, .sequences = {{1300, 45}}},
    {"mixed", HX_FP16, 128, 2, 3, .kvp = 3, .sequences = {{900, 1}, {5000, 3}, {2000, 1}, {0, 50}, {0, 0}, {3300, 2}}},
    {"unrounded", HX_FP16, 96, 1, 5, .unrounded = true, .sequences = {{1100, 30}, {2500, 1}}},
    {"unrounded bf16", HX_BF16, 64, 1, 5, .unrounded = true, .sequences = {{1100, 30}, {2500, 1}}},
    {"windows", HX_BF16, 128, 1, 2, .kvp = 2, .window = 1024, .sequences = {{4090, 40}}},
    {"windows of a batch", HX_FP8, 48, 2, 2, .window = 512, .sequences = {{1300, 1}, {100, 9}, {700, 9}, {20, 1}}},
    {"latent", HX_BF16, 576, 1, 20, 512, .window = 256, .sequences = {{400, 1}, {20, 1}, {270, 2}}},
    {"wide heads", HX_FP8, 256, 1, 4, .sequences = {{900, 1}, {600, 9}, {300, 2}}},
    {"odd heads", HX_FP16, 36, 1, 3, .sequences = {{800, 30}, {500, 1}}},
};

/* Real sizes, for a real GPU. */
static const batch_shape long_cases[] = {
    {"8B decode", HX_BF16, 128, 8, 4, .sequences = {{131071, 1}, {2000, 1, 30}, {17, 1, 20}, {40000, 1}, {0, 0, 4}}},
    {"8B chunk", HX_BF16, 128, 8, 4, .sequences = {{32768, 256}}},
    {"8B first chunk", HX_BF16, 128, 8, 4, .sequences = {{0, 320}}},
    {"8B mixed", HX_BF16, 128, 8, 4, .sequences = {{9000, 1, 20}, {100000, 5}, {1000, 200}, {50, 1, 20}}},
    {"one head", HX_BF16, 128, 1, 8, .kvp = 4, .sequences = {{1000000, 1}, {500000, 20}}},
    {"streamed", HX_BF16, 64, 2, 8, .window = 16384, .sequences = {{70000, 100}}},
    {"R1", HX_BF16, 576, 1, 128, 512, .kvp = 2, .sequences = {{30000, 1}, {500, 1, 6}, {3000, 4}}},
};

/* NULL leaves the choice to the back end. */
static const struct setting {
    const char *multiprocessors, *wgmma;
    bool only_if_long;
} settings[] = {{"1", NULL}, {"132", NULL}, {"3", "0"}, {NULL, NULL, true}, {NULL, "0", true}};

static unsigned passed_count, failed_count;

void rig_check(bool passed, const char *format, ...)
{
    ++*(passed ? &passed_count : &failed_count);
    va_list arguments;
    va_start(arguments, format);
    fputs(passed ? "passed " : "FAILED ", stdout);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

static void set_variable(const char *name, const char *value)
{
    if (value ? setenv(name, value, 1) : unsetenv(name))
        MUST(HX_OUT_OF_MEMORY());
}

static void check_in_every_dtype(rig *on, batch_shape shape)
{
    static const hx_dtype dtypes[] = {HX_FP16, HX_BF16, HX_FP8};
    for (size_t i = 0; i < HX_COUNT(dtypes); i++) {
        shape.dtype = dtypes[i];
        check_attention_batch(on, &shape);
    }
}

static void check_cases(rig *on, bool is_long, const char *only)
{
    for (size_t i = 0; i < HX_COUNT(cases); i++) {
        if (is_long)
            check_in_every_dtype(on, cases[i]);
        else if (!only || !strcmp(only, cases[i].name))
            check_attention_batch(on, &cases[i]);
    }
    for (size_t i = 0; i < HX_COUNT(long_cases); i++) {
        if (is_long)
            check_in_every_dtype(on, long_cases[i]);
        else if (only && !strcmp(only, long_cases[i].name))
            check_attention_batch(on, &long_cases[i]);
    }
    if (!only)
        check_rope_batch(on);
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3) {
        fputs("usage: attention_check cpu|cuda [--long | CASE]\n", stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool is_long = argc == 3 && !strcmp(argv[2], "--long"), is_host = !strcmp(argv[1], "cpu");
    for (const struct setting *each = settings; each < settings + (is_host ? 1 : HX_COUNT(settings)); each++) {
        if (each->only_if_long && !is_long)
            continue;
        set_variable("HX_CUDA_MULTIPROCESSORS", each->multiprocessors);
        set_variable("HX_CUDA_WGMMA", each->wgmma);
        rig on;
        if (rig_open(&(hx_gpu_options){.backend = argv[1], .devices = 1, .threads = THREADS}, &on) != HX_OK) {
            printf("skipped: %s\n", hx_last_error());
            return SKIPPED;
        }
        printf("checking %s", hx_gpu_describe(on.gpu));
        if (!is_host)
            printf(" as %s multiprocessors%s", each->multiprocessors ? each->multiprocessors : "its own",
                   each->wgmma ? ", without wgmma" : "");
        putchar('\n');
        check_cases(&on, is_long, argc == 3 && !is_long ? argv[2] : NULL);
        rig_close(&on);
    }
    printf("%u passed, %u failed\n", passed_count, failed_count);
    return failed_count || !passed_count;
}

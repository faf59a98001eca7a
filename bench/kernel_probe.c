/* kernel_probe DIR TABLE FAMILY: lets bench/fit_kernels.py try constants in the planner's own cost functions.
 * It writes the size of an hx_kernel_fit, how many rows the family has, and their line numbers. Then for each
 * hx_kernel_fit that it reads, it writes their predicted over their measured times. All numbers are doubles. */
#include "base/error.h"
#include "plan/cost/timings.h"
#include "plan/hardware/family.h"

#include <stdio.h>
#include <string.h>

static void put(double number)
{
    fwrite(&number, sizeof number, 1, stdout);
}

static void serve(hx_timings *timings, const hx_kernel_family *chosen)
{
    size_t count = 0;
    for (size_t i = 0; i < timings->count; i++)
        if (timings->gpus[timings->rows[i].gpu].kernels == chosen)
            timings->rows[count++] = timings->rows[i];
    hx_kernel_fit fit;
    hx_kernel_family family = *chosen;
    family.fit = &fit;
    for (size_t i = 0; i < timings->gpu_count; i++)
        timings->gpus[i].kernels = &family;
    put(sizeof fit);
    put((double)count);
    for (size_t i = 0; i < count; i++)
        put((double)timings->rows[i].line);
    while (fflush(stdout) == 0 && fread(&fit, sizeof fit, 1, stdin) == 1)
        for (size_t i = 0; i < count; i++)
            put(hx_timing_predict_s(timings, &timings->rows[i]) / timings->rows[i].seconds);
    for (size_t i = 0; i < timings->gpu_count; i++)
        timings->gpus[i].kernels = chosen;
}

static hx_status run(const char *dir, const char *table, const char *family_name)
{
    const hx_kernel_family *family;
    hx_timing_kind kind = 0;
    hx_timings timings;
    while (strcmp(table, hx_timing_kind_name(kind)) != 0)
        if (++kind == HX_TIMING_KINDS)
            return HX_FAIL(HX_INVALID, "no table is named '%s'", table);
    HX_TRY(hx_kernel_family_find(family_name, &family));
    HX_TRY(hx_timings_read(dir, kind, NULL, &timings));
    serve(&timings, family);
    hx_timings_free(&timings);
    return HX_OK;
}

int main(int argc, char **argv)
{
    if (argc == 4 && run(argv[1], argv[2], argv[3]) == HX_OK)
        return 0;
    fprintf(stderr, "%s\n", argc == 4 ? hx_last_error() : "usage: kernel_probe DIR TABLE FAMILY");
    return 1;
}

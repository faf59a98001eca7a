/* The one suite that every back end passes: `conformance cpu|cuda [DEVICES]`. For cpu it checks each kernel set that
 * this machine runs. The status is 77 if the back end is not there. */
#include "tests/gpu/rig.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SKIPPED = 77, THREADS_A_DEVICE = 3 };

static unsigned passed_count, failed_count;

void rig_check(bool passed, const char *format, ...)
{
    ++*(passed ? &passed_count : &failed_count);
    if (passed)
        return;
    va_list arguments;
    va_start(arguments, format);
    fputs("FAILED ", stdout);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

static bool check_back_end(const hx_gpu_options *options, rig *reference)
{
    rig subject;
    if (rig_open(options, &subject) != HX_OK) {
        printf("skipped: %s\n", hx_last_error());
        return false;
    }
    printf("checking %s\n", hx_gpu_describe(subject.gpu));
    check_kernels(&subject, reference);
    check_experts(&subject, reference);
    check_sampling(&subject, reference);
    check_products(&subject);
    check_streams(&subject);
    rig_close(&subject);
    return true;
}

int main(int argc, char **argv)
{
    static const char *const kernel_sets[] = {"avx512", "avx2", "neon"};
    uint32_t devices = argc > 2 ? (uint32_t)strtoul(argv[2], NULL, 10) : RIG_DEVICES;
    if (argc < 2 || devices < 1 || devices > RIG_DEVICES) {
        fprintf(stderr, "usage: conformance cpu|cuda [1..%d devices]\n", RIG_DEVICES);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    rig reference;
    MUST(rig_open(&(hx_gpu_options){.backend = "cpu", .devices = 1, .threads = 1, .kernels = "scalar"}, &reference));
    bool is_host = !strcmp(argv[1], "cpu"), ran = false;
    for (size_t i = 0; i < (is_host ? HX_COUNT(kernel_sets) : 1); i++)
        ran |= check_back_end(&(hx_gpu_options){.backend = argv[1],
                                                .devices = devices,
                                                .threads = THREADS_A_DEVICE * devices,
                                                .kernels = is_host ? kernel_sets[i] : NULL},
                              &reference);
    rig_close(&reference);
    printf("%u passed, %u failed\n", passed_count, failed_count);
    return failed_count ? 1 : ran ? 0 : SKIPPED;
}

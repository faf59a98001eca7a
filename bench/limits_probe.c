/* `limits_probe THREADS` prints what that many threads of this machine can do at best, as JSON: reading memory, and
 * float32 multiply-adds. It is built for this CPU, and shares no code with the engine's kernels. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/size.h"
#include "gpu/device/pages.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, SUMS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, SUMS = 12 };
#else
enum { VECTOR_BYTES = 16, SUMS = 24 };
#endif
enum { MAX_THREADS = 1024, TRIALS = 5, MAX_STREAMS = 8, STEPS = 20000000, LANES = VECTOR_BYTES / sizeof(float) };
static const size_t TOTAL_BYTES = 1024 * HX_MIB;

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

typedef struct job {
    pthread_t thread;
    const vector *memory;
    size_t vectors, streams;
    float result;
} job;

/* Several streams at once keep more reads in flight than one does. */
static void *read_memory(void *argument)
{
    job *own = argument;
    size_t length = own->vectors / own->streams;
    vector sums[4] = {0};
    for (size_t i = 0; i + 4 <= length; i += 4)
        for (const vector *next = own->memory + i; next < own->memory + own->streams * length; next += length)
            sums[0] += next[0], sums[1] += next[1], sums[2] += next[2], sums[3] += next[3];
    own->result = (sums[0] + sums[1] + sums[2] + sums[3])[0];
    return NULL;
}

static void *multiply_and_add(void *argument)
{
    job *own = argument;
    vector factor = own->memory[0] + 0.5F, term = own->memory[1] + 1, sums[SUMS];
    for (size_t i = 0; i < SUMS; i++)
        sums[i] = own->memory[i];
    for (size_t step = 0; step < STEPS; step++)
#pragma GCC unroll 24
        for (size_t i = 0; i < SUMS; i++)
            sums[i] = sums[i] * factor + term;
    for (size_t i = 0; i < (size_t)SUMS * LANES; i++)
        own->result += sums[i / LANES][i % LANES];
    return NULL;
}

static double best_ns(void *(*work)(void *), const vector *memory, size_t threads, size_t streams)
{
    static job jobs[MAX_THREADS];
    size_t each = TOTAL_BYTES / sizeof(vector) / threads;
    int64_t best = INT64_MAX;
    for (int trial = 0; trial < TRIALS; trial++) {
        int64_t start_ns = hx_now_ns();
        for (size_t i = 0; i < threads; i++) {
            jobs[i] = (job){.memory = memory + i * each, .vectors = each, .streams = streams};
            if (pthread_create(&jobs[i].thread, NULL, work, &jobs[i]) != 0)
                abort();
        }
        for (size_t i = 0; i < threads; i++)
            pthread_join(jobs[i].thread, NULL);
        int64_t took_ns = hx_now_ns() - start_ns;
        best = HX_MIN(best, took_ns);
    }
    return (double)best;
}

int main(int argc, char **argv)
{
    size_t threads = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    void *memory;
    if (threads < 1 || threads > MAX_THREADS || hx_pages_map(TOTAL_BYTES, &memory) != HX_OK) {
        fputs("usage: limits_probe THREADS, with 1 GiB of memory to spare\n", stderr);
        return 2;
    }
    for (size_t i = 0; i < TOTAL_BYTES / sizeof(float); i++) /* no two pages alike, as a hypervisor may share those */
        ((float *)memory)[i] = 1 / (float)(i + 4);
    double gb_per_s = 0;
    for (size_t streams = 1; streams <= MAX_STREAMS; streams *= 2) {
        double rate = (double)TOTAL_BYTES / best_ns(read_memory, memory, threads, streams);
        gb_per_s = HX_MAX(gb_per_s, rate);
    }
    double gflops = 2.0 * LANES * SUMS * STEPS * (double)threads / best_ns(multiply_and_add, memory, threads, 1);
    printf("{\"gb_per_s\": %.2f, \"gflops\": %.1f}\n", gb_per_s, gflops);
    hx_pages_unmap(memory, TOTAL_BYTES);
    return 0;
}

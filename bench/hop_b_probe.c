/* `hop_b_probe MODEL_DIR THREADS` times decode steps of a batch on two KVP ranks, with HOP-B on and off, over links of
 * several speeds, and prints JSON. A link is slowed by sleeping for as long as a message's bytes would take, so like a
 * real one it needs no CPU. The contexts' K and V are zeros, which take as long as any others. */
#include "base/clock.h"
#include "base/error.h"
#include "engine/exec/forward.h"
#include "engine/model/fingerprint.h"
#include "gpu/gpu.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>

enum { BATCH = 8, DEPTH = 8000, STEPS = 5, PATIENCE_MS = 60000, NS_PER_MS = 1000000, NS_PER_S = 1000000000 };
static const hx_layout LAYOUT = {2, 1};
/* A request's exchange as a multiple of its attention. 0.6 is the Helix paper's example. */
static const double SLOWNESS[] = {0, 0.6, 1, 2};

static hx_model_config config;
static hx_step_item items[BATCH];
static hx_forward *passes[2]; /* HOP-B on, and off */
static _Atomic double ns_per_byte;
static atomic_size_t largest_bytes;

static void must(hx_status status)
{
    if (status != HX_OK) {
        fprintf(stderr, "hop_b_probe: %s\n", hx_last_error());
        exit(1);
    }
}

static void cross_link(size_t bytes)
{
    if (bytes > largest_bytes)
        largest_bytes = bytes;
    int64_t ns = (int64_t)(ns_per_byte * (double)bytes);
    if (ns)
        nanosleep(&(struct timespec){ns / NS_PER_S, ns % NS_PER_S}, NULL);
}

static double step_ms(hx_forward *forward, uint32_t depth)
{
    for (size_t i = 0; i < BATCH; i++)
        items[i].tokens = (hx_range){depth, 1};
    int64_t start_ns = hx_now_ns();
    must(hx_forward_step(forward, items, BATCH, PATIENCE_MS));
    return hx_ms_since(start_ns);
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values)
{
    qsort(values, STEPS, sizeof *values, compare);
    return values[STEPS / 2];
}

/* A step's time with HOP-B on and off; then off over a fast link, and with no context, which leaves all but attention.
 */
typedef struct timings {
    double on_ms, off_ms, fast_ms, rest_ms;
} timings;

static timings take_turns(double link_ns_per_byte)
{
    double on[STEPS], off[STEPS], fast[STEPS], rest[STEPS];
    for (size_t i = 0; i < STEPS; i++) {
        ns_per_byte = link_ns_per_byte;
        on[i] = step_ms(passes[0], DEPTH);
        off[i] = step_ms(passes[1], DEPTH);
        ns_per_byte = 0;
        fast[i] = step_ms(passes[1], DEPTH);
        rest[i] = step_ms(passes[1], 0);
    }
    return (timings){median(on), median(off), median(fast), median(rest)};
}

/* The machine's speed drifts, so attention is timed anew for each link, and sets the speed of the next. */
static void measure(void)
{
    double compute_ms = 0;
    printf("{\"batch\": %d, \"layers\": %u, \"links\": [", BATCH, config.layers);
    for (size_t i = 0; i < HX_COUNT(SLOWNESS); i++) {
        double exchange_ms = SLOWNESS[i] * compute_ms;
        timings step = take_turns(i ? exchange_ms * NS_PER_MS * BATCH / (double)largest_bytes : 0);
        compute_ms = (step.fast_ms - step.rest_ms) / BATCH / config.layers;
        printf("%s{\"compute_ms\": %f, \"exchange_ms\": %f, \"on_ms\": %f, \"off_ms\": %f, \"rest_ms\": %f}",
               i ? ", " : "", compute_ms, exchange_ms, step.on_ms, step.off_ms, step.rest_ms);
    }
    puts("]}");
}

static hx_store *open_contexts(hx_gpu *gpu, const hx_namespace_spec *spec)
{
    static const uint32_t tokens[DEPTH + 1];
    hx_store *store;
    uint64_t device_bytes = BATCH * hx_sequence_device_bytes(spec, LAYOUT, DEPTH + 1);
    must(hx_store_open(&(hx_store_options){.gpu = gpu, .layout = LAYOUT, .device_bytes = device_bytes}, &store));
    must(hx_store_create_namespace(store, "model", spec, hx_deadline_in_ms(PATIENCE_MS)));
    for (size_t i = 0; i < BATCH; i++) {
        hx_chain *chain;
        items[i].output = HX_BEST_TOKEN;
        must(hx_chain_create(store, HX_DEFAULT_TENANT, "model", tokens, DEPTH + 1, &i, sizeof i, &chain));
        must(hx_sequence_open(chain, &items[i].sequence));
        must(hx_sequence_reserve(items[i].sequence, DEPTH + 1, hx_deadline_in_ms(PATIENCE_MS)));
    }
    return store;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: hop_b_probe MODEL_DIR THREADS\n", stderr);
        return 2;
    }
    prctl(PR_SET_TIMERSLACK, 1); /* threads inherit it */
    hx_namespace_spec spec;
    hx_gpu *gpu;
    hx_weights *weights;
    must(hx_model_config_read(argv[1], &config));
    must(hx_model_namespace(argv[1], HX_FP16, &spec));
    uint32_t threads = (uint32_t)strtoul(argv[2], NULL, 10);
    must(hx_gpu_open(
        &(hx_gpu_options){.backend = "cpu", .devices = LAYOUT.kvp, .threads = threads, .on_link = cross_link}, &gpu));
    must(hx_weights_load(gpu, argv[1], &config, LAYOUT, 1, &weights));
    hx_store *store = open_contexts(gpu, &spec);
    hx_forward_options options = {.config = &config,
                                  .weights = weights,
                                  .layout = LAYOUT,
                                  .kv_dtype = spec.dtype,
                                  .max_rows = BATCH,
                                  .max_sequences = BATCH};
    must(hx_forward_open(&options, &passes[0]));
    options.no_hop_b = true;
    must(hx_forward_open(&options, &passes[1]));
    measure();
    for (size_t i = 0; i < BATCH; i++)
        hx_sequence_close(items[i].sequence);
    hx_forward_close(passes[0]);
    hx_forward_close(passes[1]);
    hx_store_close(store);
    hx_weights_free(weights);
    hx_gpu_close(gpu);
    return 0;
}

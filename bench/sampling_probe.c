/* What the CPU back end takes to sample for 32 requests on one thread: `sampling_probe [VOCAB]`. The logits are normal,
 * with a deviation of 3 as a trained model's roughly are, and of 1 as a random model's. */
#include "bench/probe.h"
#include "engine/sample/sampler.h"
#include "gpu/gpu.h"

#include <math.h>

enum { BATCH = 32, STEPS = 20 };

static const struct {
    const char *name;
    hx_sampling sampling;
} kinds[] = {{"temperature", {.temperature = 1}},
             {"top-p", {.temperature = 0.8F, .top_p = 0.9F}},
             {"top-k, top-p, penalty", {.repetition_penalty = 1.05F, .temperature = 0.7F, .top_k = 20, .top_p = 0.8F}},
             {"20 logprobs", {.temperature = 1, .logprobs = true, .top_logprobs = 20}}};

static float normal(uint64_t index)
{
    double radius = sqrt(-2 * log((double)((hx_mix(2 * index + 1) >> 11) + 1) * 0x1p-53));
    return (float)(radius * cos(2 * M_PI * (double)(hx_mix(2 * index + 2) >> 11) * 0x1p-53));
}

int main(int argc, char **argv)
{
    static const uint32_t tokens[STEPS + 1];
    uint32_t vocab = argc > 1 ? (uint32_t)strtoul(argv[1], NULL, 10) : 128256;
    hx_gpu *gpu;
    hx_stream *stream;
    hx_event *done;
    hx_sampler *sampler;
    float *logits; /* the CPU's device memory is the host's */
    size_t count = (size_t)BATCH * vocab;
    must(hx_gpu_open(&(hx_gpu_options){.backend = "cpu", .devices = 1, .threads = 1}, &gpu));
    must(hx_stream_open(gpu, 0, HX_COMPUTE_STREAM, &stream));
    must(hx_event_open(gpu, 0, &done));
    must(hx_gpu_alloc(gpu, 0, count * sizeof(float), (void **)&logits));
    must(hx_sampler_open(gpu, vocab, BATCH, &sampler));
    hx_sampler_request requests[BATCH];
    for (uint64_t deviation = 3, id = 1; deviation; deviation /= 3) {
        for (size_t i = 0; i < count; i++)
            logits[i] = (float)deviation * normal(i);
        for (size_t kind = 0; kind < HX_COUNT(kinds); kind++, id += BATCH) {
            double total_ms = 0;
            for (size_t step = 0; step < STEPS; step++) {
                for (size_t i = 0; i < BATCH; i++)
                    requests[i] = (hx_sampler_request){id + i, &kinds[kind].sampling,       tokens, 1 + step,
                                                       1,      .logits = logits + i * vocab};
                int64_t start_ns = hx_now_ns();
                must(hx_sampler_queue(sampler, stream, requests, BATCH));
                must(hx_stream_record(stream, done));
                must(hx_event_wait(done, INT64_MAX));
                total_ms += step ? hx_ms_since(start_ns) : 0;
            }
            printf("deviation %u, %-22s %6.2f ms\n", (unsigned)deviation, kinds[kind].name, total_ms / (STEPS - 1));
        }
    }
    hx_sampler_close(sampler);
    hx_gpu_free(gpu, 0, logits, count * sizeof(float));
    hx_event_close(done);
    hx_stream_close(stream);
    hx_gpu_close(gpu);
    return 0;
}

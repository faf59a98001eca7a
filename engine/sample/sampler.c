#include "engine/sample/sampler.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* Whose usage a row of the tables holds. */
typedef struct usage_slot {
    uint64_t id; /* 0 for nobody's */
    size_t counted_tokens;
    uint64_t last_use; /* in calls */
} usage_slot;

/* One allocation, which begins with the rows. */
typedef struct sampler_memory {
    hx_sample_row *rows;
    hx_choice *choices;
    uint32_t *masks; /* [request][word] */
    uint32_t *usage; /* [slot][token] */
    float *scratch;  /* only on the device */
    size_t bytes;
} sampler_memory;

struct hx_sampler {
    hx_gpu *gpu;
    uint32_t vocab, mask_words, max_requests;
    sampler_memory host, device;
    hx_copy *copies; /* one for each request, one for the rows and one for the masks */
    uint64_t calls;
    usage_slot slots[];
};

static void lay_out(const hx_sampler *sampler, sampler_memory *memory)
{
    memory->choices = (hx_choice *)(memory->rows + sampler->max_requests);
    memory->masks = (uint32_t *)(memory->choices + sampler->max_requests);
    memory->usage = memory->masks + (size_t)sampler->max_requests * sampler->mask_words;
    memory->scratch = (float *)(memory->usage + (size_t)sampler->max_requests * sampler->vocab);
}

static hx_status acquire(hx_sampler *sampler)
{
    size_t table_bytes = (size_t)sampler->max_requests * sampler->vocab * sizeof(uint32_t);
    sampler->host.bytes =
        sampler->max_requests * (sizeof(hx_sample_row) + sizeof(hx_choice) + sampler->mask_words * sizeof(uint32_t)) +
        table_bytes;
    sampler->device.bytes = sampler->host.bytes + table_bytes;
    sampler->copies = calloc(sampler->max_requests + 2, sizeof(hx_copy));
    if (!sampler->copies)
        return HX_OUT_OF_MEMORY();
    HX_TRY(hx_gpu_host_alloc(sampler->gpu, HX_ANY_NODE, sampler->host.bytes, (void **)&sampler->host.rows));
    HX_TRY(hx_gpu_alloc(sampler->gpu, 0, sampler->device.bytes, (void **)&sampler->device.rows));
    lay_out(sampler, &sampler->host);
    lay_out(sampler, &sampler->device);
    return HX_OK;
}

hx_status hx_sampler_open(hx_gpu *gpu, uint32_t vocab, uint32_t max_requests, hx_sampler **sampler_out)
{
    assert(vocab < 1U << HX_SAMPLE_TOKEN_BITS);
    hx_sampler *sampler = calloc(1, sizeof *sampler + max_requests * sizeof(usage_slot));
    if (!sampler)
        return HX_OUT_OF_MEMORY();
    *sampler = (hx_sampler){
        .gpu = gpu, .vocab = vocab, .mask_words = (uint32_t)hx_div_up(vocab, 32), .max_requests = max_requests};
    hx_status status = acquire(sampler);
    if (status == HX_OK)
        *sampler_out = sampler;
    else
        hx_sampler_close(sampler);
    return status;
}

void hx_sampler_close(hx_sampler *sampler)
{
    if (!sampler)
        return;
    hx_gpu_free(sampler->gpu, 0, sampler->device.rows, sampler->device.bytes);
    hx_gpu_host_free(sampler->gpu, sampler->host.rows, sampler->host.bytes);
    free(sampler->copies);
    free(sampler);
}

/* The request's own, or else the one that was used longest ago. */
static usage_slot *find_slot(hx_sampler *sampler, uint64_t id)
{
    usage_slot *oldest = sampler->slots;
    for (usage_slot *each = oldest; each < sampler->slots + sampler->max_requests; each++) {
        if (each->id == id)
            return each;
        oldest = each->last_use < oldest->last_use ? each : oldest;
    }
    return oldest;
}

/* Counts the request's new tokens, and gives the copy that takes what has changed to the device. */
static hx_copy count_usage(hx_sampler *sampler, const hx_sampler_request *request, hx_sample_row *row)
{
    usage_slot *slot = find_slot(sampler, request->id);
    size_t table = (size_t)(slot - sampler->slots) * sampler->vocab, first = sampler->vocab, end = 0;
    uint32_t *usage = sampler->host.usage + table;
    if (slot->id != request->id) {
        *slot = (usage_slot){.id = request->id};
        memset(usage, 0, sampler->vocab * sizeof *usage);
        first = 0, end = sampler->vocab;
    }
    slot->last_use = sampler->calls;
    for (; slot->counted_tokens < request->token_count; slot->counted_tokens++) {
        size_t token = request->tokens[slot->counted_tokens];
        usage[token] =
            slot->counted_tokens < request->prompt_tokens ? HX_USED_IN_PROMPT : usage[token] + HX_USED_IN_REPLY;
        first = HX_MIN(first, token), end = HX_MAX(end, token + 1);
    }
    first = HX_MIN(first, end);
    row->usage = sampler->device.usage + table;
    return (hx_copy){sampler->device.usage + table + first, usage + first, (end - first) * sizeof *usage};
}

/* The draw depends only on the seed and on how many tokens the reply has. */
static hx_sample_row row_for(const hx_sampler_request *request)
{
    const hx_sampling *given = request->sampling;
    uint64_t draw = request->token_count - request->prompt_tokens + 1;
    uint64_t bits = hx_mix(hx_mix(given->seed) + draw * 0x9e3779b97f4a7c15);
    return (hx_sample_row){.logits = request->logits,
                           .repetition_penalty = given->repetition_penalty != 0 ? given->repetition_penalty : 1,
                           .presence_penalty = given->presence_penalty,
                           .frequency_penalty = given->frequency_penalty,
                           .inverse_temperature = hx_sampling_is_greedy(given) ? 0 : 1 / given->temperature,
                           .least_score = fmaxf(logf(given->min_p), HX_NEGLIGIBLE_SCORE),
                           .top_k = given->top_k,
                           .top_p = given->top_p > 0 ? given->top_p : 1,
                           .top_logprobs = given->top_logprobs,
                           .logprobs = given->logprobs,
                           .random = (double)(bits >> 11) * 0x1p-53};
}

static hx_status send_inputs(hx_sampler *sampler, hx_stream *stream, const hx_sampler_request *requests, uint32_t count)
{
    hx_copy *next = sampler->copies;
    *next++ = (hx_copy){sampler->device.rows, sampler->host.rows, count * sizeof(hx_sample_row)};
    sampler->calls++;
    /* A newcomer must not take the slot of a request that comes later in the list. */
    for (const hx_sampler_request *each = requests; each < requests + count; each++) {
        usage_slot *slot = hx_sampling_has_penalties(each->sampling) ? find_slot(sampler, each->id) : NULL;
        if (slot && slot->id == each->id)
            slot->last_use = sampler->calls;
    }
    size_t words = 0; /* of masks */
    for (uint32_t i = 0; i < count; i++) {
        sampler->host.rows[i] = row_for(&requests[i]);
        if (requests[i].mask) {
            memcpy(sampler->host.masks + words, requests[i].mask, sampler->mask_words * sizeof(uint32_t));
            sampler->host.rows[i].mask = sampler->device.masks + words;
            words += sampler->mask_words;
        }
        if (hx_sampling_has_penalties(requests[i].sampling))
            *next++ = count_usage(sampler, &requests[i], &sampler->host.rows[i]);
    }
    if (words)
        *next++ = (hx_copy){sampler->device.masks, sampler->host.masks, words * sizeof(uint32_t)};
    hx_status status = hx_stream_copy(stream, sampler->copies, next - sampler->copies);
    if (status != HX_OK) /* the device may have missed what was counted */
        memset(sampler->slots, 0, sampler->max_requests * sizeof(usage_slot));
    return status;
}

hx_status hx_sampler_queue(hx_sampler *sampler, hx_stream *stream, const hx_sampler_request *requests, uint32_t count)
{
    assert(count <= sampler->max_requests);
    if (!count)
        return HX_OK;
    HX_TRY(send_inputs(sampler, stream, requests, count));
    hx_sample args = {sampler->device.rows, sampler->device.scratch, sampler->device.choices, sampler->vocab};
    HX_TRY(hx_stream_launch(stream, &(hx_kernel){HX_SAMPLE, count, .sample = args}));
    return hx_stream_copy(stream, &(hx_copy){sampler->host.choices, sampler->device.choices, count * sizeof(hx_choice)},
                          1);
}

const hx_choice *hx_sampler_choices(const hx_sampler *sampler)
{
    return sampler->host.choices;
}

/* Chooses the tokens of a step's requests from their logits, on the device that has those. Only settings go to the
 * device, and only choices come back. One thread at a time.
 *
 * Penalties need each token's usage by a request. The sampler keeps that on the device for the requests that it has
 * seen most recently, and otherwise counts it again from their tokens. So a request holds nothing here, and needs no
 * close. */
#ifndef HX_ENGINE_SAMPLE_SAMPLER_H
#define HX_ENGINE_SAMPLE_SAMPLER_H

#include "engine/sample/sampling.h"
#include "gpu/device/device.h"

typedef struct hx_sampler hx_sampler;

/* On the first device. It borrows `gpu`. */
hx_status hx_sampler_open(hx_gpu *gpu, uint32_t vocab, uint32_t max_requests, hx_sampler **sampler_out);
/* Once its queued work has ended. Takes NULL. */
void hx_sampler_close(hx_sampler *sampler);

/* Borrowed for the call. */
typedef struct hx_sampler_request {
    uint64_t id; /* not 0; under one id, tokens are only ever added */
    const hx_sampling *sampling;
    const uint32_t *tokens; /* the prompt, and then the reply so far */
    size_t token_count, prompt_tokens;
    const float *logits;  /* on the device, whose stream has queued the work that makes them */
    const uint32_t *mask; /* on the host: a bit for each token that may be chosen; NULL for all */
} hx_sampler_request;

/* Queues the choice of each request's next token. The earlier call's work must have ended. */
hx_status hx_sampler_queue(hx_sampler *sampler, hx_stream *stream, const hx_sampler_request *requests, uint32_t count);
/* One for each request, once that work has ended and until the next call. */
const hx_choice *hx_sampler_choices(const hx_sampler *sampler);

#endif

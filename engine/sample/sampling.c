#include "engine/sample/sampling.h"

#include "base/error.h"

/* Below this a temperature is greedy, rather than overflow. */
#define LEAST_TEMPERATURE 1e-5F

static hx_status check_range(const char *name, float value, float least, float most)
{
    if (value >= least && value <= most)
        return HX_OK;
    return HX_FAIL(HX_INVALID, "%s is %g; give %g to %g", name, value, least, most);
}

hx_status hx_sampling_check(const hx_sampling *sampling)
{
    HX_TRY(check_range("temperature", sampling->temperature, 0, 2));
    HX_TRY(check_range("top_p", sampling->top_p, 0, 1));
    HX_TRY(check_range("min_p", sampling->min_p, 0, 1));
    HX_TRY(check_range("presence_penalty", sampling->presence_penalty, -2, 2));
    HX_TRY(check_range("frequency_penalty", sampling->frequency_penalty, -2, 2));
    if (sampling->repetition_penalty != 0)
        HX_TRY(check_range("repetition_penalty", sampling->repetition_penalty, 0.01F, 100));
    return check_range("top_logprobs", (float)sampling->top_logprobs, 0, HX_MAX_TOP_LOGPROBS);
}

bool hx_sampling_has_penalties(const hx_sampling *sampling)
{
    return sampling->presence_penalty != 0 || sampling->frequency_penalty != 0 ||
           (sampling->repetition_penalty != 0 && sampling->repetition_penalty != 1);
}

bool hx_sampling_is_greedy(const hx_sampling *sampling)
{
    return sampling->temperature < LEAST_TEMPERATURE || sampling->top_k == 1;
}

bool hx_sampling_needs_logits(const hx_sampling *sampling)
{
    return !hx_sampling_is_greedy(sampling) || hx_sampling_has_penalties(sampling) || sampling->logprobs;
}

#include "gpu/gpu.h"

#include "base/error.h"
#include "base/log.h"
#include "gpu/cuda/loader.h"
#include "gpu/device/backend.h"
#include "gpu/host/host.h"

#include <string.h>

hx_status hx_gpu_find(const char *backend, hx_gpu_survey *survey_out)
{
    bool automatic = !backend || !strcmp(backend, "auto"), wants_cuda = !automatic && !strcmp(backend, "cuda");
    if (!automatic && !wants_cuda && strcmp(backend, "cpu") != 0)
        return HX_FAIL(HX_INVALID, "there is no device '%s'; use auto, cpu or cuda", backend);
    hx_status status = automatic || wants_cuda ? hx_cuda_find(survey_out) : HX_NOT_FOUND;
    if (status == HX_OK)
        return HX_OK;
    if (wants_cuda)
        return HX_FAIL(HX_UNSUPPORTED, "%s, or use --device cpu", hx_last_error());
    if (status != HX_NOT_FOUND)
        hx_log(HX_LOG_WARNING, "using the CPU, since %s", hx_last_error());
    *survey_out = (hx_gpu_survey){.backend = "cpu"};
    return HX_OK;
}

hx_status hx_gpu_open(const hx_gpu_options *options, hx_gpu **gpu_out)
{
    if (options->devices < 1 || options->devices > HX_MAX_DEVICES)
        return HX_FAIL(HX_INVALID, "a layout has 1 to %d ranks, not %u; change --kvp or --tpa", HX_MAX_DEVICES,
                       options->devices);
    hx_gpu_survey survey;
    HX_TRY(hx_gpu_find(options->backend, &survey));
    HX_TRY(survey.card_count ? hx_cuda_open(options, &survey, gpu_out) : hx_host_open(options, gpu_out));
    (*gpu_out)->world = options->world;
    (*gpu_out)->add_span = hx_timeline_is_on() ? hx_timeline_add : NULL;
    return HX_OK;
}

/* Neither library is ever unloaded: both keep threads. */
#include "gpu/cuda/loader.h"

#include "base/error.h"
#include "gpu/cuda/module.h"

#include <dlfcn.h>
#include <string.h>

/* From cuda.h, which a build without the toolkit lacks. */
enum { DRIVER_SUCCESS = 0, DRIVER_IS_A_STUB = 34, DRIVER_HAS_NO_DEVICE = 100 };

/* Comes first, so that a host with no GPU needs no module. */
static hx_status check_driver(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    int (*initialise)(unsigned) = driver ? (int (*)(unsigned))dlsym(driver, "cuInit") : NULL;
    int result = initialise ? initialise(0) : DRIVER_IS_A_STUB;
    if (result == DRIVER_IS_A_STUB)
        return HX_FAIL(HX_NOT_FOUND, "this host has no NVIDIA driver (libcuda.so.1); install one");
    if (result == DRIVER_HAS_NO_DEVICE)
        return HX_FAIL(HX_NOT_FOUND, "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    if (result != DRIVER_SUCCESS)
        return HX_FAIL(HX_IO, "the NVIDIA driver does not start (CUDA error %d); check nvidia-smi", result);
    return HX_OK;
}

static void set_error(const char *text)
{
    hx_error_set("%s", text);
}

/* The program's run path names its own directory and ../lib. */
static hx_status load_module(const hx_cuda_module **module_out)
{
    void *library = dlopen(HX_CUDA_MODULE_FILE, RTLD_NOW);
    const hx_cuda_module *module = library ? dlsym(library, HX_CUDA_MODULE_SYMBOL) : NULL;
    if (!module)
        return HX_FAIL(HX_UNSUPPORTED, "the CUDA module does not load (%s); build helixkv with CUDA", dlerror());
    if (strcmp(module->version, HX_VERSION) != 0 || module->interface_bytes != HX_CUDA_INTERFACE_BYTES)
        return HX_FAIL(HX_UNSUPPORTED, "%s is from another build of helixkv; replace it", HX_CUDA_MODULE_FILE);
    module->send_errors_to(set_error);
    *module_out = module;
    return HX_OK;
}

hx_status hx_cuda_find(hx_gpu_survey *survey_out)
{
    const hx_cuda_module *module;
    HX_TRY(check_driver());
    HX_TRY(load_module(&module));
    return module->find(survey_out);
}

hx_status hx_cuda_open(const hx_gpu_options *options, const hx_gpu_survey *survey, hx_gpu **gpu_out)
{
    const hx_cuda_module *module;
    HX_TRY(load_module(&module));
    hx_cuda_world world = {options->world, hx_world_index(options->world), hx_world_count(options->world),
                           hx_world_check, hx_world_gather};
    return module->open(options, survey, &world, gpu_out);
}

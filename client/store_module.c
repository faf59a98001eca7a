#include "client/store_module.h"

#include "base/file.h"

#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

/* Beside this library if it is there, and otherwise wherever the loader looks. */
static void *open_library(void)
{
    static const char ANCHOR = 0;
    Dl_info own;
    hx_path beside;
    const char *slash = dladdr(&ANCHOR, &own) ? strrchr(own.dli_fname, '/') : NULL;
    bool found = slash &&
                 hx_path_format(&beside, "%.*s/%s", (int)(slash - own.dli_fname), own.dli_fname,
                                HX_STORE_MODULE_FILE) == HX_OK &&
                 access(beside.text, F_OK) == 0;
    return dlopen(found ? beside.text : HX_STORE_MODULE_FILE, RTLD_NOW);
}

hx_status hx_store_module_load(const hx_store_module **module_out)
{
    void *library = open_library();
    const hx_store_module *module = library ? dlsym(library, HX_STORE_MODULE_SYMBOL) : NULL;
    if (!module)
        return HX_FAIL(HX_UNSUPPORTED, "the store's module does not load (%s); install %s beside libhelixkv.so",
                       dlerror(), HX_STORE_MODULE_FILE);
    if (strcmp(module->version, HX_VERSION) != 0 || module->interface_bytes != HX_STORE_INTERFACE_BYTES)
        return HX_FAIL(HX_UNSUPPORTED, "%s is from another build of helixkv; replace it", HX_STORE_MODULE_FILE);
    *module_out = module;
    return HX_OK;
}

#include "gpu/cuda/library/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void explain(const hx_cuda_library *library, const char *fault, const char *detail)
{
    snprintf(library->state->problem, sizeof library->state->problem,
             "%s %s (%.200s); install a current %s and put its directory on LD_LIBRARY_PATH, or %s", library->name,
             fault, detail, library->file, library->way_out);
}

static void load(const hx_cuda_library *library, long (*version)(void), long oldest)
{
    void *handle = dlopen(library->file, RTLD_NOW);
    if (!handle) {
        explain(library, "does not load", dlerror());
        return;
    }
    for (size_t i = 0; library->symbols[i]; i++) {
        void *function = dlsym(handle, library->symbols[i]);
        if (!function) {
            explain(library, "is too old", dlerror());
            return;
        }
        memcpy((char *)library->functions + i * sizeof function, (const void *)&function, sizeof function);
    }
    long found = version ? version() : oldest;
    if (found < oldest) {
        char versions[80];
        snprintf(versions, sizeof versions, "it is version %ld, and %ld is needed", found, oldest);
        explain(library, "is too old", versions);
    }
}

const char *hx_cuda_library_load(const hx_cuda_library *library, long (*version)(void), long oldest)
{
    pthread_mutex_lock(&mutex);
    if (!library->state->tried)
        load(library, version, oldest);
    library->state->tried = true;
    pthread_mutex_unlock(&mutex);
    return *library->state->problem ? library->state->problem : NULL;
}

/* Loads a library when it is first needed, so that a host must have only the libraries that its work uses. The CUDA
 * module links none of them. For C and C++, on any thread. A library is never unloaded.
 *
 *   #define FUNCTIONS(EACH) EACH(ncclGetVersion) EACH(ncclSend)
 *   HX_CUDA_LIBRARY(nccl, FUNCTIONS, "NCCL", "libnccl.so.2", "use one GPU");
 *
 * Once hx_cuda_library_load(&nccl_library, ...) has returned NULL, the functions are nccl.ncclSend and so on. */
#ifndef HX_GPU_CUDA_LIBRARY_LIBRARY_H
#define HX_GPU_CUDA_LIBRARY_LIBRARY_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct hx_cuda_library_state {
    bool tried;
    char problem[400];
} hx_cuda_library_state;

typedef struct hx_cuda_library {
    const char *name, *file;
    const char *way_out;        /* for a user who cannot install it */
    const char *const *symbols; /* up to a NULL */
    void *functions;            /* a pointer for each */
    hx_cuda_library_state *state;
} hx_cuda_library;

/* NULL, or a constant text that says what is missing and what to do. Only the first call does any work. It calls
 * `version` once the functions are there, and `oldest` is in the same form. `version` may be NULL. */
const char *hx_cuda_library_load(const hx_cuda_library *library, long (*version)(void), long oldest);

/* A header's macro may stand for another symbol, so names are expanded before they are quoted. */
#define HX_CUDA_QUOTED(text) #text
#define HX_CUDA_SYMBOL(function) HX_CUDA_QUOTED(function),
// NOLINTBEGIN(bugprone-macro-parentheses): these declare names
#ifdef __cplusplus
#define HX_CUDA_POINTER(function) decltype(&::function) function;
#else
#define HX_CUDA_POINTER(function) __typeof__(function) *function;
#endif
#define HX_CUDA_LIBRARY(table, FUNCTIONS, name, file, way_out)                                                         \
    static struct {                                                                                                    \
        FUNCTIONS(HX_CUDA_POINTER)                                                                                     \
    } table;                                                                                                           \
    static const char *const table##_symbols[] = {FUNCTIONS(HX_CUDA_SYMBOL) NULL};                                     \
    static hx_cuda_library_state table##_state;                                                                        \
    static const hx_cuda_library table##_library = {name, file, way_out, table##_symbols, &table, &table##_state}
// NOLINTEND(bugprone-macro-parentheses)

#ifdef __cplusplus
}
#endif
#endif

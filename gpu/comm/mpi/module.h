/* The one symbol that the MPI module exports: just enough of MPI to send bytes without ever blocking. This header needs
 * no MPI. One thread at a time, and the one that starts also finishes. Each call returns 0, or a code to explain. */
#ifndef HX_GPU_COMM_MPI_MODULE_H
#define HX_GPU_COMM_MPI_MODULE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HX_MPI_MODULE_FILE "libhelixkv_mpi.so"
#define HX_MPI_MODULE_SYMBOL "hx_mpi_exports"

enum { HX_MPI_ANYONE = -1 };

/* Zeroed is over. */
typedef struct hx_mpi_request {
    bool pending;
    uint64_t handle;
} hx_mpi_request;

typedef struct hx_mpi_module {
    const char *version;
    /* These two wait for every other process, with no deadline. */
    int (*start)(uint32_t *index_out, uint32_t *count_out);
    int (*finish)(void);
    int (*send)(int to, int tag, const void *bytes, int size, hx_mpi_request *request_out);
    int (*receive)(int from, int tag, void *bytes, int size, hx_mpi_request *request_out);
    /* Moves every request on, and sees whether this one is over. */
    int (*test)(hx_mpi_request *request);
    /* The request is over afterwards only if no byte of it had moved. */
    void (*cancel)(hx_mpi_request *request);
    void (*explain)(int code, char *text, size_t size);
} hx_mpi_module;

#endif

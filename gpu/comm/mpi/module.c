#include "gpu/comm/mpi/module.h"

#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

static_assert(sizeof(MPI_Request) <= sizeof(uint64_t), "a request's handle fits");
static_assert(MPI_SUCCESS == 0, "codes pass through");

static int start(uint32_t *index_out, uint32_t *count_out)
{
    int provided, index = 0, count = 0;
    int code = MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    if (!code && provided < MPI_THREAD_SERIALIZED)
        code = MPI_ERR_UNSUPPORTED_OPERATION;
    if (!code)
        code = MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (!code)
        code = MPI_Comm_rank(MPI_COMM_WORLD, &index);
    if (!code)
        code = MPI_Comm_size(MPI_COMM_WORLD, &count);
    *index_out = (uint32_t)index;
    *count_out = (uint32_t)count;
    return code;
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): the caller tests each request until it is over
static int keep(int code, const MPI_Request *handle, hx_mpi_request *request_out)
{
    *request_out = (hx_mpi_request){.pending = !code};
    memcpy(&request_out->handle, handle, sizeof(MPI_Request));
    return code;
}

static MPI_Request handle_of(const hx_mpi_request *request)
{
    MPI_Request handle;
    memcpy(&handle, &request->handle, sizeof(MPI_Request));
    return handle;
}

static int start_send(int to, int tag, const void *bytes, int size, hx_mpi_request *request_out)
{
    MPI_Request handle = MPI_REQUEST_NULL;
    return keep(MPI_Isend(bytes, size, MPI_BYTE, to, tag, MPI_COMM_WORLD, &handle), &handle, request_out);
}

static int start_receive(int from, int tag, void *bytes, int size, hx_mpi_request *request_out)
{
    MPI_Request handle = MPI_REQUEST_NULL;
    int source = from == HX_MPI_ANYONE ? MPI_ANY_SOURCE : from;
    return keep(MPI_Irecv(bytes, size, MPI_BYTE, source, tag, MPI_COMM_WORLD, &handle), &handle, request_out);
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

static int test(hx_mpi_request *request)
{
    MPI_Request handle = handle_of(request);
    int over = 0, code = request->pending ? MPI_Test(&handle, &over, MPI_STATUS_IGNORE) : 0;
    request->pending = request->pending && !over && !code;
    return code;
}

static void cancel(hx_mpi_request *request)
{
    MPI_Request handle = handle_of(request);
    if (request->pending)
        MPI_Cancel(&handle);
    test(request);
}

static void explain(int code, char *text, size_t size)
{
    char own[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, own, &length);
    snprintf(text, size, "%s", own);
}

__attribute__((visibility("default"))) const hx_mpi_module hx_mpi_exports = {
    HX_VERSION, start, MPI_Finalize, start_send, start_receive, test, cancel, explain};

#include "gpu/cuda/communicator.h"

#include "base/clock.h"
#include "base/worker.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/stream.h"

#include <nccl.h>
#include <stdlib.h>

struct hx_cuda_communicator {
    hx_job abort_job;
    hx_worker *aborter;
    atomic_bool aborting;
    hx_cuda *cuda;
    pthread_mutex_t mutex; /* NCCL is not thread-safe, and no call may overlap an abort */
    bool connected;
    ncclUniqueId id;
    ncclComm_t ranks[HX_MAX_DEVICES]; /* this process's */
};

static hx_status check(const hx_cuda_device *device, ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return HX_OK;
    return hx_cuda_fail(device, HX_IO, "failed in NCCL: %s (NCCL_DEBUG=WARN says more)", ncclGetErrorString(result));
}

/* Each abort sets its rank's flag. The last also waits until every graph that holds a collective is destroyed. */
static void abort_ranks(hx_job *job)
{
    hx_cuda_communicator *communicator = (hx_cuda_communicator *)job;
    pthread_mutex_lock(&communicator->mutex);
    communicator->connected = false;
    pthread_mutex_unlock(&communicator->mutex);
    for (size_t rank = 0; rank < HX_MAX_DEVICES; rank++)
        if (communicator->ranks[rank])
            ncclCommAbort(communicator->ranks[rank]);
}

hx_status hx_cuda_communicator_open(hx_cuda *cuda, hx_cuda_communicator **communicator_out)
{
    hx_cuda_communicator *communicator = malloc(sizeof *communicator);
    if (!communicator)
        return HX_OUT_OF_MEMORY();
    *communicator =
        (hx_cuda_communicator){.abort_job.run = abort_ranks, .cuda = cuda, .mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_status status = hx_worker_open(&communicator->aborter);
    if (status == HX_OK)
        *communicator_out = communicator;
    else
        free(communicator);
    return status;
}

static hx_status poll_rank(const hx_cuda_communicator *communicator, uint32_t rank, ncclResult_t *state_out)
{
    const hx_cuda_device *device = &communicator->cuda->devices[rank];
    HX_TRY(check(device, ncclCommGetAsyncError(communicator->ranks[rank], state_out)));
    return check(device, *state_out);
}

/* A group's work is on its streams only once no rank is in progress. */
static hx_status await_rank(const hx_cuda_communicator *communicator, uint32_t rank)
{
    hx_cuda_wait wait = hx_cuda_wait_begin(&communicator->cuda->devices[rank], INT64_MAX);
    for (;;) {
        ncclResult_t state;
        HX_TRY(poll_rank(communicator, rank, &state));
        if (state == ncclSuccess)
            return HX_OK;
        hx_cuda_wait_more(&wait);
        HX_TRY(hx_cuda_health(communicator->cuda));
    }
}

typedef hx_status group_calls(hx_cuda_communicator *communicator, const hx_collective *collective);

/* With the mutex held. */
static hx_status run_group(hx_cuda_communicator *communicator, group_calls *calls, const hx_collective *collective)
{
    const hx_cuda *cuda = communicator->cuda;
    HX_TRY(hx_cuda_health(cuda));
    HX_TRY(check(cuda->devices, ncclGroupStart()));
    hx_status status = calls(communicator, collective);
    HX_TRY(check(cuda->devices, ncclGroupEnd()));
    for (uint32_t rank = 0; rank < cuda->base.devices && status == HX_OK; rank++)
        status = await_rank(communicator, rank);
    return status;
}

/* Waits for every process, so that NCCL's own deadline starts only once all have loaded their weights. */
static hx_status agree_on_id(hx_cuda_communicator *communicator)
{
    const hx_cuda_world *world = &communicator->cuda->world;
    ncclUniqueId all[HX_MAX_PROCESSES] = {0};
    if (world->index == 0)
        HX_TRY(check(communicator->cuda->devices, ncclGetUniqueId(&communicator->id)));
    if (!world->handle)
        return HX_OK;
    HX_TRY(world->gather(world->handle, &communicator->id, sizeof *all, all));
    communicator->id = all[0];
    return HX_OK;
}

static hx_status create_ranks(hx_cuda_communicator *communicator, const hx_collective *none)
{
    (void)none;
    const hx_cuda *cuda = communicator->cuda;
    int first = (int)(cuda->world.index * cuda->base.devices), count = (int)(cuda->world.count * cuda->base.devices);
    for (uint32_t rank = 0; rank < cuda->base.devices; rank++) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 0;
        HX_TRY(hx_cuda_enter(&cuda->devices[rank]));
        HX_TRY(check(&cuda->devices[rank], ncclCommInitRankConfig(&communicator->ranks[rank], count, communicator->id,
                                                                  first + (int)rank, &config)));
    }
    return HX_OK;
}

hx_status hx_cuda_communicator_connect(hx_cuda_communicator *communicator)
{
    pthread_mutex_lock(&communicator->mutex);
    hx_status status = communicator->connected ? HX_OK : agree_on_id(communicator);
    if (status == HX_OK && !communicator->connected)
        status = run_group(communicator, create_ranks, NULL);
    communicator->connected = status == HX_OK;
    pthread_mutex_unlock(&communicator->mutex);
    return status;
}

static hx_status all_reduce(hx_cuda_communicator *communicator, const hx_collective *all)
{
    const hx_member *first = all->members + all->own.first;
    for (const hx_member *member = first; member < first + all->own.count; member++) {
        const hx_cuda_stream *own = (const hx_cuda_stream *)member->stream;
        HX_TRY(check(own->device, ncclAllReduce(member->buffer, member->buffer, all->floats, ncclFloat32, ncclSum,
                                                communicator->ranks[own->device->rank], own->exchange)));
    }
    return HX_OK;
}

/* In NCCL's numbers. Every process has its members on the same devices. */
static int rank_of(const hx_collective *all, size_t member)
{
    const hx_cuda_stream *twin = (const hx_cuda_stream *)all->members[all->own.first + member % all->own.count].stream;
    return (int)(member / all->own.count * twin->base.gpu->devices + twin->device->rank);
}

static hx_status all_to_all(hx_cuda_communicator *communicator, const hx_collective *all)
{
    const hx_member *first = all->members + all->own.first;
    for (const hx_member *member = first; member < first + all->own.count; member++) {
        const hx_cuda_stream *own = (const hx_cuda_stream *)member->stream;
        ncclComm_t handle = communicator->ranks[own->device->rank];
        for (size_t i = 0, offset = 0; i < all->count; offset += all->members[i++].share) {
            int peer = rank_of(all, i);
            if (all->members[i].share)
                HX_TRY(check(own->device, ncclSend(member->buffer + offset, all->members[i].share, ncclFloat32, peer,
                                                   handle, own->exchange)));
            if (member->share)
                HX_TRY(check(own->device, ncclRecv(member->received + i * member->share, member->share, ncclFloat32,
                                                   peer, handle, own->exchange)));
        }
    }
    return HX_OK;
}

hx_status hx_cuda_communicator_queue(hx_cuda_communicator *communicator, const hx_collective *collective)
{
    pthread_mutex_lock(&communicator->mutex);
    hx_status status = run_group(communicator, collective->kind == HX_ALL_REDUCE ? all_reduce : all_to_all, collective);
    pthread_mutex_unlock(&communicator->mutex);
    return status;
}

void hx_cuda_communicator_poll(hx_cuda_communicator *communicator)
{
    /* Whoever holds the mutex is polling already. */
    if (!communicator || pthread_mutex_trylock(&communicator->mutex) != 0)
        return;
    ncclResult_t state;
    for (uint32_t rank = 0; communicator->connected && rank < communicator->cuda->base.devices; rank++)
        poll_rank(communicator, rank, &state);
    pthread_mutex_unlock(&communicator->mutex);
}

void hx_cuda_communicator_abort(hx_cuda_communicator *communicator)
{
    if (communicator && !atomic_exchange(&communicator->aborting, true))
        hx_worker_post(communicator->aborter, &communicator->abort_job);
}

/* Every stream has been closed, so an abort loses nothing, and unlike ncclCommDestroy it waits for no peer. */
void hx_cuda_communicator_close(hx_cuda_communicator *communicator)
{
    if (!communicator)
        return;
    hx_cuda_communicator_abort(communicator);
    int64_t timeout_ms = communicator->cuda->failed ? HX_CUDA_GRACE_MS : HX_CUDA_HANG_MS;
    if (hx_worker_close(communicator->aborter, hx_deadline_in_ms(timeout_ms)))
        free(communicator);
}

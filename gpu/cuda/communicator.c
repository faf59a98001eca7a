#include "gpu/cuda/communicator.h"

#include "base/clock.h"
#include "base/worker.h"
#include "gpu/cuda/failure.h"
#include "gpu/cuda/library/library.h"
#include "gpu/cuda/stream.h"

#include <nccl.h>
#include <stdlib.h>

#define NCCL_FUNCTIONS(EACH)                                                                                           \
    EACH(ncclGetVersion)                                                                                               \
    EACH(ncclGetErrorString)                                                                                           \
    EACH(ncclGetUniqueId)                                                                                              \
    EACH(ncclCommInitRankConfig)                                                                                       \
    EACH(ncclCommGetAsyncError)                                                                                        \
    EACH(ncclCommAbort)                                                                                                \
    EACH(ncclGroupStart)                                                                                               \
    EACH(ncclGroupEnd)                                                                                                 \
    EACH(ncclAllReduce)                                                                                                \
    EACH(ncclSend)                                                                                                     \
    EACH(ncclRecv)
HX_CUDA_LIBRARY(nccl, NCCL_FUNCTIONS, "NCCL", "libnccl.so.2", "use one GPU");

enum { OLDEST_NCCL = NCCL_VERSION(2, 25, 0) };

/* A member of a collective. Those of other processes have only the first two. */
typedef struct party {
    int nccl_rank;
    size_t share;
    const hx_cuda_device *device;
    cudaStream_t stream;
    float *buffer, *received;
} party;

typedef hx_status group_calls(hx_cuda_communicator *communicator);

/* A call that is stuck may outlive its caller and the streams, so it uses only this. */
typedef struct call_group {
    hx_job job;
    group_calls *calls;
    atomic_bool ended;
    size_t floats;
    uint32_t count;
    hx_range own;
    party parties[HX_MAX_DEVICES];
} call_group;

struct hx_cuda_communicator {
    hx_cuda *cuda;
    hx_worker *caller, *aborter;
    hx_job abort_job;
    atomic_bool aborting, connected;
    pthread_mutex_t group_mutex; /* for whoever fills the group and waits for it */
    call_group group;
    pthread_mutex_t nccl_mutex; /* NCCL is not thread-safe, and no call may overlap an abort */
    ncclUniqueId id;
    ncclComm_t ranks[HX_MAX_DEVICES]; /* this process's */
};

static long nccl_version(void)
{
    int version = 0;
    nccl.ncclGetVersion(&version);
    return version;
}

static hx_status check(const hx_cuda_device *device, ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return HX_OK;
    return hx_cuda_fail(device, HX_IO, "failed in NCCL: %s (NCCL_DEBUG=WARN says more)",
                        nccl.ncclGetErrorString(result));
}

/* ---- On the communicator's threads */

/* Each abort sets its rank's flag. The last also waits until every graph that holds a collective is destroyed. */
static void abort_ranks(hx_job *job)
{
    hx_cuda_communicator *communicator = HX_CONTAINER(job, hx_cuda_communicator, abort_job);
    pthread_mutex_lock(&communicator->nccl_mutex);
    communicator->connected = false;
    pthread_mutex_unlock(&communicator->nccl_mutex);
    for (size_t rank = 0; rank < HX_MAX_DEVICES; rank++)
        if (communicator->ranks[rank])
            nccl.ncclCommAbort(communicator->ranks[rank]);
}

static hx_status poll_rank(const hx_cuda_communicator *communicator, uint32_t rank, ncclResult_t *state_out)
{
    const hx_cuda_device *device = &communicator->cuda->devices[rank];
    HX_TRY(check(device, nccl.ncclCommGetAsyncError(communicator->ranks[rank], state_out)));
    return check(device, *state_out);
}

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

static hx_status make_calls(hx_cuda_communicator *communicator)
{
    const hx_cuda *cuda = communicator->cuda;
    HX_TRY(hx_cuda_enter(cuda->devices));
    HX_TRY(check(cuda->devices, nccl.ncclGroupStart()));
    hx_status status = communicator->group.calls(communicator);
    ncclResult_t result = nccl.ncclGroupEnd();
    HX_TRY(check(cuda->devices, result));
    /* NCCL_COMM_BLOCKING=0 overrides the configuration. The work is then queued only once no rank is in progress. */
    for (uint32_t rank = 0; result == ncclInProgress && rank < cuda->base.devices && status == HX_OK; rank++)
        status = await_rank(communicator, rank);
    return status;
}

/* Every failure here fails the devices, which is how the waiting thread learns of it. */
static void run_group(hx_job *job)
{
    hx_cuda_communicator *communicator = HX_CONTAINER(job, hx_cuda_communicator, group.job);
    pthread_mutex_lock(&communicator->nccl_mutex);
    communicator->connected = make_calls(communicator) == HX_OK;
    pthread_mutex_unlock(&communicator->nccl_mutex);
    communicator->group.ended = true;
}

static hx_status create_ranks(hx_cuda_communicator *communicator)
{
    const hx_cuda *cuda = communicator->cuda;
    int first = (int)(cuda->world.index * cuda->base.devices), count = (int)(cuda->world.count * cuda->base.devices);
    for (uint32_t rank = 0; rank < cuda->base.devices; rank++) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 1;
        HX_TRY(hx_cuda_enter(&cuda->devices[rank]));
        HX_TRY(check(&cuda->devices[rank], nccl.ncclCommInitRankConfig(&communicator->ranks[rank], count,
                                                                       communicator->id, first + (int)rank, &config)));
    }
    return HX_OK;
}

static hx_status all_reduce(hx_cuda_communicator *communicator)
{
    const call_group *all = &communicator->group;
    const party *first = all->parties + all->own.first;
    for (const party *own = first; own < first + all->own.count; own++)
        HX_TRY(check(own->device, nccl.ncclAllReduce(own->buffer, own->buffer, all->floats, ncclFloat32, ncclSum,
                                                     communicator->ranks[own->device->rank], own->stream)));
    return HX_OK;
}

static hx_status all_to_all(hx_cuda_communicator *communicator)
{
    const call_group *all = &communicator->group;
    const party *first = all->parties + all->own.first;
    for (const party *own = first; own < first + all->own.count; own++) {
        ncclComm_t handle = communicator->ranks[own->device->rank];
        for (size_t i = 0, offset = 0; i < all->count; offset += all->parties[i++].share) {
            const party *peer = &all->parties[i];
            if (peer->share)
                HX_TRY(check(own->device, nccl.ncclSend(own->buffer + offset, peer->share, ncclFloat32, peer->nccl_rank,
                                                        handle, own->stream)));
            if (own->share)
                HX_TRY(check(own->device, nccl.ncclRecv(own->received + i * own->share, own->share, ncclFloat32,
                                                        peer->nccl_rank, handle, own->stream)));
        }
    }
    return HX_OK;
}

/* ---- On the caller's */

hx_status hx_cuda_communicator_open(hx_cuda *cuda, hx_cuda_communicator **communicator_out)
{
    hx_cuda_communicator *communicator = malloc(sizeof *communicator);
    if (!communicator)
        return HX_OUT_OF_MEMORY();
    *communicator = (hx_cuda_communicator){.cuda = cuda,
                                           .abort_job.run = abort_ranks,
                                           .group.job.run = run_group,
                                           .group_mutex = PTHREAD_MUTEX_INITIALIZER,
                                           .nccl_mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_status status = hx_worker_open_pool("nccl", 1, HX_SLICE_UNSET, &communicator->caller);
    if (status == HX_OK)
        status = hx_worker_open(&communicator->aborter);
    if (status != HX_OK) {
        hx_worker_close(communicator->caller, INT64_MAX);
        free(communicator);
        return status;
    }
    *communicator_out = communicator;
    return HX_OK;
}

/* In NCCL's numbers. Every process has its members on the same devices. */
static int rank_of(const hx_collective *all, size_t member)
{
    const hx_cuda_stream *twin = (const hx_cuda_stream *)all->members[all->own.first + member % all->own.count].stream;
    return (int)(member / all->own.count * twin->base.gpu->devices + twin->device->rank);
}

static void describe(call_group *group, const hx_collective *all)
{
    group->floats = all->floats;
    group->count = all->count;
    group->own = all->own;
    for (uint32_t i = 0; i < all->count; i++) {
        const hx_member *member = &all->members[i];
        const hx_cuda_stream *own = (const hx_cuda_stream *)member->stream;
        group->parties[i] =
            (party){rank_of(all, i), member->share,   own ? own->device : NULL, own ? own->exchange : NULL,
                    member->buffer,  member->received};
    }
}

/* With the group's mutex held. `collective` may be NULL. A group that never ends has failed the devices, so no other
 * takes its place. */
static hx_status call(hx_cuda_communicator *communicator, group_calls *calls, const hx_collective *collective)
{
    call_group *group = &communicator->group;
    HX_TRY(hx_cuda_health(communicator->cuda));
    if (collective)
        describe(group, collective);
    group->calls = calls;
    group->ended = false;
    hx_worker_post(communicator->caller, &group->job);
    hx_cuda_wait wait = hx_cuda_wait_begin(communicator->cuda->devices, INT64_MAX);
    while (!group->ended && hx_cuda_wait_more(&wait))
        continue;
    return hx_cuda_health(communicator->cuda);
}

/* Waits for every process, so that NCCL's own deadline starts only once all have loaded their weights. */
static hx_status agree_on_id(hx_cuda_communicator *communicator)
{
    const hx_cuda_world *world = &communicator->cuda->world;
    ncclUniqueId all[HX_MAX_PROCESSES] = {0};
    if (world->index == 0)
        HX_TRY(check(communicator->cuda->devices, nccl.ncclGetUniqueId(&communicator->id)));
    if (!world->handle)
        return HX_OK;
    HX_TRY(world->gather(world->handle, &communicator->id, sizeof *all, all));
    communicator->id = all[0];
    return HX_OK;
}

static hx_status connect_ranks(hx_cuda_communicator *communicator)
{
    HX_TRY(hx_cuda_health(communicator->cuda));
    const char *problem = hx_cuda_library_load(&nccl_library, nccl_version, OLDEST_NCCL);
    if (problem)
        return HX_FAIL(HX_UNSUPPORTED, "%s", problem);
    HX_TRY(agree_on_id(communicator));
    return call(communicator, create_ranks, NULL);
}

hx_status hx_cuda_communicator_connect(hx_cuda_communicator *communicator)
{
    pthread_mutex_lock(&communicator->group_mutex);
    hx_status status = communicator->connected ? HX_OK : connect_ranks(communicator);
    pthread_mutex_unlock(&communicator->group_mutex);
    return status;
}

hx_status hx_cuda_communicator_queue(hx_cuda_communicator *communicator, const hx_collective *collective)
{
    pthread_mutex_lock(&communicator->group_mutex);
    hx_status status = call(communicator, collective->kind == HX_ALL_REDUCE ? all_reduce : all_to_all, collective);
    pthread_mutex_unlock(&communicator->group_mutex);
    return status;
}

void hx_cuda_communicator_poll(hx_cuda_communicator *communicator)
{
    /* A call that is under way reports such errors itself. */
    if (!communicator || pthread_mutex_trylock(&communicator->nccl_mutex) != 0)
        return;
    ncclResult_t state;
    for (uint32_t rank = 0; communicator->connected && rank < communicator->cuda->base.devices; rank++)
        poll_rank(communicator, rank, &state);
    pthread_mutex_unlock(&communicator->nccl_mutex);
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
    hx_cuda *cuda = communicator->cuda;
    hx_cuda_communicator_abort(communicator);
    int64_t deadline_ns = hx_deadline_in_ms(cuda->hung ? 0 : cuda->failed ? HX_CUDA_GRACE_MS : HX_CUDA_HANG_MS);
    bool called = hx_worker_close(communicator->caller, deadline_ns);
    if (hx_worker_close(communicator->aborter, deadline_ns) && called)
        free(communicator);
    else
        cuda->hung = true;
}

/* NCCL as one thread drives it for all of a process's ranks: groups that hold each one's side. With
 * NCCL_COMM_BLOCKING=0, a group is not on its streams until every communicator in it has been polled. */
#include "tests/cuda/runtime/emulator.h"

#include <nccl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_CALLS = 2 * MAX_GPUS * MAX_GPUS };

/* Never freed, so that use after an abort is caught. */
struct ncclComm {
    clique *clique;
    int rank, ranks, device;
    bool in_progress, aborted;
};

typedef struct call {
    enum { INIT, SEND, RECEIVE, ALL_REDUCE } kind;
    ncclComm_t comm;
    cudaStream_t stream;
    const float *from;
    float *to;
    size_t floats;
    int peer;
} call;

typedef struct group {
    size_t count;
    bool failed, posted;
    call calls[MAX_CALLS];
} group;

static _Thread_local group *open_group;
static group *ended_group;
static atomic_bool call_is_stuck;

static const call *find_call(const group *in, int kind, int rank, int peer)
{
    for (const call *each = in->calls; each < in->calls + in->count; each++)
        if ((int)each->kind == kind && each->comm->rank == rank && each->peer == peer)
            return each;
    return NULL;
}

static bool is_elsewhere(const call *own, int rank)
{
    return !(own->comm->clique->here >> rank & 1);
}

static void check_partners(const group *in, const call *own)
{
    int rank = own->comm->rank;
    if (find_call(in, own->kind, rank, own->peer) != own)
        misuse("rank %d sends or receives twice for one peer in a group", rank);
    if (own->kind == SEND || own->kind == RECEIVE) {
        const call *other = find_call(in, own->kind == SEND ? RECEIVE : SEND, own->peer, rank);
        if (!is_elsewhere(own, own->peer) && (!other || other->floats != own->floats))
            misuse("ranks %d and %d disagree on a message", rank, own->peer);
        return;
    }
    for (int peer = 0; peer < own->comm->ranks; peer++) {
        const call *other = find_call(in, own->kind, peer, 0);
        if (is_elsewhere(own, peer))
            continue;
        if (!other && own->kind == INIT)
            continue; /* the caller may have failed part of the way, and will abort */
        if (!other || other->floats != own->floats)
            misuse("ranks %d and %d disagree on a collective", rank, peer);
        if (peer != rank && other->comm->device == own->comm->device)
            misuse("ranks %d and %d of a communicator share a device", rank, peer);
    }
}

static bool hear_others(void *argument)
{
    group *all = argument;
    bool heard = true;
    expose_memory(EVERY_DEVICE);
    for (const call *each = all->calls; each < all->calls + all->count; each++) {
        for (int peer = 0; peer < each->comm->ranks; peer++) {
            if (!is_elsewhere(each, peer) || (each->kind != ALL_REDUCE && peer != each->peer))
                continue;
            keep_real_time(); /* this wait is not a hang */
            if (each->from && !all->posted)
                post_send(each->comm->clique, each->comm->rank, peer, each->from, each->floats);
            heard = heard && (!each->to || post_has_come(each->comm->clique, peer, each->comm->rank));
        }
    }
    all->posted = !heard; /* a graph runs it again */
    return heard;
}

/* Sums from the last rank down: NCCL promises no order. */
static void sum_group(const group *all)
{
    const call *first = all->calls, *end = first + all->count;
    size_t bytes = first->floats * sizeof(float);
    float *sums = zeroed(bytes), *theirs = zeroed(bytes);
    for (int rank = first->comm->ranks; rank-- > 0;) {
        for (const call *each = first; each < end && is_elsewhere(first, rank); each++)
            post_receive(each->comm->clique, rank, each->comm->rank, theirs, each->floats);
        const float *values = is_elsewhere(first, rank) ? theirs : find_call(all, ALL_REDUCE, rank, 0)->from;
        for (size_t i = 0; i < first->floats; i++)
            sums[i] += values[i];
    }
    for (const call *each = first; each < end; each++)
        memcpy(each->to, sums, bytes);
    free(sums);
    free(theirs);
}

static void run_group(void *argument)
{
    const group *all = argument;
    for (const call *each = all->calls; each < all->calls + all->count; each++) {
        if (each->kind == RECEIVE && is_elsewhere(each, each->peer))
            post_receive(each->comm->clique, each->peer, each->comm->rank, each->to, each->floats);
        else if (each->kind == RECEIVE)
            memcpy(each->to, find_call(all, SEND, each->peer, each->comm->rank)->from, each->floats * sizeof(float));
    }
    if (all->calls[0].kind == ALL_REDUCE)
        sum_group(all);
}

static void launch_group(group *ready)
{
    task *exchange = task_create(run_group, ready, free);
    exchange->uses_copy_engine = true;
    exchange->hear = hear_others;
    exchange->clique = ready->calls[0].comm->clique;
    for (const call *each = ready->calls; each < ready->calls + ready->count; each++) {
        if (each->kind == INIT || exchange->ranks >> each->comm->rank & 1)
            continue;
        if (!each->stream->queue->capture != !ready->calls[0].stream->queue->capture)
            misuse("only some ranks of a group are captured");
        exchange->ranks |= 1U << each->comm->rank;
        exchange->holders++;
        stream_push(each->stream, exchange, each->comm->rank);
    }
    task_drop(exchange);
}

/* NCCL allocates when a call first needs a connection. */
static bool connects(const call *own)
{
    clique *among = own->comm->clique;
    bool is_new = own->kind == ALL_REDUCE ? !among->has_reduced
                                          : own->kind == SEND && !(among->linked[own->comm->rank] >> own->peer & 1);
    among->has_reduced |= own->kind == ALL_REDUCE;
    among->linked[own->comm->rank] |= (unsigned)(own->kind == SEND) << own->peer;
    return is_new;
}

static ncclResult_t add_call(call added)
{
    LOCKED();
    if (!open_group || open_group->count == MAX_CALLS)
        misuse("one thread drives several ranks outside a group, or the group is too large");
    if (added.comm->aborted || added.comm->in_progress)
        misuse("a communicator is used after an abort, or before its last group has been launched");
    if (added.stream && added.stream->live->device != added.comm->device)
        misuse("rank %d is given another device's stream", added.comm->rank);
    if (added.from)
        check_device_range(added.comm->device, added.from, added.floats * sizeof(float));
    if (added.to)
        check_device_range(added.comm->device, added.to, added.floats * sizeof(float));
    open_group->calls[open_group->count++] = added;
    open_group->failed |= strikes(FAIL_CALL) || (connects(&added) && runs_out());
    return open_group->failed ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclGroupStart(void)
{
    LOCKED();
    if (open_group)
        misuse("a group was left open");
    if (strikes(FAIL_CALL))
        return ncclSystemError;
    open_group = zeroed(sizeof *open_group);
    return ncclSuccess;
}

static bool blocks_for_ever(void)
{
    LOCKED();
    return strikes(BLOCKED_GROUP);
}

ncclResult_t ncclGroupEnd(void)
{
    if (blocks_for_ever()) {
        call_is_stuck = true;
        for (;; usleep(1000))
            skip_time();
    }
    LOCKED();
    bool blocking = setting("NCCL_COMM_BLOCKING", 1);
    group *ended = open_group;
    open_group = NULL;
    bool failed = ended->failed || strikes(FAIL_CALL);
    if (failed || !ended->count) {
        free(ended);
        return failed ? ncclSystemError : ncclSuccess;
    }
    for (const call *each = ended->calls; each < ended->calls + ended->count; each++) {
        check_partners(ended, each);
        each->comm->in_progress = !blocking;
    }
    if (blocking) {
        launch_group(ended);
        return ncclSuccess;
    }
    ended_group = ended;
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    LOCKED();
    if (comm->aborted)
        misuse("a communicator is polled after an abort");
    if (strikes(FAIL_CALL))
        return ncclSystemError;
    *asyncError = comm->in_progress ? ncclInProgress : comm->clique->broken ? ncclRemoteError : ncclSuccess;
    if (comm->in_progress || !ended_group) {
        comm->in_progress = false;
        return ncclSuccess;
    }
    bool all_polled = true;
    for (size_t i = 0; i < ended_group->count; i++)
        all_polled &= !ended_group->calls[i].comm->in_progress;
    if (all_polled) {
        launch_group(ended_group);
        ended_group = NULL;
    }
    return ncclSuccess;
}

typedef struct unique_id {
    int founder;
    clique *ranks; /* in that process */
} unique_id;

/* A process joins at most one communicator of another's. */
static clique *clique_of(const ncclUniqueId *given)
{
    static clique joined;
    unique_id id;
    memcpy(&id, given->internal, sizeof id);
    if (!id.founder)
        misuse("a communicator's id was never made, or never sent");
    clique *found = id.founder == getpid() ? id.ranks : &joined;
    found->founder = id.founder;
    return found;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    LOCKED();
    unique_id created = {getpid(), zeroed(sizeof(clique))};
    memcpy(uniqueId->internal, &created, sizeof created);
    return strikes(FAIL_CALL) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t *config)
{
    if (config->blocking == 0)
        misuse("a non-blocking communicator starts a thread for every group");
    *comm = zeroed(sizeof **comm);
    **comm = (struct ncclComm){clique_of(&commId), .rank = rank, .ranks = nranks, .device = current_device};
    (*comm)->clique->here |= 1U << rank;
    return add_call((call){.kind = INIT, .comm = *comm});
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    LOCKED();
    if (comm->aborted || call_is_stuck)
        misuse("a communicator is aborted twice, or during a call");
    comm->aborted = comm->clique->aborted = true;
    ended_group = NULL;
    return ncclSuccess;
}

static size_t floats_of(size_t count, ncclDataType_t datatype)
{
    if (datatype != ncclFloat32)
        misuse("only float32 is emulated");
    return count;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return add_call((call){SEND, comm, stream, sendbuff, NULL, floats_of(count, datatype), peer});
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return add_call((call){RECEIVE, comm, stream, NULL, recvbuff, floats_of(count, datatype), peer});
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream)
{
    if (op != ncclSum)
        misuse("only sums are emulated");
    return add_call((call){ALL_REDUCE, comm, stream, sendbuff, recvbuff, floats_of(count, datatype), 0});
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = setting("EMULATED_NCCL_VERSION", NCCL_VERSION_CODE);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "emulated broken link" : "emulated failure";
}

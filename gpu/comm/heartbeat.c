/* The world's start, heartbeats and end. One thread of its own does all three, so that nobody else is stuck if MPI's
 * start or finish never returns. The module is never unloaded: MPI keeps threads. */
#include "base/clock.h"
#include "base/thread.h"
#include "gpu/comm/world_state.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HEARTBEAT_TAG = HX_CHANNELS };
enum {
    TICK_MS = 20,
    LEAVING_TICK_MS = 2,
    BEAT_MS = 250,
    START_MS = 30000, /* beyond the silence: mpirun may still be starting the others */
    GRACE_MS = 5000   /* after a failure, for the others to hear of it and leave */
};

uint32_t hx_world_launched(void)
{
    const char *text = getenv("OMPI_COMM_WORLD_SIZE");
    text = text ? text : getenv("PMI_SIZE");
    long count = text ? strtol(text, NULL, 10) : 1;
    return count > 1 && count <= INT32_MAX ? (uint32_t)count : 1;
}

/* ---- Failure */

static void send_heartbeats(hx_world *world)
{
    for (uint32_t i = 0; i < world->count && !world->abandoned; i++) {
        hx_world_peer *other = &world->peers[i];
        world->mpi->test(&other->sending); /* one that cannot be told finds this process silent */
        if (i == world->own.index || !other->is_due || other->sending.pending || other->sent.left)
            continue;
        other->sent = world->own;
        other->is_due = false;
        world->mpi->send((int)i, HEARTBEAT_TAG, &other->sent, sizeof other->sent, &other->sending);
    }
}

static void send_heartbeats_now(hx_world *world)
{
    for (uint32_t i = 0; i < world->count; i++)
        world->peers[i].is_due = true;
    send_heartbeats(world);
}

static void keep_failure(hx_world *world, const hx_error *failure)
{
    if (world->failed)
        return;
    world->own.failure = *failure;
    world->failed = true;
    send_heartbeats_now(world);
    if (world->options.on_failure)
        world->options.on_failure();
}

hx_status hx_world_blame(hx_world *world, uint32_t culprit, const char *cause)
{
    const char *host = culprit == world->own.index ? world->own.host : world->peers[culprit].heard.host;
    hx_error failure = {.status = HX_UNAVAILABLE};
    snprintf(failure.text, sizeof failure.text, "process %u%s%s %.400s", culprit, *host ? " on " : "", host, cause);
    keep_failure(world, &failure);
    return hx_world_check(world);
}

hx_status hx_world_check_call(hx_world *world, int code)
{
    char cause[HX_ERROR_BYTES] = "failed in MPI: ";
    if (!code)
        return HX_OK;
    world->mpi->explain(code, cause + strlen(cause), sizeof cause - strlen(cause));
    return hx_world_blame(world, world->own.index, cause);
}

hx_status hx_world_fail(hx_world *world, hx_status status)
{
    hx_error own;
    char cause[HX_ERROR_BYTES];
    hx_error_save(&own, status);
    snprintf(cause, sizeof cause, "failed: %.400s", own.text);
    pthread_mutex_lock(&world->mutex);
    hx_world_blame(world, world->own.index, cause);
    pthread_mutex_unlock(&world->mutex);
    return hx_error_restore(&own);
}

/* ---- Heartbeats */

static void post_receive(hx_world *world)
{
    hx_world_check_call(world, world->mpi->receive(HX_MPI_ANYONE, HEARTBEAT_TAG, &world->arriving,
                                                   sizeof world->arriving, &world->listening));
}

static void receive_heartbeats(hx_world *world)
{
    while (world->listening.pending && hx_world_check_call(world, world->mpi->test(&world->listening)) == HX_OK &&
           !world->listening.pending) {
        hx_world_peer *other = &world->peers[world->arriving.index % world->count];
        other->heard = world->arriving;
        other->silent_ms = 0;
        if (other->heard.failure.status != HX_OK)
            keep_failure(world, &other->heard.failure);
        post_receive(world);
    }
}

static bool is_lost(const hx_world *world, uint32_t process)
{
    return world->peers[process].silent_ms >= world->options.silence_ms;
}

/* Silence is counted in beats, not by the clock, so that a pause of this process or of the whole job blames nobody. */
static void beat(hx_world *world)
{
    char cause[128];
    send_heartbeats_now(world);
    for (uint32_t i = 0; i < world->count; i++) {
        if (i == world->own.index || world->peers[i].heard.left)
            continue;
        world->peers[i].silent_ms += BEAT_MS;
        if (!is_lost(world, i))
            continue;
        snprintf(cause, sizeof cause, "has been silent for %lld s (--process-timeout): it is dead, stuck or cut off",
                 (long long)world->options.silence_ms / 1000);
        hx_world_blame(world, i, cause);
    }
}

static void enter(hx_world *world, hx_world_stage stage)
{
    world->stage = stage;
    pthread_cond_broadcast(&world->changed);
}

static void run_heartbeats(hx_world *world)
{
    post_receive(world);
    for (int64_t beat_ns = 0; world->stage == HX_WORLD_RUNNING && !world->abandoned;) {
        receive_heartbeats(world);
        send_heartbeats(world);
        if (hx_now_ns() >= beat_ns) {
            beat(world);
            beat_ns = hx_deadline_in_ms(BEAT_MS);
        }
        hx_wait_until(&world->changed, &world->mutex, hx_deadline_in_ms(world->own.left ? LEAVING_TICK_MS : TICK_MS));
    }
}

static void *watch(void *argument)
{
    hx_world *world = argument;
    uint32_t index, count;
    int code = world->mpi->start(&index, &count);
    pthread_mutex_lock(&world->mutex);
    world->own.index = index;
    world->abandoned = world->abandoned || code || count != world->count;
    hx_world_check_call(world, code);
    if (count != world->count)
        hx_world_blame(world, index, "did not find the others: " HX_MPI_MODULE_FILE " is for another MPI than mpirun");
    enter(world, HX_WORLD_RUNNING);
    if (!world->abandoned)
        run_heartbeats(world);
    if (!world->abandoned) {
        world->mpi->cancel(&world->listening);
        pthread_mutex_unlock(&world->mutex);
        world->mpi->finish();
        pthread_mutex_lock(&world->mutex);
        enter(world, HX_WORLD_OVER);
    }
    pthread_mutex_unlock(&world->mutex);
    return NULL;
}

/* ---- Start and end */

/* The program's run path names its own directory and ../lib. MPI's plug-ins need its symbols to be global. */
static hx_status load_module(const hx_mpi_module **module_out)
{
    void *library = dlopen(HX_MPI_MODULE_FILE, RTLD_NOW | RTLD_GLOBAL);
    const hx_mpi_module *module = library ? dlsym(library, HX_MPI_MODULE_SYMBOL) : NULL;
    if (!module)
        return HX_FAIL(HX_UNSUPPORTED,
                       "the MPI module does not load (%s); install libopenmpi-dev and build helixkv again", dlerror());
    if (strcmp(module->version, HX_VERSION) != 0)
        return HX_FAIL(HX_UNSUPPORTED, "%s is from another build of helixkv; replace it", HX_MPI_MODULE_FILE);
    *module_out = module;
    return HX_OK;
}

/* MPI's own threads inherit its mask, so none of them takes a signal that the program waits for. */
static hx_status start_watcher(hx_world *world)
{
    return hx_thread_start("mpi watch", watch, world, &world->watcher);
}

static bool await_stage(hx_world *world, hx_world_stage stage, int64_t timeout_ms)
{
    int64_t deadline_ns = hx_deadline_in_ms(timeout_ms);
    while (world->stage != stage && hx_wait_until(&world->changed, &world->mutex, deadline_ns))
        continue;
    return world->stage == stage;
}

hx_status hx_world_open(const hx_world_options *options, hx_world **world_out)
{
    /* Static, since MPI starts only once in a process, and its thread may outlive any owner. */
    static hx_world only = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    hx_world *world = &only;
    world->options = *options;
    world->count = hx_world_launched();
    if (world->count > HX_MAX_PROCESSES)
        return HX_FAIL(HX_INVALID, "mpirun started %u processes, and the limit is %d", world->count, HX_MAX_PROCESSES);
    gethostname(world->own.host, sizeof world->own.host - 1);
    HX_TRY(load_module(&world->mpi));
    HX_TRY(start_watcher(world));
    int64_t timeout_ms = START_MS + options->silence_ms;
    pthread_mutex_lock(&world->mutex);
    bool started = await_stage(world, HX_WORLD_RUNNING, timeout_ms);
    world->abandoned = world->abandoned || !started;
    pthread_mutex_unlock(&world->mutex);
    if (!started)
        return HX_FAIL(HX_TIMEOUT, "the %u processes of mpirun did not all start within %lld s (--process-timeout)",
                       world->count, (long long)timeout_ms / 1000);
    HX_TRY(hx_world_check(world));
    *world_out = world;
    return HX_OK;
}

static bool have_all_left(const hx_world *world)
{
    for (uint32_t i = 0; i < world->count; i++) {
        const hx_world_peer *other = &world->peers[i];
        if (i != world->own.index && (!other->heard.left || !other->sent.left || other->sending.pending))
            return false;
    }
    return !world->abandoned;
}

/* A follower holds on through the grace even then, so that mpirun does not end the leader before it has said why. */
static bool cannot_finish_together(const hx_world *world)
{
    bool lost = world->abandoned;
    for (uint32_t i = 0; i < world->count; i++)
        lost = lost || is_lost(world, i);
    return world->own.index == 0 ? lost : is_lost(world, 0);
}

static bool leave(hx_world *world)
{
    world->own.left = true;
    send_heartbeats_now(world);
    pthread_cond_broadcast(&world->changed);
    for (int64_t give_up_ns = INT64_MAX; !have_all_left(world);) {
        if (world->failed)
            give_up_ns = HX_MIN(give_up_ns, hx_deadline_in_ms((world->own.index ? 2LL : 1LL) * GRACE_MS));
        if (cannot_finish_together(world) || hx_now_ns() >= give_up_ns) {
            world->abandoned = true;
            return false;
        }
        hx_wait_until(&world->changed, &world->mutex, hx_deadline_in_ms(LEAVING_TICK_MS));
    }
    enter(world, HX_WORLD_FINISHING);
    return await_stage(world, HX_WORLD_OVER, world->options.silence_ms + GRACE_MS);
}

hx_status hx_world_close(hx_world *world, hx_status status)
{
    hx_error own;
    hx_error_save(&own, status == HX_OK ? HX_OK : hx_world_fail(world, status));
    pthread_mutex_lock(&world->mutex);
    bool together = leave(world);
    pthread_mutex_unlock(&world->mutex);
    if (together)
        pthread_join(world->watcher, NULL);
    if (world->own.index == 0)
        HX_TRY(hx_error_restore(&own));
    if (world->own.index == 0 || !together)
        HX_TRY(hx_world_check(world));
    return together ? HX_OK : HX_FAIL(HX_TIMEOUT, "the work is done, but the other processes did not finish with MPI");
}

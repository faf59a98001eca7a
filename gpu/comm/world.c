/* Messages. MPI's own waits have no deadline, so these poll. */
#include "base/clock.h"
#include "gpu/comm/world_state.h"

#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

/* A wait spins at first, and then sleeps for a small share of the time that it has taken so far. */
enum { SPIN_NS = 300 * 1000, SLEEP_SHARE = 32, MAX_SLEEP_NS = 2 * 1000 * 1000 };
/* As long as a step may take. */
enum { ANSWER_MS = 30 * 60 * 1000 };

uint32_t hx_world_index(const hx_world *world)
{
    return world ? world->own.index : 0;
}

uint32_t hx_world_count(const hx_world *world)
{
    return world ? world->count : 1;
}

hx_status hx_world_check(const hx_world *world)
{
    return world && world->failed ? hx_error_restore(&world->own.failure) : HX_OK;
}

static hx_status post(hx_world *world, int channel, const hx_world_message *message, hx_mpi_request *request_out)
{
    int process = (int)message->process, size = (int)message->bytes;
    if (message->bytes > INT_MAX)
        return hx_world_blame(world, world->own.index, "has a message of over 2 GiB; lower --prefill-chunk");
    if (!size)
        return HX_OK;
    return hx_world_check_call(world, message->from
                                          ? world->mpi->send(process, channel, message->from, size, request_out)
                                          : world->mpi->receive(process, channel, message->to, size, request_out));
}

static void pause_since(hx_world *world, int64_t start_ns)
{
    pthread_mutex_unlock(&world->mutex);
    int64_t waited_ns = hx_now_ns() - start_ns;
    if (waited_ns < SPIN_NS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = HX_MIN(waited_ns / SLEEP_SHARE, MAX_SLEEP_NS)}, NULL);
    pthread_mutex_lock(&world->mutex);
}

static hx_status await(hx_world *world, uint32_t process, hx_mpi_request *request, int64_t deadline_ns)
{
    for (int64_t start_ns = hx_now_ns();; pause_since(world, start_ns)) {
        HX_TRY(hx_world_check(world));
        HX_TRY(hx_world_check_call(world, world->mpi->test(request)));
        if (!request->pending)
            return HX_OK;
        if (hx_now_ns() >= deadline_ns)
            return hx_world_blame(world, process, "is alive, but has not answered for 30 minutes");
    }
}

static hx_status sendrecv(hx_world *world, uint32_t channel, const hx_world_message *messages, size_t count,
                          int64_t deadline_ns)
{
    hx_mpi_request *requests = calloc(count + 1, sizeof *requests);
    if (!requests)
        return hx_world_fail(world, HX_OUT_OF_MEMORY());
    pthread_mutex_lock(&world->mutex);
    hx_status status = hx_world_check(world);
    for (size_t i = 0; i < count && status == HX_OK; i++)
        status = post(world, (int)channel, &messages[i], &requests[i]);
    for (size_t i = 0; i < count && status == HX_OK; i++)
        status = await(world, messages[i].process, &requests[i], deadline_ns);
    for (size_t i = 0; i < count && status != HX_OK && !world->abandoned; i++) {
        world->mpi->cancel(&requests[i]);
        world->abandoned = requests[i].pending;
    }
    pthread_mutex_unlock(&world->mutex);
    free(requests);
    return status;
}

hx_status hx_world_sendrecv(hx_world *world, uint32_t channel, const hx_world_message *messages, size_t count)
{
    return sendrecv(world, channel, messages, count, hx_deadline_in_ms(ANSWER_MS));
}

hx_status hx_world_await_leader(hx_world *world, uint32_t channel, void *to, size_t bytes)
{
    return sendrecv(world, channel, &(hx_world_message){.to = to, .bytes = bytes}, 1, INT64_MAX);
}

hx_status hx_world_gather(hx_world *world, const void *own, size_t bytes, void *all_out)
{
    hx_world_message messages[2 * HX_MAX_PROCESSES];
    for (size_t i = 0; i < world->count; i++) {
        messages[2 * i] = (hx_world_message){(uint32_t)i, .to = (char *)all_out + i * bytes, .bytes = bytes};
        messages[2 * i + 1] = (hx_world_message){(uint32_t)i, .from = own, .bytes = bytes};
    }
    return hx_world_sendrecv(world, HX_CONTROL_CHANNEL, messages, 2 * (size_t)world->count);
}

static uint64_t hash_bytes(uint64_t digest, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        digest = hx_mix(digest + ((const uint8_t *)bytes)[i] + 1);
    return digest;
}

hx_status hx_world_count_on_host(hx_world *world, const void *own, size_t bytes, hx_range *same_out)
{
    uint64_t digest = hash_bytes(hash_bytes(0, world->own.host, sizeof world->own.host), own, bytes);
    uint64_t all[HX_MAX_PROCESSES] = {0};
    HX_TRY(hx_world_gather(world, &digest, sizeof digest, all));
    *same_out = (hx_range){0, 0};
    for (uint32_t i = 0; i < world->count; i++) {
        same_out->first += all[i] == digest && i < world->own.index;
        same_out->count += all[i] == digest;
    }
    return HX_OK;
}

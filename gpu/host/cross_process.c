/* Plain sends and receives, because MPI_Allreduce promises no order of summation. */
#include "gpu/host/cross_process.h"

#include "base/error.h"
#include "gpu/host/sum.h"

#include <stdlib.h>

/* Up to this many floats over all members, sending each process everything is quicker than a second round. */
enum { ONE_ROUND_FLOATS = 16384 };

static hx_status ensure(hx_world *world, void **array, size_t *capacity_bytes, size_t bytes)
{
    if (*array && bytes <= *capacity_bytes)
        return HX_OK;
    free(*array);
    *array = malloc(bytes + 1);
    *capacity_bytes = bytes;
    return *array ? HX_OK : hx_world_fail(world, HX_OUT_OF_MEMORY());
}

static hx_status ensure_messages(hx_world *world, const hx_collective *all, hx_cross_process *cross_process)
{
    size_t most = 2 * (size_t)all->own.count * all->count;
    return ensure(world, (void **)&cross_process->messages, &cross_process->messages_bytes,
                  most * sizeof(hx_world_message));
}

static bool takes_one_round(const hx_collective *all)
{
    return all->floats * all->count <= ONE_ROUND_FLOATS;
}

/* The floats that a process sums. */
static hx_range part_of(const hx_collective *all, uint32_t process)
{
    uint32_t floats = (uint32_t)all->floats;
    return takes_one_round(all) ? (hx_range){0, floats} : hx_split(floats, all->count / all->own.count, process);
}

static hx_status sum_own_part(hx_world *world, const hx_collective *all, hx_cross_process *cross_process)
{
    hx_range own = part_of(all, hx_world_index(world));
    size_t own_bytes = own.count * sizeof(float), count = 0;
    HX_TRY(ensure(world, (void **)&cross_process->addends, &cross_process->addends_bytes, all->count * own_bytes));
    float *addends[HX_MAX_DEVICES];
    for (uint32_t i = 0; i < all->count; i++) {
        addends[i] = all->members[i].stream ? all->members[i].buffer + own.first
                                            : cross_process->addends + (size_t)i * own.count;
        if (all->members[i].stream)
            continue;
        uint32_t process = i / all->own.count;
        hx_range theirs = part_of(all, process);
        const float *counterpart = all->members[all->own.first + i % all->own.count].buffer;
        cross_process->messages[count++] = (hx_world_message){process, .to = addends[i], .bytes = own_bytes};
        cross_process->messages[count++] =
            (hx_world_message){process, .from = counterpart + theirs.first, .bytes = theirs.count * sizeof(float)};
    }
    HX_TRY(hx_world_sendrecv(world, cross_process->channel, cross_process->messages, count));
    hx_sum_in_order(addends, all->count, all->own, 0, own.count);
    return HX_OK;
}

static hx_status share_sums(hx_world *world, const hx_collective *all, hx_cross_process *cross_process)
{
    float *sums = all->members[all->own.first].buffer;
    hx_range own = part_of(all, hx_world_index(world));
    size_t count = 0;
    for (uint32_t process = 0; process < hx_world_count(world); process++) {
        hx_range theirs = part_of(all, process);
        if (process == hx_world_index(world))
            continue;
        cross_process->messages[count++] =
            (hx_world_message){process, .to = sums + theirs.first, .bytes = theirs.count * sizeof *sums};
        cross_process->messages[count++] =
            (hx_world_message){process, .from = sums + own.first, .bytes = own.count * sizeof *sums};
    }
    HX_TRY(hx_world_sendrecv(world, cross_process->channel, cross_process->messages, count));
    for (uint32_t i = 1; i < all->own.count; i++)
        memcpy(all->members[all->own.first + i].buffer, sums, all->floats * sizeof *sums);
    return HX_OK;
}

hx_status hx_cross_process_all_reduce(hx_world *world, const hx_collective *all, hx_cross_process *cross_process)
{
    HX_TRY(ensure_messages(world, all, cross_process));
    HX_TRY(sum_own_part(world, all, cross_process));
    return takes_one_round(all) ? HX_OK : share_sums(world, all, cross_process);
}

hx_status hx_cross_process_all_to_all(hx_world *world, const hx_collective *all, hx_cross_process *cross_process)
{
    HX_TRY(ensure_messages(world, all, cross_process));
    size_t count = 0;
    /* Every process lists the pairs of members in this order, so each message meets its own receive. */
    for (size_t to = 0, offset = 0; to < all->count; offset += all->members[to++].share) {
        const hx_member *receiver = &all->members[to];
        size_t bytes = receiver->share * sizeof(float);
        for (size_t from = 0; bytes && from < all->count; from++) {
            const hx_member *sender = &all->members[from];
            if (sender->stream && !receiver->stream)
                cross_process->messages[count++] =
                    (hx_world_message){(uint32_t)to / all->own.count, .from = sender->buffer + offset, .bytes = bytes};
            else if (receiver->stream && !sender->stream)
                cross_process->messages[count++] = (hx_world_message){
                    (uint32_t)from / all->own.count, .to = receiver->received + from * receiver->share, .bytes = bytes};
        }
    }
    return hx_world_sendrecv(world, cross_process->channel, cross_process->messages, count);
}

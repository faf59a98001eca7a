#include "gpu/host/exchange.h"

#include "base/arith.h"

#include <stdlib.h>
#include <string.h>

enum { LINE_FLOATS = 16, PIECE_FLOATS = 256 };

hx_exchange *hx_exchange_create(const hx_collective *collective)
{
    hx_exchange *exchange = calloc(1, sizeof *exchange + collective->count * sizeof(hx_member));
    if (!exchange)
        return NULL;
    memcpy(exchange->members, collective->members, collective->count * sizeof(hx_member));
    exchange->collective = *collective;
    exchange->collective.members = exchange->members;
    exchange->holders = collective->count;
    return exchange;
}

static inline void add(float *restrict sums, const float *restrict values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += values[i];
}

/* Each rank sums its own cache lines of the buffers, and writes the sums to all. */
static void reduce(const hx_collective *all, uint32_t rank)
{
    size_t each = hx_round_up(hx_div_up(all->floats, all->count), LINE_FLOATS);
    size_t end = HX_MIN((rank + 1) * each, all->floats);
    for (size_t first = rank * each; first < end; first += PIECE_FLOATS) {
        float sums[PIECE_FLOATS];
        size_t count = HX_MIN(end - first, (size_t)PIECE_FLOATS);
        memcpy(sums, all->members[0].buffer + first, count * sizeof(float));
        for (uint32_t member = 1; member < all->count; member++) {
            if (count == PIECE_FLOATS) /* a constant count lets the compiler vectorise */
                add(sums, all->members[member].buffer + first, PIECE_FLOATS);
            else
                add(sums, all->members[member].buffer + first, count);
        }
        for (uint32_t member = 0; member < all->count; member++)
            memcpy(all->members[member].buffer + first, sums, count * sizeof(float));
    }
}

static void gather(const hx_collective *all, uint32_t rank)
{
    const hx_member *self = &all->members[rank];
    size_t offset = 0;
    for (uint32_t member = 0; member < rank; member++)
        offset += all->members[member].share;
    for (uint32_t member = 0; member < all->count; member++)
        memcpy(self->received + member * self->share, all->members[member].buffer + offset,
               self->share * sizeof(float));
}

/* No deadline is needed: the collective is on every member's queue or on none, and the caller's own wait has one. */
static void barrier(hx_exchange *exchange, unsigned round)
{
    hx_signal_raise(&exchange->arrivals);
    hx_signal_wait(&exchange->arrivals, round * exchange->collective.count, true, INT64_MAX);
}

void hx_exchange_run(hx_exchange *exchange, uint32_t rank)
{
    barrier(exchange, 1);
    if (exchange->collective.kind == HX_ALL_REDUCE)
        reduce(&exchange->collective, rank);
    else
        gather(&exchange->collective, rank);
    barrier(exchange, 2);
    if (--exchange->holders == 0)
        free(exchange);
}

#include "rpc/dataplane/socket_ring.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "rpc/transport/local/socket.h"
#include "rpc/transport/message.h"

#include <endian.h>
#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/socket.h>

/* A client that keeps up answers within this, so the call keeps its core for as long. If it slept, the scheduler would
 * often wake it on the client's core, and the two copies would then take turns. */
enum { QUICK_ANSWER_NS = 300 * 1000 };
/* Pieces grow from this, as the client has nothing to do before the first. */
enum { FIRST_PIECE_BYTES = 256 << 10 };
/* On AMD, glibc copies less than the L2 cache's size without first fetching the target, which the client's core has. */
enum { COPY_BYTES = 256 << 10 };
/* More than a client has reason to have sent, and few enough that it cannot keep the thread. */
enum { MAX_PACKETS_AT_ONCE = 64 };

typedef struct ring_packet {
    uint64_t transfer, moved_bytes, is_last;
} ring_packet;

/* Whether there is news. Packets of an earlier transfer came after the server had finished it. */
static bool hear_client(void *context)
{
    hx_socket_ring *ring = context;
    uint64_t before = ring->client_bytes;
    for (int count = 0; count < MAX_PACKETS_AT_ONCE && !ring->is_broken; count++) {
        ring_packet packet;
        ssize_t size = hx_local_receive(ring->socket, &packet, sizeof packet, NULL);
        if (size < 0 && errno == EAGAIN)
            break;
        if (size != sizeof packet)
            ring->is_broken = true;
        else if (le64toh(packet.transfer) == ring->transfer)
            ring->client_bytes = HX_MAX(ring->client_bytes, le64toh(packet.moved_bytes));
    }
    return ring->is_broken || ring->client_bytes > before;
}

static hx_status broken(void)
{
    return HX_FAIL(HX_UNAVAILABLE, "the client has closed its ring, or does not keep to its packets");
}

static hx_status await_client(hx_socket_ring *ring, hx_call *call)
{
    bool has_news;
    for (int64_t until_ns = hx_now_ns() + QUICK_ANSWER_NS; !(has_news = hear_client(ring)) && hx_now_ns() < until_ns;)
        sched_yield();
    if (!has_news)
        HX_TRY(hx_call_await_client(call, hear_client, ring));
    return ring->is_broken ? broken() : HX_OK;
}

static bool tell_client(hx_socket_ring *ring, bool is_last)
{
    ring_packet packet = {htole64(ring->transfer), htole64(ring->moved_bytes), htole64(is_last)};
    ring->told_bytes = ring->moved_bytes;
    return hx_local_send(ring->socket, &packet, sizeof packet, -1);
}

static uint64_t piece_bytes(const hx_socket_ring *ring)
{
    return HX_MIN(HX_MAX(ring->told_bytes, FIRST_PIECE_BYTES), hx_div_up(ring->size, HX_RING_PIECES));
}

/* Of those that the server may move next, and that lie side by side. */
static size_t next_bytes(const hx_socket_ring *ring, uint64_t available)
{
    uint64_t adjacent = HX_MIN(available, ring->size - ring->moved_bytes % ring->size);
    return HX_MIN(adjacent, HX_MIN(piece_bytes(ring), HX_CHUNK_BYTES));
}

/* The client is told of each piece, and whenever the server will have to wait for it. */
static hx_status advance(hx_socket_ring *ring, uint64_t size, uint64_t available)
{
    ring->moved_bytes += size;
    bool is_due = size == available || ring->moved_bytes - ring->told_bytes >= piece_bytes(ring);
    return !is_due || tell_client(ring, false) ? HX_OK : broken();
}

hx_status hx_socket_ring_write(hx_socket_ring *ring, hx_call *call, hx_span bytes)
{
    while (bytes.size) {
        if (ring->client_bytes > ring->told_bytes)
            return HX_FAIL(HX_INVALID, "the client says that it has read more of the ring than the server has written");
        uint64_t room = ring->size - (ring->moved_bytes - ring->client_bytes);
        if (!room) {
            HX_TRY(await_client(ring, call));
            continue;
        }
        size_t size = HX_MIN(next_bytes(ring, room), HX_MIN(bytes.size, COPY_BYTES));
        /* Through the cache, where the client will look next. */
        memcpy(ring->bytes + ring->moved_bytes % ring->size, bytes.bytes, size);
        bytes = (hx_span){bytes.bytes + size, bytes.size - size};
        HX_TRY(advance(ring, size, room));
    }
    return HX_OK;
}

hx_status hx_socket_ring_read(hx_socket_ring *ring, hx_call *call, uint64_t total_bytes, hx_group_put *put)
{
    while (ring->moved_bytes < total_bytes) {
        uint64_t ready = ring->client_bytes - ring->moved_bytes;
        if (ready > ring->size || ring->client_bytes > total_bytes)
            return HX_FAIL(HX_INVALID, "the client says that it has written more than the ring or the put holds");
        if (!ready) {
            HX_TRY(await_client(ring, call));
            continue;
        }
        size_t size = next_bytes(ring, ready);
        HX_TRY(hx_group_put_append(put, ring->bytes + ring->moved_bytes % ring->size, size));
        HX_TRY(advance(ring, size, ready));
    }
    return HX_OK;
}

void hx_socket_ring_end(hx_socket_ring *ring)
{
    if (!tell_client(ring, true))
        shutdown(ring->socket, SHUT_RD);
    hear_client(ring); /* or the packets of short transfers would pile up */
}

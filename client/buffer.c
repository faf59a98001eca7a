#include "client/buffer.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/size.h"
#include "rpc/transport/local/proof.h"

#include <endian.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

/* A ring should stay in the CPU's cache. */
enum { RING_BYTES = 4 << 20, MAX_IDLE_RINGS = 8 };
enum { CONFIRM_MS = 1000, CONFIRM_STEP_MS = 5, OFFER_AGAIN_MS = 5000, PROOF_MS = 2000 };

struct hx_client_buffer {
    hx_refcount refs; /* first, as its end frees the buffer */
    hx_link link;     /* among the idle rings */
    hx_client *client;
    uint8_t *bytes;
    uint64_t size;
    int memfd; /* -1 if it cannot be shared */

    pthread_mutex_t mutex; /* guards all below */
    int socket;            /* -1 while it is not registered */
    uint8_t handle[HX_SECRET_BYTES];
    uint64_t next_transfer;
    size_t unconfirmed_cancels;
};

/* ---- Registration. Under the buffer's mutex. */

/* A server closes the socket only when it is done with the buffer, or dead. */
static void receive_confirmations(hx_client_buffer *buffer)
{
    uint64_t transfer;
    for (ssize_t size;
         buffer->socket >= 0 && (size = hx_local_receive(buffer->socket, &transfer, sizeof transfer, NULL)) >= 0;) {
        buffer->unconfirmed_cancels -= size ? buffer->unconfirmed_cancels > 0 : buffer->unconfirmed_cancels;
        if (!size) {
            close(buffer->socket);
            buffer->socket = -1;
        }
    }
}

static hx_status register_at(const hx_client_task *task, hx_client_buffer *buffer, const hx_local_address *address,
                             const uint8_t *ticket)
{
    int socket;
    HX_TRY(hx_local_connect(address, &socket));
    hx_local_packet offer = {HX_LOCAL_MEMFD, {0}}, answer;
    memcpy(offer.secret, ticket, sizeof offer.secret);
    bool is_trusted = !*address->place.sun_path && hx_local_is_same_user(socket);
    hx_status status =
        is_trusted ? HX_OK : hx_local_challenge(socket, ticket, hx_client_task_deadline_in(task, PROOF_MS));
    if (status == HX_OK)
        status = hx_local_ask(socket, &offer, buffer->memfd, hx_client_task_deadline_in(task, INT64_MAX), &answer);
    if (status != HX_OK) {
        shutdown(socket, SHUT_RDWR); /* whoever listens may have this end too */
        close(socket);
        return status;
    }
    memcpy(buffer->handle, answer.secret, sizeof buffer->handle);
    buffer->socket = socket;
    return HX_OK;
}

/* By name, and then by the file that reaches other network namespaces. */
static hx_status register_with(const hx_client_task *task, hx_client_buffer *buffer,
                               const Helixkv__V1__GetLocalSocketResponse *place)
{
    if (place->ticket.len != HX_SECRET_BYTES)
        return HX_FAIL(HX_UNSUPPORTED, "the server's ticket has another size");
    const hx_address *server = &task->client->server.address;
    hx_local_address address;
    HX_TRY(hx_local_address_of_name(place->name, &address));
    hx_status status = register_at(task, buffer, &address, place->ticket.data);
    if (status == HX_OK || !(*place->path || server->is_unix))
        return status;
    hx_path beside;
    HX_TRY(hx_path_format(&beside, "%s" HX_LOCAL_SOCKET_SUFFIX, server->host));
    HX_TRY(hx_local_address_of_path(*place->path ? place->path : beside.text, &address));
    return register_at(task, buffer, &address, place->ticket.data);
}

static bool may_offer(const hx_client *client)
{
    return !client->options.grpc_only && hx_now_ns() >= client->next_sharing_ns;
}

/* A server that is elsewhere, or will not take the buffer, is HX_OK and leaves it unregistered. */
static hx_status offer(const hx_client_task *task, hx_client_buffer *buffer)
{
    if (buffer->socket >= 0 || buffer->memfd < 0 || !may_offer(buffer->client))
        return HX_OK;
    Helixkv__V1__GetLocalSocketRequest request = HELIXKV__V1__GET_LOCAL_SOCKET_REQUEST__INIT;
    ProtobufCMessage *message;
    hx_status status = hx_client_task_call(task, HX_STORE_METHOD("GetLocalSocket"), &request.base,
                                           &helixkv__v1__get_local_socket_response__descriptor, &message);
    if (status == HX_OK) {
        status = register_with(task, buffer, (const Helixkv__V1__GetLocalSocketResponse *)message);
        hx_message_free(message);
    } else if (status != HX_UNSUPPORTED) {
        return status;
    }
    if (status != HX_OK) {
        hx_log(HX_LOG_DEBUG, "cannot share memory with the server: %s", hx_last_error());
        buffer->client->next_sharing_ns = hx_deadline_in_ms(OFFER_AGAIN_MS);
    }
    return HX_OK;
}

/* Waits in steps, since another thread may take the packet that this one is waiting for. */
static hx_status await_confirmations(hx_client_buffer *buffer, int64_t deadline_ns)
{
    for (receive_confirmations(buffer); buffer->unconfirmed_cancels; receive_confirmations(buffer)) {
        if (hx_now_ns() >= deadline_ns)
            return HX_FAIL(HX_BUSY, "the server has not confirmed that it is done with this buffer; wait with "
                                    "hx_client_buffer_reclaim, or use another");
        int socket = buffer->socket;
        pthread_mutex_unlock(&buffer->mutex);
        hx_local_wait(socket, hx_deadline_in_ms(CONFIRM_STEP_MS));
        pthread_mutex_lock(&buffer->mutex);
    }
    return HX_OK;
}

/* ---- Memory */

/* -1 where there can be none. Growing one past the limit on files would raise SIGXFSZ. */
static int create_memfd(uint64_t size)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || size > limit.rlim_cur)
        return -1;
    int fd = memfd_create("helixkv-buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 &&
        (ftruncate(fd, (off_t)size) != 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)) {
        close(fd);
        return -1;
    }
    return fd;
}

static void destroy(hx_refcount *refs)
{
    hx_client_buffer *buffer = (hx_client_buffer *)refs;
    if (buffer->bytes != MAP_FAILED)
        munmap(buffer->bytes, buffer->size);
    if (buffer->socket >= 0)
        close(buffer->socket);
    if (buffer->memfd >= 0)
        close(buffer->memfd);
    free(buffer);
}

static hx_status create(hx_client *client, uint64_t size, hx_client_buffer **buffer_out)
{
    hx_client_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return HX_OUT_OF_MEMORY();
    int memfd = client->options.grpc_only ? -1 : create_memfd(size);
    int flags = MAP_POPULATE | (memfd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    *buffer = (hx_client_buffer){.refs = {1, destroy},
                                 .client = client,
                                 .bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, memfd, 0),
                                 .size = size,
                                 .memfd = memfd,
                                 .mutex = PTHREAD_MUTEX_INITIALIZER,
                                 .socket = -1};
    if (buffer->bytes == MAP_FAILED) {
        destroy(&buffer->refs);
        return HX_FAIL(HX_NO_MEMORY, "the host refused a buffer of %s", hx_size_format(size).text);
    }
    *buffer_out = buffer;
    return HX_OK;
}

hx_status hx_client_buffer_create(hx_client *client, uint64_t size, hx_client_buffer **buffer_out)
{
    uint64_t host_bytes = hx_host_memory_bytes();
    if (!size || size > host_bytes)
        return HX_FAIL(HX_INVALID, "a buffer has from 1 byte to this host's %s, not %s",
                       hx_size_format(host_bytes).text, hx_size_format(size).text);
    HX_TRY(create(client, size, buffer_out));
    /* So that the first transfer is as fast as the rest. If the server is away, that transfer offers it. */
    hx_client_task task = hx_client_task_start(client);
    offer(&task, *buffer_out);
    return HX_OK;
}

void *hx_client_buffer_bytes(const hx_client_buffer *buffer)
{
    return buffer->bytes;
}

void hx_client_buffer_free(hx_client_buffer *buffer)
{
    if (buffer)
        hx_refcount_drop(&buffer->refs);
}

hx_status hx_client_buffer_reclaim(hx_client_buffer *buffer, uint32_t timeout_ms)
{
    pthread_mutex_lock(&buffer->mutex);
    hx_status status = await_confirmations(buffer, hx_deadline_in_ms(timeout_ms));
    pthread_mutex_unlock(&buffer->mutex);
    return status;
}

hx_status hx_client_buffer_check(const hx_client_buffer *buffer, const hx_client *client, uint64_t offset,
                                 uint64_t size)
{
    if (buffer->client != client)
        return HX_FAIL(HX_INVALID, "the buffer belongs to another client");
    if (offset > buffer->size || size > buffer->size - offset)
        return HX_FAIL(HX_INVALID, "%" PRIu64 " bytes at offset %" PRIu64 " are outside the buffer's %" PRIu64, size,
                       offset, buffer->size);
    return HX_OK;
}

hx_refcount *hx_client_buffer_refs(hx_client_buffer *buffer)
{
    return &buffer->refs;
}

/* ---- Rings */

/* NULL if there is none, and no use in making one. */
static hx_client_buffer *take_ring(hx_client *client)
{
    hx_client_buffer *ring = NULL;
    pthread_mutex_lock(&client->mutex);
    if (client->idle_ring_count) {
        ring = HX_CONTAINER(client->idle_rings.prev, hx_client_buffer, link);
        hx_list_remove(&ring->link);
        client->idle_ring_count--;
    }
    pthread_mutex_unlock(&client->mutex);
    if (!ring && may_offer(client))
        create(client, RING_BYTES, &ring);
    return ring;
}

static void keep_ring(hx_client_buffer *ring)
{
    hx_client *client = ring->client;
    pthread_mutex_lock(&client->mutex);
    bool kept = client->idle_ring_count < MAX_IDLE_RINGS;
    if (kept) {
        hx_list_insert_before(&client->idle_rings, &ring->link);
        client->idle_ring_count++;
    }
    pthread_mutex_unlock(&client->mutex);
    if (!kept)
        hx_client_buffer_free(ring);
}

void hx_rings_free(hx_client *client)
{
    HX_LIST_EACH (link, &client->idle_rings)
        hx_client_buffer_free(HX_CONTAINER(link, hx_client_buffer, link));
}

/* ---- Shared regions */

void hx_shared_region_lend(hx_caller_memory memory, uint64_t size, hx_shared_region *shared_out)
{
    *shared_out = (hx_shared_region){.is_shared = true, .lent = memory, .region = HELIXKV__V1__REGION__INIT};
    const hx_caller_memory *address = &shared_out->lent;
    memcpy(shared_out->handle, &address, sizeof(void *));
    shared_out->region.handle = (ProtobufCBinaryData){sizeof shared_out->handle, shared_out->handle};
    shared_out->region.size = size;
}

hx_status hx_shared_region_begin(const hx_client_task *task, const hx_client_transfer *transfer,
                                 hx_shared_region *shared_out)
{
    *shared_out = (hx_shared_region){.region = HELIXKV__V1__REGION__INIT};
    bool ring = !transfer->buffer;
    hx_client_buffer *buffer = ring ? take_ring(task->client) : transfer->buffer;
    if (!buffer)
        return HX_OK;
    if (task->client->embedded) {
        hx_shared_region_lend((hx_caller_memory){.bytes = buffer->bytes + transfer->offset}, transfer->size,
                              shared_out);
        shared_out->buffer = buffer;
        return HX_OK;
    }
    pthread_mutex_lock(&buffer->mutex);
    hx_status status = await_confirmations(buffer, hx_client_task_deadline_in(task, CONFIRM_MS));
    if (status == HX_OK)
        status = offer(task, buffer);
    if (status == HX_OK && buffer->socket >= 0) {
        shared_out->is_shared = true;
        shared_out->buffer = buffer;
        memcpy(shared_out->handle, buffer->handle, sizeof buffer->handle);
        shared_out->region.handle = (ProtobufCBinaryData){sizeof shared_out->handle, shared_out->handle};
        shared_out->region.offset = ring ? 0 : transfer->offset;
        shared_out->region.size = ring ? buffer->size : transfer->size;
        shared_out->region.transfer = buffer->next_transfer++;
        shared_out->region.ring = ring;
    }
    pthread_mutex_unlock(&buffer->mutex);
    if (ring && !shared_out->buffer)
        keep_ring(buffer);
    return status;
}

static bool cancel_transfer(const hx_shared_region *shared)
{
    hx_client_buffer *buffer = shared->buffer;
    hx_error cause;
    hx_error_save(&cause, HX_UNAVAILABLE);
    pthread_mutex_lock(&buffer->mutex);
    /* Or the registration has ended since, which confirms it. */
    if (buffer->socket >= 0 && !memcmp(buffer->handle, shared->handle, sizeof buffer->handle)) {
        uint64_t packet = htole64(shared->region.transfer);
        buffer->unconfirmed_cancels++;
        if (!hx_local_send(buffer->socket, &packet, sizeof packet, -1))
            shutdown(buffer->socket, SHUT_WR); /* cancels every call on it */
    }
    hx_status status =
        await_confirmations(buffer, hx_deadline_in_ms(HX_MIN(CONFIRM_MS, buffer->client->options.timeout_ms)));
    pthread_mutex_unlock(&buffer->mutex);
    hx_error_restore(&cause);
    return status == HX_OK;
}

bool hx_shared_region_end(hx_shared_region *shared, hx_status status)
{
    if (shared->buffer && !shared->region.ring)
        return status == HX_OK || cancel_transfer(shared);
    /* Nobody else sees a ring, so one that the server may still have is simply dropped. */
    if (shared->buffer && status == HX_OK)
        keep_ring(shared->buffer);
    else
        hx_client_buffer_free(shared->buffer);
    return true;
}

#include "rpc/dataplane/memory_regions.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/hex.h"
#include "base/log.h"
#include "base/size.h"
#include "base/thread.h"
#include "gpu/ipc/page_layout.h"
#include "rpc/dataplane/device_buffer.h"
#include "rpc/transport/local/proof.h"
#include "rpc/transport/message.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* docs/reference/protocols.md states these limits. Each registration takes a descriptor and a mapping. */
enum { DESCRIPTOR_SHARE = 4, MIN_REGISTRATIONS = 512, MAX_REGISTRATIONS = 8192, HANDSHAKE_MS = 10 * 1000 };
enum { MAX_WITHOUT_TICKET = 64 /* connections of each other user */ };
enum { REGISTRATIONS_PER_CALL_CONNECTION = 4 };
enum { STACK_BYTES = 4 << 20 /* the CUDA driver starts on it */ };

/* A buffer belongs to the tenant whose ticket came with it. Tenants share the limits equally. */
typedef struct tenant_usage {
    uint8_t ticket[HX_SECRET_BYTES];
    uint64_t count, mapped_bytes, call_connections;
} tenant_usage;

struct hx_memory_regions {
    char name[sizeof HX_LOCAL_SOCKET_PREFIX + (size_t)2 * HX_SECRET_BYTES];
    uint32_t tenant_count;
    uint64_t max_bytes; /* of each tenant */
    hx_local_file file;
    hx_local_calls *calls;
    hx_local_listener *listener;
    int poller, stop_event;
    hx_importer *importer;
    pthread_t watcher;
    atomic_bool stopping;

    pthread_mutex_t mutex; /* guards all below, and the registrations */
    pthread_cond_t emptied;
    hx_link registrations;
    hx_counter count, mapped_bytes, device_count;
    tenant_usage tenants[]; /* a tenant each */
};

/* What counts against a tenant's bytes. An engine registers one memfd for each of its layer groups, and they share it.
 */
typedef struct mapping {
    size_t users;
    ino_t inode;
    uint8_t *bytes; /* NULL for tensors on a GPU, and until it has been mapped */
    uint64_t size;
} mapping;

/* Each has a thread while it begins and while it ends, so that mapping a large buffer delays nobody else's cancel. */
typedef struct hx_registration {
    hx_link link;
    hx_memory_regions *table;
    tenant_usage *tenant; /* while it counts there */
    int socket;
    uid_t user;
    mapping *memory;    /* once it counts */
    hx_imported *pages; /* paged tensors, in `memory` or on a GPU */
    bool has_planes;
    bool is_ring; /* its socket then carries the positions of one call at a time, and no cancels */
    hx_socket_ring ring;
    bool is_for_calls; /* so it has no memory, and is never usable */
    bool usable;
    pthread_cond_t unused; /* once it is not usable, and its last region has been released */
    uint8_t handle[HX_SECRET_BYTES];
    uint64_t first_transfer; /* earlier ones may not start: a cancel can overtake its call */
    hx_link regions;
} registration;

static uint64_t most_registrations(void)
{
    struct rlimit descriptors = {0};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    return HX_MIN(HX_MAX(descriptors.rlim_cur / DESCRIPTOR_SHARE, MIN_REGISTRATIONS), MAX_REGISTRATIONS);
}

static hx_status make_secret(uint8_t secret_out[HX_SECRET_BYTES])
{
    return getrandom(secret_out, HX_SECRET_BYTES, 0) == HX_SECRET_BYTES ? HX_OK : hx_file_fail("get", "random bytes");
}

/* ---- Regions */

static hx_status find_region(hx_memory_regions *table, uint32_t tenant, const Helixkv__V1__Region *named,
                             hx_region *region)
{
    HX_LIST_EACH (link, &table->registrations) {
        registration *owner = HX_CONTAINER(link, registration, link);
        if (!owner->usable || owner->tenant != &table->tenants[tenant] ||
            CRYPTO_memcmp(owner->handle, named->handle.data, HX_SECRET_BYTES) != 0)
            continue;
        size_t block_count = !owner->pages ? 0 : owner->has_planes ? named->n_block_numbers : named->n_block_offsets;
        if (named->n_block_offsets + named->n_block_numbers > block_count ||
            (owner->pages && (named->offset || named->size)))
            return HX_FAIL(HX_INVALID, "a region has block_offsets in a device buffer, block_numbers in one with "
                                       "planes, and an offset and a size in a plain memfd");
        if (named->offset > owner->memory->size || named->size > owner->memory->size - named->offset)
            return HX_FAIL(HX_INVALID,
                           "a region of %" PRIu64 " bytes at offset %" PRIu64 " is outside its buffer of %" PRIu64,
                           named->size, named->offset, owner->memory->size);
        if (named->transfer < owner->first_transfer)
            return HX_FAIL(HX_UNAVAILABLE, "this transfer, or a later one, was cancelled; use a higher number");
        if (owner->is_ring && (!named->ring || !hx_list_empty(&owner->regions)))
            return HX_FAIL(HX_INVALID, "a buffer that was registered as a ring serves one call at a time, as a ring");
        *region = (hx_region){owner->pages ? NULL : owner->memory->bytes + named->offset,
                              named->size,
                              named->ring,
                              owner->pages,
                              owner->has_planes ? named->block_numbers : named->block_offsets,
                              block_count,
                              .owner = owner,
                              .transfer = named->transfer};
        if (owner->is_ring) {
            owner->ring = (hx_socket_ring){region->bytes, region->size, owner->socket, .transfer = named->transfer};
            region->socket_ring = &owner->ring;
        }
        hx_list_insert_before(&owner->regions, &region->link);
        return HX_OK;
    }
    return HX_FAIL(HX_UNAVAILABLE, "no buffer has this handle; register it again");
}

static hx_status check_blocks(const hx_region *region)
{
    return hx_page_layout_check_blocks(hx_imported_layout(region->pages), region->blocks, region->block_count);
}

/* A GPU that was given up may yet wake, so its client is told nothing that would let it reuse the pages. */
static bool has_hung(const registration *own)
{
    return own->pages && hx_imported_has_hung(own->pages);
}

hx_status hx_region_acquire(hx_memory_regions *table, uint32_t tenant, const Helixkv__V1__Region *named,
                            hx_region **region_out)
{
    if (named->handle.len != HX_SECRET_BYTES)
        return HX_FAIL(HX_INVALID, "a region's handle has %d bytes, not %zu", HX_SECRET_BYTES, named->handle.len);
    if (named->ring && !named->size)
        return HX_FAIL(HX_INVALID, "a ring cannot be empty");
    if (!table)
        return HX_FAIL(HX_UNAVAILABLE, "this server has no buffers; use Get and Put");
    hx_region *region = malloc(sizeof *region);
    if (!region)
        return HX_OUT_OF_MEMORY();
    pthread_mutex_lock(&table->mutex);
    hx_status status = find_region(table, tenant, named, region);
    pthread_mutex_unlock(&table->mutex);
    if (status != HX_OK)
        free(region);
    else if (region->pages && (status = check_blocks(region)) != HX_OK)
        hx_region_release(region);
    else
        *region_out = region;
    return status;
}

hx_status hx_region_of_caller(const Helixkv__V1__Region *named, hx_region **region_out)
{
    const hx_caller_memory *memory;
    memcpy(&memory, named->handle.data, sizeof(void *));
    hx_region *region = malloc(sizeof *region + (memory->bytes ? 0 : HX_CHUNK_BYTES));
    if (!region)
        return HX_OUT_OF_MEMORY();
    *region = memory->bytes ? (hx_region){.bytes = memory->bytes + named->offset, .size = named->size}
                            : (hx_region){.size = named->size, .source = memory, .scratch = (uint8_t *)(region + 1)};
    *region_out = region;
    return HX_OK;
}

/* Stops the calls of this number, and confirms once the last has released its region. Under the mutex. */
static void cancel(registration *owner, uint64_t transfer, unsigned confirmations)
{
    HX_LIST_EACH (link, &owner->regions) {
        hx_region *region = HX_CONTAINER(link, hx_region, link);
        if (region->transfer == transfer) {
            region->cancelled = true;
            region->confirmations += confirmations;
            confirmations = 0;
        }
    }
    uint64_t packet = htole64(transfer);
    for (; confirmations > 0 && !has_hung(owner); confirmations--)
        if (!hx_local_send(owner->socket, &packet, sizeof packet, -1))
            shutdown(owner->socket, SHUT_RD); /* ends the registration, which confirms everything */
}

void hx_region_release(hx_region *region)
{
    if (!region || !region->owner) {
        free(region);
        return;
    }
    /* A failure of the GPU is for good, so it ends the registration. The client can make another, or do without. */
    if (region->pages && hx_imported_has_failed(region->pages)) {
        hx_log(HX_LOG_WARNING, "dropping a client's device buffer: %s", hx_last_error());
        shutdown(region->owner->socket, SHUT_RD);
    }
    if (region->socket_ring)
        hx_socket_ring_end(region->socket_ring);
    hx_memory_regions *table = region->owner->table;
    pthread_mutex_lock(&table->mutex);
    hx_list_remove(&region->link);
    if (region->cancelled)
        cancel(region->owner, region->transfer, region->confirmations);
    if (hx_list_empty(&region->owner->regions))
        pthread_cond_signal(&region->owner->unused);
    pthread_mutex_unlock(&table->mutex);
    free(region);
}

/* ---- A registration's beginning and end */

/* Under the mutex. */
static mapping *find_mapping(const hx_memory_regions *table, const tenant_usage *tenant, ino_t inode, uint64_t size)
{
    HX_LIST_EACH (link, &table->registrations) {
        const registration *other = HX_CONTAINER(link, registration, link);
        if (other->usable && other->tenant == tenant && other->memory->bytes && other->memory->inode == inode &&
            other->memory->size == size)
            return other->memory;
    }
    return NULL;
}

/* The inode is that of a memfd, or 0. */
static hx_status reserve(registration *own, tenant_usage *tenant, ino_t inode, uint64_t size)
{
    hx_memory_regions *table = own->table;
    uint64_t max_count = most_registrations() / table->tenant_count;
    mapping *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return HX_OUT_OF_MEMORY();
    *fresh = (mapping){.inode = inode, .size = size};
    pthread_mutex_lock(&table->mutex);
    mapping *shared = inode ? find_mapping(table, tenant, inode, size) : NULL;
    uint64_t added = shared ? 0 : size;
    if (tenant->count < max_count && added <= table->max_bytes - tenant->mapped_bytes) {
        own->tenant = tenant;
        own->memory = shared ? shared : fresh;
        own->memory->users++;
        tenant->count++;
        tenant->mapped_bytes += added;
        table->mapped_bytes += added;
    }
    pthread_mutex_unlock(&table->mutex);
    if (own->memory != fresh)
        free(fresh);
    if (!own->tenant)
        return HX_FAIL(
            HX_BUSY, "the registered buffers would be more than this host's %s or %" PRIu64 " for a tenant; free some",
            hx_size_format(table->max_bytes).text, max_count);
    return HX_OK;
}

static void unreserve(registration *own)
{
    hx_memory_regions *table = own->table;
    mapping *memory = own->memory;
    pthread_mutex_lock(&table->mutex);
    bool is_last = --memory->users == 0;
    pthread_mutex_unlock(&table->mutex);
    if (is_last && memory->bytes)
        munmap(memory->bytes, memory->size);
    uint64_t freed = is_last ? memory->size : 0;
    pthread_mutex_lock(&table->mutex);
    own->tenant->count--;
    own->tenant->mapped_bytes -= freed;
    table->mapped_bytes -= freed;
    own->tenant = NULL;
    pthread_mutex_unlock(&table->mutex);
    if (is_last)
        free(memory);
}

/* Touching a page that a file no longer has raises SIGBUS. So does a hole in a hugetlb file when no page is free. */
static hx_status map_memfd(registration *own, tenant_usage *tenant, int fd)
{
    struct statfs filesystem;
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(fd, &filesystem) != 0 || filesystem.f_type != TMPFS_MAGIC)
        return HX_FAIL(HX_INVALID, "a buffer must be a memfd, without MFD_HUGETLB and sealed with F_SEAL_SHRINK");
    if (fstat(fd, &file) != 0 || file.st_size == 0)
        return HX_FAIL(HX_INVALID, "the buffer is empty; give it its size before registering it");
    size_t size = (size_t)file.st_size;
    HX_TRY(reserve(own, tenant, file.st_ino, size));
    if (own->memory->bytes)
        return HX_OK;
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return hx_file_fail("map", "the buffer for writing");
    own->memory->bytes = bytes;
    madvise(bytes, size, MADV_DONTDUMP);
    /* Takes the page faults now, unless that would allocate the client's memory on the server's account. */
    if (file.st_blocks * S_BLKSIZE >= file.st_size)
        madvise(bytes, size, MADV_POPULATE_WRITE);
    return HX_OK;
}

/* They are in the memfd if there is one. */
static hx_status import_tensors(registration *own, tenant_usage *tenant, int fd, const uint8_t *description,
                                size_t size)
{
    hx_device_buffer *buffer;
    HX_TRY(hx_device_buffer_read(description, size, fd >= 0, &buffer));
    hx_status status = fd >= 0 ? map_memfd(own, tenant, fd) : reserve(own, tenant, 0, HX_DEVICE_BUFFER_CHARGE_BYTES);
    buffer->options.host = status == HX_OK ? (struct iovec){own->memory->bytes, own->memory->size} : (struct iovec){0};
    own->has_planes = buffer->has_planes;
    if (status == HX_OK)
        status = hx_imported_open(own->table->importer, &buffer->options, &own->pages);
    own->table->device_count += status == HX_OK && fd < 0;
    free(buffer);
    return status;
}

static tenant_usage *tenant_with_ticket(hx_memory_regions *table, const uint8_t *ticket)
{
    for (uint32_t i = 0; i < table->tenant_count; i++)
        if (CRYPTO_memcmp(ticket, table->tenants[i].ticket, HX_SECRET_BYTES) == 0)
            return &table->tenants[i];
    return NULL;
}

/* It closes `client_end`, as the connection would otherwise outlive the client. */
static hx_status answer_challenge(const registration *own, const hx_local_packet *challenge, int client_end)
{
    hx_socket_identity identity;
    hx_status status = hx_local_identify_client(client_end, &identity);
    close(client_end);
    HX_TRY(status);
    for (uint32_t i = 0; i < own->table->tenant_count; i++) {
        const uint8_t *ticket = own->table->tenants[i].ticket;
        hx_local_packet signature;
        HX_TRY(hx_local_sign(HX_LOCAL_CHALLENGE, ticket, &identity, &signature));
        if (CRYPTO_memcmp(&signature, challenge, sizeof signature) != 0)
            continue;
        HX_TRY(hx_local_sign(HX_LOCAL_ACCEPTED, ticket, &identity, &signature));
        hx_local_send(own->socket, &signature, sizeof signature, -1);
        return HX_OK;
    }
    return HX_FAIL(HX_INVALID, "the challenge is not signed with a ticket of this server's and this host's boot id");
}

typedef struct handshake_packet {
    hx_local_packet head;
    uint8_t description[HX_MAX_DEVICE_BUFFER_BYTES];
} handshake_packet;

/* The size of the description, which is negative if not even a head came. */
static ssize_t receive_handshake(const registration *own, handshake_packet *packet_out, int *fd_out)
{
    *fd_out = -1;
    bool came = hx_local_wait(own->socket, hx_deadline_in_ms(HANDSHAKE_MS));
    return (came ? hx_local_receive(own->socket, packet_out, sizeof *packet_out, fd_out) : 0) -
           (ssize_t)sizeof packet_out->head;
}

/* It no longer counts as a buffer. */
static hx_status reserve_for_calls(registration *own, tenant_usage *tenant)
{
    hx_memory_regions *table = own->table;
    uint64_t most = most_registrations() / REGISTRATIONS_PER_CALL_CONNECTION / table->tenant_count;
    pthread_mutex_lock(&table->mutex);
    own->is_for_calls = tenant->call_connections < most;
    if (own->is_for_calls) {
        own->tenant = tenant;
        tenant->call_connections++;
        table->count--;
    }
    pthread_mutex_unlock(&table->mutex);
    return own->is_for_calls ? HX_OK
                             : HX_FAIL(HX_BUSY, "a tenant may have %" PRIu64 " connections for calls; use gRPC", most);
}

static hx_status take_registration(registration *own)
{
    handshake_packet packet;
    int fd;
    ssize_t rest = receive_handshake(own, &packet, &fd);
    if (rest == 0 && packet.head.kind == HX_LOCAL_CHALLENGE && fd >= 0) {
        HX_TRY(answer_challenge(own, &packet.head, fd));
        rest = receive_handshake(own, &packet, &fd);
    }
    own->is_ring = rest == 0 && packet.head.kind == HX_LOCAL_RING;
    bool is_memfd = rest == 0 && (packet.head.kind == HX_LOCAL_MEMFD || own->is_ring) && fd >= 0;
    bool is_device = rest > 0 && packet.head.kind == HX_LOCAL_TENSORS;
    bool is_for_calls = rest == 0 && packet.head.kind == HX_LOCAL_CALLS && fd < 0;
    bool is_known = is_memfd || is_device || is_for_calls;
    tenant_usage *tenant = is_known ? tenant_with_ticket(own->table, packet.head.secret) : NULL;
    hx_status status;
    if (!is_known)
        status = HX_FAIL(HX_INVALID, "a registration is the byte 1 or 3 and the ticket, with one descriptor; the "
                                     "byte 2, the ticket and a DeviceBuffer; or the byte 5 and the ticket");
    else if (!tenant)
        status = HX_FAIL(HX_INVALID, "the ticket is not this server's; call GetLocalSocket again");
    else if (is_for_calls)
        status = reserve_for_calls(own, tenant);
    else
        status =
            is_memfd ? map_memfd(own, tenant, fd) : import_tensors(own, tenant, fd, packet.description, (size_t)rest);
    if (fd >= 0)
        close(fd);
    return status == HX_OK ? make_secret(own->handle) : status;
}

/* Under the mutex. */
static void revoke_regions(registration *own)
{
    own->usable = false;
    HX_LIST_EACH (link, &own->regions)
        HX_CONTAINER(link, hx_region, link)->cancelled = true;
}

/* The socket closes last, which tells the client that the server will not touch the buffer again. */
static void *unregister(void *argument)
{
    registration *own = argument;
    hx_memory_regions *table = own->table;
    pthread_mutex_lock(&table->mutex);
    while (!hx_list_empty(&own->regions))
        pthread_cond_wait(&own->unused, &table->mutex);
    pthread_mutex_unlock(&table->mutex);
    bool hung = has_hung(own), on_gpu = own->pages && !own->memory->bytes;
    hx_imported_close(own->pages);
    tenant_usage *caller = own->is_for_calls ? own->tenant : NULL;
    if (own->memory)
        unreserve(own);
    pthread_mutex_lock(&table->mutex);
    int socket = own->socket;
    own->socket = -1;
    table->device_count -= on_gpu;
    if (caller)
        caller->call_connections--;
    else
        table->count--;
    pthread_mutex_unlock(&table->mutex);
    if (!hung)
        close(socket); /* it may block, on a descriptor that the client sent */
    pthread_mutex_lock(&table->mutex);
    hx_list_remove(&own->link);
    free(own);
    if (hx_list_empty(&table->registrations))
        pthread_cond_signal(&table->emptied);
    pthread_mutex_unlock(&table->mutex);
    return NULL;
}

static hx_status watch(const hx_memory_regions *table, int socket, registration *own)
{
    struct epoll_event readable = {.events = own && own->is_ring ? EPOLLRDHUP : EPOLLIN, .data.ptr = own};
    return epoll_ctl(table->poller, EPOLL_CTL_ADD, socket, &readable) == 0 ? HX_OK : hx_file_fail("watch", "a socket");
}

/* The server can open any CUDA IPC handle, and cannot tell whose it is. Under the mutex. */
static hx_status check_not_anothers(const registration *own)
{
    if (!own->pages || own->memory->bytes)
        return HX_OK;
    HX_LIST_EACH (link, &own->table->registrations) {
        const registration *other = HX_CONTAINER(link, registration, link);
        if (other->usable && other->tenant != own->tenant && other->pages &&
            hx_imported_share_allocation(own->pages, other->pages))
            return HX_FAIL(HX_DENIED, "another tenant has registered this GPU memory");
    }
    return HX_OK;
}

/* After success it is the watcher's. */
static hx_status accept_buffer(registration *own)
{
    hx_memory_regions *table = own->table;
    hx_local_packet answer = {HX_LOCAL_ACCEPTED, {0}};
    memcpy(answer.secret, own->handle, sizeof answer.secret);
    pthread_mutex_lock(&table->mutex);
    hx_status status = table->stopping ? HX_FAIL(HX_UNAVAILABLE, "the server is stopping") : check_not_anothers(own);
    if (status == HX_OK)
        status = watch(table, own->socket, own);
    own->usable = status == HX_OK;
    if (own->usable && !hx_local_send(own->socket, &answer, sizeof answer, -1))
        shutdown(own->socket, SHUT_RD);
    pthread_mutex_unlock(&table->mutex);
    return status;
}

static void *run_handshake(void *argument)
{
    registration *own = argument;
    hx_status status = take_registration(own);
    if (status == HX_OK && !own->is_for_calls && (status = accept_buffer(own)) == HX_OK)
        return NULL;
    if (status != HX_OK)
        hx_local_refuse(own->socket);
    else if (hx_local_send(own->socket, &(hx_local_packet){HX_LOCAL_ACCEPTED, {0}}, sizeof(hx_local_packet), -1))
        hx_local_calls_serve(own->table->calls, own->socket);
    return unregister(own);
}

/* ---- The watcher's thread */

/* The client closes the socket to end the registration, and so does anything but a transfer's number. */
static void serve_cancel(registration *own)
{
    hx_memory_regions *table = own->table;
    uint64_t packet = 0;
    pthread_mutex_lock(&table->mutex);
    ssize_t size = own->is_ring ? 0 : hx_local_receive(own->socket, &packet, sizeof packet, NULL);
    bool ended = size >= 0 ? size != sizeof packet : errno != EAGAIN;
    uint64_t transfer = le64toh(packet);
    if (size == sizeof packet) {
        if (transfer >= own->first_transfer)
            own->first_transfer = transfer + (transfer < UINT64_MAX);
        cancel(own, transfer, 1);
    } else if (ended) {
        revoke_regions(own);
    }
    pthread_mutex_unlock(&table->mutex);
    if (!ended)
        return;
    epoll_ctl(table->poller, EPOLL_CTL_DEL, own->socket, NULL);
    if (hx_thread_start_detached("local buffer", unregister, own, STACK_BYTES) != HX_OK)
        unregister(own);
}

static void *watch_sockets(void *argument)
{
    hx_memory_regions *table = argument;
    while (!table->stopping) {
        struct epoll_event event;
        if (epoll_wait(table->poller, &event, 1, -1) == 1 && !table->stopping)
            serve_cancel(event.data.ptr);
    }
    return NULL;
}

/* ---- The listener's thread */

/* Under the mutex. */
static hx_status check_room(const hx_memory_regions *table, uid_t user)
{
    uint64_t most = most_registrations(), without_ticket = 0;
    if (table->count >= most)
        return HX_FAIL(HX_BUSY, "the server has %" PRIu64 " buffers registered already; free some", most);
    HX_LIST_EACH (link, &table->registrations) {
        const registration *other = HX_CONTAINER(link, registration, link);
        without_ticket += other->user == user && !other->tenant;
    }
    if (user != geteuid() && without_ticket >= MAX_WITHOUT_TICKET)
        return HX_FAIL(HX_BUSY, "this user has %d connections that have shown no ticket yet", MAX_WITHOUT_TICKET);
    return HX_OK;
}

static hx_status admit(void *context, int socket)
{
    hx_memory_regions *table = context;
    registration *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (registration){
        .table = table, .socket = socket, .user = hx_local_peer(socket).uid, .unused = PTHREAD_COND_INITIALIZER};
    hx_list_init(&own->regions);
    pthread_mutex_lock(&table->mutex);
    hx_status status = check_room(table, own->user);
    if (status == HX_OK)
        status = hx_thread_start_detached("local buffer", run_handshake, own, STACK_BYTES);
    if (status == HX_OK) {
        hx_list_insert_before(&table->registrations, &own->link);
        table->count++;
    } else {
        free(own);
    }
    pthread_mutex_unlock(&table->mutex);
    return status;
}

/* ---- Open and close */

static hx_status open_importer(hx_memory_regions *table, const hx_store *store)
{
    hx_store_memory memory;
    hx_store_describe_memory(store, &memory);
    return hx_importer_open(&(hx_importer_options){memory.ranges, memory.count, memory.is_pinned, memory.has_disk},
                            &table->importer);
}

static hx_status start(hx_memory_regions *table, const hx_store *store)
{
    uint8_t id[HX_SECRET_BYTES];
    HX_TRY(make_secret(id));
    for (uint32_t i = 0; i < table->tenant_count; i++)
        HX_TRY(make_secret(table->tenants[i].ticket));
    hx_hex_format(id, sizeof id, table->name + strlen(table->name));
    table->poller = epoll_create1(EPOLL_CLOEXEC);
    table->stop_event = eventfd(0, EFD_CLOEXEC);
    if (table->poller < 0 || table->stop_event < 0)
        return hx_file_fail("watch", "sockets");
    HX_TRY(watch(table, table->stop_event, NULL));
    HX_TRY(open_importer(table, store));
    return hx_thread_start("local sockets", watch_sockets, table, &table->watcher);
}

static void free_table(hx_memory_regions *table)
{
    if (table->stop_event >= 0)
        close(table->stop_event);
    if (table->poller >= 0)
        close(table->poller);
    hx_importer_close(table->importer);
    free(table);
}

hx_status hx_memory_regions_open(const hx_store *store, uint32_t tenant_count, hx_local_file file,
                                 hx_local_calls *calls, hx_metrics *metrics, hx_memory_regions **table_out)
{
    hx_memory_regions *table = calloc(1, sizeof *table + tenant_count * sizeof(tenant_usage));
    if (!table)
        return HX_OUT_OF_MEMORY();
    *table = (hx_memory_regions){.name = HX_LOCAL_SOCKET_PREFIX,
                                 .tenant_count = tenant_count,
                                 .file = file,
                                 .calls = calls,
                                 .stop_event = -1,
                                 .poller = -1,
                                 .max_bytes = hx_host_memory_bytes() / tenant_count,
                                 .mutex = PTHREAD_MUTEX_INITIALIZER,
                                 .emptied = PTHREAD_COND_INITIALIZER};
    hx_list_init(&table->registrations);
    hx_status status = start(table, store);
    if (status != HX_OK) {
        free_table(table);
        return status;
    }
    status = hx_local_listener_open(table->name, file, admit, table, &table->listener);
    if (status != HX_OK) {
        hx_memory_regions_close(table);
        return status;
    }
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "buffers", HX_GAUGE, &table->count, "Buffers that clients on this host share.");
    hx_metrics_add(metrics, rpc, "buffer_bytes", HX_GAUGE, &table->mapped_bytes, "The size of those buffers.");
    hx_metrics_add(metrics, rpc, "device_buffers", HX_GAUGE, &table->device_count, "The buffers that are on a GPU.");
    hx_importer_add_metrics(table->importer, metrics);
    *table_out = table;
    return HX_OK;
}

static registration *find_usable(const hx_memory_regions *table)
{
    HX_LIST_EACH (link, &table->registrations)
        if (HX_CONTAINER(link, registration, link)->usable)
            return HX_CONTAINER(link, registration, link);
    return NULL;
}

void hx_memory_regions_close(hx_memory_regions *table)
{
    if (!table)
        return;
    hx_local_listener_close(table->listener);
    table->stopping = true;
    eventfd_write(table->stop_event, 1);
    pthread_join(table->watcher, NULL);
    pthread_mutex_lock(&table->mutex);
    for (registration *own; (own = find_usable(table));) {
        revoke_regions(own);
        pthread_mutex_unlock(&table->mutex);
        unregister(own);
        pthread_mutex_lock(&table->mutex);
    }
    /* The rest have threads. */
    HX_LIST_EACH (link, &table->registrations)
        shutdown(HX_CONTAINER(link, registration, link)->socket, SHUT_RD);
    while (!hx_list_empty(&table->registrations))
        pthread_cond_wait(&table->emptied, &table->mutex);
    pthread_mutex_unlock(&table->mutex);
    free_table(table);
}

Helixkv__V1__GetLocalSocketResponse hx_memory_regions_describe(hx_memory_regions *table, uint32_t tenant)
{
    Helixkv__V1__GetLocalSocketResponse response = HELIXKV__V1__GET_LOCAL_SOCKET_RESPONSE__INIT;
    response.name = table->name;
    if (table->file.is_advertised)
        response.path = (char *)table->file.path;
    response.ticket = (ProtobufCBinaryData){HX_SECRET_BYTES, table->tenants[tenant].ticket};
    return response;
}

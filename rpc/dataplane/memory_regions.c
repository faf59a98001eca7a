#include "rpc/dataplane/memory_regions.h"

#include "base/clock.h"
#include "base/copy.h"
#include "base/file.h"
#include "base/hex.h"
#include "base/log.h"
#include "base/size.h"
#include "base/thread.h"
#include "rpc/dataplane/device_buffer.h"
#include "rpc/transport/local_socket.h"

#include <endian.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* docs/same-host.md states these limits. */
enum { MAX_REGISTRATIONS = 512, HANDSHAKE_MS = 10 * 1000 };
enum { STACK_BYTES = 4 << 20 /* the CUDA driver starts on it */, ACCEPT_PAUSE_US = 10 * 1000 };

/* A buffer belongs to the tenant whose ticket came with it. Tenants share the limits equally. */
typedef struct share {
    uint8_t ticket[HX_SECRET_BYTES];
    uint64_t count, mapped_bytes;
} share;

struct hx_memory_regions {
    char name[sizeof HX_LOCAL_SOCKET_PREFIX + (size_t)2 * HX_SECRET_BYTES];
    uint32_t tenant_count;
    uint64_t max_count, max_bytes; /* of a share */
    int socket;
    pthread_t acceptor;
    atomic_bool stopping;

    pthread_mutex_t mutex; /* guards all below, and the registrations */
    pthread_cond_t changed;
    hx_link registrations;
    hx_counter count, mapped_bytes, device_count;
    share shares[]; /* a tenant each */
};

/* Each has a thread, so that mapping a large buffer delays nobody else's cancel. */
typedef struct hx_registration {
    hx_link link;
    hx_memory_regions *registry;
    share *share; /* once it counts there */
    int socket;
    uint8_t *bytes;
    uint64_t size;        /* of host memory: the buffer, or what is pinned for a device's */
    hx_imported *device;  /* in place of `bytes` */
    pthread_mutex_t turn; /* held by the call that uses `device`; never taken under the registry's mutex */
    bool usable;
    uint8_t handle[HX_SECRET_BYTES];
    uint64_t first_transfer; /* earlier ones may not start: a cancel can overtake its call */
    hx_link regions;
} registration;

static hx_status make_secret(uint8_t secret_out[HX_SECRET_BYTES])
{
    return getrandom(secret_out, HX_SECRET_BYTES, 0) == HX_SECRET_BYTES ? HX_OK : hx_file_fail("get", "random bytes");
}

/* ---- Regions */

static hx_status lend(hx_memory_regions *registry, uint32_t tenant, const Helixkv__V1__Region *named, hx_region *region)
{
    HX_LIST_EACH (link, &registry->registrations) {
        registration *owner = HX_CONTAINER(link, registration, link);
        if (!owner->usable || owner->share != &registry->shares[tenant] ||
            CRYPTO_memcmp(owner->handle, named->handle.data, HX_SECRET_BYTES) != 0)
            continue;
        if (owner->device ? named->offset || named->size : named->n_block_offsets)
            return HX_FAIL(HX_INVALID,
                           "a region has block_offsets in a device buffer, and an offset and a size in a memfd");
        if (named->offset > owner->size || named->size > owner->size - named->offset)
            return HX_FAIL(HX_INVALID,
                           "a region of %" PRIu64 " bytes at offset %" PRIu64 " is outside its buffer of %" PRIu64,
                           named->size, named->offset, owner->size);
        if (named->transfer < owner->first_transfer)
            return HX_FAIL(HX_UNAVAILABLE, "this transfer, or a later one, was cancelled; use a higher number");
        *region = (hx_region){owner->device ? NULL : owner->bytes + named->offset,
                              named->size,
                              named->ring,
                              owner->device,
                              .owner = owner,
                              .transfer = named->transfer};
        hx_list_insert_before(&owner->regions, &region->link);
        return HX_OK;
    }
    return HX_FAIL(HX_UNAVAILABLE, "no buffer has this handle; register it again");
}

static hx_status begin_on_device(hx_region *region, const Helixkv__V1__Region *named)
{
    hx_imported *device = region->device;
    pthread_mutex_lock(&region->owner->turn);
    region->size = named->n_block_offsets * hx_imported_layers(device) * hx_imported_row_bytes(device);
    return hx_imported_begin(device, named->block_offsets, named->n_block_offsets);
}

/* A failure of the GPU is for good, so it ends the registration. The client can make another, or do without. */
static void end_on_device(const hx_region *region)
{
    hx_error outcome; /* of the call, whose text must survive */
    hx_error_save(&outcome, HX_IO);
    if (hx_imported_flush(region->device) != HX_OK) {
        hx_log(HX_LOG_WARNING, "dropping a client's device buffer: %s", hx_last_error());
        shutdown(region->owner->socket, SHUT_RD);
    }
    (void)hx_error_restore(&outcome);
    pthread_mutex_unlock(&region->owner->turn);
}

hx_status hx_memory_regions_borrow(hx_memory_regions *registry, uint32_t tenant, const Helixkv__V1__Region *named,
                                   hx_region **region_out)
{
    if (named->handle.len != HX_SECRET_BYTES)
        return HX_FAIL(HX_INVALID, "a region's handle has %d bytes, not %zu", HX_SECRET_BYTES, named->handle.len);
    if (named->ring && !named->size)
        return HX_FAIL(HX_INVALID, "a ring cannot be empty");
    if (!registry)
        return HX_FAIL(HX_UNAVAILABLE, "this server has no buffers; use Get and Put");
    hx_region *region = malloc(sizeof *region);
    if (!region)
        return HX_OUT_OF_MEMORY();
    pthread_mutex_lock(&registry->mutex);
    hx_status status = lend(registry, tenant, named, region);
    pthread_mutex_unlock(&registry->mutex);
    if (status != HX_OK)
        free(region);
    else if (region->device && (status = begin_on_device(region, named)) != HX_OK)
        hx_region_return(region);
    else
        *region_out = region;
    return status;
}

hx_status hx_region_check(const hx_region *region)
{
    return region->cancelled ? HX_FAIL(HX_UNAVAILABLE, "the client took its buffer back") : HX_OK;
}

hx_status hx_region_check_part(const hx_region *region, const hx_part *part, bool by_layer)
{
    if (!region || !region->device)
        return HX_OK;
    uint32_t layers = hx_imported_layers(region->device);
    uint64_t row_bytes = hx_imported_row_bytes(region->device);
    if (by_layer)
        return HX_FAIL(HX_INVALID, "a get into a device buffer cannot be by_layer");
    if (layers != part->slice.layers.count || row_bytes != part->row_bytes ||
        region->size != (uint64_t)part->blocks.count * part->block_bytes)
        return HX_FAIL(HX_INVALID,
                       "the part has %u blocks of %u layers of %zu bytes, but the device buffer's region has %" PRIu64
                       " of %u of %" PRIu64,
                       part->blocks.count, part->slice.layers.count, part->row_bytes, region->size / layers / row_bytes,
                       layers, row_bytes);
    return HX_OK;
}

hx_status hx_region_write(const hx_region *region, uint64_t offset, const void *bytes, size_t size)
{
    if (region->device)
        return hx_imported_write(region->device, offset, bytes, size);
    hx_copy_streaming(region->bytes + offset, bytes, size);
    return HX_OK;
}

hx_status hx_region_flush(const hx_region *region)
{
    return region->device ? hx_imported_flush(region->device) : HX_OK;
}

hx_status hx_region_read(const hx_region *region, uint64_t offset, size_t *size, const void **bytes_out)
{
    if (region->device)
        return hx_imported_read(region->device, size, bytes_out);
    *bytes_out = region->bytes + offset;
    return HX_OK;
}

/* Stops the calls of this number, and confirms once the last has returned its region. Under the mutex. */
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
    for (; confirmations > 0; confirmations--)
        if (!hx_local_send(owner->socket, &packet, sizeof packet, -1))
            shutdown(owner->socket, SHUT_RD); /* ends the registration, which confirms everything */
}

void hx_region_return(hx_region *region)
{
    if (!region)
        return;
    if (region->device)
        end_on_device(region);
    hx_memory_regions *registry = region->owner->registry;
    pthread_mutex_lock(&registry->mutex);
    hx_list_remove(&region->link);
    if (region->cancelled) {
        cancel(region->owner, region->transfer, region->confirmations);
        pthread_cond_broadcast(&registry->changed);
    }
    pthread_mutex_unlock(&registry->mutex);
    free(region);
}

/* ---- A registration's thread */

static hx_status reserve(registration *own, share *tenant, uint64_t size)
{
    hx_memory_regions *registry = own->registry;
    pthread_mutex_lock(&registry->mutex);
    if (tenant->count < registry->max_count && size <= registry->max_bytes - tenant->mapped_bytes) {
        own->share = tenant;
        own->size = size;
        tenant->count++;
        tenant->mapped_bytes += size;
        registry->mapped_bytes += size;
    }
    pthread_mutex_unlock(&registry->mutex);
    if (!own->share)
        return HX_FAIL(
            HX_BUSY, "the registered buffers would be more than this host's %s or %" PRIu64 " for a tenant; free some",
            hx_size_format(registry->max_bytes).text, registry->max_count);
    return HX_OK;
}

/* Touching a page that a file no longer has raises SIGBUS. So does a hole in a hugetlb file when no page is free. */
static hx_status map_memfd(registration *own, share *tenant, int fd)
{
    struct statfs filesystem;
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(fd, &filesystem) != 0 || filesystem.f_type != TMPFS_MAGIC)
        return HX_FAIL(HX_INVALID, "a buffer must be a memfd, without MFD_HUGETLB and sealed with F_SEAL_SHRINK");
    if (fstat(fd, &file) != 0 || file.st_size == 0)
        return HX_FAIL(HX_INVALID, "the buffer is empty; give it its size before registering it");
    HX_TRY(reserve(own, tenant, (uint64_t)file.st_size));
    void *bytes = mmap(NULL, own->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return hx_file_fail("map", "the buffer for writing");
    own->bytes = bytes;
    madvise(bytes, own->size, MADV_DONTDUMP);
    /* Takes the page faults now, unless that would allocate the client's memory on the server's account. */
    if (file.st_blocks * S_BLKSIZE >= file.st_size)
        madvise(bytes, own->size, MADV_POPULATE_WRITE);
    return HX_OK;
}

static hx_status import_tensors(registration *own, share *tenant, const uint8_t *description, size_t size)
{
    hx_device_buffer *buffer;
    HX_TRY(hx_device_buffer_read(description, size, &buffer));
    hx_status status = reserve(own, tenant, buffer->options.staging_bytes);
    if (status == HX_OK)
        status = hx_imported_open(&buffer->options, &own->device);
    own->registry->device_count += status == HX_OK;
    free(buffer);
    return status;
}

static share *share_with_ticket(hx_memory_regions *registry, const uint8_t *ticket)
{
    for (uint32_t i = 0; i < registry->tenant_count; i++)
        if (CRYPTO_memcmp(ticket, registry->shares[i].ticket, HX_SECRET_BYTES) == 0)
            return &registry->shares[i];
    return NULL;
}

static hx_status take_buffer(registration *own)
{
    struct {
        hx_local_packet head;
        uint8_t description[HX_MAX_DEVICE_BUFFER_BYTES];
    } packet;
    int fd = -1;
    bool came = hx_local_wait(own->socket, hx_deadline_in_ms(HANDSHAKE_MS));
    ssize_t rest =
        (came ? hx_local_receive(own->socket, &packet, sizeof packet, &fd) : 0) - (ssize_t)sizeof packet.head;
    bool is_memfd = rest == 0 && packet.head.kind == HX_LOCAL_MEMFD && fd >= 0;
    bool is_device = rest > 0 && packet.head.kind == HX_LOCAL_CUDA_IPC && fd < 0;
    share *tenant = is_memfd || is_device ? share_with_ticket(own->registry, packet.head.secret) : NULL;
    hx_status status;
    if (!is_memfd && !is_device)
        status = HX_FAIL(HX_INVALID, "a registration is the byte 1 and the ticket, with one descriptor, or the byte 2, "
                                     "the ticket and a DeviceBuffer");
    else if (!tenant)
        status = HX_FAIL(HX_INVALID, "the ticket is not this server's; call GetLocalSocket again");
    else
        status = is_memfd ? map_memfd(own, tenant, fd) : import_tensors(own, tenant, packet.description, (size_t)rest);
    if (fd >= 0)
        close(fd);
    return status == HX_OK ? make_secret(own->handle) : status;
}

static void send_refusal(int socket)
{
    char packet[1 + HX_ERROR_BYTES];
    int size = snprintf(packet, sizeof packet, "%c%s", HX_LOCAL_REFUSED, hx_last_error());
    hx_local_send(socket, packet, (size_t)size, -1);
}

/* Until the client closes the socket, or sends anything but a transfer's number. */
static void serve_cancels(registration *own)
{
    hx_local_packet answer = {HX_LOCAL_ACCEPTED, {0}};
    memcpy(answer.secret, own->handle, sizeof answer.secret);
    pthread_mutex_lock(&own->registry->mutex);
    own->usable = hx_local_send(own->socket, &answer, sizeof answer, -1);
    pthread_mutex_unlock(&own->registry->mutex);
    for (uint64_t packet; own->usable && hx_local_wait(own->socket, INT64_MAX) &&
                          hx_local_receive(own->socket, &packet, sizeof packet, NULL) == sizeof packet;) {
        uint64_t transfer = le64toh(packet);
        pthread_mutex_lock(&own->registry->mutex);
        if (transfer >= own->first_transfer)
            own->first_transfer = transfer + (transfer < UINT64_MAX);
        cancel(own, transfer, 1);
        pthread_mutex_unlock(&own->registry->mutex);
    }
}

/* The socket closes last, which tells the client that the server will not touch the buffer again. */
static void unregister(registration *own)
{
    hx_memory_regions *registry = own->registry;
    pthread_mutex_lock(&registry->mutex);
    own->usable = false;
    HX_LIST_EACH (link, &own->regions)
        HX_CONTAINER(link, hx_region, link)->cancelled = true;
    while (!hx_list_empty(&own->regions))
        pthread_cond_wait(&registry->changed, &registry->mutex);
    pthread_mutex_unlock(&registry->mutex);
    if (own->bytes)
        munmap(own->bytes, own->size);
    hx_imported_close(own->device);
    pthread_mutex_lock(&registry->mutex);
    hx_list_remove(&own->link);
    if (own->share) {
        own->share->count--;
        own->share->mapped_bytes -= own->size;
    }
    registry->mapped_bytes -= own->size;
    registry->device_count -= own->device != NULL;
    registry->count--;
    close(own->socket);
    free(own);
    pthread_cond_broadcast(&registry->changed);
    pthread_mutex_unlock(&registry->mutex);
}

static void *run_registration(void *argument)
{
    registration *own = argument;
    if (take_buffer(own) == HX_OK)
        serve_cancels(own);
    else
        send_refusal(own->socket);
    unregister(own);
    return NULL;
}

/* ---- The acceptor */

static hx_status admit(hx_memory_regions *registry, int socket)
{
    if (!hx_local_is_same_user(socket))
        return HX_FAIL(HX_UNSUPPORTED, "the server runs as another user; use Get and Put");
    if (registry->count >= MAX_REGISTRATIONS)
        return HX_FAIL(HX_BUSY, "the server has %d buffers registered already; free some", MAX_REGISTRATIONS);
    registration *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (registration){.registry = registry, .socket = socket, .turn = PTHREAD_MUTEX_INITIALIZER};
    hx_list_init(&own->regions);
    pthread_mutex_lock(&registry->mutex);
    hx_status status = hx_thread_start_detached("local buffer", run_registration, own, STACK_BYTES);
    if (status == HX_OK) {
        hx_list_insert_before(&registry->registrations, &own->link);
        registry->count++;
    } else {
        free(own);
    }
    pthread_mutex_unlock(&registry->mutex);
    return status;
}

static void *accept_clients(void *argument)
{
    hx_memory_regions *registry = argument;
    while (hx_local_wait(registry->socket, INT64_MAX) && !registry->stopping) {
        int socket = accept4(registry->socket, NULL, NULL, SOCK_CLOEXEC);
        if (socket < 0) {
            usleep(ACCEPT_PAUSE_US); /* out of descriptors */
        } else if (admit(registry, socket) != HX_OK) {
            send_refusal(socket);
            /* An unread packet would turn the close into a reset, which hides the refusal. */
            shutdown(socket, SHUT_RD);
            hx_local_receive(socket, NULL, 0, NULL);
            close(socket);
        }
    }
    return NULL;
}

static hx_status start(hx_memory_regions *registry)
{
    uint8_t id[HX_SECRET_BYTES];
    HX_TRY(make_secret(id));
    for (uint32_t i = 0; i < registry->tenant_count; i++)
        HX_TRY(make_secret(registry->shares[i].ticket));
    hx_hex_format(id, sizeof id, registry->name + strlen(registry->name));
    HX_TRY(hx_local_listen(registry->name, &registry->socket));
    hx_status started = hx_thread_start("local acceptor", accept_clients, registry, &registry->acceptor);
    if (started != HX_OK)
        close(registry->socket);
    return started;
}

hx_status hx_memory_regions_open(uint32_t tenant_count, hx_metrics *metrics, hx_memory_regions **registry_out)
{
    hx_memory_regions *registry = calloc(1, sizeof *registry + tenant_count * sizeof(share));
    if (!registry)
        return HX_OUT_OF_MEMORY();
    *registry = (hx_memory_regions){.name = HX_LOCAL_SOCKET_PREFIX,
                                    .tenant_count = tenant_count,
                                    .max_count = MAX_REGISTRATIONS / tenant_count,
                                    .max_bytes = hx_host_memory_bytes() / tenant_count,
                                    .mutex = PTHREAD_MUTEX_INITIALIZER,
                                    .changed = PTHREAD_COND_INITIALIZER};
    hx_list_init(&registry->registrations);
    hx_status status = start(registry);
    if (status != HX_OK) {
        free(registry);
        return status;
    }
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "buffers", HX_GAUGE, &registry->count, "Buffers that clients on this host share.");
    hx_metrics_add(metrics, rpc, "buffer_bytes", HX_GAUGE, &registry->mapped_bytes, "The size of those buffers.");
    hx_metrics_add(metrics, rpc, "device_buffers", HX_GAUGE, &registry->device_count, "The buffers that are on a GPU.");
    *registry_out = registry;
    return HX_OK;
}

void hx_memory_regions_close(hx_memory_regions *registry)
{
    if (!registry)
        return;
    registry->stopping = true;
    shutdown(registry->socket, SHUT_RDWR);
    pthread_join(registry->acceptor, NULL);
    close(registry->socket);
    pthread_mutex_lock(&registry->mutex);
    HX_LIST_EACH (link, &registry->registrations)
        shutdown(HX_CONTAINER(link, registration, link)->socket, SHUT_RD);
    while (registry->count)
        pthread_cond_wait(&registry->changed, &registry->mutex);
    pthread_mutex_unlock(&registry->mutex);
    free(registry);
}

Helixkv__V1__GetLocalSocketResponse hx_memory_regions_describe(hx_memory_regions *registry, uint32_t tenant)
{
    Helixkv__V1__GetLocalSocketResponse response = HELIXKV__V1__GET_LOCAL_SOCKET_RESPONSE__INIT;
    response.name = registry->name;
    response.ticket = (ProtobufCBinaryData){HX_SECRET_BYTES, registry->shares[tenant].ticket};
    return response;
}

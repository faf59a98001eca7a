/* Device and pinned memory, and copies. Device memory is poisoned when new, ends near a guard page, and is mapped only
 * while work runs on a device that reaches it. */
#include "base/arith.h"
#include "tests/cuda/runtime/emulator.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 256, POISON = 0xff, POISON_FILE_BYTES = 2 << 20, DEVICE_BYTES = 1 << 30 };
enum { REGISTRATION_LIMIT_GIB = 512 };

typedef struct transfer {
    char *to;
    const char *from; /* NULL to fill with `value` */
    int value;
    size_t to_pitch, from_pitch, width, height;
    char staged[];
} transfer;

hx_link regions = {&regions, &regions};

size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

region *region_at(const void *address)
{
    HX_LIST_EACH (link, &regions) {
        region *each = HX_CONTAINER(link, region, link);
        if ((uintptr_t)address - (uintptr_t)each->start < each->bytes)
            return each;
    }
    return NULL;
}

static const region *region_holding(const void *start, size_t bytes)
{
    const region *found = region_at(start);
    if (!found)
        misuse("%p is neither device memory nor pinned", start);
    if (bytes > found->bytes - (size_t)((const char *)start - found->start))
        misuse("%zu bytes at %p overrun their allocation", bytes, start);
    return found;
}

void hx_emulated_check_range(const void *start, size_t bytes)
{
    LOCKED();
    for (const region *piece; (piece = region_at(start)) && piece->device == NO_DEVICE && !piece->mapping;) {
        size_t left = (size_t)(piece->start + piece->bytes - (const char *)start);
        const region *next = bytes > left ? region_at(piece->start + piece->bytes) : NULL;
        if (!next || next->device != NO_DEVICE || next->mapping)
            break;
        start = next->start;
        bytes -= left;
    }
    int owner = region_holding(start, bytes)->device;
    if (owner != NO_DEVICE && !device_reaches(current_device, owner))
        misuse("device %d has no access to the memory of device %d", current_device, owner);
}

void check_device_range(int device, const void *start, size_t bytes)
{
    if (region_holding(start, bytes)->device != device)
        misuse("%p is not on device %d", start, device);
}

void expose_memory(int device)
{
    HX_LIST_EACH (link, &regions) {
        region *each = HX_CONTAINER(link, region, link);
        if (each->device == NO_DEVICE || !each->mapping)
            continue;
        bool wanted = device == EVERY_DEVICE || (device != NO_DEVICE && device_reaches(device, each->device));
        if (wanted != each->exposed)
            mprotect(each->mapping, each->mapped_bytes, wanted ? PROT_READ | PROT_WRITE : PROT_NONE);
        each->exposed = wanted;
    }
}

region *add_region(region added)
{
    region *kept = zeroed(sizeof *kept);
    *kept = added;
    hx_list_insert_before(&regions, &kept->link);
    return kept;
}

void remove_region(region *gone)
{
    if (gone->mapping)
        munmap(gone->mapping, gone->mapped_bytes + page_bytes());
    hx_list_remove(&gone->link);
    free(gone);
}

/* With private mappings of one file, so that pages which are never touched cost nothing. */
static void poison(char *pages, size_t bytes)
{
    static char pattern[POISON_FILE_BYTES];
    static int file = -1;
    if (file < 0) {
        file = memfd_create("poison", MFD_CLOEXEC);
        if (write(file, memset(pattern, POISON, sizeof pattern), sizeof pattern) != sizeof pattern)
            abort();
    }
    for (size_t done = 0; done < bytes; done += sizeof pattern)
        if (mmap(pages + done, HX_MIN(bytes - done, sizeof pattern), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
                 file, 0) == MAP_FAILED)
            abort();
}

static size_t free_bytes(int device)
{
    size_t used = device == gpu_count() - 1 ? setting("EMULATED_TAKEN_MIB", 0) * HX_MIB : 0;
    HX_LIST_EACH (link, &regions) {
        const region *each = HX_CONTAINER(link, region, link);
        used += each->device == device && !each->imports ? each->bytes : 0;
    }
    return DEVICE_BYTES - HX_MIN(used, DEVICE_BYTES);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    RUNTIME_CALL();
    *free = free_bytes(current_device);
    *total = DEVICE_BYTES;
    return cudaSuccess;
}

static cudaError_t allocate(int device, size_t bytes, void **memory_out)
{
    check_safe_to_call("an allocation");
    size_t mapped_bytes = hx_round_up(bytes, page_bytes());
    char *mapping = bytes > (device != NO_DEVICE && getenv("EMULATED_TAKEN_MIB") ? free_bytes(device) : DEVICE_BYTES)
                        ? MAP_FAILED
                        : mmap(NULL, mapped_bytes + page_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return reply(cudaErrorMemoryAllocation);
    poison(mapping, mapped_bytes);
    *memory_out = mapping + mapped_bytes - hx_round_up(bytes, ALIGNMENT);
    add_region((region){{0}, *memory_out, mapping, bytes, mapped_bytes, device, .exposed = true});
    expose_memory(NO_DEVICE);
    return cudaSuccess;
}

/* The real calls wait for the device first. */
static cudaError_t release(void *memory, const char *caller)
{
    if (!memory)
        return cudaSuccess;
    check_safe_to_call(caller);
    region *found = region_at(memory);
    if (!found || found->start != memory || found->imports)
        misuse("%s of %p, where no allocation starts", caller, memory);
    finish_device(found->device == NO_DEVICE ? EVERY_DEVICE : found->device, caller);
    remove_region(found);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    ALLOCATING_CALL();
    return allocate(current_device, size, devPtr);
}

cudaError_t cudaFree(void *devPtr)
{
    RUNTIME_CALL();
    return release(devPtr, __func__);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
    ALLOCATING_CALL();
    (void)flags;
    return allocate(NO_DEVICE, size, pHost);
}

cudaError_t cudaFreeHost(void *ptr)
{
    RUNTIME_CALL();
    return release(ptr, __func__);
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags)
{
    ALLOCATING_CALL();
    (void)flags;
    check_safe_to_call(__func__);
    size_t pinned_bytes = size;
    HX_LIST_EACH (link, &regions) {
        const region *each = HX_CONTAINER(link, region, link);
        if (each->start < (char *)ptr + size && (char *)ptr < each->start + each->bytes)
            return reply(cudaErrorHostMemoryAlreadyRegistered);
        pinned_bytes += each->device == NO_DEVICE && !each->mapping ? each->bytes : 0;
    }
    if (size >= REGISTRATION_LIMIT_GIB * HX_GIB || pinned_bytes > setting("EMULATED_PINNABLE_GIB", INT32_MAX) * HX_GIB)
        return reply(cudaErrorMemoryAllocation);
    add_region((region){.start = ptr, .bytes = size, .device = NO_DEVICE});
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *ptr)
{
    RUNTIME_CALL();
    return release(ptr, __func__);
}

/* Bounds are checked now rather than when it was queued, so that memory freed in between is caught too. The copy
 * engines cannot pass from one registered range to the next. */
static void run_transfer(void *argument)
{
    const transfer *job = argument;
    region_holding(job->to, (job->height - 1) * job->to_pitch + job->width);
    if (job->from && job->from != job->staged)
        region_holding(job->from, (job->height - 1) * job->from_pitch + job->width);
    for (size_t row = 0; row < job->height; row++) {
        if (job->from)
            memcpy(job->to + row * job->to_pitch, job->from + row * job->from_pitch, job->width);
        else
            memset(job->to + row * job->to_pitch, job->value, job->width);
    }
}

/* A pageable source is read at once, but it still reaches the device late. */
static cudaError_t queue_transfer(cudaStream_t stream, const transfer *wanted, bool pageable)
{
    if (!wanted->width || !wanted->height)
        return cudaSuccess;
    size_t staged_bytes = pageable ? (wanted->height - 1) * wanted->from_pitch + wanted->width : 0;
    transfer *job = zeroed(sizeof *job + staged_bytes);
    *job = *wanted;
    if (pageable)
        job->from = memcpy(job->staged, wanted->from, staged_bytes);
    task *work = task_create(run_transfer, job, free);
    work->uses_copy_engine = true;
    stream_push(stream, work, 0);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind, cudaStream_t stream)
{
    RUNTIME_CALL();
    (void)kind;
    return queue_transfer(stream, &(transfer){.to = dst, .from = src, .width = count, .height = 1}, false);
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height,
                              enum cudaMemcpyKind kind, cudaStream_t stream)
{
    RUNTIME_CALL();
    if (width > dpitch || width > spitch)
        return reply(cudaErrorInvalidPitchValue);
    return queue_transfer(stream, &(transfer){dst, src, 0, dpitch, spitch, width, height},
                          kind == cudaMemcpyHostToDevice && !region_at(src));
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    RUNTIME_CALL();
    return queue_transfer(stream, &(transfer){.to = devPtr, .value = value, .width = count, .height = 1}, false);
}

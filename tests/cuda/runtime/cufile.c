/* cuFile. It refuses what the real one does, and counts as misuse what that would serve slowly through a buffer of its
 * own. The environment sets it up:
 *
 *   EMULATED_STORAGE_FLAGS  the kinds of storage that reach a GPU (16, which is NVMe); with 0 it would only copy
 *   EMULATED_FAIL_READ      the Nth read fails
 *   EMULATED_HANG_READ      the Nth read never ends */
#include "base/arith.h"
#include "gpu/cuda/cufile_abi.h"
#include "tests/cuda/runtime/emulator.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    NOT_INITIALIZED = 5001,
    POINTER_INVALID = 5012,
    POINTER_RANGE_ERROR = 5014,
    INVALID_MAPPING_RANGE = 5017,
    INVALID_FILE_TYPE = 5018,
    INVALID_OPEN_FLAG = 5019,
    INVALID_VALUE = 5022,
    MEMORY_ALREADY_REGISTERED = 5023,
    MEMORY_NOT_REGISTERED = 5024,
    HANDLE_NOT_REGISTERED = 5027,
    HANDLE_ALREADY_REGISTERED = 5028
};
enum { NVME_FLAG = 1 << 4, MAX_FDS = 4096, ALIGNMENT = 4096 };

static bool is_open, handles[MAX_FDS];
static struct {
    const void *start;
    size_t bytes;
} buffers[4 * MAX_GPUS];

static hx_cufile_result result(int error)
{
    return (hx_cufile_result){error, 0};
}

hx_cufile_result cuFileDriverOpen(void)
{
    LOCKED();
    is_open = true;
    return result(HX_CUFILE_SUCCESS);
}

hx_cufile_result cuFileDriverGetProperties(hx_cufile_properties *properties)
{
    LOCKED();
    properties->storage_flags = is_open ? (unsigned)setting("EMULATED_STORAGE_FLAGS", NVME_FLAG) : 0;
    return result(HX_CUFILE_SUCCESS);
}

static size_t find_buffer(const void *start)
{
    size_t i = 0;
    while (i < HX_COUNT(buffers) && buffers[i].start != start)
        i++;
    return i;
}

hx_cufile_result cuFileBufRegister(const void *memory, size_t bytes, int flags)
{
    LOCKED();
    const region *in = region_at(memory);
    size_t free_place = find_buffer(NULL);
    if (!is_open)
        return result(NOT_INITIALIZED);
    if (flags || !bytes || free_place == HX_COUNT(buffers))
        return result(INVALID_VALUE);
    if (!in || in->device != current_device)
        return result(POINTER_INVALID);
    if (bytes > (size_t)(in->start + in->bytes - (const char *)memory))
        return result(POINTER_RANGE_ERROR);
    if (find_buffer(memory) < HX_COUNT(buffers))
        return result(MEMORY_ALREADY_REGISTERED);
    buffers[free_place].start = memory;
    buffers[free_place].bytes = bytes;
    return result(HX_CUFILE_SUCCESS);
}

hx_cufile_result cuFileBufDeregister(const void *memory)
{
    LOCKED();
    size_t place = find_buffer(memory);
    if (place == HX_COUNT(buffers))
        return result(MEMORY_NOT_REGISTERED);
    if (!region_at(memory))
        misuse("memory was freed while cuFile had it");
    buffers[place].start = NULL;
    return result(HX_CUFILE_SUCCESS);
}

hx_cufile_result cuFileHandleRegister(void **handle, hx_cufile_description *description)
{
    LOCKED();
    int fd = description->handle.fd;
    struct stat file;
    if (!is_open)
        return result(NOT_INITIALIZED);
    if (description->type != HX_CUFILE_OPAQUE_FD || description->operations || fstat(fd, &file) != 0 || fd >= MAX_FDS)
        return result(INVALID_VALUE);
    if (!S_ISREG(file.st_mode))
        return result(INVALID_FILE_TYPE);
    if ((fcntl(fd, F_GETFL) & (O_DIRECT | O_APPEND | O_NONBLOCK | O_NOATIME)) != O_DIRECT)
        return result(INVALID_OPEN_FLAG);
    if (handles[fd])
        return result(HANDLE_ALREADY_REGISTERED);
    handles[fd] = true;
    *handle = &handles[fd];
    return result(HX_CUFILE_SUCCESS);
}

void cuFileHandleDeregister(void *handle)
{
    LOCKED();
    *(bool *)handle = false;
}

/* 0 or an error. Counts the read. */
static int admit_read(const bool *handle, const char *memory, size_t bytes, off_t file_offset, off_t memory_offset,
                      int *number_out)
{
    static int reads;
    LOCKED();
    size_t place = find_buffer(memory);
    if (!*handle)
        return HANDLE_NOT_REGISTERED;
    if (place == HX_COUNT(buffers))
        misuse("cuFileRead into %p, where no registered buffer starts", (const void *)memory);
    if (file_offset < 0 || memory_offset < 0 || (size_t)memory_offset + bytes > buffers[place].bytes)
        return INVALID_MAPPING_RANGE;
    if (((uintptr_t)memory | bytes | (size_t)file_offset | (size_t)memory_offset) % ALIGNMENT)
        misuse("cuFileRead is not aligned");
    check_device_range(current_device, memory + memory_offset, bytes);
    *number_out = ++reads;
    return 0;
}

/* It is in no stream, so it lands at once, whatever work is queued on that memory. */
static void land(char *to, const void *from, size_t bytes)
{
    LOCKED();
    expose_memory(EVERY_DEVICE);
    memcpy(to, from, bytes);
    expose_memory(NO_DEVICE);
}

ssize_t cuFileRead(void *handle, void *memory, size_t bytes, off_t file_offset, off_t memory_offset)
{
    int number, error = admit_read(handle, memory, bytes, file_offset, memory_offset, &number);
    if (error)
        return -error;
    while (number == setting("EMULATED_HANG_READ", 0))
        pause();
    if (number == setting("EMULATED_FAIL_READ", 0)) {
        errno = EIO;
        return -1;
    }
    void *buffer = aligned_alloc(ALIGNMENT, bytes);
    ssize_t count = buffer ? pread((int)((bool *)handle - handles), buffer, bytes, file_offset) : -1;
    if (count > 0)
        land((char *)memory + memory_offset, buffer, (size_t)count);
    free(buffer);
    return count;
}

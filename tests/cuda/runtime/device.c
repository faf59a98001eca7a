/* Devices, errors, injected failures and the clock. */
#include "tests/cuda/runtime/emulator.h"

#include <cuda.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Enough for a hang to be noticed. What follows it runs in real time, so that no thread is rushed. */
enum { MAX_SKIPPED_S = 60 };

_Thread_local int current_device;
cudaError_t device_faults[MAX_GPUS];

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static _Thread_local cudaError_t last_error;
static bool peers[MAX_GPUS][MAX_GPUS];
static atomic_long skipped_s;
/* Set by a failure that gets reported: skipping on would end its grace before the abort's thread has run. */
static atomic_bool keeps_real_time;

int lock_emulator(void)
{
    return pthread_mutex_lock(&mutex);
}

void unlock_emulator(const int *held)
{
    (void)held;
    pthread_mutex_unlock(&mutex);
}

void misuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("emulator: misuse: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

void *zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

int setting(const char *name, int otherwise)
{
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

int gpu_count(void)
{
    int count = setting("EMULATED_GPUS", 4);
    return count < MAX_GPUS ? count : MAX_GPUS;
}

bool strikes(injection kind)
{
    static const char *const names[INJECTIONS] = {"EMULATED_FAIL_CALL",   "EMULATED_FAULT_WORK",
                                                  "EMULATED_HANG_WORK",   "EMULATED_ABSENT_RANK",
                                                  "EMULATED_BROKEN_LINK", "EMULATED_BLOCKED_GROUP"};
    static int chances[INJECTIONS], chosen[INJECTIONS];
    if (!chances[kind]++)
        chosen[kind] = setting(names[kind], 0);
    if (chances[kind] != chosen[kind])
        return false;
    fputs("emulator: injected\n", stderr);
    keeps_real_time = keeps_real_time || (kind != HANG_WORK && kind != ABSENT_RANK && kind != BLOCKED_GROUP);
    return true;
}

cudaError_t reply(cudaError_t error)
{
    if (error != cudaSuccess)
        last_error = error;
    return error;
}

cudaError_t admit_call(void)
{
    return reply(strikes(FAIL_CALL) ? cudaErrorUnknown : device_faults[current_device]);
}

bool device_reaches(int device, int owner)
{
    return device == owner || peers[device][owner];
}

/* As in the described PCIe box. */
unsigned bus_of(int device)
{
    return (unsigned)(0x18 + device / 2 * 0x10 + device % 2);
}

void keep_real_time(void)
{
    keeps_real_time = true;
}

void skip_time(void)
{
    if (skipped_s < MAX_SKIPPED_S && !keeps_real_time)
        skipped_s++;
}

int clock_gettime(clockid_t clock, struct timespec *time) // NOLINT(readability-inconsistent-declaration-parameter-name)
{
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    if (result == 0 && clock == CLOCK_MONOTONIC)
        time->tv_sec += skipped_s;
    return result;
}

CUresult cuInit(unsigned Flags)
{
    (void)Flags;
    return gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "emulated lack of memory";
    case cudaErrorIllegalAddress:
        return "emulated fault";
    default:
        return "emulated failure";
    }
}

cudaError_t cudaGetDeviceCount(int *count)
{
    RUNTIME_CALL();
    *count = gpu_count();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    LOCKED();
    if (device < 0 || device >= gpu_count())
        misuse("there is no device %d", device);
    if (strikes(FAIL_CALL))
        return reply(cudaErrorUnknown);
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    RUNTIME_CALL();
    int capability = setting("EMULATED_CAPABILITY", 90);
    *prop = (struct cudaDeviceProp){.name = "Emulated GPU",
                                    .totalGlobalMem = (size_t)1 << 30,
                                    .major = capability / 10,
                                    .minor = capability % 10,
                                    .pciBusID = (int)bus_of(device)};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
    RUNTIME_CALL();
    (void)device;
    switch (attr) {
    case cudaDevAttrMultiProcessorCount:
        *value = 4;
        break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        *value = 99 << 10; /* the least of any supported card */
        break;
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
        *value = 1;
        break;
    case cudaDevAttrPageableMemoryAccessUsesHostPageTables:
        *value = setting("EMULATED_COHERENT", 0);
        break;
    default:
        misuse("attribute %d is not emulated", (int)attr);
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice)
{
    RUNTIME_CALL();
    *canAccessPeer = device != peerDevice && setting("EMULATED_PEER_ACCESS", 1);
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned flags)
{
    RUNTIME_CALL();
    if (flags || peerDevice == current_device || !setting("EMULATED_PEER_ACCESS", 1))
        misuse("device %d cannot be given access to %d", current_device, peerDevice);
    if (peers[current_device][peerDevice])
        return reply(cudaErrorPeerAccessAlreadyEnabled);
    peers[current_device][peerDevice] = true;
    return cudaSuccess;
}

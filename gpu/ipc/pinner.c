#include "gpu/ipc/pinner.h"

#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"
#include "gpu/device/rows.h"

#include <stdlib.h>

/* Pieces end where the address is a multiple of this. It divides the back end's own piece, and is small because other
 * calls to the driver may wait while one is pinned. */
#define PIECE_BYTES (256 * HX_MIB)

typedef struct pinned_range {
    char *start;
    size_t bytes;
    atomic_size_t pinned_bytes; /* from its start */
} pinned_range;

struct hx_pinner {
    bool already_pinned, has_thread;
    hx_gpu *gpu;
    pthread_t thread;
    atomic_bool stopping;
    hx_counter *pinned_bytes;
    size_t count;
    pinned_range ranges[];
};

static struct iovec piece_at(const pinned_range *in, size_t offset)
{
    size_t before = (uintptr_t)(in->start + offset) % PIECE_BYTES;
    size_t first = offset - HX_MIN(offset, before), end = HX_MIN(in->bytes, offset + (PIECE_BYTES - before));
    return (struct iovec){in->start + first, end - first};
}

struct iovec hx_pinner_piece(const hx_pinner *pinner, const char *address)
{
    for (const pinned_range *each = pinner->ranges; each < pinner->ranges + pinner->count; each++)
        if ((uintptr_t)address - (uintptr_t)each->start < each->pinned_bytes)
            return piece_at(each, (size_t)(address - each->start));
    return (struct iovec){0};
}

/* The ranges take turns, since each fills from its start. */
static hx_status pin_all(hx_pinner *pinner)
{
    for (bool more = true; more;) {
        more = false;
        for (pinned_range *each = pinner->ranges; each < pinner->ranges + pinner->count && !pinner->stopping; each++) {
            if (each->pinned_bytes == each->bytes)
                continue;
            struct iovec piece = piece_at(each, each->pinned_bytes);
            HX_TRY(hx_gpu_pin(pinner->gpu, piece.iov_base, piece.iov_len));
            each->pinned_bytes += piece.iov_len;
            *pinner->pinned_bytes += piece.iov_len;
            more = true;
        }
    }
    return HX_OK;
}

static void warn(void)
{
    hx_log(HX_LOG_WARNING, "%s; blocks in unpinned memory will reach GPUs more slowly", hx_last_error());
}

static void *run(void *pinner)
{
    if (pin_all(pinner) != HX_OK)
        warn();
    return NULL;
}

bool hx_pinner_needs_gpu(const hx_pinner *pinner)
{
    return !pinner->already_pinned && !pinner->gpu;
}

void hx_pinner_start(hx_pinner *pinner, hx_gpu *gpu)
{
    pinner->gpu = gpu;
    pinner->has_thread = hx_thread_start("dram pinner", run, pinner, &pinner->thread) == HX_OK;
    if (!pinner->has_thread)
        warn();
}

hx_status hx_pinner_open(const struct iovec *ranges, size_t count, bool already_pinned, hx_counter *pinned_bytes,
                         hx_pinner **pinner_out)
{
    hx_pinner *pinner = malloc(sizeof *pinner + count * sizeof(pinned_range));
    if (!pinner)
        return HX_OUT_OF_MEMORY();
    *pinner = (hx_pinner){.already_pinned = already_pinned, .pinned_bytes = pinned_bytes, .count = count};
    for (size_t i = 0; i < count; i++) {
        pinner->ranges[i] =
            (pinned_range){ranges[i].iov_base, ranges[i].iov_len, already_pinned ? ranges[i].iov_len : 0};
        *pinned_bytes += pinner->ranges[i].pinned_bytes;
    }
    *pinner_out = pinner;
    return HX_OK;
}

void hx_pinner_close(hx_pinner *pinner)
{
    if (!pinner)
        return;
    pinner->stopping = true;
    if (pinner->has_thread)
        pthread_join(pinner->thread, NULL);
    hx_gpu_close(pinner->gpu);
    free(pinner);
}

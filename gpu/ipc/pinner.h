/* Pins the store's memory for the GPUs, once one needs it. A large tier takes minutes, so a thread does it piece by
 * piece while the store serves. Any thread. */
#ifndef HX_GPU_IPC_PINNER_H
#define HX_GPU_IPC_PINNER_H

#include "base/metrics.h"
#include "gpu/device/device.h"

#include <sys/uio.h>

typedef struct hx_pinner hx_pinner;

/* The list is copied, and the memory outlives the pinner. It adds to `pinned_bytes`. */
hx_status hx_pinner_open(const struct iovec *ranges, size_t count, bool already_pinned, hx_counter *pinned_bytes,
                         hx_pinner **pinner_out);
/* The memory stays pinned until the process ends, since unpinning waits for every GPU with no deadline. Takes NULL. */
void hx_pinner_close(hx_pinner *pinner);

/* Whether it has work left, and has not been given a GPU. The caller serialises this with the next. */
bool hx_pinner_needs_gpu(const hx_pinner *pinner);
/* Takes the GPU over. If memory cannot be pinned, it logs that and leaves the rest. */
void hx_pinner_start(hx_pinner *pinner, hx_gpu *gpu);

/* The pinned piece that holds the address; one copy must not span two. Empty if that memory is not pinned, or not yet.
 */
struct iovec hx_pinner_piece(const hx_pinner *pinner, const char *address);

#endif

/* The order of one drive's I/O. It merges a transfer's adjacent pieces into large requests, and holds writes back so
 * that reads do not queue behind them in the drive. Not thread-safe. */
#ifndef HX_TIERS_FILE_IO_QUEUE_H
#define HX_TIERS_FILE_IO_QUEUE_H

#include "base/error.h"
#include "tiers/common/arena.h"

#include <sys/uio.h>

enum { HX_MAX_IO_VECTORS = 128 };

/* One submit. */
typedef struct hx_io_transfer {
    hx_link link;
    hx_operation operation; /* never HX_READ_FOR_WRITE */
    bool awaited;
    hx_done *done;
    void *context;
    hx_error error;
    size_t open_requests;
    size_t next, count; /* pieces before `next` have been issued, and that one is what is left of it */
    hx_piece pieces[];
} hx_io_transfer;

/* One system call: a stretch of the file, and where its bytes are in memory. */
typedef struct hx_io_request {
    hx_io_transfer *transfer;
    size_t bytes;    /* in all */
    uint64_t offset; /* of what has not moved yet, which is `count` vectors from `first` */
    unsigned first, count;
    struct iovec vectors[HX_MAX_IO_VECTORS];
} hx_io_request;

typedef struct hx_io_queue {
    hx_link waiting[HX_SYNC + 1]; /* transfers, by operation */
    size_t bytes_in_flight[HX_SYNC + 1];
    int64_t shared_until_ns; /* reads are expected until then */
} hx_io_queue;

void hx_io_queue_init(hx_io_queue *queue);
/* NULL when out of memory. */
hx_io_transfer *hx_io_transfer_create(hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                                      void *context);
void hx_io_queue_add(hx_io_queue *queue, hx_io_transfer *transfer);
/* Whether all has been issued. */
bool hx_io_queue_is_empty(const hx_io_queue *queue);
/* False if nothing may go until another transfer is added or a request ends. */
bool hx_io_queue_next(hx_io_queue *queue, int64_t now_ns, hx_io_request *request_out);
/* After a result of that many bytes. False if some are left. */
bool hx_io_request_advance(hx_io_request *request, size_t bytes);
/* True if that was the last of its transfer, which the caller then reports and frees. */
bool hx_io_queue_end(hx_io_queue *queue, const hx_io_request *request, hx_status status);

#endif

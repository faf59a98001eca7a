#include "tiers/file/io_queue.h"

#include <stdlib.h>
#include <string.h>

#define REQUEST_BYTES (4 * HX_MIB)
#define WRITE_BYTES_ALONE (16 * HX_MIB) /* in flight */
/* While the drive is shared, a read finds ahead of it at most this, or a share of the reads that are in flight. */
#define WRITE_BYTES_SHARED (256 * HX_KIB)
enum { READ_BYTES_A_WRITE_BYTE = 3 };
#define SHARED_NS 250000000

void hx_io_queue_init(hx_io_queue *queue)
{
    *queue = (hx_io_queue){0};
    for (size_t i = 0; i < HX_COUNT(queue->waiting); i++)
        hx_list_init(&queue->waiting[i]);
}

hx_io_transfer *hx_io_transfer_create(hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                                      void *context)
{
    hx_io_transfer *transfer = malloc(sizeof *transfer + count * sizeof *pieces);
    if (!transfer)
        return NULL;
    *transfer = (hx_io_transfer){.operation = operation == HX_READ_FOR_WRITE ? HX_READ : operation,
                                 .awaited = operation == HX_READ,
                                 .done = done,
                                 .context = context,
                                 .count = count};
    if (count)
        memcpy(transfer->pieces, pieces, count * sizeof *pieces);
    return transfer;
}

void hx_io_queue_add(hx_io_queue *queue, hx_io_transfer *transfer)
{
    hx_list_insert_before(&queue->waiting[transfer->operation], &transfer->link);
}

static void cut_request(hx_io_transfer *transfer, size_t most_bytes, hx_io_request *request)
{
    request->transfer = transfer;
    request->bytes = request->first = request->count = 0;
    request->offset = transfer->count ? transfer->pieces[transfer->next].offset : 0;
    while (transfer->next < transfer->count && request->count < HX_MAX_IO_VECTORS && request->bytes < most_bytes) {
        hx_piece *piece = &transfer->pieces[transfer->next];
        if (piece->offset != request->offset + request->bytes)
            break;
        size_t bytes = HX_MIN(piece->bytes, most_bytes - request->bytes);
        struct iovec *last = request->count ? &request->vectors[request->count - 1] : NULL;
        if (last && (char *)last->iov_base + last->iov_len == piece->host)
            last->iov_len += bytes;
        else
            request->vectors[request->count++] = (struct iovec){piece->host, bytes};
        request->bytes += bytes;
        *piece = (hx_piece){(char *)piece->host + bytes, piece->offset + bytes, piece->bytes - bytes};
        transfer->next += !piece->bytes;
    }
}

/* How large the next write may be. */
static size_t write_room(const hx_io_queue *queue, int64_t now_ns)
{
    size_t reading = queue->bytes_in_flight[HX_READ], writing = queue->bytes_in_flight[HX_WRITE];
    size_t allowed = reading || now_ns < queue->shared_until_ns
                         ? HX_MAX(reading / READ_BYTES_A_WRITE_BYTE, WRITE_BYTES_SHARED)
                         : WRITE_BYTES_ALONE;
    /* Topping up with crumbs would waste requests. */
    size_t least = hx_round_down(HX_MIN(allowed, REQUEST_BYTES), HX_DISK_ALIGNMENT);
    return writing + least <= allowed ? least : 0;
}

bool hx_io_queue_is_empty(const hx_io_queue *queue)
{
    for (size_t i = 0; i < HX_COUNT(queue->waiting); i++)
        if (!hx_list_empty(&queue->waiting[i]))
            return false;
    return true;
}

bool hx_io_queue_next(hx_io_queue *queue, int64_t now_ns, hx_io_request *request_out)
{
    /* A write that is allowed goes first, as there are few and a long queue of reads would starve them. */
    static const hx_operation order[] = {HX_SYNC, HX_WRITE, HX_READ};
    hx_link *reads = &queue->waiting[HX_READ];
    if (!hx_list_empty(reads) && HX_CONTAINER(reads->next, hx_io_transfer, link)->awaited)
        queue->shared_until_ns = now_ns + SHARED_NS;
    for (size_t i = 0; i < HX_COUNT(order); i++) {
        size_t most_bytes = order[i] == HX_WRITE ? write_room(queue, now_ns) : REQUEST_BYTES;
        if (!most_bytes || hx_list_empty(&queue->waiting[order[i]]))
            continue;
        hx_io_transfer *transfer = HX_CONTAINER(queue->waiting[order[i]].next, hx_io_transfer, link);
        cut_request(transfer, most_bytes, request_out);
        if (transfer->next == transfer->count)
            hx_list_remove(&transfer->link);
        transfer->open_requests++;
        queue->bytes_in_flight[order[i]] += request_out->bytes;
        return true;
    }
    return false;
}

bool hx_io_request_advance(hx_io_request *request, size_t bytes)
{
    request->offset += bytes;
    for (; request->count; request->first++, request->count--) {
        struct iovec *vector = &request->vectors[request->first];
        if (bytes < vector->iov_len) {
            *vector = (struct iovec){(char *)vector->iov_base + bytes, vector->iov_len - bytes};
            return false;
        }
        bytes -= vector->iov_len;
    }
    return true;
}

bool hx_io_queue_end(hx_io_queue *queue, const hx_io_request *request, hx_status status)
{
    hx_io_transfer *transfer = request->transfer;
    queue->bytes_in_flight[transfer->operation] -= request->bytes;
    if (transfer->error.status == HX_OK)
        hx_error_save(&transfer->error, status);
    return --transfer->open_requests == 0 && transfer->next == transfer->count;
}

#include "tiers/simulated/sparse_bytes.h"

#include "base/error.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { LINE_BYTES = 64, OVERHEAD_BYTES = 64 }; /* of a tree's node and two allocations */

/* A sector's start, up to its last line that is not all zeros. */
typedef struct kept_sector {
    uint64_t offset, bytes;
    char contents[];
} kept_sector;

/* Ranges that overlap are equal, so that a range finds some sector within it. */
static int by_offset(const void *first, const void *second)
{
    const kept_sector *a = first, *b = second;
    return (a->offset >= b->offset + b->bytes) - (b->offset >= a->offset + a->bytes);
}

static kept_sector *any_within(const hx_sparse_bytes *sparse, uint64_t offset, uint64_t bytes)
{
    kept_sector range = {offset, bytes}, **found = bytes ? tfind(&range, &sparse->sectors, by_offset) : NULL;
    return found ? *found : NULL;
}

void hx_sparse_read(const hx_sparse_bytes *sparse, hx_piece piece)
{
    const kept_sector *sector = any_within(sparse, piece.offset, piece.bytes);
    if (!sector) {
        memset(piece.host, 0, piece.bytes);
        return;
    }
    size_t start = sector->offset - piece.offset, end = start + sector->bytes;
    hx_sparse_read(sparse, (hx_piece){piece.host, piece.offset, start});
    memcpy((char *)piece.host + start, sector->contents, sector->bytes);
    hx_sparse_read(sparse, (hx_piece){(char *)piece.host + end, piece.offset + end, piece.bytes - end});
}

void hx_sparse_erase(hx_sparse_bytes *sparse, uint64_t offset, uint64_t bytes)
{
    for (kept_sector *sector; (sector = any_within(sparse, offset, bytes));) {
        sparse->memory_bytes -= sector->bytes + OVERHEAD_BYTES;
        tdelete(sector, &sparse->sectors, by_offset);
        free(sector);
    }
}

static size_t bytes_to_keep(const char *contents)
{
    static const char zeros[HX_DISK_ALIGNMENT];
    size_t bytes = memcmp(contents, zeros, sizeof zeros) ? sizeof zeros : 0;
    while (bytes && !memcmp(contents + bytes - LINE_BYTES, zeros, LINE_BYTES))
        bytes -= LINE_BYTES;
    return bytes;
}

hx_status hx_sparse_write(hx_sparse_bytes *sparse, hx_piece piece, uint64_t memory_limit_bytes)
{
    hx_sparse_erase(sparse, piece.offset, piece.bytes);
    for (size_t done = 0; done < piece.bytes && (!memory_limit_bytes || sparse->memory_bytes < memory_limit_bytes);
         done += HX_DISK_ALIGNMENT) {
        size_t bytes = bytes_to_keep((const char *)piece.host + done);
        if (!bytes)
            continue;
        kept_sector *sector = malloc(sizeof *sector + bytes);
        if (sector)
            *sector = (kept_sector){piece.offset + done, bytes};
        if (!sector || !tsearch(sector, &sparse->sectors, by_offset)) {
            free(sector);
            return HX_OUT_OF_MEMORY();
        }
        memcpy(sector->contents, (const char *)piece.host + done, bytes);
        sparse->memory_bytes += bytes + OVERHEAD_BYTES;
    }
    return HX_OK;
}

void hx_sparse_destroy(hx_sparse_bytes *sparse)
{
    tdestroy(sparse->sectors, free);
}

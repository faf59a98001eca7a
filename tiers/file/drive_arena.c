#include "tiers/file/drive_arena.h"

#include "base/clock.h"

#include <stdlib.h>

static void submit(hx_arena *arena, hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                   void *context)
{
    hx_drive_arena *drive = (hx_drive_arena *)arena;
    hx_io_transfer *transfer = hx_io_transfer_create(operation, pieces, count, done, context);
    if (!transfer) {
        done(context, HX_OUT_OF_MEMORY());
        return;
    }
    pthread_mutex_lock(&drive->mutex);
    if (drive->open_transfers[transfer->operation]++ == 0)
        drive->heard_ns[transfer->operation] = hx_now_ns();
    hx_io_queue_add(&drive->queue, transfer);
    pthread_mutex_unlock(&drive->mutex);
    drive->wake(drive);
}

hx_status hx_drive_arena_init(hx_drive_arena *drive, const char *path, uint64_t bytes)
{
    drive->base.submit = submit;
    pthread_mutex_init(&drive->mutex, NULL);
    hx_io_queue_init(&drive->queue);
    HX_TRY(hx_extents_init(&drive->base.extents, bytes, HX_DISK_ALIGNMENT));
    return hx_path_format(&drive->path, "%s", path);
}

void hx_drive_arena_end(hx_drive_arena *drive, const hx_io_request *request, hx_status status)
{
    hx_io_transfer *transfer = request->transfer;
    pthread_mutex_lock(&drive->mutex);
    bool last = hx_io_queue_end(&drive->queue, request, status);
    drive->heard_ns[transfer->operation] = hx_now_ns();
    drive->open_transfers[transfer->operation] -= last;
    pthread_mutex_unlock(&drive->mutex);
    if (last) {
        transfer->done(transfer->context, hx_error_restore(&transfer->error));
        free(transfer);
    }
}

hx_status hx_arena_erase(hx_arena *arena, uint64_t offset, uint64_t bytes, bool overwrite)
{
    hx_drive_arena *drive = (hx_drive_arena *)arena;
    return drive->erase(drive, offset, bytes, overwrite);
}

hx_status hx_arena_truncate(hx_arena *arena)
{
    hx_drive_arena *drive = (hx_drive_arena *)arena;
    return drive->truncate(drive);
}

int64_t hx_arena_silence_ns(hx_arena *arena, hx_operation operation)
{
    hx_drive_arena *drive = (hx_drive_arena *)arena;
    pthread_mutex_lock(&drive->mutex);
    int64_t silence_ns = drive->open_transfers[operation] ? hx_now_ns() - drive->heard_ns[operation] + 1 : 0;
    pthread_mutex_unlock(&drive->mutex);
    return silence_ns;
}

const char *hx_arena_path(const hx_arena *arena)
{
    return ((const hx_drive_arena *)arena)->path.text;
}

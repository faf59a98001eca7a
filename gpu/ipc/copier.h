/* Moves batches of rows into and out of engines' pages on one GPU, for all calls at once.
 *
 * The copy engines move packed rows between the store's pinned memory and a staging buffer on the device, and a short
 * kernel moves them between there and the pages. The two have streams of their own, and the buffer is deep, so the link
 * stays busy while the kernels wait for a time slice. Rows in memory that is not pinned pass through a bounce buffer.
 *
 * A batch's part of either buffer is freed when the GPU is done with it, whatever its caller does. Any thread. */
#ifndef HX_GPU_IPC_COPIER_H
#define HX_GPU_IPC_COPIER_H

#include "gpu/ipc/pinner.h"
#include "gpu/ipc/row_batch.h"

/* The staging buffer is handed out in slots, so a batch should be about one. docs/reference/protocols.md states these.
 */
enum { HX_SLOT_BYTES = 16 << 20, HX_STAGING_SLOTS = 16 };

typedef struct hx_copier hx_copier;
typedef struct hx_row_job hx_row_job;

typedef struct hx_copier_counters {
    hx_counter copies, bounced_bytes, direct_read_bytes;
} hx_copier_counters;

/* Borrows all three. With `reads_files` it looks for GPUDirect Storage. */
hx_status hx_copier_open(hx_gpu *gpu, const hx_pinner *pinner, hx_copier_counters *counters, bool reads_files,
                         hx_copier **copier_out);
/* After every job has been finished. False if a read is stuck: all that it borrowed must then stay. Takes NULL. */
bool hx_copier_close(hx_copier *copier);
/* A failure of the GPU is for good. */
bool hx_copier_has_failed(const hx_copier *copier);

/* Waits its turn for room. The lists of rows are then free. Their memory, the layout and the block numbers are in use
 * until the job is finished, which must follow a success. A failure of the GPU is reported only then. */
hx_status hx_copier_start(hx_copier *copier, const hx_page_layout *layout, const hx_row_batch *batch,
                          int64_t deadline_ns, hx_row_job **job_out);
/* Whether it has GPUDirect Storage, with no read stuck, and whether that can read this file. */
bool hx_copier_reads_files(hx_copier *copier);
bool hx_copier_reads_file(hx_copier *copier, const char *path);
/* For such files, as hx_copier_start. The job fails if a row cannot be read or differs from its checksum, and its pages
 * then hold anything. */
hx_status hx_copier_start_read(hx_copier *copier, const hx_page_layout *layout, const hx_file_batch *batch,
                               int64_t deadline_ns, hx_row_job **job_out);

bool hx_row_job_is_done(const hx_row_job *job);
/* Waits until nothing touches the job's memory or pages, and frees it. The deadline ends only a wait for a drive.
 * `*hung_out` is set if the GPU was given up, and so may yet touch them. */
hx_status hx_row_job_finish(hx_row_job *job, int64_t deadline_ns, bool *hung_out);

#endif

/* Another process's paged KV tensors, on a GPU by CUDA IPC or in shared host memory, and the batches that move into and
 * out of them. An importer holds what all of them share: a copier for each GPU in use, and the pinning of the store's
 * memory. Any thread, and any number of batches at once. */
#ifndef HX_GPU_IPC_IMPORTED_H
#define HX_GPU_IPC_IMPORTED_H

#include "gpu/ipc/copier.h"

typedef struct hx_importer hx_importer;
typedef struct hx_imported hx_imported;

typedef struct hx_importer_options {
    const struct iovec *memory; /* the store's, which outlives the importer */
    size_t memory_count;
    bool is_pinned;   /* already, for the server's own engine */
    bool reads_files; /* the store has drives */
} hx_importer_options;

/* Touches no GPU yet. */
hx_status hx_importer_open(const hx_importer_options *options, hx_importer **importer_out);
void hx_importer_add_metrics(hx_importer *importer, hx_metrics *metrics);
/* After all of its tensors have been closed. Takes NULL. */
void hx_importer_close(hx_importer *importer);

typedef struct hx_exported_tensor {
    hx_ipc_handle allocation; /* on a GPU */
    uint64_t offset;
} hx_exported_tensor;

typedef struct hx_imported_options {
    const char *pci_bus_id;
    struct iovec host;                 /* borrowed until the close; if set, the tensors are there and on no GPU */
    hx_page_layout layout;             /* as the client gave it */
    const hx_exported_tensor *tensors; /* [plane][layer] */
} hx_imported_options;

/* Checks the layout, and each tensor against the size of its allocation. On a GPU it also tries a copy. */
hx_status hx_imported_open(hx_importer *importer, const hx_imported_options *options, hx_imported **imported_out);
/* After its jobs have been finished. Takes NULL. */
void hx_imported_close(hx_imported *own);
const hx_page_layout *hx_imported_layout(const hx_imported *own);
/* Whether both have tensors in one allocation on a GPU. */
bool hx_imported_share_allocation(const hx_imported *one, const hx_imported *other);
/* NULL in host memory. */
hx_copier *hx_imported_copier(const hx_imported *own);
/* How much a batch should hold. */
size_t hx_imported_batch_bytes(const hx_imported *own);

/* As hx_copier_start. In host memory it is done on return, and the job is NULL. */
hx_status hx_imported_start(hx_imported *own, const hx_row_batch *batch, int64_t deadline_ns, hx_row_job **job_out);
/* As hx_row_job_finish. Takes NULL. */
hx_status hx_imported_finish(hx_imported *own, hx_row_job *job, int64_t deadline_ns);
/* Its GPU has failed, so the tensors must be opened again. */
bool hx_imported_has_failed(const hx_imported *own);
/* One of its jobs was given up, and may yet touch the tensors and its rows. */
bool hx_imported_has_hung(const hx_imported *own);

#endif

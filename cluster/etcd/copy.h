/* A file that keeps a mirror's keys that have no lease, so that they outlive both the process and etcd's data. It is a
 * listing followed by changes, each in a frame with a checksum. One thread at a time. */
#ifndef HX_CLUSTER_ETCD_COPY_H
#define HX_CLUSTER_ETCD_COPY_H

#include "cluster/etcd/mirror.h"

typedef struct hx_etcd_copy {
    const char *path;    /* borrowed; with NULL, nothing is kept */
    uint64_t size_bytes; /* 0 unless the file can be added to */
    bool has_failed;
} hx_etcd_copy;

/* Fills an empty mirror, as far as the file is sound. */
hx_status hx_etcd_copy_load(const hx_etcd_copy *copy, const char *root, hx_mirror *mirror);
/* Durably notes the changes that led to the mirror, or with NULL all of it. A failure is logged, and leaves the file as
 * it was at an earlier revision. */
void hx_etcd_copy_save(hx_etcd_copy *copy, const hx_mirror *mirror, const Etcd__WatchReply *changes);

#endif

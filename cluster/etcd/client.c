/* Opening and closing, and telling the owner of changes. */
#include "cluster/etcd/client.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/thread.h"

#include <stdlib.h>
#include <string.h>

/* Enough for an etcd that starts with this node to elect its leader. */
enum { OPEN_TRIES = 5, OPEN_FIRST_PAUSE_MS = 200 };

static void tell_owner(hx_job *job)
{
    hx_etcd *etcd = HX_CONTAINER(job, hx_etcd, notice);
    etcd->notice_is_posted = false;
    etcd->options.on_change(etcd->options.context);
}

void hx_etcd_notify(hx_etcd *etcd)
{
    if (etcd->options.on_change && !atomic_exchange(&etcd->notice_is_posted, true))
        hx_worker_post(etcd->notifier, &etcd->notice);
}

static hx_status retry_at_open(hx_etcd *etcd, hx_status (*step)(hx_etcd *etcd))
{
    for (int tries = 1;; tries++) {
        hx_status status = step(etcd);
        if (status != HX_UNAVAILABLE || tries == OPEN_TRIES)
            return status;
        hx_endpoints_pause(etcd->endpoints, OPEN_FIRST_PAUSE_MS << (tries - 1));
    }
}

static hx_status start_thread(hx_etcd *etcd, void *(*job)(void *))
{
    HX_TRY(hx_thread_start("etcd", job, etcd, &etcd->threads[etcd->thread_count]));
    etcd->thread_count++;
    return HX_OK;
}

static hx_status start(hx_etcd *etcd, const hx_etcd_options *options)
{
    if (!etcd->root)
        return HX_OUT_OF_MEMORY();
    HX_TRY(hx_endpoints_open(options, &etcd->endpoints));
    HX_TRY(hx_worker_open(&etcd->notifier));
    HX_TRY(hx_etcd_copy_load(&etcd->copy, etcd->root, &etcd->mirror));
    HX_TRY(retry_at_open(etcd, hx_etcd_grant));
    etcd->is_up = true;
    HX_TRY(start_thread(etcd, hx_etcd_keep_lease)); /* the listing's check may outlast a lease */
    HX_TRY(retry_at_open(etcd, hx_etcd_list_all));
    return start_thread(etcd, hx_etcd_keep_mirror);
}

hx_status hx_etcd_open(const hx_etcd_options *options, hx_etcd **etcd_out)
{
    hx_etcd *etcd = malloc(sizeof *etcd);
    if (!etcd)
        return HX_OUT_OF_MEMORY();
    *etcd = (hx_etcd){.notice.run = tell_owner,
                      .options = *options,
                      .root = strdup(options->root),
                      .copy.path = options->copy_path,
                      .announcing = PTHREAD_MUTEX_INITIALIZER,
                      .mutex = PTHREAD_MUTEX_INITIALIZER,
                      .mirror_moved = PTHREAD_COND_INITIALIZER,
                      .keeper_called = PTHREAD_COND_INITIALIZER};
    *etcd_out = etcd; /* already, for `on_change` */
    hx_error failure;
    hx_error_save(&failure, start(etcd, options));
    if (failure.status != HX_OK) {
        hx_etcd_close(etcd);
        *etcd_out = NULL;
    }
    return hx_error_restore(&failure);
}

void hx_etcd_close(hx_etcd *etcd)
{
    if (!etcd)
        return;
    pthread_mutex_lock(&etcd->mutex);
    etcd->closing = true;
    pthread_cond_broadcast(&etcd->keeper_called);
    pthread_cond_broadcast(&etcd->mirror_moved);
    pthread_mutex_unlock(&etcd->mutex);
    if (etcd->endpoints)
        hx_endpoints_stop(etcd->endpoints);
    for (size_t i = 0; i < etcd->thread_count; i++)
        pthread_join(etcd->threads[i], NULL);
    hx_worker_close(etcd->notifier, INT64_MAX);
    if (etcd->lease)
        hx_etcd_revoke(etcd);
    hx_endpoints_close(etcd->endpoints);
    hx_etcd_list_free(&etcd->mirror.list);
    free((void *)etcd->announcement.key);
    free(etcd->root);
    free(etcd);
}

bool hx_etcd_is_up(hx_etcd *etcd)
{
    return etcd->is_up && !etcd->is_refused && !etcd->is_displaced;
}

int64_t hx_etcd_heard_ns(hx_etcd *etcd)
{
    return etcd->heard_ns;
}

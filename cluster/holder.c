#include "cluster/holder.h"

#include "cluster/garbage.h"
#include "cluster/ledger.h"
#include "cluster/members.h"
#include "cluster/runs.h"

/* For one run, which may wait for several members and then for the disk. */
enum { RUN_MS = 2 * 60 * 1000 };
/* A missed delete is made up for after one. */
enum { DELETE_TIMEOUTS = 3 };

typedef struct task {
    hx_cluster *cluster;
    const Helixkv__Internal__HoldRequest *request;
    const hx_chain *chain;
    hx_portion *portion;
    uint32_t missing_runs;
    bool lacks_file;
} task;

/* A put that carries no bytes makes durable what is here. HX_NOT_FOUND: some of it is not. */
static hx_status make_durable(const hx_chain *run, int64_t deadline_ns)
{
    hx_put *put;
    HX_TRY(hx_put_start(run, &(hx_put_options){.durable = true, .deadline_ns = deadline_ns, .first_block = SIZE_MAX},
                        &put));
    return hx_put_finish(put, &(hx_put_result){0});
}

static hx_status restore(task *job, uint32_t index, const hx_chain *run, int64_t deadline_ns)
{
    hx_range blocks = hx_run_blocks(job->chain, index);
    hx_put *put;
    size_t copied;
    HX_TRY(hx_put_start(run, &(hx_put_options){.durable = true, .deadline_ns = deadline_ns}, &put));
    hx_status status = hx_chain_copy(job->chain, blocks, hx_put_sink(put), deadline_ns, &copied);
    job->cluster->restored_bytes += copied * hx_spec_block_bytes(hx_chain_spec(run));
    if (status == HX_OK && copied == blocks.count)
        return hx_put_finish(put, &(hx_put_result){0});
    hx_put_abort(put);
    job->missing_runs++;
    return status == HX_UNAVAILABLE ? HX_OK : status; /* another member's silence is not this one's */
}

static hx_status fill(task *job, uint32_t index, const hx_chain *run)
{
    int64_t deadline_ns = hx_deadline_in_ms(RUN_MS);
    bool whole = hx_chain_lookup(run).blocks == hx_chain_blocks(run);
    uint32_t missing_before = job->missing_runs;
    if (!hx_owned_is_durable(run, !job->request->verify) && !(whole && make_durable(run, deadline_ns) == HX_OK)) {
        job->portion->is_whole[index] = false;
        HX_TRY(restore(job, index, run, deadline_ns));
    }
    job->portion->is_whole[index] = job->missing_runs == missing_before;
    hx_owned_warm(run, job->portion->state.info.pin, deadline_ns);
    return HX_OK;
}

static hx_status hold_run(task *job, uint32_t index)
{
    hx_portion *portion = job->portion;
    if (index >= portion->run_count)
        return HX_FAIL(HX_INVALID, "the context has no run %u", index);
    if (portion->doomed)
        return HX_FAIL(HX_NOT_FOUND, "the context has been deleted or replaced");
    HX_TRY(hx_canceller_pause(&job->cluster->leaving, 0));
    hx_chain *run;
    HX_TRY(hx_run_open(job->cluster, job->chain, index, &run));
    hx_status status =
        portion->holds[index] ? HX_OK : hx_hold_take(run, portion->state.info.pin, false, &portion->holds[index]);
    if (status == HX_OK && job->request->fill)
        status = fill(job, index, run);
    hx_chain_free(run);
    return status;
}

/* The sender may let go of its copy on the answer, so this node must not be about to do the same; nor may it bring
 * back what a delete has just removed. Both are checked under the claim, which a delete and a hand-over need too. */
static hx_status check_repair(const task *job, const hx_view *view)
{
    bool named;
    if (job->request->view != view->digest)
        return HX_FAIL(HX_BUSY, "it sees other members");
    if (hx_garbage_is_named(job->cluster, &job->portion->state, HX_FRESH, &named) != HX_OK)
        return HX_BUSY;
    return named ? HX_OK : HX_FAIL(HX_NOT_FOUND, "the context has been deleted or replaced");
}

static hx_status hold_runs(task *job, const hx_view *view)
{
    const Helixkv__Internal__HoldRequest *request = job->request;
    if (request->repair)
        HX_TRY(check_repair(job, view));
    for (size_t i = 0; i < request->n_runs; i++)
        HX_TRY(hold_run(job, request->runs[i]));
    size_t held = 0;
    for (uint32_t run = 0; run < job->portion->run_count; run++)
        held += job->portion->holds[run] != NULL;
    bool settled = request->fill && request->view == view->digest && held == request->n_runs && !job->missing_runs;
    if (!request->repair)
        hx_portion_mark(job->cluster, job->portion, settled ? view->generation : 0);
    return HX_OK;
}

static hx_status claim_and_hold(task *job, const hx_manifest *manifest)
{
    job->missing_runs = 0;
    HX_TRY(hx_portion_claim_or_add(job->cluster, manifest, hx_run_count(job->chain), job->lacks_file, &job->portion));
    hx_view *view = hx_view_take(job->cluster);
    hx_status status = hold_runs(job, view);
    hx_view_release(view);
    hx_portion_yield(job->cluster, job->portion);
    return status;
}

static hx_status hold(task *job, const hx_manifest *manifest)
{
    hx_chain *chain;
    HX_TRY(hx_ledger_await(job->cluster, manifest->tenant, job->request->deletions,
                           hx_deadline_in_ms(DELETE_TIMEOUTS * job->cluster->options.timeout_ms)));
    HX_TRY(hx_manifest_open(job->cluster, manifest, &chain));
    job->chain = chain;
    hx_status status = claim_and_hold(job, manifest);
    if (status == HX_NO_SPACE) { /* a context that has just gone may still have its holds */
        (void)hx_garbage_collect(job->cluster, manifest->tenant, manifest->info.name);
        status = claim_and_hold(job, manifest);
    }
    hx_chain_free(chain);
    return status;
}

hx_status hx_holder_serve(hx_cluster *cluster, const Helixkv__Internal__HoldRequest *request,
                          Helixkv__Internal__HoldResponse *response)
{
    hx_key key;
    hx_manifest manifest;
    if (request->key.len != sizeof key || !cluster->options.disk_bytes)
        return HX_FAIL(HX_INVALID, "a hold needs a manifest's key, and a member that has a disk tier");
    memcpy(&key, request->key.data, sizeof key);
    task job = {cluster, request, .lacks_file = hx_portion_manifest(cluster, &key, false, &manifest) != HX_OK};
    response->wants_manifest = job.lacks_file && !request->manifest.len;
    if (response->wants_manifest)
        return HX_OK;
    if (job.lacks_file)
        HX_TRY(hx_manifest_read((hx_span){request->manifest.data, request->manifest.len}, &key, &manifest));
    hx_status status = hold(&job, &manifest);
    response->missing_runs = job.missing_runs;
    hx_manifest_free(&manifest);
    return status;
}

#include "client/op_queue.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/thread.h"
#include "client/job.h"
#include "client/sized_struct.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

typedef enum op_state { WAITING, RUNNING, ENDED } op_state;

struct hx_client_op {
    hx_link link;
    hx_op_queue *queue;
    hx_client_job job;
    hx_canceller canceller;
    hx_client_transfer given; /* for the caller's callbacks, whose places in the job ours have taken */
    hx_client_group_part groups[HX_CLIENT_MAX_GROUPS];

    pthread_cond_t changed;
    op_state state;
    uint32_t end_layer; /* those before it are complete, for `layer_tokens` */
    uint64_t layer_tokens;
    hx_error error;
    hx_client_result result;
    int fd; /* -1 until it is asked for */

    ProtobufCBinaryData keys[]; /* then the tokens, the names, the salt and the keys' bytes */
};

/* ---- The threads */

static hx_status note_layer(void *user, uint32_t layer, uint64_t tokens)
{
    hx_client_op *op = user;
    if (op->given.on_layer)
        HX_TRY(op->given.on_layer(op->given.user, layer, tokens));
    pthread_mutex_lock(&op->queue->mutex);
    op->end_layer = layer + 1;
    op->layer_tokens = tokens;
    pthread_cond_broadcast(&op->changed);
    pthread_mutex_unlock(&op->queue->mutex);
    return HX_OK;
}

/* The layers of an earlier try are void. */
static hx_status note_match(void *user, const hx_client_layout *layout)
{
    hx_client_op *op = user;
    pthread_mutex_lock(&op->queue->mutex);
    op->end_layer = 0;
    pthread_mutex_unlock(&op->queue->mutex);
    return op->given.on_match(op->given.user, layout);
}

/* Under the mutex. */
static void end_op(hx_client_op *op, hx_status status)
{
    hx_error_save(&op->error, status);
    op->state = ENDED;
    op->layer_tokens = status == HX_OK ? op->result.tokens : 0;
    if (op->fd >= 0)
        eventfd_write(op->fd, 1);
    pthread_cond_broadcast(&op->changed);
}

static void *run_ops(void *argument)
{
    hx_op_queue *queue = argument;
    pthread_mutex_lock(&queue->mutex);
    while (!queue->stopping) {
        if (!queue->waiting_count) {
            pthread_cond_wait(&queue->arrived, &queue->mutex);
            continue;
        }
        hx_client_op *op = HX_CONTAINER(queue->waiting.next, hx_client_op, link);
        hx_list_remove(&op->link);
        op->state = RUNNING;
        queue->waiting_count--;
        queue->running_count++;
        pthread_mutex_unlock(&queue->mutex);
        hx_status status = hx_client_job_run(&op->job, &op->result);
        pthread_mutex_lock(&queue->mutex);
        queue->running_count--;
        end_op(op, status);
    }
    pthread_mutex_unlock(&queue->mutex);
    return NULL;
}

void hx_op_queue_init(hx_op_queue *queue)
{
    *queue = (hx_op_queue){.mutex = PTHREAD_MUTEX_INITIALIZER, .arrived = PTHREAD_COND_INITIALIZER};
    hx_list_init(&queue->waiting);
}

void hx_op_queue_stop(hx_op_queue *queue)
{
    pthread_mutex_lock(&queue->mutex);
    queue->stopping = true;
    pthread_cond_broadcast(&queue->arrived);
    pthread_mutex_unlock(&queue->mutex);
    for (size_t i = 0; i < queue->thread_count; i++)
        pthread_join(queue->threads[i], NULL);
}

/* Under the mutex. */
static hx_status enqueue(hx_op_queue *queue, hx_client_op *op)
{
    if (queue->waiting_count == HX_MAX_WAITING_OPS)
        return HX_FAIL(HX_BUSY, "the client has %d operations waiting already; finish some first", HX_MAX_WAITING_OPS);
    bool all_taken = queue->running_count + queue->waiting_count >= queue->thread_count;
    if (all_taken && queue->thread_count < HX_MAX_RUNNING_OPS &&
        hx_thread_start("hx client op", run_ops, queue, &queue->threads[queue->thread_count]) == HX_OK)
        queue->thread_count++;
    if (!queue->thread_count)
        return HX_FAIL(HX_NO_MEMORY, "cannot start a thread for the operation");
    hx_list_insert_before(&queue->waiting, &op->link);
    queue->waiting_count++;
    pthread_cond_signal(&queue->arrived);
    return HX_OK;
}

/* ---- The caller's end */

static void *append(char **end, const void *bytes, size_t size)
{
    char *copy = *end;
    if (size)
        memcpy(copy, bytes, size);
    *end += size;
    return copy;
}

static size_t text_bytes(const char *text)
{
    return text ? strlen(text) + 1 : 0;
}

static char *append_text(char **end, const char *text)
{
    return text ? append(end, text, text_bytes(text)) : NULL;
}

static hx_status create_op(const hx_client_job *job, hx_client_op **op_out)
{
    const Helixkv__V1__Chain *chain = &job->chain;
    if (chain->n_token_ids > HX_MAX_MESSAGE_BYTES / sizeof(uint32_t) || chain->salt.len > HX_MAX_MESSAGE_BYTES)
        return HX_FAIL(HX_INVALID, "the chain is larger than a message's limit of about 4 million tokens");
    size_t token_bytes = chain->n_token_ids * sizeof(uint32_t);
    size_t name_bytes = text_bytes(chain->namespace_) + text_bytes(chain->context) + text_bytes(job->transfer.context);
    size_t key_bytes = chain->n_keys * sizeof *chain->keys;
    for (size_t i = 0; i < chain->n_keys; i++)
        key_bytes += chain->keys[i].len;
    hx_client_op *op = malloc(sizeof *op + key_bytes + token_bytes + name_bytes + chain->salt.len);
    if (!op)
        return HX_OUT_OF_MEMORY();
    *op = (hx_client_op){.queue = &job->task.client->ops,
                         .job = *job,
                         .given = job->transfer,
                         .changed = PTHREAD_COND_INITIALIZER,
                         .fd = -1};
    char *end = (char *)(op->keys + chain->n_keys);
    op->job.chain.token_ids = append(&end, chain->token_ids, token_bytes);
    op->job.chain.namespace_ = append_text(&end, chain->namespace_);
    op->job.chain.context = append_text(&end, chain->context);
    op->job.transfer.context = append_text(&end, job->transfer.context);
    op->job.chain.salt.data = append(&end, chain->salt.data, chain->salt.len);
    for (size_t i = 0; i < chain->n_keys; i++)
        op->keys[i] = (ProtobufCBinaryData){chain->keys[i].len, append(&end, chain->keys[i].data, chain->keys[i].len)};
    op->job.chain.keys = op->keys;
    for (size_t i = 0; i < job->transfer.group_count; i++)
        op->groups[i] = job->transfer.groups[i];
    op->job.transfer.groups = op->groups;
    hx_canceller_init(&op->canceller);
    op->job.task.canceller = &op->canceller;
    op->job.transfer.on_layer = note_layer;
    op->job.transfer.on_match = job->transfer.on_match ? note_match : NULL;
    op->job.transfer.user = op;
    *op_out = op;
    return HX_OK;
}

hx_status hx_client_start(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                          const hx_client_transfer *transfer, hx_client_op **op_out)
{
    hx_client_job job;
    hx_client_op *op;
    HX_TRY(hx_client_job_read(client, verb, chain, transfer, &job));
    HX_TRY(create_op(&job, &op));
    pthread_mutex_lock(&client->ops.mutex);
    hx_status status = enqueue(&client->ops, op);
    pthread_mutex_unlock(&client->ops.mutex);
    if (status == HX_OK)
        *op_out = op;
    else
        free(op);
    return status;
}

static bool await(hx_client_op *op, uint32_t layer, int64_t deadline_ns, uint64_t *tokens_out)
{
    pthread_mutex_lock(&op->queue->mutex);
    bool there;
    while (!(there = op->state == ENDED || layer < op->end_layer) &&
           hx_wait_until(&op->changed, &op->queue->mutex, deadline_ns))
        continue;
    if (there && tokens_out)
        *tokens_out = op->layer_tokens;
    pthread_mutex_unlock(&op->queue->mutex);
    return there;
}

bool hx_client_op_wait(hx_client_op *op, uint32_t timeout_ms)
{
    return await(op, UINT32_MAX, hx_deadline_in_ms(timeout_ms), NULL);
}

bool hx_client_op_wait_layer(hx_client_op *op, uint32_t layer, uint32_t timeout_ms, uint64_t *tokens_out)
{
    return await(op, layer, hx_deadline_in_ms(timeout_ms), tokens_out);
}

hx_status hx_client_op_fd(hx_client_op *op, int *fd_out)
{
    pthread_mutex_lock(&op->queue->mutex);
    if (op->fd < 0)
        op->fd = eventfd(op->state == ENDED, EFD_CLOEXEC | EFD_NONBLOCK);
    hx_status status = op->fd < 0 ? hx_file_fail("create", "the operation's descriptor") : HX_OK;
    if (status == HX_OK)
        *fd_out = op->fd;
    pthread_mutex_unlock(&op->queue->mutex);
    return status;
}

void hx_client_op_cancel(hx_client_op *op)
{
    hx_canceller_fire(&op->canceller);
    pthread_mutex_lock(&op->queue->mutex);
    if (op->state == WAITING) {
        hx_list_remove(&op->link);
        op->queue->waiting_count--;
        end_op(op, hx_canceller_pause(&op->canceller, 0));
    }
    pthread_mutex_unlock(&op->queue->mutex);
}

hx_status hx_client_op_finish(hx_client_op *op, hx_client_result *result_out)
{
    await(op, UINT32_MAX, INT64_MAX, NULL);
    hx_status status = hx_error_restore(&op->error);
    if (status == HX_OK && result_out && (status = hx_sized_struct_check(result_out)) == HX_OK)
        hx_client_job_write_result(op->result, result_out);
    if (op->fd >= 0)
        close(op->fd);
    free(op);
    return status;
}

#include "kvstore/events/trace_recorder.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/thread.h"
#include "kvstore/schema/key.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

enum { MAX_LINES = 1 << 16, MAX_IDS = 1 << 21, LINGER_MS = 30000, BEFORE_IDS_BYTES = 128, ID_BYTES = 20 };
enum { ID_BITS = 53 }; /* which every JSON reader keeps exactly */

typedef struct line {
    int64_t began_ns;
    size_t token_count;
    bool complete;
    size_t count;
    uint64_t hashes[]; /* for each id, of the block that holds its last token; 0 where no whole block does */
} line;

struct hx_recorder {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    pthread_t thread;
    hx_counter *dropped;
    line *lines[MAX_LINES]; /* numbers `first` to `end`, in the order in which their requests began */
    uint64_t first, end;
    size_t ids;
    bool stopping;
    /* The thread's own. */
    int fd;
    hx_path path;
    hx_key secret;
    int64_t opened_ns;
    uint64_t loose_ends;
    bool failing;
};

static line *make_line(const hx_path_keys *keys, size_t token_count)
{
    size_t count = hx_div_up(token_count, HX_TRACE_BLOCK_TOKENS);
    line *made = malloc(sizeof *made + count * sizeof(uint64_t));
    if (!made)
        return NULL;
    *made = (line){.began_ns = hx_now_ns(), .token_count = token_count, .count = count};
    for (size_t i = 0; i < count; i++) {
        size_t end = (i + 1) * HX_TRACE_BLOCK_TOKENS, depth = (end - 1) / keys->block_tokens;
        made->hashes[i] = end <= token_count && depth < keys->blocks ? hx_path_hash(keys, (uint32_t)depth) : 0;
    }
    return made;
}

static bool is_crowded(const hx_recorder *recorder)
{
    return recorder->end - recorder->first > MAX_LINES / 2 || recorder->ids > MAX_IDS / 2;
}

static void add_line(hx_recorder *recorder, const hx_path_keys *keys, size_t token_count, uint64_t *number_out)
{
    bool fits = recorder->end - recorder->first < MAX_LINES && recorder->ids < MAX_IDS;
    line *made = fits ? make_line(keys, token_count) : NULL;
    *number_out = made ? recorder->end++ : UINT64_MAX;
    if (!made) {
        ++*recorder->dropped;
        return;
    }
    recorder->lines[*number_out % MAX_LINES] = made;
    recorder->ids += made->count;
}

static void lengthen(hx_recorder *recorder, line **waiting, const hx_path_keys *keys, size_t token_count)
{
    line *longer =
        token_count > (*waiting)->token_count && recorder->ids < MAX_IDS ? make_line(keys, token_count) : NULL;
    if (!longer)
        return;
    longer->began_ns = (*waiting)->began_ns;
    recorder->ids += longer->count - (*waiting)->count;
    free(*waiting);
    *waiting = longer;
}

void hx_recorder_note(hx_recorder *recorder, const hx_path_keys *keys, size_t token_count, bool last, uint64_t *number)
{
    pthread_mutex_lock(&recorder->mutex);
    if (!*number)
        add_line(recorder, keys, token_count, number);
    if (*number >= recorder->first && *number < recorder->end) {
        line **waiting = &recorder->lines[*number % MAX_LINES];
        lengthen(recorder, waiting, keys, token_count);
        (*waiting)->complete |= last;
    }
    if (*number == recorder->first || is_crowded(recorder))
        pthread_cond_signal(&recorder->changed);
    pthread_mutex_unlock(&recorder->mutex);
}

/* ---- The thread */

static uint64_t id_of(hx_recorder *recorder, const line *request, size_t index)
{
    uint64_t parts[] = {request->hashes[index], request->hashes[index] ? index : ++recorder->loose_ends};
    hx_key digest = hx_key_child(&recorder->secret, (uint32_t[]){0}, 1, parts, sizeof parts);
    return hx_key_prefix(&digest) >> (64 - ID_BITS);
}

/* A line that is cut short would spoil the whole trace, so it is taken back. */
static hx_status append(hx_recorder *recorder, const char *text, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = write(recorder->fd, text + done, size - done);
        if (count <= 0) {
            hx_status status = hx_file_fail("write", recorder->path.text);
            if (done && ftruncate(recorder->fd, lseek(recorder->fd, 0, SEEK_END) - (off_t)done) != 0)
                hx_error_set("%s, and its last line is incomplete", hx_last_error());
            return status;
        }
        done += (size_t)count;
    }
    return HX_OK;
}

static hx_status write_line(hx_recorder *recorder, const line *request)
{
    size_t capacity = BEFORE_IDS_BYTES + request->count * ID_BYTES;
    char *text = malloc(capacity);
    if (!text)
        return HX_OUT_OF_MEMORY();
    size_t size = (size_t)snprintf(
        text, capacity, "{\"timestamp\": %" PRId64 ", \"input_length\": %zu, \"output_length\": 0, \"hash_ids\": [",
        (request->began_ns - recorder->opened_ns) / 1000000, request->token_count);
    for (size_t i = 0; i < request->count; i++)
        size +=
            (size_t)snprintf(text + size, capacity - size, "%s%" PRIu64, i ? ", " : "", id_of(recorder, request, i));
    size += (size_t)snprintf(text + size, capacity - size, "]}\n");
    hx_status status = append(recorder, text, size);
    free(text);
    return status;
}

/* NULL when it is time to stop. */
static line *await_line(hx_recorder *recorder)
{
    pthread_mutex_lock(&recorder->mutex);
    line *next;
    for (;;) {
        next = recorder->first < recorder->end ? recorder->lines[recorder->first % MAX_LINES] : NULL;
        int64_t due_ns = next ? next->began_ns + (int64_t)LINGER_MS * 1000000 : INT64_MAX;
        if (recorder->stopping || (next && (next->complete || is_crowded(recorder) || due_ns <= hx_now_ns())))
            break;
        hx_wait_until(&recorder->changed, &recorder->mutex, due_ns);
    }
    if (next) {
        recorder->first++;
        recorder->ids -= next->count;
    }
    pthread_mutex_unlock(&recorder->mutex);
    return next;
}

static void *write_lines(void *argument)
{
    hx_recorder *recorder = argument;
    for (line *next; (next = await_line(recorder)); free(next)) {
        bool failed = write_line(recorder, next) != HX_OK;
        if (failed && !recorder->failing)
            hx_log(HX_LOG_WARNING, "requests are being left out of the trace: %s", hx_last_error());
        recorder->failing = failed;
        *recorder->dropped += failed;
    }
    return NULL;
}

static hx_status start(hx_recorder *recorder, const char *path)
{
    HX_TRY(hx_path_format(&recorder->path, "%s", path));
    if (getrandom(&recorder->secret, sizeof recorder->secret, 0) != sizeof recorder->secret)
        return hx_file_fail("make a secret for", path);
    recorder->fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (recorder->fd < 0)
        return hx_file_fail("record a trace in", path);
    hx_status started = hx_thread_start("trace recorder", write_lines, recorder, &recorder->thread);
    if (started != HX_OK)
        close(recorder->fd);
    return started;
}

hx_status hx_recorder_open(const char *path, hx_counter *dropped, hx_recorder **recorder_out)
{
    hx_recorder *recorder = calloc(1, sizeof *recorder);
    if (!recorder)
        return HX_OUT_OF_MEMORY();
    pthread_mutex_init(&recorder->mutex, NULL);
    pthread_cond_init(&recorder->changed, NULL);
    recorder->dropped = dropped;
    recorder->first = recorder->end = 1;
    recorder->opened_ns = hx_now_ns();
    hx_status status = start(recorder, path);
    if (status == HX_OK)
        *recorder_out = recorder;
    else
        free(recorder);
    return status;
}

void hx_recorder_close(hx_recorder *recorder)
{
    if (!recorder)
        return;
    pthread_mutex_lock(&recorder->mutex);
    recorder->stopping = true;
    pthread_cond_signal(&recorder->changed);
    pthread_mutex_unlock(&recorder->mutex);
    pthread_join(recorder->thread, NULL);
    close(recorder->fd);
    free(recorder);
}

#include "base/timeline.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/thread.h"

#include <fcntl.h>
#include <inttypes.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BATCH_SPANS = 1 << 16, TEXT_BYTES = 256 << 10, SPAN_TEXT_BYTES = 1024, PERIOD_MS = 100, FINISH_MS = 1000 };
enum { NS_PER_US = 1000, NS_PER_MS = 1000000, NS_PER_S = 1000000000, FIXED_TRACKS = 2 };

static const char HEAD[] = "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n"
                           "{\"ph\":\"M\",\"pid\":1,\"name\":\"process_name\",\"args\":{\"name\":\"helixkv\"}},\n"
                           "{\"ph\":\"M\",\"pid\":1,\"tid\":1,\"name\":\"thread_name\",\"args\":{\"name\":\"steps\"}}";
static const char TAIL[] = "\n]}\n";

typedef struct batch {
    size_t count;
    hx_timeline_span spans[BATCH_SPANS]; /* one with no end names its track */
} batch;

typedef struct timeline {
    const char *path;
    int fd;
    int64_t origin_ns;
    atomic_uint tracks;
    pthread_t writer;
    sem_t wake; /* as a signal handler may post it */
    atomic_bool closing, finished;

    pthread_mutex_t mutex;
    batch *filling;
    uint64_t dropped;

    /* The writer's own. */
    uint64_t file_bytes, limit_bytes; /* without the tail */
    uint64_t loads;
    bool stopped;
    size_t text_bytes;
    char text[TEXT_BYTES + SPAN_TEXT_BYTES];
    batch batches[2];
} timeline;

static timeline *_Atomic current;

__attribute__((format(printf, 2, 3))) static void print(timeline *line, const char *format, ...)
{
    size_t room = sizeof line->text - line->text_bytes;
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(line->text + line->text_bytes, room, format, arguments);
    va_end(arguments);
    line->text_bytes += HX_MIN(bytes, room - 1);
}

static void print_time(timeline *line, const char *key, int64_t ns)
{
    ns = HX_MAX(ns, 0);
    print(line, ",\"%s\":%" PRId64 ".%03d", key, ns / NS_PER_US, (int)(ns % NS_PER_US));
}

static void start_event(timeline *line, char phase, hx_track track, const char *name)
{
    print(line, ",\n{\"ph\":\"%c\",\"pid\":%u,\"tid\":%u,\"name\":\"%s\"", phase, track.group + 1, track.id, name);
}

static void print_track(timeline *line, hx_track track, const char *name)
{
    start_event(line, 'M', track, "process_name");
    print(line, ",\"args\":{\"name\":\"rank %u\"}}", track.group - 1);
    start_event(line, 'M', track, "thread_name");
    print(line, ",\"args\":{\"name\":\"%s\"}}", name);
}

/* Spans that overlap must be pairs of asynchronous events. */
static void print_span(timeline *line, const hx_timeline_span *span)
{
    bool is_load = span->track.id == HX_LOAD_TRACK.id;
    start_event(line, is_load ? 'b' : 'X', span->track, span->name);
    print_time(line, "ts", span->start_ns - line->origin_ns);
    for (size_t i = 0; i < HX_COUNT(span->counts) && span->counts[i].name; i++)
        print(line, "%s\"%s\":%" PRIu64, i ? "," : ",\"args\":{", span->counts[i].name, span->counts[i].value);
    if (span->counts->name)
        print(line, "}");
    if (is_load) {
        print(line, ",\"cat\":\"load\",\"id\":%" PRIu64 "}", ++line->loads);
        start_event(line, 'e', span->track, span->name);
        print_time(line, "ts", span->end_ns - line->origin_ns);
        print(line, ",\"cat\":\"load\",\"id\":%" PRIu64 "}", line->loads);
    } else {
        print_time(line, "dur", span->end_ns - span->start_ns);
        print(line, "}");
    }
}

/* The text goes over the last tail, and ends with a new one. */
static hx_status write_text(timeline *line)
{
    size_t bytes = line->text_bytes;
    print(line, "%s", TAIL);
    line->text_bytes = 0;
    if (line->file_bytes + bytes + strlen(TAIL) > line->limit_bytes)
        return HX_FAIL(HX_NO_SPACE, "%s has reached its limit of %" PRIu64 " MiB", line->path, line->limit_bytes >> 20);
    HX_TRY(hx_file_write_at(line->fd, line->path, line->text, bytes + strlen(TAIL), line->file_bytes));
    line->file_bytes += bytes;
    return HX_OK;
}

static void write_batch(timeline *line, const batch *full)
{
    for (size_t i = 0; i < full->count && !line->stopped; i++) {
        const hx_timeline_span *span = &full->spans[i];
        if (span->end_ns)
            print_span(line, span);
        else
            print_track(line, span->track, span->name);
        if ((line->text_bytes < TEXT_BYTES && i + 1 < full->count) || write_text(line) == HX_OK)
            continue;
        hx_log(HX_LOG_WARNING, "the timeline ends here: %s", hx_last_error());
        line->stopped = true;
        if (ftruncate(line->fd, (off_t)line->file_bytes) == 0)
            hx_file_write_at(line->fd, line->path, TAIL, strlen(TAIL), line->file_bytes);
    }
}

static void *write_batches(void *argument)
{
    timeline *line = argument;
    for (bool last = false; !last;) {
        int64_t until_ns = hx_deadline_in_ms(PERIOD_MS);
        sem_clockwait(&line->wake, CLOCK_MONOTONIC, &(struct timespec){until_ns / NS_PER_S, until_ns % NS_PER_S});
        last = line->closing;
        pthread_mutex_lock(&line->mutex);
        batch *full = line->filling;
        line->filling = &line->batches[full == line->batches];
        line->filling->count = 0;
        pthread_mutex_unlock(&line->mutex);
        write_batch(line, full);
    }
    line->finished = true;
    return NULL;
}

static hx_status start_writer(timeline *line)
{
    print(line, "%s", HEAD);
    HX_TRY(write_text(line));
    return hx_thread_start("timeline", write_batches, line, &line->writer);
}

static void release(timeline *line)
{
    if (line->fd >= 0)
        close(line->fd);
    sem_destroy(&line->wake);
    pthread_mutex_destroy(&line->mutex);
    free(line);
}

hx_status hx_timeline_open(const char *path, uint64_t limit_bytes)
{
    timeline *line = calloc(1, sizeof *line);
    if (!line)
        return HX_OUT_OF_MEMORY();
    line->path = path;
    line->limit_bytes = limit_bytes;
    line->origin_ns = hx_now_ns();
    line->tracks = FIXED_TRACKS;
    line->filling = line->batches;
    sem_init(&line->wake, 0, 0);
    pthread_mutex_init(&line->mutex, NULL);
    /* Non-blocking, so that a pipe is refused rather than waited for. */
    line->fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666);
    hx_status status = line->fd < 0 ? hx_file_fail("create", path) : start_writer(line);
    if (status == HX_OK)
        current = line;
    else
        release(line);
    return status;
}

void hx_timeline_finish(void)
{
    timeline *line = current;
    if (!line)
        return;
    line->closing = true;
    sem_post(&line->wake);
    for (int ms = 0; ms < FINISH_MS && !line->finished; ms++)
        nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
}

void hx_timeline_close(void)
{
    timeline *line = current;
    if (!line)
        return;
    hx_timeline_finish();
    pthread_join(line->writer, NULL);
    current = NULL;
    if (line->dropped)
        hx_log(HX_LOG_WARNING, "%s lacks %" PRIu64 " spans, which came faster than they could be written", line->path,
               line->dropped);
    release(line);
}

bool hx_timeline_is_on(void)
{
    return current != NULL;
}

hx_track hx_timeline_track(uint32_t rank, const char *name)
{
    timeline *line = current;
    hx_track track = {rank + 1, line ? ++line->tracks : 0};
    hx_timeline_add(&(hx_timeline_span){.track = track, .name = name});
    return track;
}

void hx_timeline_add(const hx_timeline_span *span)
{
    timeline *line = current;
    if (!line)
        return;
    pthread_mutex_lock(&line->mutex);
    size_t count = line->filling->count;
    if (count < BATCH_SPANS)
        line->filling->spans[line->filling->count++] = *span;
    else
        line->dropped++;
    pthread_mutex_unlock(&line->mutex);
    if (count == BATCH_SPANS / 2)
        sem_post(&line->wake);
}

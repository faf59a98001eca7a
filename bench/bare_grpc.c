/* How fast gRPC's C core alone moves bytes from one process to another over loopback TCP, with none of helixkv's
 * transport: `bare_grpc WORKING_SET` prints one JSON object a line, for each way of asking. The server sends straight
 * from its working set. The client either drops the slices that it receives, or copies them into a buffer. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/size.h"

#include <grpc/byte_buffer_reader.h>
#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define BUFFER_BYTES (64 * HX_MIB)
enum { WARM_UP_MS = 100, TIMED_MS = 400 };

typedef struct variant {
    const char *name; /* and the method's */
    size_t message_bytes, messages;
} variant;

static const variant variants[] = {{"/unary/1MiB", HX_MIB, 1},
                                   {"/unary/4MiB", 4 * HX_MIB, 1},
                                   {"/stream/1MiB", HX_MIB, 64},
                                   {"/stream/4MiB", 4 * HX_MIB, 16}};

/* Memory that is gone through again and again. */
typedef struct ring {
    char *bytes;
    size_t size, next;
} ring;

static void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "bare_grpc: cannot %s\n", what);
        exit(1);
    }
}

static ring ring_of(size_t size)
{
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(bytes != MAP_FAILED, "allocate memory");
    madvise(bytes, size, MADV_HUGEPAGE);
    memset(bytes, 1, size);
    return (ring){bytes, size, 0};
}

static char *ring_take(ring *memory, size_t size)
{
    memory->next = (memory->next + size > memory->size ? 0 : memory->next) + size;
    return memory->bytes + memory->next - size;
}

static void await(grpc_completion_queue *queue)
{
    require(grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL).success, "finish a call");
}

static void run_batch(grpc_call *call, grpc_completion_queue *queue, const grpc_op *ops, size_t count)
{
    require(grpc_call_start_batch(call, ops, count, NULL, NULL) == GRPC_CALL_OK, "start a batch");
    await(queue);
}

static void answer(grpc_call *call, grpc_completion_queue *queue, const variant *way, ring *working_set)
{
    for (size_t i = 0; i < way->messages; i++) {
        grpc_slice slice =
            grpc_slice_from_static_buffer(ring_take(working_set, way->message_bytes), way->message_bytes);
        grpc_byte_buffer *message = grpc_raw_byte_buffer_create(&slice, 1);
        int cancelled;
        grpc_op ops[] = {{.op = GRPC_OP_SEND_INITIAL_METADATA},
                         {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = message},
                         {.op = GRPC_OP_SEND_STATUS_FROM_SERVER},
                         {.op = GRPC_OP_RECV_CLOSE_ON_SERVER, .data.recv_close_on_server.cancelled = &cancelled}};
        size_t first = i ? 1 : 0, end = i + 1 == way->messages ? 4 : 2;
        run_batch(call, queue, ops + first, end - first);
        grpc_byte_buffer_destroy(message);
    }
}

static _Noreturn void serve(size_t working_set_bytes, int port_fd)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    ring working_set = ring_of(working_set_bytes);
    grpc_init();
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    grpc_server *server = grpc_server_create(NULL, NULL);
    grpc_server_register_completion_queue(server, queue, NULL);
    int port = grpc_server_add_http2_port(server, "127.0.0.1:0", grpc_insecure_server_credentials_create());
    grpc_server_start(server);
    require(port > 0 && write(port_fd, &port, sizeof port) == sizeof port, "listen");
    for (;;) {
        grpc_call *call;
        grpc_call_details details;
        grpc_metadata_array metadata = {0};
        grpc_call_details_init(&details);
        require(grpc_server_request_call(server, &call, &details, &metadata, queue, queue, NULL) == GRPC_CALL_OK,
                "accept");
        await(queue);
        for (size_t i = 0; i < HX_COUNT(variants); i++)
            if (!grpc_slice_str_cmp(details.method, variants[i].name))
                answer(call, queue, &variants[i], &working_set);
        grpc_call_details_destroy(&details);
        grpc_metadata_array_destroy(&metadata);
        grpc_call_unref(call);
    }
}

static void copy_message(grpc_byte_buffer *message, char *to)
{
    grpc_byte_buffer_reader reader;
    require(grpc_byte_buffer_reader_init(&reader, message), "read a message");
    for (grpc_slice *slice; grpc_byte_buffer_reader_peek(&reader, &slice); to += GRPC_SLICE_LENGTH(*slice))
        memcpy(to, GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice));
    grpc_byte_buffer_reader_destroy(&reader);
}

/* `buffer` may be NULL. */
static void fetch(grpc_channel *channel, grpc_completion_queue *queue, const variant *way, ring *buffer)
{
    grpc_call *call = grpc_channel_create_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, queue,
                                               grpc_slice_from_static_string(way->name), NULL,
                                               gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    grpc_metadata_array initial = {0}, trailing = {0};
    grpc_status_code code = GRPC_STATUS_UNKNOWN;
    grpc_slice text = grpc_empty_slice();
    for (size_t i = 0; i < way->messages; i++) {
        grpc_byte_buffer *message = NULL;
        grpc_op ops[] = {
            {.op = GRPC_OP_SEND_INITIAL_METADATA},
            {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
            {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&initial}},
            {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&message}},
            {.op = GRPC_OP_RECV_STATUS_ON_CLIENT, .data.recv_status_on_client = {&trailing, &code, &text, NULL}}};
        size_t first = i ? 3 : 0, end = i + 1 == way->messages ? 5 : 4;
        run_batch(call, queue, ops + first, end - first);
        require(message && grpc_byte_buffer_length(message) == way->message_bytes, "receive a whole message");
        if (buffer)
            copy_message(message, ring_take(buffer, way->message_bytes));
        grpc_byte_buffer_destroy(message);
    }
    require(code == GRPC_STATUS_OK, "get an answer");
    grpc_slice_unref(text);
    grpc_metadata_array_destroy(&initial);
    grpc_metadata_array_destroy(&trailing);
    grpc_call_unref(call);
}

static double gb_per_s(grpc_channel *channel, grpc_completion_queue *queue, const variant *way, ring *buffer, int ms)
{
    int64_t start_ns = hx_now_ns();
    size_t calls = 0;
    for (; hx_ms_since(start_ns) < ms; calls++)
        fetch(channel, queue, way, buffer);
    return (double)(calls * way->messages * way->message_bytes) / (double)(hx_now_ns() - start_ns);
}

static void measure(int port)
{
    char target[32];
    snprintf(target, sizeof target, "ipv4:127.0.0.1:%d", port);
    grpc_init();
    grpc_arg list[] = {{GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_HTTP_PROXY, {.integer = 0}},
                       {GRPC_ARG_INTEGER, GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, {.integer = -1}}};
    grpc_channel_credentials *credentials = grpc_insecure_credentials_create();
    grpc_channel *channel = grpc_channel_create(target, credentials, &(grpc_channel_args){HX_COUNT(list), list});
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    ring buffer = ring_of(BUFFER_BYTES);
    for (const variant *way = variants; way < variants + HX_COUNT(variants); way++) {
        gb_per_s(channel, queue, way, NULL, WARM_UP_MS);
        double dropped = gb_per_s(channel, queue, way, NULL, TIMED_MS);
        printf("{\"variant\": \"%s\", \"dropped_gb_per_s\": %f, \"copied_gb_per_s\": %f}\n", way->name + 1, dropped,
               gb_per_s(channel, queue, way, &buffer, TIMED_MS));
    }
    grpc_channel_destroy(channel);
    grpc_channel_credentials_release(credentials);
    grpc_completion_queue_destroy(queue);
    grpc_shutdown_blocking();
}

int main(int argc, char **argv)
{
    uint64_t working_set_bytes;
    if (argc != 2 || hx_size_parse(argv[1], &working_set_bytes) != HX_OK || working_set_bytes < 4 * HX_MIB) {
        fputs("usage: bare_grpc WORKING_SET, of at least 4MiB\n", stderr);
        return 2;
    }
    /* Or glibc returns gRPC's read buffers to the kernel, and faulting them in again halves the speed. */
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 64 << 20);
    int ends[2], port;
    require(pipe(ends) == 0, "create a pipe");
    pid_t server = fork();
    if (server == 0)
        serve(working_set_bytes, ends[1]);
    close(ends[1]);
    require(server > 0 && read(ends[0], &port, sizeof port) == sizeof port, "start the server");
    measure(port);
    kill(server, SIGKILL);
    waitpid(server, NULL, 0);
    return 0;
}

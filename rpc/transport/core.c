#include "rpc/transport/core.h"

#include "base/clock.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void hx_transport_silence(void)
{
    setenv("GRPC_VERBOSITY", "NONE", 0);
}

/* gRPC allocates and frees its read buffers all the time. glibc would return them to the kernel, and the page faults
 * of getting them back would halve a stream's speed. Once it has seen a block this large freed, it keeps up to twice
 * as much. Unlike mallopt, this overrides no setting of the program's. */
static void keep_read_buffers(void)
{
    enum { LESSON_BYTES = 16 << 20 };
    void *volatile block = malloc(LESSON_BYTES);
    free(block);
}

void hx_core_init(void)
{
    keep_read_buffers();
    grpc_init();
}

gpr_timespec hx_core_time(int64_t deadline_ns)
{
    if (deadline_ns == INT64_MAX)
        return gpr_inf_future(GPR_CLOCK_MONOTONIC);
    return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(deadline_ns - hx_now_ns(), GPR_TIMESPAN));
}

void hx_core_destroy_queue(grpc_completion_queue *queue)
{
    grpc_completion_queue_shutdown(queue);
    while (grpc_completion_queue_next(queue, hx_core_time(INT64_MAX), NULL).type != GRPC_QUEUE_SHUTDOWN)
        continue;
    grpc_completion_queue_destroy(queue);
}

hx_core_target hx_core_target_of(const hx_address *address, const char *tcp_scheme)
{
    hx_core_target target = {"unix:"};
    if (!address->is_unix) {
        snprintf(target.text, sizeof target.text, "%s%s", tcp_scheme, hx_address_format(address).text);
        return target;
    }
    /* gRPC reads a URI, where ?, # and % mean something. */
    char *end = target.text + strlen(target.text);
    for (const char *c = address->host; *c; c++)
        end += isalnum((unsigned char)*c) ? sprintf(end, "%c", *c) : sprintf(end, "%%%02X", (unsigned char)*c);
    return target;
}

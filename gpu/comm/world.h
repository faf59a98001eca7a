/* The processes that mpirun started together, and messages between them. Process 0 leads.
 *
 * Each tells the others now and then that it is alive. The first failure anywhere, or a silence, fails the world for
 * good in every process: all waits then end with its cause. The processes are one build and trust each other.
 *
 * Any thread, but one at a time on a channel. The accessors take NULL, for a process on its own. */
#ifndef HX_GPU_COMM_WORLD_H
#define HX_GPU_COMM_WORLD_H

#include "base/arith.h"
#include "helixkv/status.h"

#include <stdbool.h>

enum { HX_MAX_PROCESSES = 64 };

typedef struct hx_world hx_world;

/* How many processes the launcher says that it started; 1 without a launcher. Needs no MPI. */
uint32_t hx_world_launched(void);

typedef struct hx_world_options {
    int64_t silence_ms;       /* after which a process counts as dead */
    void (*on_failure)(void); /* called once, on any thread; it must not call this API. May be NULL. */
} hx_world_options;

/* Loads MPI and meets the others. Once in a process. */
hx_status hx_world_open(const hx_world_options *options, hx_world **world_out);
/* Once nothing else uses it, with how this process's work ended. Returns the failure that this process must report.
 * The leader reports for all, if it can. Exit after this: mpirun then ends any process that is stuck. */
hx_status hx_world_close(hx_world *world, hx_status status);

uint32_t hx_world_index(const hx_world *world);
uint32_t hx_world_count(const hx_world *world);
/* The failure, if there has been one. */
hx_status hx_world_check(const hx_world *world);
/* For a failure that leaves this process out of step with the others. Takes this thread's error, and returns it. */
hx_status hx_world_fail(hx_world *world, hx_status status);

/* Between two processes, the messages of a channel arrive in order. Each device has the one of its own number. */
enum { HX_CONTROL_CHANNEL = 64, HX_DELETE_CHANNEL, HX_CHANNELS };

/* Set `from` to send, or `to` to receive. Both sides know the size, which is under 2 GiB. An empty one is skipped. */
typedef struct hx_world_message {
    uint32_t process;
    const void *from;
    void *to;
    size_t bytes;
} hx_world_message;

/* Returns when all have gone or come. It gives a process that is alive but does not answer half an hour. */
hx_status hx_world_sendrecv(hx_world *world, uint32_t channel, const hx_world_message *messages, size_t count);
/* Receives from the leader, and waits for as long as that is alive. */
hx_status hx_world_await_leader(hx_world *world, uint32_t channel, void *to, size_t bytes);
/* On the control channel: every process gets the `bytes` of each, in order. */
hx_status hx_world_gather(hx_world *world, const void *own, size_t bytes, void *all_out);
/* A gather that counts the processes on this host that give the same bytes. `first` is this one's place among them. */
hx_status hx_world_count_on_host(hx_world *world, const void *own, size_t bytes, hx_range *same_out);

#endif

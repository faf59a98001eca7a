/* What world.c and heartbeat.c share. */
#ifndef HX_GPU_COMM_WORLD_STATE_H
#define HX_GPU_COMM_WORLD_STATE_H

#include "base/error.h"
#include "gpu/comm/mpi/module.h"
#include "gpu/comm/world.h"

#include <pthread.h>
#include <stdatomic.h>

/* All that a process says of itself. It is sent as a heartbeat, and at once when it changes. */
typedef struct hx_world_heartbeat {
    uint32_t index;
    bool left;
    char host[64];
    hx_error failure; /* the world's, with the process that it came from named */
} hx_world_heartbeat;

typedef struct hx_world_peer {
    hx_world_heartbeat heard, sent;
    hx_mpi_request sending;
    bool is_due; /* a heartbeat */
    int64_t silent_ms;
} hx_world_peer;

typedef enum hx_world_stage { HX_WORLD_STARTING, HX_WORLD_RUNNING, HX_WORLD_FINISHING, HX_WORLD_OVER } hx_world_stage;

struct hx_world {
    hx_world_options options;
    const hx_mpi_module *mpi;
    uint32_t count;
    pthread_t watcher;
    atomic_bool failed;    /* set after `own.failure`, which then never changes */
    pthread_mutex_t mutex; /* for MPI, and all that follows */
    pthread_cond_t changed;
    hx_world_stage stage;
    /* A message was left half done, so MPI is never called again: it would touch bytes that their owner has freed. */
    bool abandoned;
    hx_world_heartbeat own, arriving;
    hx_mpi_request listening;
    hx_world_peer peers[HX_MAX_PROCESSES];
};

/* These need the mutex. The first failure is kept, and is what they return. */
hx_status hx_world_blame(hx_world *world, uint32_t culprit, const char *cause);
hx_status hx_world_check_call(hx_world *world, int code);

#endif

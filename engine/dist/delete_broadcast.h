/* Applies each delete in the leader's store to the shards of every process, before that delete returns. It has a
 * channel of its own and a thread in each follower, so steps go on meanwhile, and it works before there is a scheduler.
 * To a running sequence it is a delete like any other. Call these on one thread; without a world they do nothing. */
#ifndef HX_ENGINE_DIST_DELETE_BROADCAST_H
#define HX_ENGINE_DIST_DELETE_BROADCAST_H

#include "gpu/comm/world.h"
#include "kvstore/delete_listener.h"

#include <pthread.h>

/* Zeroed is closed. It must not move, and must outlive the store. */
typedef struct hx_delete_broadcast {
    hx_delete_listener listener;
    hx_world *world;
    /* In the leader: */
    pthread_mutex_t mutex;
    pthread_cond_t vacant;
    bool is_taken; /* the channel */
    bool stopped;
    /* In a follower, while its thread runs: */
    hx_store *store;
    pthread_t thread;
} hx_delete_broadcast;

/* Gives the listener for the store's options, which is NULL except in the leader of a world. */
hx_delete_listener *hx_delete_broadcast_open(hx_world *world, hx_delete_broadcast *broadcast);
/* Once the store is open. */
hx_status hx_delete_broadcast_start(hx_delete_broadcast *broadcast, hx_store *store);
/* Before the store closes. The leader's later deletes fail. A follower waits for the leader's call, or for the world to
 * fail. */
void hx_delete_broadcast_stop(hx_delete_broadcast *broadcast);

#endif

#include "kvstore/timed_pins.h"

#include "base/clock.h"
#include "base/thread.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/private.h"

#include <stdlib.h>

enum { MAX_PINS = 8192 };

typedef struct timed_pin {
    hx_link link;
    hx_pins pins;
    size_t blocks;
    hx_key last_key;
    int64_t expires_ns;
} timed_pin;

struct hx_timed_pins {
    hx_store *store;
    pthread_t thread;
    pthread_mutex_t mutex; /* guards all below, and comes before the store's lock */
    pthread_cond_t changed;
    hx_link list;
    int64_t next_expiry_ns;
    bool stopping;
};

static void release(const hx_timed_pins *own, timed_pin *pin)
{
    hx_list_remove(&pin->link);
    hx_lock_acquire(&own->store->lock);
    hx_pins_release(own->store->index, &pin->pins);
    hx_lock_release(&own->store->lock);
    free(pin);
}

static void release_expired(hx_timed_pins *own, int64_t now_ns)
{
    own->next_expiry_ns = INT64_MAX;
    for (hx_link *link = own->list.next, *next; link != &own->list; link = next) {
        timed_pin *pin = HX_CONTAINER(link, timed_pin, link);
        next = link->next;
        if (pin->expires_ns <= now_ns)
            release(own, pin);
        else
            own->next_expiry_ns = HX_MIN(own->next_expiry_ns, pin->expires_ns);
    }
}

static void *expire(void *argument)
{
    hx_timed_pins *own = argument;
    pthread_mutex_lock(&own->mutex);
    while (!own->stopping) {
        release_expired(own, hx_now_ns());
        hx_wait_until(&own->changed, &own->mutex, own->next_expiry_ns);
    }
    release_expired(own, INT64_MAX);
    pthread_mutex_unlock(&own->mutex);
    return NULL;
}

hx_status hx_timed_pins_open(hx_store *store, hx_timed_pins **pins_out)
{
    hx_timed_pins *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (hx_timed_pins){.store = store, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    hx_list_init(&own->list);
    hx_status status = hx_thread_start("timed pins", expire, own, &own->thread);
    if (status == HX_OK)
        *pins_out = own;
    else
        free(own);
    return status;
}

void hx_timed_pins_close(hx_timed_pins *pins)
{
    if (!pins)
        return;
    pthread_mutex_lock(&pins->mutex);
    pins->stopping = true;
    pthread_cond_signal(&pins->changed);
    pthread_mutex_unlock(&pins->mutex);
    pthread_join(pins->thread, NULL);
    free(pins);
}

/* Whether the new pin of this chain keeps all that the old one does, for as long. A window or a state is kept only at
 * the end of a chain, so with layer groups a prefix does not do. */
static bool covers(const timed_pin *fresh, const hx_chain *chain, const timed_pin *old)
{
    bool is_within =
        hx_spec_has_groups(hx_chain_spec(chain)) ? old->blocks == fresh->blocks : old->blocks <= fresh->blocks;
    return is_within && old->expires_ns <= fresh->expires_ns && old->pins.space == fresh->pins.space &&
           hx_key_equal(&hx_chain_keys(chain)[old->blocks], &old->last_key);
}

/* So a conversation holds one pin, however many turns it has. Returns how many its tenant has left. */
static size_t release_covered(hx_timed_pins *own, const timed_pin *fresh, const hx_chain *chain)
{
    size_t left = 0;
    for (hx_link *link = own->list.next, *next; link != &own->list; link = next) {
        timed_pin *old = HX_CONTAINER(link, timed_pin, link);
        next = link->next;
        if (covers(fresh, chain, old))
            release(own, old);
        else
            left += old->pins.space->tenant == fresh->pins.space->tenant;
    }
    return left;
}

static hx_status add(hx_timed_pins *own, const hx_chain *chain, timed_pin *pin)
{
    hx_lock_acquire(&own->store->lock);
    hx_status status = hx_pins_reserve_timed(chain, &pin->pins);
    hx_lock_release(&own->store->lock);
    HX_TRY(status);
    if (release_covered(own, pin, chain) >= hx_tenant_share(&own->store->options, MAX_PINS))
        return HX_FAIL(HX_NO_SPACE, "this tenant has its limit of pinned prompts");
    hx_list_insert_before(&own->list, &pin->link);
    if (pin->expires_ns < own->next_expiry_ns)
        pthread_cond_signal(&own->changed);
    return HX_OK;
}

hx_status hx_timed_pins_add(hx_timed_pins *pins, const hx_chain *chain, int64_t ttl_ms)
{
    size_t blocks = hx_chain_blocks(chain);
    if (!blocks)
        return HX_OK;
    timed_pin *pin = malloc(sizeof *pin);
    if (!pin)
        return HX_OUT_OF_MEMORY();
    *pin = (timed_pin){
        .blocks = blocks, .last_key = hx_chain_keys(chain)[blocks], .expires_ns = hx_deadline_in_ms(ttl_ms)};
    hx_list_init(&pin->link);
    pthread_mutex_lock(&pins->mutex);
    hx_status status = add(pins, chain, pin);
    if (status != HX_OK)
        release(pins, pin);
    pthread_mutex_unlock(&pins->mutex);
    return status;
}

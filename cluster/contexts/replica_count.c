#include "cluster/contexts/replica_count.h"

/* A page ends after either, well within a message's limit. */
enum { PAGE_REPLICAS = 4096, PAGE_SHARDS = 1 << 20 };

/* ---- A member's answer */

typedef struct replica_row {
    Helixkv__Internal__Portion message;
    hx_key key;
    uint32_t shards[];
} replica_row;

typedef struct replica_page {
    Helixkv__Internal__ListPortionsResponse response;
    size_t shard_count;
    bool lacks_memory;
} replica_page;

static bool add_row(const hx_replica *replica, void *context)
{
    replica_page *own = context;
    if ((own->response.more = own->response.n_portions == PAGE_REPLICAS || own->shard_count >= PAGE_SHARDS))
        return false;
    replica_row *entry = malloc(sizeof *entry + replica->shard_count * sizeof(uint32_t));
    if ((own->lacks_memory = !entry))
        return false;
    *entry = (replica_row){HELIXKV__INTERNAL__PORTION__INIT, replica->state.key};
    entry->message.key = (ProtobufCBinaryData){HX_KEY_BYTES, entry->key.bytes};
    entry->message.run_count = replica->shard_count;
    entry->message.runs = entry->shards;
    for (uint32_t shard = 0; shard < replica->shard_count; shard++)
        if (replica->is_whole[shard])
            entry->shards[entry->message.n_runs++] = shard;
    own->shard_count += replica->shard_count;
    own->response.portions[own->response.n_portions++] = &entry->message;
    return true;
}

hx_status hx_replica_count_serve(hx_local_replicas *replicas, hx_call *call,
                                 const Helixkv__Internal__ListPortionsRequest *request)
{
    Helixkv__Internal__Portion *rows[PAGE_REPLICAS];
    replica_page own = {.response = HELIXKV__INTERNAL__LIST_PORTIONS_RESPONSE__INIT};
    own.response.portions = rows;
    hx_local_replicas_visit(replicas, request->after.len == HX_KEY_BYTES ? (const hx_key *)request->after.data : NULL,
                            add_row, &own);
    hx_status status = own.lacks_memory ? HX_OUT_OF_MEMORY() : hx_message_send_last(call, &own.response.base);
    for (size_t i = 0; i < own.response.n_portions; i++)
        free(rows[i]);
    return status;
}

/* ---- Adding them up */

typedef struct context_count {
    hx_key key;
    size_t name; /* its place among the names */
    uint32_t manifests, shard_count;
    uint16_t *shards;
} context_count;

typedef struct replica_totals {
    const hx_view *view;
    pthread_mutex_t mutex;   /* guards all below */
    context_count *contexts; /* sorted by key */
    size_t count;
    hx_error failure;
} replica_totals;

static int by_key(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(hx_key));
}

static hx_status count_replica(replica_totals *all, const Helixkv__Internal__Portion *replica)
{
    context_count *own = bsearch(replica->key.data, all->contexts, all->count, sizeof *own, by_key);
    if (!own)
        return HX_OK;
    if (!own->shards && !(own->shards = calloc((size_t)replica->run_count + 1, sizeof *own->shards)))
        return HX_OUT_OF_MEMORY();
    own->shard_count = own->manifests++ ? own->shard_count : replica->run_count;
    for (size_t i = 0; i < replica->n_runs; i++)
        if (replica->runs[i] < own->shard_count)
            own->shards[replica->runs[i]]++;
    return HX_OK;
}

static hx_status count_page(replica_totals *all, const Helixkv__Internal__ListPortionsResponse *response, hx_key *last)
{
    hx_status status = HX_OK;
    pthread_mutex_lock(&all->mutex);
    for (size_t i = 0; status == HX_OK && i < response->n_portions; i++) {
        if (response->portions[i]->key.len != sizeof *last)
            continue;
        memcpy(last, response->portions[i]->key.data, sizeof *last);
        status = count_replica(all, response->portions[i]);
    }
    pthread_mutex_unlock(&all->mutex);
    return status;
}

static hx_status ask(replica_totals *all, hx_peer *peer)
{
    hx_key last = {{0}};
    Helixkv__Internal__ListPortionsRequest request = HELIXKV__INTERNAL__LIST_PORTIONS_REQUEST__INIT;
    request.member = peer->id;
    for (bool more = !peer->suspect; more; request.after = (ProtobufCBinaryData){sizeof last, last.bytes}) {
        Helixkv__Internal__ListPortionsResponse *response;
        HX_TRY(hx_peer_ask(peer, HX_PEER_METHOD("ListPortions"), &request.base,
                           &helixkv__internal__list_portions_response__descriptor, INT64_MAX, (void *)&response));
        hx_status status = count_page(all, response, &last);
        more = response->more;
        hx_message_free(&response->base);
        HX_TRY(status);
    }
    return HX_OK;
}

static void count_member(void *context, size_t index)
{
    replica_totals *all = context;
    hx_status status = ask(all, all->view->members[index].peer);
    pthread_mutex_lock(&all->mutex);
    if (status != HX_OK && status != HX_UNAVAILABLE)
        hx_error_save(&all->failure, status);
    pthread_mutex_unlock(&all->mutex);
}

hx_status hx_replica_count(const hx_view *view, const hx_etcd_list *names, uint32_t *copies_out)
{
    replica_totals all = {view, PTHREAD_MUTEX_INITIALIZER, calloc(names->count + 1, sizeof(context_count)),
                          .count = names->count};
    if (!all.contexts)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < all.count; i++) {
        memcpy(&all.contexts[i].key, names->entries[i].value.bytes,
               HX_MIN(names->entries[i].value.size, sizeof(hx_key)));
        all.contexts[i].name = i;
    }
    qsort(all.contexts, all.count, sizeof *all.contexts, by_key);
    hx_for_each_peer(all.count ? view->count : 0, count_member, &all);
    for (const context_count *own = all.contexts; own < all.contexts + all.count; own++) {
        uint32_t copies = own->manifests;
        for (uint32_t shard = 0; shard < own->shard_count; shard++)
            copies = HX_MIN(copies, own->shards[shard]);
        copies_out[own->name] = copies;
        free(own->shards);
    }
    free(all.contexts);
    return hx_error_restore(&all.failure);
}

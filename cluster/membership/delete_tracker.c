#include "cluster/membership/delete_tracker.h"

#include "cluster/records/epoch.h"

enum { MAX_COUNTERS = HX_MAX_TALLIES, MAX_FILE_BYTES = 1 << 20, MAX_EARLY = 1024, SAVE_EVERY = 256 };

typedef enum __attribute__((packed)) delete_stage { MISSING, RUNNING, DONE } delete_stage;

struct hx_delete_counter {
    char tenant[HX_MAX_TENANT_BYTES + 1];
    bool purges;
    uint64_t applied;              /* this number and all before it */
    delete_stage later[MAX_EARLY]; /* of the next numbers, by their remainder: deletes arrive in any order */
    uint64_t counted, told;        /* by the mirror, and by other members */
    size_t copies;                 /* of blocks, that are being stored */
    int64_t waiting_ns;            /* since when the next has been known, or the last was applied */
};

struct hx_delete_tracker {
    const hx_node *node;
    hx_path path;
    pthread_mutex_t file_mutex;
    pthread_mutex_t mutex; /* guards all below, and the counters */
    pthread_cond_t applied;
    int64_t heard_ns; /* it knows of the deletes from before then */
    size_t count;
    hx_delete_counter *counters[MAX_COUNTERS];
};

static uint64_t known_of(const hx_delete_counter *counter)
{
    return counter ? HX_MAX(counter->counted, counter->told) : 0;
}

/* With the lock. */
static hx_delete_counter *find(hx_delete_tracker *tracker, const char *tenant, bool purges, bool adds)
{
    for (size_t i = 0; i < tracker->count; i++)
        if (tracker->counters[i]->purges == purges && !strcmp(tracker->counters[i]->tenant, tenant))
            return tracker->counters[i];
    hx_delete_counter *counter = adds && tracker->count < MAX_COUNTERS ? calloc(1, sizeof *counter) : NULL;
    if (counter) {
        snprintf(counter->tenant, sizeof counter->tenant, "%s", tenant);
        counter->purges = purges;
        tracker->counters[tracker->count++] = counter;
    }
    return counter;
}

/* ---- The file: a record, then its SHA-256 */

static hx_status decode(hx_delete_tracker *tracker, hx_node *node, hx_span file)
{
    hx_span body = {file.bytes, file.size - HX_MIN(file.size, HX_KEY_BYTES)};
    Helixkv__Internal__NodeRecord *record = NULL;
    if (body.size && !memcmp(hx_record_digest(body).bytes, body.bytes + body.size, HX_KEY_BYTES))
        record = hx_record_unpack(&helixkv__internal__node_record__descriptor, body);
    if (!record)
        return HX_FAIL(HX_CORRUPT, "%s is damaged; empty the data directory, and the pool will fill it again",
                       tracker->path.text);
    node->id = record->id;
    node->pool_id = record->pool_id;
    for (size_t i = 0; i < record->n_applied; i++) {
        hx_delete_counter *counter = find(tracker, record->applied[i]->tenant, record->applied[i]->purges, true);
        if (counter)
            counter->applied = record->applied[i]->count;
    }
    hx_message_free(&record->base);
    return HX_OK;
}

static hx_status load(hx_delete_tracker *tracker, hx_node *node)
{
    char *bytes;
    size_t size;
    HX_TRY(hx_path_format(&tracker->path, "%s/node", node->dir.text));
    hx_status status = hx_file_read(tracker->path.text, MAX_FILE_BYTES, &bytes, &size);
    if (status != HX_OK)
        return status == HX_NOT_FOUND ? HX_OK : status;
    status = decode(tracker, node, (hx_span){(uint8_t *)bytes, size});
    free(bytes);
    return status;
}

hx_status hx_delete_tracker_open(hx_node *node, hx_delete_tracker **tracker_out)
{
    hx_delete_tracker *tracker = malloc(sizeof *tracker);
    if (!tracker)
        return HX_OUT_OF_MEMORY();
    *tracker = (hx_delete_tracker){.node = node,
                                   .file_mutex = PTHREAD_MUTEX_INITIALIZER,
                                   .mutex = PTHREAD_MUTEX_INITIALIZER,
                                   .applied = PTHREAD_COND_INITIALIZER};
    node->id = hx_record_draw_id();
    hx_status status = node->data_dir ? load(tracker, node) : HX_OK;
    if (status == HX_OK)
        *tracker_out = tracker;
    else
        hx_delete_tracker_close(tracker);
    return status;
}

void hx_delete_tracker_close(hx_delete_tracker *tracker)
{
    for (size_t i = 0; tracker && i < tracker->count; i++)
        free(tracker->counters[i]);
    free(tracker);
}

void hx_delete_tracker_list(hx_delete_tracker *tracker, bool known, hx_tally_list *list_out)
{
    pthread_mutex_lock(&tracker->mutex);
    list_out->count = tracker->count;
    for (size_t i = 0; i < tracker->count; i++) {
        Helixkv__Internal__Tally *tally = list_out->pointers[i] = &list_out->tallies[i];
        helixkv__internal__tally__init(tally);
        tally->tenant = tracker->counters[i]->tenant;
        tally->purges = tracker->counters[i]->purges;
        tally->count = known ? known_of(tracker->counters[i]) : tracker->counters[i]->applied;
    }
    pthread_mutex_unlock(&tracker->mutex);
}

hx_status hx_delete_tracker_pack(hx_delete_tracker *tracker, hx_span *bytes_out)
{
    hx_tally_list applied;
    hx_delete_tracker_list(tracker, false, &applied);
    Helixkv__Internal__NodeRecord record = HELIXKV__INTERNAL__NODE_RECORD__INIT;
    record.id = tracker->node->id;
    record.pool_id = tracker->node->pool_id;
    record.applied = applied.pointers;
    record.n_applied = applied.count;
    return hx_record_pack(&record.base, bytes_out);
}

hx_status hx_delete_tracker_save(hx_delete_tracker *tracker)
{
    if (!*tracker->path.text)
        return HX_OK;
    hx_span body;
    pthread_mutex_lock(&tracker->file_mutex);
    hx_status status = hx_delete_tracker_pack(tracker, &body);
    if (status == HX_OK) {
        memcpy((uint8_t *)body.bytes + body.size, hx_record_digest(body).bytes, HX_KEY_BYTES);
        status = hx_file_replace(tracker->path.text, body.bytes, body.size + HX_KEY_BYTES);
        free((void *)body.bytes);
    }
    pthread_mutex_unlock(&tracker->file_mutex);
    return status;
}

/* ---- Counts */

/* With the lock, as are the next two. Before a counter learns of more. */
static void start_waiting(hx_delete_counter *counter)
{
    if (known_of(counter) <= counter->applied)
        counter->waiting_ns = hx_now_ns();
}

static bool refresh(hx_delete_tracker *tracker, const char *keys, bool purges)
{
    hx_etcd_list counts;
    if (hx_etcd_read(tracker->node->etcd, &(hx_etcd_query){keys, HX_MIRRORED, .is_prefix = true}, &counts) != HX_OK)
        return false;
    for (size_t i = 0; i < counts.count; i++) {
        hx_delete_counter *counter = find(tracker, hx_etcd_tenant_of(keys, counts.entries[i].key).text, purges, true);
        if (!counter)
            continue;
        start_waiting(counter);
        counter->counted = hx_record_count(&counts.entries[i]);
    }
    hx_etcd_list_free(&counts);
    return true;
}

static void refresh_all(hx_delete_tracker *tracker)
{
    int64_t heard_ns = hx_etcd_heard_ns(tracker->node->etcd);
    if (refresh(tracker, HX_DELETE_KEYS, false) && refresh(tracker, HX_PURGE_KEYS, true))
        tracker->heard_ns = HX_MAX(tracker->heard_ns, heard_ns);
}

/* With the lock. */
static bool is_isolated(hx_delete_tracker *tracker)
{
    int64_t since_ns = hx_deadline_in_ms(-hx_node_lease_ms(tracker->node));
    if (tracker->heard_ns < since_ns && hx_etcd_heard_ns(tracker->node->etcd) >= since_ns)
        refresh_all(tracker);
    return tracker->heard_ns < since_ns;
}

static hx_status fail_isolated(hx_status status)
{
    return HX_FAIL(status, "this member has heard from neither etcd nor another member, so it cannot know what has "
                           "been deleted; try another");
}

void hx_delete_tracker_refresh(hx_delete_tracker *tracker)
{
    pthread_mutex_lock(&tracker->mutex);
    refresh_all(tracker);
    pthread_mutex_unlock(&tracker->mutex);
}

void hx_delete_tracker_learn(hx_delete_tracker *tracker, const Helixkv__Internal__DescribeResponse *response,
                             int64_t asked_ns)
{
    if (response->epoch != hx_epoch_now(tracker->node).id) /* its numbers are of other deletes */
        return;
    pthread_mutex_lock(&tracker->mutex);
    refresh_all(tracker);
    for (size_t i = 0; i < response->n_known; i++) {
        hx_delete_counter *counter = find(tracker, response->known[i]->tenant, response->known[i]->purges, true);
        if (!counter)
            continue;
        start_waiting(counter);
        counter->told = HX_MAX(counter->told, response->known[i]->count);
    }
    tracker->heard_ns = HX_MAX(tracker->heard_ns, asked_ns);
    pthread_mutex_unlock(&tracker->mutex);
}

bool hx_delete_tracker_is_isolated(hx_delete_tracker *tracker)
{
    pthread_mutex_lock(&tracker->mutex);
    bool isolated = is_isolated(tracker);
    pthread_mutex_unlock(&tracker->mutex);
    return isolated;
}

hx_status hx_delete_tracker_check_mirror(hx_delete_tracker *tracker, const char *tenant)
{
    pthread_mutex_lock(&tracker->mutex);
    bool isolated = is_isolated(tracker);
    const hx_delete_counter *counter = find(tracker, tenant, false, false);
    bool behind = counter && counter->told > counter->counted;
    pthread_mutex_unlock(&tracker->mutex);
    if (isolated)
        return fail_isolated(HX_UNAVAILABLE);
    return behind ? HX_FAIL(HX_UNAVAILABLE, "this member has lost etcd and missed a delete; try another") : HX_OK;
}

hx_status hx_delete_tracker_rewind(hx_delete_tracker *tracker,
                                   uint64_t (*limit)(const void *context, const char *count_key), const void *context)
{
    bool moved = false;
    pthread_mutex_lock(&tracker->mutex);
    for (size_t i = 0; i < tracker->count; i++) {
        hx_delete_counter *counter = tracker->counters[i];
        uint64_t last = limit(context, hx_delete_count_key(counter->tenant, counter->purges).text);
        if (known_of(counter) <= last && counter->applied <= last)
            continue;
        moved = true;
        counter->applied = HX_MIN(counter->applied, last);
        counter->counted = HX_MIN(counter->counted, last);
        counter->told = HX_MIN(counter->told, last);
        memset(counter->later, MISSING, sizeof counter->later);
    }
    pthread_mutex_unlock(&tracker->mutex);
    return moved ? hx_delete_tracker_save(tracker) : HX_OK;
}

bool hx_delete_tracker_has_applied(hx_delete_tracker *tracker, const char *tenant, uint64_t deletion)
{
    pthread_mutex_lock(&tracker->mutex);
    const hx_delete_counter *counter = find(tracker, tenant, false, false);
    bool applied = counter && deletion && deletion <= counter->applied;
    pthread_mutex_unlock(&tracker->mutex);
    return applied;
}

uint64_t hx_delete_tracker_known(hx_delete_tracker *tracker, const char *tenant)
{
    pthread_mutex_lock(&tracker->mutex);
    uint64_t known = known_of(find(tracker, tenant, false, false));
    pthread_mutex_unlock(&tracker->mutex);
    return known;
}

hx_status hx_delete_tracker_await(hx_delete_tracker *tracker, const char *tenant, uint64_t number, int64_t deadline_ns)
{
    pthread_mutex_lock(&tracker->mutex);
    bool isolated = is_isolated(tracker), behind = false;
    const hx_delete_counter *counter = find(tracker, tenant, false, false);
    number = HX_MAX(number, known_of(counter));
    while (!isolated && (behind = number > (counter ? counter->applied : 0)) &&
           hx_wait_until(&tracker->applied, &tracker->mutex, deadline_ns))
        counter = find(tracker, tenant, false, false);
    pthread_mutex_unlock(&tracker->mutex);
    if (isolated)
        return fail_isolated(HX_BUSY);
    return behind ? HX_FAIL(HX_BUSY, "busy: this member has yet to apply a delete; try again") : HX_OK;
}

hx_status hx_delete_tracker_begin_copy(hx_delete_tracker *tracker, const char *tenant, uint64_t deletions,
                                       hx_delete_counter **counter_out)
{
    pthread_mutex_lock(&tracker->mutex);
    bool isolated = is_isolated(tracker);
    hx_delete_counter *counter = find(tracker, tenant, false, true);
    bool begins = !isolated && counter && counter->applied == deletions && known_of(counter) <= deletions;
    if (begins) {
        counter->copies++;
        *counter_out = counter;
    }
    pthread_mutex_unlock(&tracker->mutex);
    return begins ? HX_OK : HX_FAIL(HX_BUSY, "busy: the blocks may have been deleted since they were read");
}

void hx_delete_tracker_end_copy(hx_delete_tracker *tracker, hx_delete_counter *counter)
{
    pthread_mutex_lock(&tracker->mutex);
    if (!--counter->copies)
        pthread_cond_broadcast(&tracker->applied);
    pthread_mutex_unlock(&tracker->mutex);
}

void hx_delete_tracker_await_copies(hx_delete_tracker *tracker, const char *tenant)
{
    pthread_mutex_lock(&tracker->mutex);
    const hx_delete_counter *counter = find(tracker, tenant, false, false);
    while (counter && counter->copies && known_of(counter) > counter->applied) /* so no more can begin */
        pthread_cond_wait(&tracker->applied, &tracker->mutex);
    pthread_mutex_unlock(&tracker->mutex);
}

/* With the lock. */
static void set_stage(hx_delete_counter *counter, uint64_t number, delete_stage next)
{
    if (number > counter->applied && number - counter->applied <= MAX_EARLY &&
        counter->later[number % MAX_EARLY] != DONE)
        counter->later[number % MAX_EARLY] = next;
}

hx_delete_counter *hx_delete_tracker_begin(hx_delete_tracker *tracker, const char *tenant, bool purges, uint64_t number)
{
    pthread_mutex_lock(&tracker->mutex);
    hx_delete_counter *counter = find(tracker, tenant, purges, true);
    if (counter) {
        start_waiting(counter);
        counter->told = HX_MAX(counter->told, number);
        set_stage(counter, number, RUNNING);
    }
    pthread_mutex_unlock(&tracker->mutex);
    hx_delete_tracker_await_copies(tracker, tenant);
    return counter;
}

/* Up to `at_least` in any case. */
static hx_status advance(hx_delete_tracker *tracker, hx_delete_counter *counter, uint64_t at_least)
{
    pthread_mutex_lock(&tracker->mutex);
    uint64_t before = counter->applied;
    while (counter->applied < at_least || counter->later[(counter->applied + 1) % MAX_EARLY] == DONE)
        counter->later[++counter->applied % MAX_EARLY] = MISSING;
    bool moved = counter->applied > before;
    if (moved)
        counter->waiting_ns = hx_now_ns();
    /* While it is behind it takes no blocks, so applying some deletes again after a crash would cost nothing. */
    bool saves =
        moved && (counter->applied >= known_of(counter) || counter->applied / SAVE_EVERY > before / SAVE_EVERY);
    pthread_cond_broadcast(&tracker->applied);
    pthread_mutex_unlock(&tracker->mutex);
    return saves ? hx_delete_tracker_save(tracker) : HX_OK;
}

hx_status hx_delete_tracker_end(hx_delete_tracker *tracker, hx_delete_counter *counter, uint64_t number,
                                hx_status result)
{
    if (!counter)
        return result == HX_OK ? HX_OUT_OF_MEMORY() : result;
    pthread_mutex_lock(&tracker->mutex);
    set_stage(counter, number, result == HX_OK ? DONE : MISSING);
    pthread_mutex_unlock(&tracker->mutex);
    return result == HX_OK ? advance(tracker, counter, 0) : result;
}

hx_status hx_delete_tracker_skip(hx_delete_tracker *tracker, const hx_missed_delete *missed)
{
    return advance(tracker, missed->counter, missed->counted);
}

bool hx_delete_tracker_find_missed(hx_delete_tracker *tracker, bool purges, size_t *place, hx_missed_delete *missed_out)
{
    bool found = false;
    pthread_mutex_lock(&tracker->mutex);
    for (; *place < tracker->count; ++*place) {
        hx_delete_counter *counter = tracker->counters[*place];
        uint64_t next = counter->applied + 1;
        if ((found = counter->purges == purges && known_of(counter) >= next &&
                     counter->later[next % MAX_EARLY] == MISSING)) {
            *missed_out =
                (hx_missed_delete){counter, counter->tenant, purges, next, counter->counted, counter->waiting_ns};
            break;
        }
    }
    pthread_mutex_unlock(&tracker->mutex);
    return found;
}

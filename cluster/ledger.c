#include "cluster/ledger.h"

#include "cluster/epoch.h"
#include "cluster/records.h"

enum { MAX_TALLIES = HX_MAX_TALLIES, MAX_FILE_BYTES = 1 << 20, MAX_EARLY = 1024, SAVE_EVERY = 256 };

typedef enum __attribute__((packed)) stage { MISSING, RUNNING, DONE } stage;

struct hx_tally {
    char tenant[HX_MAX_TENANT_BYTES + 1];
    bool purges;
    uint64_t applied;       /* this number and all before it */
    stage later[MAX_EARLY]; /* of the next numbers, by their remainder: deletes arrive in any order */
    uint64_t counted, told; /* by the mirror, and by other members */
    int64_t waiting_ns;     /* since when the next has been known, or the last was applied */
};

struct hx_ledger {
    hx_path path;
    pthread_mutex_t file_mutex;
    pthread_mutex_t mutex; /* guards all below, and the tallies */
    pthread_cond_t applied;
    int64_t heard_ns; /* it knows of the deletes from before then */
    size_t count;
    hx_tally *tallies[MAX_TALLIES];
};

static uint64_t known_of(const hx_tally *tally)
{
    return tally ? HX_MAX(tally->counted, tally->told) : 0;
}

/* With the lock. */
static hx_tally *find(hx_ledger *ledger, const char *tenant, bool purges, bool adds)
{
    for (size_t i = 0; i < ledger->count; i++)
        if (ledger->tallies[i]->purges == purges && !strcmp(ledger->tallies[i]->tenant, tenant))
            return ledger->tallies[i];
    hx_tally *tally = adds && ledger->count < MAX_TALLIES ? calloc(1, sizeof *tally) : NULL;
    if (tally) {
        snprintf(tally->tenant, sizeof tally->tenant, "%s", tenant);
        tally->purges = purges;
        ledger->tallies[ledger->count++] = tally;
    }
    return tally;
}

/* ---- The file: a record, then its SHA-256 */

static hx_status decode(hx_cluster *cluster, hx_span file)
{
    hx_span body = {file.bytes, file.size - HX_MIN(file.size, HX_KEY_BYTES)};
    Helixkv__Internal__NodeRecord *record = NULL;
    if (body.size && !memcmp(hx_record_digest(body).bytes, body.bytes + body.size, HX_KEY_BYTES))
        record = hx_record_unpack(&helixkv__internal__node_record__descriptor, body);
    if (!record)
        return HX_FAIL(HX_CORRUPT, "%s is damaged; empty the data directory, and the pool will fill it again",
                       cluster->ledger->path.text);
    cluster->id = record->id;
    cluster->pool_id = record->pool_id;
    for (size_t i = 0; i < record->n_applied; i++) {
        hx_tally *tally = find(cluster->ledger, record->applied[i]->tenant, record->applied[i]->purges, true);
        if (tally)
            tally->applied = record->applied[i]->count;
    }
    hx_message_free(&record->base);
    return HX_OK;
}

hx_status hx_ledger_open(hx_cluster *cluster)
{
    hx_ledger *ledger = cluster->ledger = malloc(sizeof *ledger);
    if (!ledger)
        return HX_OUT_OF_MEMORY();
    *ledger = (hx_ledger){.file_mutex = PTHREAD_MUTEX_INITIALIZER,
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .applied = PTHREAD_COND_INITIALIZER};
    cluster->id = hx_record_draw_id();
    if (!*cluster->dir.text)
        return HX_OK;
    char *bytes;
    size_t size;
    HX_TRY(hx_path_format(&ledger->path, "%s/node", cluster->dir.text));
    hx_status status = hx_file_read(ledger->path.text, MAX_FILE_BYTES, &bytes, &size);
    if (status != HX_OK)
        return status == HX_NOT_FOUND ? HX_OK : status;
    status = decode(cluster, (hx_span){(uint8_t *)bytes, size});
    free(bytes);
    return status;
}

void hx_ledger_close(hx_cluster *cluster)
{
    for (size_t i = 0; cluster->ledger && i < cluster->ledger->count; i++)
        free(cluster->ledger->tallies[i]);
    free(cluster->ledger);
}

void hx_ledger_list(hx_cluster *cluster, bool known, hx_tally_list *list_out)
{
    hx_ledger *ledger = cluster->ledger;
    pthread_mutex_lock(&ledger->mutex);
    list_out->count = ledger->count;
    for (size_t i = 0; i < ledger->count; i++) {
        Helixkv__Internal__Tally *tally = list_out->pointers[i] = &list_out->tallies[i];
        helixkv__internal__tally__init(tally);
        tally->tenant = ledger->tallies[i]->tenant;
        tally->purges = ledger->tallies[i]->purges;
        tally->count = known ? known_of(ledger->tallies[i]) : ledger->tallies[i]->applied;
    }
    pthread_mutex_unlock(&ledger->mutex);
}

hx_status hx_ledger_pack(hx_cluster *cluster, hx_span *bytes_out)
{
    hx_tally_list applied;
    hx_ledger_list(cluster, false, &applied);
    Helixkv__Internal__NodeRecord record = HELIXKV__INTERNAL__NODE_RECORD__INIT;
    record.id = cluster->id;
    record.pool_id = cluster->pool_id;
    record.applied = applied.pointers;
    record.n_applied = applied.count;
    return hx_record_pack(&record.base, bytes_out);
}

hx_status hx_ledger_save(hx_cluster *cluster)
{
    hx_ledger *ledger = cluster->ledger;
    if (!*ledger->path.text)
        return HX_OK;
    hx_span body;
    pthread_mutex_lock(&ledger->file_mutex);
    hx_status status = hx_ledger_pack(cluster, &body);
    if (status == HX_OK) {
        memcpy((uint8_t *)body.bytes + body.size, hx_record_digest(body).bytes, HX_KEY_BYTES);
        status = hx_file_replace(ledger->path.text, body.bytes, body.size + HX_KEY_BYTES);
        free((void *)body.bytes);
    }
    pthread_mutex_unlock(&ledger->file_mutex);
    return status;
}

/* ---- Counts */

/* With the lock, as are the next two. Before a tally learns of more. */
static void start_waiting(hx_tally *tally)
{
    if (known_of(tally) <= tally->applied)
        tally->waiting_ns = hx_now_ns();
}

static bool refresh(hx_cluster *cluster, const char *keys, bool purges)
{
    hx_etcd_list counts;
    if (hx_etcd_read(cluster->etcd, &(hx_etcd_query){keys, HX_MIRRORED, .is_prefix = true}, &counts) != HX_OK)
        return false;
    for (size_t i = 0; i < counts.count; i++) {
        hx_tally *tally = find(cluster->ledger, hx_etcd_tenant_of(keys, counts.entries[i].key).text, purges, true);
        if (!tally)
            continue;
        start_waiting(tally);
        tally->counted = hx_record_count(&counts.entries[i]);
    }
    hx_etcd_list_free(&counts);
    return true;
}

static void refresh_all(hx_cluster *cluster)
{
    int64_t heard_ns = hx_etcd_heard_ns(cluster->etcd);
    if (refresh(cluster, HX_DELETE_KEYS, false) && refresh(cluster, HX_PURGE_KEYS, true))
        cluster->ledger->heard_ns = HX_MAX(cluster->ledger->heard_ns, heard_ns);
}

/* With the lock. */
static bool is_isolated(hx_cluster *cluster)
{
    int64_t since_ns = hx_deadline_in_ms(-hx_cluster_lease_ms(cluster));
    if (cluster->ledger->heard_ns < since_ns && hx_etcd_heard_ns(cluster->etcd) >= since_ns)
        refresh_all(cluster);
    return cluster->ledger->heard_ns < since_ns;
}

static hx_status fail_isolated(hx_status status)
{
    return HX_FAIL(status, "this member has heard from neither etcd nor another member, so it cannot know what has "
                           "been deleted; try another");
}

void hx_ledger_refresh(hx_cluster *cluster)
{
    pthread_mutex_lock(&cluster->ledger->mutex);
    refresh_all(cluster);
    pthread_mutex_unlock(&cluster->ledger->mutex);
}

void hx_ledger_hear(hx_cluster *cluster, const Helixkv__Internal__DescribeResponse *response, int64_t asked_ns)
{
    hx_ledger *ledger = cluster->ledger;
    if (response->epoch != hx_epoch_now(cluster).id) /* its numbers are of other deletes */
        return;
    pthread_mutex_lock(&ledger->mutex);
    refresh_all(cluster);
    for (size_t i = 0; i < response->n_known; i++) {
        hx_tally *tally = find(ledger, response->known[i]->tenant, response->known[i]->purges, true);
        if (!tally)
            continue;
        start_waiting(tally);
        tally->told = HX_MAX(tally->told, response->known[i]->count);
    }
    ledger->heard_ns = HX_MAX(ledger->heard_ns, asked_ns);
    pthread_mutex_unlock(&ledger->mutex);
}

bool hx_ledger_is_isolated(hx_cluster *cluster)
{
    pthread_mutex_lock(&cluster->ledger->mutex);
    bool isolated = is_isolated(cluster);
    pthread_mutex_unlock(&cluster->ledger->mutex);
    return isolated;
}

hx_status hx_ledger_check_mirror(hx_cluster *cluster, const char *tenant)
{
    pthread_mutex_lock(&cluster->ledger->mutex);
    bool isolated = is_isolated(cluster);
    const hx_tally *tally = find(cluster->ledger, tenant, false, false);
    bool behind = tally && tally->told > tally->counted;
    pthread_mutex_unlock(&cluster->ledger->mutex);
    if (isolated)
        return fail_isolated(HX_UNAVAILABLE);
    return behind ? HX_FAIL(HX_UNAVAILABLE, "this member has lost etcd and missed a delete; try another") : HX_OK;
}

hx_status hx_ledger_rewind(hx_cluster *cluster, uint64_t (*limit)(const void *context, const char *count_key),
                           const void *context)
{
    hx_ledger *ledger = cluster->ledger;
    bool moved = false;
    pthread_mutex_lock(&ledger->mutex);
    for (size_t i = 0; i < ledger->count; i++) {
        hx_tally *tally = ledger->tallies[i];
        uint64_t last =
            limit(context, hx_etcd_key_of(tally->purges ? HX_PURGE_KEYS : HX_DELETE_KEYS, tally->tenant, "").text);
        if (known_of(tally) <= last && tally->applied <= last)
            continue;
        moved = true;
        tally->applied = HX_MIN(tally->applied, last);
        tally->counted = HX_MIN(tally->counted, last);
        tally->told = HX_MIN(tally->told, last);
        memset(tally->later, MISSING, sizeof tally->later);
    }
    pthread_mutex_unlock(&ledger->mutex);
    return moved ? hx_ledger_save(cluster) : HX_OK;
}

bool hx_ledger_has_applied(hx_cluster *cluster, const char *tenant, uint64_t deletion)
{
    pthread_mutex_lock(&cluster->ledger->mutex);
    const hx_tally *tally = find(cluster->ledger, tenant, false, false);
    bool applied = tally && deletion && deletion <= tally->applied;
    pthread_mutex_unlock(&cluster->ledger->mutex);
    return applied;
}

uint64_t hx_ledger_known(hx_cluster *cluster, const char *tenant)
{
    pthread_mutex_lock(&cluster->ledger->mutex);
    uint64_t known = known_of(find(cluster->ledger, tenant, false, false));
    pthread_mutex_unlock(&cluster->ledger->mutex);
    return known;
}

hx_status hx_ledger_await(hx_cluster *cluster, const char *tenant, uint64_t number, int64_t deadline_ns)
{
    hx_ledger *ledger = cluster->ledger;
    pthread_mutex_lock(&ledger->mutex);
    bool isolated = is_isolated(cluster), behind = false;
    const hx_tally *tally = find(ledger, tenant, false, false);
    number = HX_MAX(number, known_of(tally));
    while (!isolated && (behind = number > (tally ? tally->applied : 0)) &&
           hx_wait_until(&ledger->applied, &ledger->mutex, deadline_ns))
        tally = find(ledger, tenant, false, false);
    pthread_mutex_unlock(&ledger->mutex);
    if (isolated)
        return fail_isolated(HX_BUSY);
    return behind ? HX_FAIL(HX_BUSY, "busy: this member has yet to apply a delete; try again") : HX_OK;
}

/* With the lock. */
static void set_stage(hx_tally *tally, uint64_t number, stage next)
{
    if (number > tally->applied && number - tally->applied <= MAX_EARLY && tally->later[number % MAX_EARLY] != DONE)
        tally->later[number % MAX_EARLY] = next;
}

hx_tally *hx_ledger_begin(hx_cluster *cluster, const char *tenant, bool purges, uint64_t number)
{
    pthread_mutex_lock(&cluster->ledger->mutex);
    hx_tally *tally = find(cluster->ledger, tenant, purges, true);
    if (tally) {
        start_waiting(tally);
        tally->told = HX_MAX(tally->told, number);
        set_stage(tally, number, RUNNING);
    }
    pthread_mutex_unlock(&cluster->ledger->mutex);
    return tally;
}

/* Up to `at_least` in any case. */
static hx_status advance(hx_cluster *cluster, hx_tally *tally, uint64_t at_least)
{
    pthread_mutex_lock(&cluster->ledger->mutex);
    uint64_t before = tally->applied;
    while (tally->applied < at_least || tally->later[(tally->applied + 1) % MAX_EARLY] == DONE)
        tally->later[++tally->applied % MAX_EARLY] = MISSING;
    bool moved = tally->applied > before;
    if (moved)
        tally->waiting_ns = hx_now_ns();
    /* While it is behind it takes no blocks, so applying some deletes again after a crash would cost nothing. */
    bool saves = moved && (tally->applied >= known_of(tally) || tally->applied / SAVE_EVERY > before / SAVE_EVERY);
    pthread_cond_broadcast(&cluster->ledger->applied);
    pthread_mutex_unlock(&cluster->ledger->mutex);
    return saves ? hx_ledger_save(cluster) : HX_OK;
}

hx_status hx_ledger_end(hx_cluster *cluster, hx_tally *tally, uint64_t number, hx_status result)
{
    if (!tally)
        return result == HX_OK ? HX_OUT_OF_MEMORY() : result;
    pthread_mutex_lock(&cluster->ledger->mutex);
    set_stage(tally, number, result == HX_OK ? DONE : MISSING);
    pthread_mutex_unlock(&cluster->ledger->mutex);
    return result == HX_OK ? advance(cluster, tally, 0) : result;
}

hx_status hx_ledger_skip(hx_cluster *cluster, const hx_overdue *overdue)
{
    return advance(cluster, overdue->tally, overdue->counted);
}

bool hx_ledger_find_overdue(hx_cluster *cluster, bool purges, size_t *place, hx_overdue *overdue_out)
{
    hx_ledger *ledger = cluster->ledger;
    bool found = false;
    pthread_mutex_lock(&ledger->mutex);
    for (; *place < ledger->count; ++*place) {
        hx_tally *tally = ledger->tallies[*place];
        uint64_t next = tally->applied + 1;
        if ((found = tally->purges == purges && known_of(tally) >= next && tally->later[next % MAX_EARLY] == MISSING)) {
            *overdue_out = (hx_overdue){tally, tally->tenant, purges, next, tally->counted, tally->waiting_ns};
            break;
        }
    }
    pthread_mutex_unlock(&ledger->mutex);
    return found;
}

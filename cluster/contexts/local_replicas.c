#include "cluster/contexts/local_replicas.h"

#include "base/hex.h"
#include "base/log.h"
#include "cluster/data/shards.h"
#include "kvstore/context/context_file.h"

#include <dirent.h>

/* The part of --disk that a store keeps for contexts' tokens. */
enum { MANIFEST_SHARES = 64, SECTOR_BYTES = 4096 };

/* What one tenant's manifests take. */
typedef struct manifest_usage {
    char tenant[HX_MAX_TENANT_BYTES + 1];
    uint64_t count, bytes;
} manifest_usage;

struct hx_local_replicas {
    const hx_node *node;
    uint32_t tenant_count;
    hx_counter additions;
    hx_path dir;
    pthread_mutex_t mutex; /* guards all below, and each replica's `state` and `is_locked` */
    pthread_cond_t unlocked;
    size_t count, usage_count;
    manifest_usage *usages;
    hx_replica *sorted[HX_MAX_CONTEXTS]; /* by key */
};

static hx_status path_of(const hx_local_replicas *table, const hx_key *key, hx_path *path_out)
{
    char digits[2 * HX_KEY_BYTES + 1];
    hx_hex_format(key->bytes, HX_KEY_BYTES, digits);
    return hx_path_format(path_out, "%s/%s", table->dir.text, digits);
}

/* ---- With the table's mutex */

static size_t place_of(const hx_local_replicas *table, const hx_key *key)
{
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (memcmp(&table->sorted[middle]->state.key, key, sizeof *key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static hx_replica *find(const hx_local_replicas *table, const hx_key *key)
{
    size_t place = place_of(table, key);
    return place < table->count && hx_key_equal(&table->sorted[place]->state.key, key) ? table->sorted[place] : NULL;
}

static hx_replica *take(hx_local_replicas *table, const hx_key *key, bool drops)
{
    hx_replica *replica;
    while ((replica = find(table, key)) && replica->is_locked) {
        replica->is_being_dropped = replica->is_being_dropped || drops;
        pthread_cond_wait(&table->unlocked, &table->mutex);
    }
    if (replica)
        replica->is_locked = true;
    return replica;
}

/* NULL when out of memory, which it never is for a tenant that has a replica. */
static manifest_usage *usage_of(hx_local_replicas *table, const char *tenant)
{
    for (size_t i = 0; i < table->usage_count; i++)
        if (!strcmp(table->usages[i].tenant, tenant))
            return &table->usages[i];
    manifest_usage *longer = reallocarray(table->usages, table->usage_count + 1, sizeof *longer);
    if (!longer)
        return NULL;
    table->usages = longer;
    manifest_usage *added = memset(&longer[table->usage_count++], 0, sizeof *added);
    snprintf(added->tenant, sizeof added->tenant, "%s", tenant);
    return added;
}

/* `sign` is 1 or -1. */
static void count_usage(manifest_usage *usage, const hx_replica *replica, int sign)
{
    usage->count += (uint64_t)sign;
    usage->bytes += (uint64_t)sign * hx_round_up(replica->file_bytes, SECTOR_BYTES);
}

static hx_status check_room(hx_local_replicas *table, const hx_manifest *manifest)
{
    const manifest_usage *usage = usage_of(table, manifest->tenant);
    if (!usage)
        return HX_OUT_OF_MEMORY();
    uint64_t count = usage->count + 1, bytes = usage->bytes + hx_round_up(manifest->bytes.size, SECTOR_BYTES);
    uint64_t tenants = table->tenant_count;
    if (count > HX_MAX_CONTEXTS / tenants)
        return HX_FAIL(HX_NO_SPACE, "it has a part of as many named contexts as it may; delete one");
    if (bytes > table->node->disk_bytes / MANIFEST_SHARES / tenants)
        return HX_FAIL(HX_NO_SPACE, "named contexts' tokens may take 1/64 of --disk; raise it, or delete a context");
    return HX_OK;
}

/* It starts out locked. */
static hx_status add(hx_local_replicas *table, const hx_manifest *manifest, uint32_t shard_count,
                     hx_replica **replica_out)
{
    if (table->count == HX_MAX_CONTEXTS)
        return HX_FAIL(HX_NO_SPACE, "it has a part of %d named contexts, which is its limit", HX_MAX_CONTEXTS);
    manifest_usage *usage = usage_of(table, manifest->tenant);
    hx_replica *replica =
        usage ? calloc(1, sizeof *replica + shard_count * (sizeof(hx_shard_pin *) + sizeof(atomic_bool))) : NULL;
    if (!replica)
        return HX_OUT_OF_MEMORY();
    *replica = (hx_replica){{manifest->key, .info = manifest->info},
                            manifest->bytes.size,
                            shard_count,
                            (hx_shard_pin **)(replica + 1),
                            (atomic_bool *)((hx_shard_pin **)(replica + 1) + shard_count),
                            .is_locked = true};
    memcpy(replica->state.tenant, manifest->tenant, sizeof manifest->tenant);
    count_usage(usage, replica, 1);
    size_t place = place_of(table, &manifest->key);
    memmove((void *)(table->sorted + place + 1), (void *)(table->sorted + place),
            (table->count++ - place) * sizeof(hx_replica *));
    *replica_out = table->sorted[place] = replica;
    return HX_OK;
}

/* ---- A replica's own lock, which may be held across I/O */

static void remove_from_table(hx_local_replicas *table, hx_replica *replica)
{
    for (uint32_t shard = 0; shard < replica->shard_count; shard++)
        hx_shard_pin_release(replica->holds[shard]);
    pthread_mutex_lock(&table->mutex);
    count_usage(usage_of(table, replica->state.tenant), replica, -1);
    size_t place = place_of(table, &replica->state.key);
    memmove((void *)(table->sorted + place), (void *)(table->sorted + place + 1),
            (--table->count - place) * sizeof(hx_replica *));
    pthread_cond_broadcast(&table->unlocked);
    pthread_mutex_unlock(&table->mutex);
    free(replica);
}

static hx_replica *lock_replica(hx_local_replicas *table, const hx_key *key, bool drops)
{
    pthread_mutex_lock(&table->mutex);
    hx_replica *replica = take(table, key, drops);
    pthread_mutex_unlock(&table->mutex);
    return replica;
}

hx_replica *hx_replica_lock(hx_local_replicas *table, const hx_key *key)
{
    return lock_replica(table, key, false);
}

hx_status hx_replica_lock_or_add(hx_local_replicas *table, const hx_manifest *manifest, uint32_t shard_count,
                                 bool rewrites, hx_replica **replica_out)
{
    hx_path path;
    HX_TRY(path_of(table, &manifest->key, &path));
    pthread_mutex_lock(&table->mutex);
    hx_replica *replica = take(table, &manifest->key, false);
    bool is_new = !replica;
    hx_status status = is_new ? check_room(table, manifest) : HX_OK;
    if (is_new && status == HX_OK)
        status = add(table, manifest, shard_count, &replica);
    pthread_mutex_unlock(&table->mutex);
    HX_TRY(status);
    if ((is_new || rewrites) &&
        (status = hx_file_replace(path.text, manifest->bytes.bytes, manifest->bytes.size)) != HX_OK) {
        if (is_new)
            remove_from_table(table, replica);
        else
            hx_replica_unlock(table, replica);
        return status;
    }
    table->additions += is_new; /* its put may have been given up already */
    *replica_out = replica;
    return HX_OK;
}

void hx_replica_unlock(hx_local_replicas *table, hx_replica *replica)
{
    pthread_mutex_lock(&table->mutex);
    replica->is_locked = false;
    pthread_cond_broadcast(&table->unlocked);
    pthread_mutex_unlock(&table->mutex);
}

void hx_replica_mark(hx_local_replicas *table, hx_replica *replica, uint64_t settled_generation)
{
    pthread_mutex_lock(&table->mutex);
    replica->state.settled_generation = settled_generation;
    replica->state.tried_ns = hx_now_ns();
    pthread_mutex_unlock(&table->mutex);
}

hx_status hx_replica_remove(hx_local_replicas *table, hx_replica *replica)
{
    hx_path path;
    hx_status status = path_of(table, &replica->state.key, &path);
    if (status == HX_OK)
        status = hx_context_file_remove(path.text, true);
    if (status == HX_OK)
        remove_from_table(table, replica);
    else
        hx_replica_unlock(table, replica);
    return status;
}

hx_status hx_replica_drop(hx_local_replicas *table, const hx_key *key)
{
    hx_replica *replica = lock_replica(table, key, true);
    return replica ? hx_replica_remove(table, replica) : HX_OK;
}

void hx_replica_note(hx_local_replicas *table, const hx_key *key, bool seen_named, hx_deferred_delete deferred)
{
    pthread_mutex_lock(&table->mutex);
    hx_replica *replica = find(table, key);
    if (replica) {
        replica->state.seen_named = replica->state.seen_named || seen_named;
        replica->state.is_orphan = false;
        replica->state.deferred = HX_MAX(replica->state.deferred, deferred);
    }
    pthread_mutex_unlock(&table->mutex);
}

void hx_replica_note_orphan(hx_local_replicas *table, const hx_key *key)
{
    pthread_mutex_lock(&table->mutex);
    hx_replica *replica = find(table, key);
    if (replica)
        replica->state.is_orphan = true;
    pthread_mutex_unlock(&table->mutex);
}

/* ---- Reading */

static hx_status read_file(const hx_local_replicas *table, const hx_key *key, hx_manifest *manifest_out)
{
    hx_path path;
    char *bytes;
    size_t size;
    HX_TRY(path_of(table, key, &path));
    HX_TRY(hx_file_read(path.text, HX_MAX_MESSAGE_BYTES, &bytes, &size));
    hx_status status = hx_manifest_read((hx_span){(uint8_t *)bytes, size}, key, manifest_out);
    free(bytes);
    return status;
}

hx_status hx_replica_manifest(hx_local_replicas *table, const hx_key *key, bool brief, hx_manifest *manifest_out)
{
    hx_span bytes = {0};
    pthread_mutex_lock(&table->mutex);
    const hx_replica *replica = find(table, key);
    hx_status status = replica ? HX_OK : HX_FAIL(HX_NOT_FOUND, "this member has no such manifest");
    if (replica && brief)
        status = hx_manifest_pack_brief(replica->state.tenant, replica->state.info, &bytes);
    pthread_mutex_unlock(&table->mutex);
    HX_TRY(status);
    status = brief ? hx_manifest_read(bytes, NULL, manifest_out) : read_file(table, key, manifest_out);
    free((void *)bytes.bytes);
    return status;
}

/* With the lock. */
static size_t select_states(const hx_local_replicas *table, hx_replica_filter *filter, const void *context,
                            hx_replica_state *states_out)
{
    size_t count = 0;
    for (size_t i = 0; i < table->count; i++) {
        if (filter && !filter(&table->sorted[i]->state, context))
            continue;
        if (states_out)
            states_out[count] = table->sorted[i]->state;
        count++;
    }
    return count;
}

size_t hx_local_replicas_count(hx_local_replicas *table, hx_replica_filter *filter, const void *context)
{
    pthread_mutex_lock(&table->mutex);
    size_t count = select_states(table, filter, context, NULL);
    pthread_mutex_unlock(&table->mutex);
    return count;
}

hx_status hx_local_replicas_list(hx_local_replicas *table, hx_replica_filter *filter, const void *context,
                                 hx_replica_state **states_out, size_t *count_out)
{
    pthread_mutex_lock(&table->mutex);
    hx_replica_state *states = malloc((table->count + 1) * sizeof *states);
    if (states) {
        *count_out = select_states(table, filter, context, states);
        *states_out = states;
    }
    pthread_mutex_unlock(&table->mutex);
    return states ? HX_OK : HX_OUT_OF_MEMORY();
}

void hx_local_replicas_visit(hx_local_replicas *table, const hx_key *after,
                             bool (*visit)(const hx_replica *replica, void *context), void *context)
{
    pthread_mutex_lock(&table->mutex);
    size_t place = after ? place_of(table, after) + (find(table, after) != NULL) : 0;
    while (place < table->count && visit(table->sorted[place], context))
        place++;
    pthread_mutex_unlock(&table->mutex);
}

uint64_t hx_local_replicas_additions(const hx_local_replicas *table)
{
    return table->additions;
}

void hx_local_replicas_unsettle(hx_local_replicas *table)
{
    pthread_mutex_lock(&table->mutex);
    for (size_t i = 0; i < table->count; i++)
        table->sorted[i]->state.settled_generation = 0;
    pthread_mutex_unlock(&table->mutex);
}

/* ---- Start and stop */

static hx_status hold_present_shards(hx_local_replicas *table, hx_replica *replica, const hx_chain *chain)
{
    for (uint32_t index = 0; index < replica->shard_count; index++) {
        hx_chain *shard;
        HX_TRY(hx_shard_open(table->node->store, chain, index, &shard));
        bool has_any = false, has_all = true;
        for (uint32_t number = 0; number < hx_spec_group_count(hx_chain_spec(shard)); number++) {
            const hx_chain *group = hx_chain_group(shard, number);
            size_t blocks = hx_chain_lookup(group).blocks;
            has_any = has_any || blocks > hx_chain_first_needed(group);
            has_all = has_all && blocks == hx_chain_blocks(group);
        }
        hx_status status =
            has_any ? hx_shard_pin_take(shard, replica->state.info.pin, true, &replica->holds[index]) : HX_OK;
        replica->is_whole[index] = has_all;
        hx_chain_free(shard);
        HX_TRY(status);
    }
    return HX_OK;
}

/* A file that is of no use is erased. If its context still exists, another member will send it again. */
static hx_status load(hx_local_replicas *table, const char *file)
{
    hx_key key;
    hx_manifest manifest = {0};
    hx_chain *chain = NULL;
    hx_replica *replica;
    hx_status status = hx_hex_parse(file, HX_KEY_BYTES, key.bytes) ? read_file(table, &key, &manifest)
                                                                   : HX_FAIL(HX_CORRUPT, "its write was cut short");
    if (status == HX_OK)
        status = hx_manifest_open(table->node->store, &manifest, &chain);
    if (status == HX_OK && (status = add(table, &manifest, hx_shard_count(chain), &replica)) == HX_OK) {
        status = hold_present_shards(table, replica, chain);
        replica->is_locked = false;
    }
    hx_chain_free(chain);
    hx_manifest_free(&manifest);
    if (status != HX_CORRUPT && status != HX_NOT_FOUND)
        return status;
    hx_path path;
    hx_log(HX_LOG_WARNING, "erasing pool/manifests/%s: %s", file, hx_last_error());
    HX_TRY(hx_path_format(&path, "%s/%s", table->dir.text, file));
    return hx_context_file_remove(path.text, true);
}

bool hx_local_replicas_exist(const char *data_dir)
{
    hx_path path;
    DIR *dir = hx_path_format(&path, "%s/pool/manifests", data_dir) == HX_OK ? opendir(path.text) : NULL;
    const struct dirent *file = NULL;
    while (dir && (file = readdir(dir)) && file->d_name[0] == '.')
        continue;
    if (dir)
        closedir(dir);
    return file != NULL;
}

static hx_status load_all(hx_local_replicas *table)
{
    HX_TRY(hx_path_format(&table->dir, "%s/manifests", table->node->dir.text));
    HX_TRY(hx_dir_create(table->dir.text, 0700));
    DIR *dir = opendir(table->dir.text);
    if (!dir)
        return hx_file_fail("list", table->dir.text);
    hx_status status = HX_OK;
    for (const struct dirent *file; status == HX_OK && (file = readdir(dir));)
        status = file->d_name[0] == '.' ? HX_OK : load(table, file->d_name);
    closedir(dir);
    return status;
}

hx_status hx_local_replicas_open(const hx_node *node, uint32_t tenant_count, hx_local_replicas **table_out)
{
    hx_local_replicas *table = calloc(1, sizeof *table);
    if (!table)
        return HX_OUT_OF_MEMORY();
    table->node = node;
    table->tenant_count = tenant_count;
    pthread_mutex_init(&table->mutex, NULL);
    pthread_cond_init(&table->unlocked, NULL);
    hx_status status = node->data_dir ? load_all(table) : HX_OK;
    if (status == HX_OK)
        *table_out = table;
    else
        hx_local_replicas_close(table);
    return status;
}

void hx_local_replicas_close(hx_local_replicas *table)
{
    while (table && table->count)
        remove_from_table(table, table->sorted[table->count - 1]);
    if (table)
        free(table->usages);
    free(table);
}

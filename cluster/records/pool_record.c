#include "cluster/records/pool_record.h"

#include "cluster/membership/placement.h"
#include "cluster/records/records.h"

hx_status hx_pool_record_pack(const hx_cluster *cluster, uint64_t id, hx_span *bytes_out)
{
    Helixkv__Internal__PoolRecord record = HELIXKV__INTERNAL__POOL_RECORD__INIT;
    record.id = id;
    record.replicas = cluster->options.replicas;
    hx_key proof = hx_record_sign(cluster, HX_POOL_KEY, (hx_span){(uint8_t *)&record.id, sizeof record.id});
    record.proof = (ProtobufCBinaryData){sizeof proof, proof.bytes};
    return hx_record_pack(&record.base, bytes_out);
}

typedef struct pool_settings {
    uint64_t id; /* 0 without a sound record */
    uint32_t replicas;
    hx_key proof;
} pool_settings;

static pool_settings read_settings(const hx_etcd_list *keys)
{
    const hx_etcd_entry *entry = hx_etcd_list_find(keys, HX_POOL_KEY);
    Helixkv__Internal__PoolRecord *record =
        entry ? hx_record_unpack(&helixkv__internal__pool_record__descriptor, entry->value) : NULL;
    pool_settings found = {0};
    if (record && record->replicas - 1 < HX_MAX_REPLICAS && record->proof.len == HX_KEY_BYTES) {
        found = (pool_settings){.id = record->id, .replicas = record->replicas};
        memcpy(&found.proof, record->proof.data, HX_KEY_BYTES);
    }
    hx_message_free((ProtobufCMessage *)record);
    return found;
}

uint64_t hx_pool_record_id(const hx_etcd_list *keys)
{
    return read_settings(keys).id;
}

hx_status hx_pool_record_check(const hx_cluster *cluster, const hx_etcd_list *keys)
{
    const hx_cluster_options *options = &cluster->options;
    pool_settings found = read_settings(keys);
    if (!found.id || (cluster->pool_id && found.id != cluster->pool_id))
        return HX_FAIL(
            HX_INVALID,
            "%s is a member of a pool that etcd at %s does not hold; give that pool's --etcd, or another "
            "--data-dir. If a new server began another pool after etcd was lost, stop it and empty etcd again",
            options->data_dir ? options->data_dir : "this server", options->etcd);
    if (!hx_record_is_signed(cluster, HX_POOL_KEY, (hx_span){(const uint8_t *)&found.id, sizeof found.id},
                             (hx_span){found.proof.bytes, HX_KEY_BYTES}))
        return HX_FAIL(HX_UNAUTHENTICATED, "the pool was started with another secret; give its --pool-secret-file");
    if (options->insists_on_replicas && options->replicas != found.replicas)
        return HX_FAIL(HX_INVALID, "--replicas is %u, but the pool keeps %u; give that, or leave it out",
                       options->replicas, found.replicas);
    return HX_OK;
}

static hx_status found_pool(hx_cluster *cluster)
{
    hx_etcd_change change = {.key = HX_POOL_KEY};
    HX_TRY(hx_pool_record_pack(cluster, hx_record_draw_id(), &change.value));
    hx_status status = hx_record_commit(cluster, "start a pool", &(hx_etcd_condition){HX_POOL_KEY, 0}, 1, &change, 1);
    free((void *)change.value.bytes);
    return status == HX_EXISTS ? HX_OK : status;
}

hx_status hx_pool_record_adopt(hx_cluster *cluster)
{
    hx_etcd_list found;
    if (!cluster->pool_id)
        HX_TRY(found_pool(cluster));
    HX_TRY(hx_record_read(cluster, "join the pool", HX_POOL_KEY, &found));
    hx_status status = hx_pool_record_check(cluster, &found);
    if (status == HX_OK) {
        cluster->options.replicas = read_settings(&found).replicas;
        cluster->pool_id = hx_pool_record_id(&found);
    }
    hx_etcd_list_free(&found);
    return status;
}

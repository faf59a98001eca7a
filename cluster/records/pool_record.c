#include "cluster/records/pool_record.h"

#include "cluster/records/secret.h"
#include "cluster/records/transaction.h"

hx_status hx_pool_record_pack(const hx_node *node, uint64_t id, hx_span *bytes_out)
{
    Helixkv__Internal__PoolRecord record = HELIXKV__INTERNAL__POOL_RECORD__INIT;
    record.id = id;
    record.replicas = node->replicas;
    hx_key proof = hx_secret_sign(node, HX_POOL_KEY, (hx_span){(uint8_t *)&record.id, sizeof record.id});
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

hx_status hx_pool_record_check(const hx_node *node, const hx_etcd_list *keys)
{
    pool_settings found = read_settings(keys);
    if (!found.id || (node->pool_id && found.id != node->pool_id))
        return HX_FAIL(
            HX_INVALID,
            "%s is a member of a pool that etcd at %s does not hold; give that pool's --etcd, or another "
            "--data-dir. If a new server began another pool after etcd was lost, stop it and empty etcd again",
            node->data_dir ? node->data_dir : "this server", node->etcd_endpoints);
    if (!hx_secret_verify(node, HX_POOL_KEY, (hx_span){(const uint8_t *)&found.id, sizeof found.id},
                          (hx_span){found.proof.bytes, HX_KEY_BYTES}))
        return HX_FAIL(HX_UNAUTHENTICATED, "the pool was started with another secret; give its --pool-secret-file");
    if (node->insists_on_replicas && node->replicas != found.replicas)
        return HX_FAIL(HX_INVALID, "--replicas is %u, but the pool keeps %u; give that, or leave it out",
                       node->replicas, found.replicas);
    return HX_OK;
}

static hx_status found_pool(const hx_node *node)
{
    hx_etcd_change change = {.key = HX_POOL_KEY};
    HX_TRY(hx_pool_record_pack(node, hx_record_draw_id(), &change.value));
    hx_status status = hx_keys_commit(node, "start a pool", &(hx_etcd_condition){HX_POOL_KEY, 0}, 1, &change, 1);
    free((void *)change.value.bytes);
    return status == HX_EXISTS ? HX_OK : status;
}

hx_status hx_pool_record_adopt(hx_node *node)
{
    hx_etcd_list found;
    if (!node->pool_id)
        HX_TRY(found_pool(node));
    HX_TRY(hx_keys_read(node, "join the pool", HX_POOL_KEY, &found));
    hx_status status = hx_pool_record_check(node, &found);
    if (status == HX_OK) {
        node->replicas = read_settings(&found).replicas;
        node->pool_id = hx_pool_record_id(&found);
    }
    hx_etcd_list_free(&found);
    return status;
}

hx_status hx_pool_record_check_present(const hx_node *node)
{
    hx_etcd_list found;
    HX_TRY(hx_keys_read(node, "check the pool", HX_POOL_KEY, &found));
    bool same = hx_pool_record_id(&found) == node->pool_id;
    hx_etcd_list_free(&found);
    return same ? HX_OK : HX_FAIL(HX_IO, HX_POOL_LOST);
}

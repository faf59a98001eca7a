/* Compaction, without which etcd keeps every revision until it reaches its quota. */
#include "base/error.h"
#include "cluster/etcd/client.h"

#include <string.h>

hx_status hx_etcd_compact(hx_etcd *etcd, int64_t revision)
{
    Etcd__Compaction request = ETCD__COMPACTION__INIT;
    request.revision = revision;
    hx_etcd_exchange exchange = {HX_ETCD_METHOD("KV/Compact"), &request.base,
                                 .reply_type = &etcd__compaction_reply__descriptor};
    ProtobufCMessage *reply;
    hx_status status = hx_endpoints_ask(etcd->endpoints, &exchange, &reply);
    if (status == HX_OK)
        hx_message_free(reply);
    return status != HX_OK && strstr(hx_last_error(), "has been compacted") ? HX_OK : status;
}

static bool may_have_keys(hx_etcd *etcd, ProtobufCBinaryData first, ProtobufCBinaryData end)
{
    Etcd__Range range = ETCD__RANGE__INIT;
    range.has_key = range.has_range_end = range.has_limit = range.has_keys_only = range.keys_only = true;
    range.key = first;
    range.range_end = end;
    range.limit = 1;
    hx_etcd_exchange exchange = {HX_ETCD_METHOD("KV/Range"), &range.base, .reply_type = &etcd__range_reply__descriptor};
    ProtobufCMessage *reply;
    if (hx_endpoints_ask(etcd->endpoints, &exchange, &reply) != HX_OK)
        return true;
    bool has_keys = ((Etcd__RangeReply *)reply)->n_pairs > 0;
    hx_message_free(reply);
    return has_keys;
}

bool hx_etcd_is_shared(hx_etcd *etcd)
{
    ProtobufCBinaryData unbounded = {1, (uint8_t *)""};
    hx_whole_key first, end;
    return hx_etcd_prefix_range(etcd, "", &first, &end) != HX_OK ||
           may_have_keys(etcd, unbounded, hx_whole_key_data(&first)) ||
           may_have_keys(etcd, hx_whole_key_data(&end), unbounded);
}

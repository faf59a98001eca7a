/* Reads and transactions. */
#include "base/arith.h"
#include "base/error.h"
#include "cluster/etcd/client.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_KEYS = 1024, MAX_READS = 4 };

/* A NUL follows the key, and counting it in gives the next key that there can be. */
static hx_status whole_key(const hx_etcd *etcd, const char *key, hx_whole_key *whole_out)
{
    whole_out->size = (size_t)snprintf((char *)whole_out->bytes, sizeof whole_out->bytes, "%s%s", etcd->root, key);
    if (whole_out->size >= sizeof whole_out->bytes)
        return HX_FAIL(HX_INVALID, "a key in etcd may have at most %d bytes", HX_ETCD_KEY_BYTES - 1);
    return HX_OK;
}

hx_status hx_etcd_prefix_range(const hx_etcd *etcd, const char *prefix, hx_whole_key *first_out, hx_whole_key *end_out)
{
    HX_TRY(whole_key(etcd, prefix, first_out));
    *end_out = *first_out;
    while (end_out->size && end_out->bytes[end_out->size - 1] == 0xff)
        end_out->size--;
    assert(end_out->size); /* the root is a text */
    end_out->bytes[end_out->size - 1]++;
    return HX_OK;
}

/* While etcd is down, nobody waits for every endpoint in turn. */
static int64_t read_limit_ms(hx_etcd *etcd)
{
    return etcd->is_up ? 0 : etcd->options.timeout_ms;
}

/* ---- Reading */

/* Asks for fewer keys if their values overflow a message. */
static hx_status fetch_page(hx_etcd *etcd, Etcd__Range *range, int64_t limit_ms, Etcd__RangeReply **page_out)
{
    hx_etcd_exchange exchange = {HX_ETCD_METHOD("KV/Range"), &range->base, &etcd__range_reply__descriptor,
                                 .limit_ms = limit_ms};
    for (;; range->limit /= 4) {
        hx_status status = hx_endpoints_ask(etcd->endpoints, &exchange, (ProtobufCMessage **)page_out);
        if (status != HX_BUSY || range->limit < 4)
            return status;
    }
}

/* Moves `*first` past the page. */
static hx_status take_page(const hx_etcd *etcd, const Etcd__RangeReply *page, size_t most, hx_mirror *found,
                           hx_whole_key *first)
{
    for (size_t i = 0; i < page->n_pairs && found->list.count < most; i++)
        HX_TRY(hx_mirror_apply(found, etcd->root, page->pairs[i], false));
    if (!found->list.revision) {
        found->list.revision = page->header->revision;
        found->cluster_id = page->header->cluster_id;
    }
    if (!page->more)
        return HX_OK;
    ProtobufCBinaryData last = page->n_pairs ? page->pairs[page->n_pairs - 1]->key : (ProtobufCBinaryData){0};
    if (!last.len || last.len >= sizeof first->bytes)
        return HX_FAIL(HX_CORRUPT, "etcd has a key of %zu bytes under %s; delete it", last.len, etcd->root);
    memcpy(first->bytes, last.data, last.len);
    first->bytes[last.len] = 0;
    first->size = last.len + 1;
    return HX_OK;
}

hx_status hx_etcd_fetch(hx_etcd *etcd, const hx_etcd_query *query, int64_t limit_ms, hx_mirror *found_out)
{
    hx_whole_key first, end;
    HX_TRY(hx_etcd_prefix_range(etcd, query->key, &first, &end));
    if (query->is_prefix && query->after && strcmp(query->after, query->key) >= 0) {
        HX_TRY(whole_key(etcd, query->after, &first));
        first.size++;
    }
    size_t most = query->most ? query->most : SIZE_MAX;
    Etcd__Range range = ETCD__RANGE__INIT;
    range.has_key = range.has_limit = range.has_revision = true;
    range.has_range_end = query->is_prefix;
    range.range_end = hx_whole_key_data(&end);
    range.limit = (int64_t)HX_MIN(most, (size_t)PAGE_KEYS);
    hx_mirror found = {0};
    hx_status status = HX_OK;
    for (bool more = true; status == HX_OK && more && found.list.count < most;) {
        Etcd__RangeReply *page;
        range.key = hx_whole_key_data(&first);
        range.revision = found.list.revision;
        status = fetch_page(etcd, &range, limit_ms, &page);
        if (status != HX_OK)
            break;
        status = take_page(etcd, page, most, &found, &first);
        more = page->more;
        hx_message_free(&page->base);
    }
    if (status == HX_OK)
        *found_out = found;
    else
        hx_etcd_list_free(&found.list);
    return status;
}

/* An answer counts only if etcd had been checked before it, as keys that a restored etcd lacks would pass for deleted.
 */
static hx_status read_fresh(hx_etcd *etcd, const hx_etcd_query *query, hx_etcd_list *list_out)
{
    for (int attempt = 0; attempt < MAX_READS; attempt++) {
        hx_mirror found;
        int64_t listings = etcd->listings;
        HX_TRY(hx_etcd_fetch(etcd, query, read_limit_ms(etcd), &found));
        hx_status status = hx_etcd_await_check(etcd);
        if (status == HX_OK && listings == etcd->listings) {
            *list_out = found.list;
            return HX_OK;
        }
        hx_etcd_list_free(&found.list);
        HX_TRY(status);
    }
    return HX_FAIL(HX_UNAVAILABLE, "the connection to etcd keeps breaking");
}

hx_status hx_etcd_read(hx_etcd *etcd, const hx_etcd_query *query, hx_etcd_list *list_out)
{
    if (query->freshness == HX_FRESH || (query->freshness == HX_FRESH_OR_MIRRORED && hx_etcd_is_up(etcd))) {
        hx_status status = read_fresh(etcd, query, list_out);
        if (status == HX_OK || query->freshness == HX_FRESH)
            return status;
    }
    pthread_mutex_lock(&etcd->mutex);
    hx_status status = hx_mirror_select(&etcd->mirror, query, list_out);
    pthread_mutex_unlock(&etcd->mutex);
    return status;
}

/* ---- Changing */

typedef struct etcd_transaction {
    Etcd__Txn message;
    Etcd__Compare *compare_list[HX_ETCD_MAX_STEPS];
    Etcd__Step *step_list[HX_ETCD_MAX_STEPS];
    struct {
        Etcd__Compare message;
        hx_whole_key key;
    } compares[HX_ETCD_MAX_STEPS];
    struct {
        Etcd__Step message;
        Etcd__Put put;
        Etcd__Range removal;
        hx_whole_key key;
    } steps[HX_ETCD_MAX_STEPS];
} etcd_transaction;

static hx_status add_condition(const hx_etcd *etcd, etcd_transaction *txn, const hx_etcd_condition *condition)
{
    size_t i = txn->message.n_compares++;
    HX_TRY(whole_key(etcd, condition->key, &txn->compares[i].key));
    Etcd__Compare *compare = txn->compare_list[i] = &txn->compares[i].message;
    etcd__compare__init(compare);
    bool must_exist = condition->revision == HX_ETCD_PRESENT;
    compare->result = must_exist ? ETCD__COMPARE__RESULT__GREATER : ETCD__COMPARE__RESULT__EQUAL;
    compare->target = ETCD__COMPARE__TARGET__MOD;
    compare->key = hx_whole_key_data(&txn->compares[i].key);
    compare->mod_revision = must_exist ? 0 : condition->revision;
    return HX_OK;
}

static hx_status add_change(const hx_etcd *etcd, etcd_transaction *txn, const hx_etcd_change *change)
{
    size_t i = txn->message.n_steps++;
    HX_TRY(whole_key(etcd, change->key, &txn->steps[i].key));
    ProtobufCBinaryData key = hx_whole_key_data(&txn->steps[i].key);
    Etcd__Step *step = txn->step_list[i] = &txn->steps[i].message;
    etcd__step__init(step);
    if (change->removes) {
        step->removal = &txn->steps[i].removal;
        etcd__range__init(step->removal);
        step->removal->has_key = true;
        step->removal->key = key;
        return HX_OK;
    }
    step->put = &txn->steps[i].put;
    etcd__put__init(step->put);
    step->put->key = key;
    step->put->value =
        (ProtobufCBinaryData){change->value.size, (uint8_t *)(change->value.size ? change->value.bytes : key.data)};
    step->put->lease = change->leased ? etcd->lease : 0;
    step->put->wants_previous = true;
    return HX_OK;
}

/* A transaction that got no answer may have been made, so it is sent once. A read finds an endpoint that is worth it.
 */
static hx_status send_once(hx_etcd *etcd, const Etcd__Txn *txn, Etcd__TxnReply **reply_out)
{
    hx_etcd_list ignored;
    HX_TRY(hx_etcd_read(etcd, &(hx_etcd_query){.key = "", .freshness = HX_FRESH}, &ignored));
    hx_etcd_list_free(&ignored);
    hx_etcd_exchange exchange = {HX_ETCD_METHOD("KV/Txn"), &txn->base, &etcd__txn_reply__descriptor, .only_once = true};
    hx_status status = hx_endpoints_ask(etcd->endpoints, &exchange, (ProtobufCMessage **)reply_out);
    if (status != HX_NOT_FOUND)
        return status;
    hx_etcd_check_soon(etcd);
    return HX_FAIL(HX_UNAVAILABLE, "this node's lease in etcd has expired; try again");
}

static hx_status take_outcome(hx_etcd *etcd, const Etcd__TxnReply *reply, hx_etcd_change *changes, size_t change_count)
{
    if (!reply->succeeded)
        return HX_FAIL(HX_EXISTS, "a key in etcd is not as it was expected to be");
    if (reply->n_steps != change_count)
        return HX_FAIL(HX_IO, "etcd answered %zu changes with %zu results", change_count, reply->n_steps);
    bool changed = false;
    for (size_t i = 0; i < change_count; i++) {
        const Etcd__StepReply *step = reply->steps[i];
        changes[i].version = !step->put ? 0 : step->put->previous ? step->put->previous->version + 1 : 1;
        changed |= step->put || (step->removal && step->removal->count);
    }
    if (changed)
        hx_etcd_await_mirror(etcd, reply->header->revision);
    return HX_OK;
}

static hx_status transact(hx_etcd *etcd, etcd_transaction *txn, const hx_etcd_condition *conditions,
                          size_t condition_count, hx_etcd_change *changes, size_t change_count)
{
    etcd__txn__init(&txn->message);
    txn->message.compares = txn->compare_list;
    txn->message.steps = txn->step_list;
    for (size_t i = 0; i < condition_count; i++)
        HX_TRY(add_condition(etcd, txn, &conditions[i]));
    for (size_t i = 0; i < change_count; i++)
        HX_TRY(add_change(etcd, txn, &changes[i]));
    Etcd__TxnReply *reply;
    HX_TRY(send_once(etcd, &txn->message, &reply));
    hx_status status = take_outcome(etcd, reply, changes, change_count);
    hx_message_free(&reply->base);
    return status;
}

hx_status hx_etcd_commit(hx_etcd *etcd, const hx_etcd_condition *conditions, size_t condition_count,
                         hx_etcd_change *changes, size_t change_count)
{
    assert(condition_count <= HX_ETCD_MAX_STEPS && change_count <= HX_ETCD_MAX_STEPS);
    etcd_transaction *txn = malloc(sizeof *txn);
    if (!txn)
        return HX_OUT_OF_MEMORY();
    hx_status status = transact(etcd, txn, conditions, condition_count, changes, change_count);
    free(txn);
    return status;
}

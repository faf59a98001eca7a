/* Drives cluster/etcd/etcd.h for test_etcd.py: a command on each line, and a line of JSON for each.
 * Usage: etcd_probe ENDPOINTS TIMEOUT_MS LEASE_S [CA [CERTIFICATE KEY]] */
#include "base/error.h"
#include "cluster/etcd/etcd.h"
#include "rpc/transport/transport.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static hx_etcd *etcd;
static atomic_int keys_when_told = -1;

static void count_keys(void *unused)
{
    (void)unused;
    hx_etcd_list list;
    if (hx_etcd_read(etcd, &(hx_etcd_query){.key = "", .is_prefix = true}, &list) == HX_OK) {
        keys_when_told = (int)list.count;
        hx_etcd_list_free(&list);
    }
}

static const char *text_of(const json_t *object, const char *name)
{
    return json_string_value(json_object_get(object, name));
}

static int64_t number_of(const json_t *object, const char *name)
{
    return json_integer_value(json_object_get(object, name));
}

static hx_span value_of(const json_t *object)
{
    const char *value = text_of(object, "value");
    return (hx_span){(const uint8_t *)value, value ? strlen(value) : 0};
}

static hx_status read_keys(const json_t *command, json_t *result)
{
    hx_etcd_query query = {text_of(command, "key"), (hx_freshness)number_of(command, "freshness"),
                           number_of(command, "is_prefix"), text_of(command, "after"),
                           .most = (size_t)number_of(command, "most")};
    hx_etcd_list list;
    HX_TRY(hx_etcd_read(etcd, &query, &list));
    for (size_t i = 0; i < list.count; i++) {
        const hx_etcd_entry *entry = &list.entries[i];
        json_array_append_new(result, json_pack("[s,s%,I,I]", entry->key, entry->value.bytes, entry->value.size,
                                                (json_int_t)entry->version, (json_int_t)entry->revision));
    }
    hx_etcd_list_free(&list);
    return HX_OK;
}

static hx_status commit(const json_t *command, json_t *result)
{
    hx_etcd_condition conditions[HX_ETCD_MAX_STEPS];
    hx_etcd_change changes[HX_ETCD_MAX_STEPS];
    size_t condition_count, change_count;
    json_t *each;
    json_array_foreach(json_object_get(command, "conditions"), condition_count, each) conditions[condition_count] =
        (hx_etcd_condition){text_of(each, "key"), number_of(each, "revision")};
    json_array_foreach(json_object_get(command, "changes"), change_count, each) changes[change_count] =
        (hx_etcd_change){text_of(each, "key"), value_of(each), !text_of(each, "value"),
                         .leased = number_of(each, "leased")};
    HX_TRY(hx_etcd_commit(etcd, conditions, condition_count, changes, change_count));
    for (size_t i = 0; i < change_count; i++)
        json_array_append_new(result, json_integer(changes[i].version));
    return HX_OK;
}

static hx_status obey(const json_t *command, json_t *result)
{
    const char *verb = text_of(command, "do");
    if (!strcmp(verb, "read"))
        return read_keys(command, result);
    if (!strcmp(verb, "commit"))
        return commit(command, result);
    return strcmp(verb, "announce") ? HX_OK : hx_etcd_announce(etcd, text_of(command, "key"), value_of(command));
}

static void reply(hx_status status, json_t *result)
{
    const char *name = status == HX_OK            ? "ok"
                       : status == HX_UNAVAILABLE ? "unavailable"
                       : status == HX_EXISTS      ? "exists"
                       : status == HX_INVALID     ? "invalid"
                                                  : "other";
    json_t *line =
        json_pack("{s:s,s:s,s:o,s:b,s:i}", "status", name, "error", status == HX_OK ? "" : hx_last_error(), "result",
                  result, "is_up", etcd && hx_etcd_is_up(etcd), "keys_when_told", (int)keys_when_told);
    json_dumpf(line, stdout, JSON_COMPACT);
    json_decref(line);
    puts("");
    fflush(stdout);
}

int main(int argc, char **argv)
{
    hx_transport_silence();
    hx_credential_sources sources = {.authorities_path = argc > 4 ? argv[4] : NULL,
                                     .certificate_path = argc > 6 ? argv[5] : NULL,
                                     .key_path = argc > 6 ? argv[6] : NULL};
    hx_credentials credentials;
    if (argc < 4 || hx_credentials_load(&sources, &credentials) != HX_OK)
        return 2;
    hx_etcd_options options = {
        argv[1], &credentials, "/root/", strtol(argv[2], NULL, 10), strtol(argv[3], NULL, 10), .on_change = count_keys};
    reply(hx_etcd_open(&options, &etcd), json_array());
    for (json_t *command; etcd && (command = json_loadf(stdin, JSON_DISABLE_EOF_CHECK, NULL)); json_decref(command)) {
        json_t *result = json_array();
        reply(obey(command, result), result);
    }
    hx_etcd_close(etcd);
    hx_credentials_free(&credentials);
    return 0;
}

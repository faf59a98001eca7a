/* A record is its size in 8 bytes, its JSON, and zeros to the end of a block. Its chain has the id as its salt, and one
 * token 0 for each block. */
#include "rpc/api/response_store.h"

#include "base/clock.h"
#include "base/size.h"
#include "kvstore/remote_source.h"
#include "kvstore/schema/tenant.h"
#include "rpc/api/inference.h"

#include <endian.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#define NAMESPACE "helixkv/responses"
#define NAME_PREFIX "responses/"
#define TTL_MS (30LL * 86400 * 1000)
#define MAX_RECORD_BYTES (64 * HX_MIB)

enum { BLOCK_BYTES = 4096, PATIENCE_MS = 10000, TIME_DIGITS = 12, PAGE = 64 };
/* Records take at most 1/16 of the disk, and a quarter of the named contexts that there is room for. */
enum { DISK_SHARES = 16, DISK_BYTES_A_RECORD = 1 << 20, MAX_RECORDS = HX_MAX_CONTEXTS / 4 };

/* Expiry, and a pool's other members, change the true figures, so they are counted anew now and then. */
typedef struct record_usage {
    pthread_mutex_t mutex;
    uint64_t records, bytes;
    _Atomic int64_t puts_until_count;
} record_usage;

struct hx_response_store {
    hx_store *store;
    uint64_t most_records, most_bytes; /* for each tenant; 0 bytes without a disk */
    record_usage tenants[HX_MAX_TENANTS];
};

hx_response_id hx_response_id_make(void)
{
    hx_response_id id;
    snprintf(id.text, sizeof id.text, "resp_%012" PRIx64 "%016" PRIx64 "%016" PRIx64,
             (uint64_t)hx_unix_ms() & 0xffffffffffff, hx_inference_random(), hx_inference_random());
    return id;
}

static bool is_live_id(const char *id)
{
    char time[TIME_DIGITS + 1] = "";
    const char *digits = id + strlen("resp_");
    if (strlen(id) != sizeof(hx_response_id) - 1 || strncmp(id, "resp_", strlen("resp_")) != 0 ||
        digits[strspn(digits, "0123456789abcdef")])
        return false;
    return hx_unix_ms() < strtoll(memcpy(time, digits, TIME_DIGITS), NULL, 16) + TTL_MS;
}

typedef struct context_name {
    char text[sizeof NAME_PREFIX + sizeof(hx_response_id)];
} context_name;

static context_name name_of(const char *id)
{
    context_name name;
    snprintf(name.text, sizeof name.text, NAME_PREFIX "%s", id);
    return name;
}

hx_status hx_response_store_open(hx_store *store, const hx_store_options *budgets, hx_response_store **responses_out)
{
    hx_response_store *own = calloc(1, sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    own->store = store;
    own->most_records = hx_tenant_share(budgets, HX_MIN(budgets->disk_bytes / DISK_BYTES_A_RECORD, MAX_RECORDS));
    own->most_bytes = budgets->disk_bytes ? hx_tenant_share(budgets, budgets->disk_bytes / DISK_SHARES) : 0;
    for (size_t i = 0; i < HX_MAX_TENANTS; i++)
        pthread_mutex_init(&own->tenants[i].mutex, NULL);
    *responses_out = own;
    return HX_OK;
}

void hx_response_store_close(hx_response_store *responses)
{
    free(responses);
}

static hx_status open_chain(const hx_response_store *own, const char *tenant, const char *id, size_t blocks, bool named,
                            hx_chain **chain_out)
{
    uint32_t *tokens = calloc(blocks, sizeof *tokens);
    if (!tokens)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_chain_create(own->store, tenant, NAMESPACE, tokens, blocks, id, strlen(id), chain_out);
    free(tokens);
    if (status == HX_OK)
        hx_chain_use_remote(*chain_out, named);
    return status;
}

/* ---- Room */

static bool is_record(const hx_context_info *info)
{
    return !strncmp(info->name, NAME_PREFIX, strlen(NAME_PREFIX)) && !strcmp(info->namespace_name, NAMESPACE);
}

/* Gives the records in order of age, until `visit` returns false. */
static void each_record(hx_response_store *own, const hx_grant *grant, bool (*visit)(void *, const hx_context_info *),
                        void *context)
{
    hx_context_info page[PAGE];
    char after[sizeof page->name] = NAME_PREFIX;
    for (size_t found = PAGE; found == PAGE;) {
        found = hx_context_list(own->store, grant->tenant, after, PAGE, page);
        for (const hx_context_info *info = page; info < page + found; info++) {
            if (strncmp(info->name, NAME_PREFIX, strlen(NAME_PREFIX)) != 0 ||
                (is_record(info) && !visit(context, info)))
                return;
            memcpy(after, info->name, sizeof after);
        }
    }
}

typedef struct room_request {
    hx_response_store *own;
    const char *tenant;
    record_usage *usage;
    uint64_t bytes;
    int64_t deadline_ns;
    hx_status status;
} room_request;

static bool count_record(void *context, const hx_context_info *info)
{
    record_usage *usage = context;
    usage->records++;
    usage->bytes += info->bytes;
    return true;
}

static bool has_room(const room_request *request)
{
    return request->usage->records < request->own->most_records &&
           request->usage->bytes + request->bytes <= request->own->most_bytes;
}

static bool evict_record(void *context, const hx_context_info *info)
{
    room_request *request = context;
    hx_status status =
        hx_context_delete(request->own->store, request->tenant, info->name, false, request->deadline_ns, &(size_t){0});
    if (status != HX_OK && status != HX_NOT_FOUND) {
        request->status = status;
        return false;
    }
    request->usage->records -= HX_MIN(request->usage->records, 1);
    request->usage->bytes -= HX_MIN(request->usage->bytes, info->bytes);
    return !has_room(request);
}

static hx_status take_room(hx_response_store *own, const hx_grant *grant, uint64_t bytes, int64_t deadline_ns)
{
    if (bytes > own->most_bytes)
        return HX_NO_SPACE;
    record_usage *usage = &own->tenants[grant->tenant_index];
    room_request request = {own, grant->tenant, usage, bytes, deadline_ns, HX_OK};
    pthread_mutex_lock(&usage->mutex);
    if (usage->puts_until_count-- <= 0) {
        usage->puts_until_count = (int64_t)(own->most_records / 64);
        usage->records = usage->bytes = 0;
        each_record(own, grant, count_record, usage);
    }
    if (!has_room(&request))
        each_record(own, grant, evict_record, &request);
    if (request.status == HX_OK)
        count_record(usage, &(hx_context_info){.bytes = bytes});
    pthread_mutex_unlock(&usage->mutex);
    return request.status;
}

/* ---- Puts */

static int append_dumped(const char *bytes, size_t size, void *buffer)
{
    return hx_buffer_append(buffer, bytes, size) == HX_OK ? 0 : -1;
}

static hx_status encode(const json_t *record, hx_buffer *bytes)
{
    uint64_t size = 0;
    HX_TRY(hx_buffer_append(bytes, &size, sizeof size));
    if (json_dump_callback(record, append_dumped, bytes, JSON_COMPACT) != 0)
        return HX_OUT_OF_MEMORY();
    if (bytes->size > MAX_RECORD_BYTES)
        return HX_FAIL(HX_NO_SPACE, "its conversation is larger than %s", hx_size_format(MAX_RECORD_BYTES).text);
    size = htole64(bytes->size - sizeof size);
    memcpy(bytes->bytes, &size, sizeof size);
    return hx_buffer_append(bytes, NULL, hx_round_up(bytes->size, BLOCK_BYTES) - bytes->size);
}

static hx_status claim_namespace(const hx_response_store *own, const char *tenant, int64_t deadline_ns)
{
    hx_namespace_spec spec = {
        .layers = 1, .kv_heads = 1, .head_dim = BLOCK_BYTES / 2 / sizeof(float), .block_tokens = 1, .dtype = HX_FP32};
    snprintf(spec.tenant, sizeof spec.tenant, "%s", tenant);
    if (hx_store_get_namespace(own->store, tenant, NAMESPACE, &(hx_namespace_info){0}) == HX_OK)
        return HX_OK;
    return hx_store_create_namespace(own->store, NAMESPACE, &spec, deadline_ns);
}

static hx_status put_chain(const hx_chain *chain, const hx_buffer *bytes, const hx_put_options *options)
{
    hx_put *put;
    hx_put_result result;
    HX_TRY(hx_put_start(chain, options, &put));
    hx_status status = hx_put_append(put, bytes->bytes, bytes->size);
    if (status != HX_OK) {
        hx_put_abort(put);
        return status;
    }
    HX_TRY(hx_put_finish(put, &result));
    return result.stored_blocks == hx_chain_blocks(chain)
               ? HX_OK
               : HX_FAIL(HX_NO_SPACE, "it does not fit; raise --dram or --disk");
}

static hx_status put_bytes(const hx_response_store *own, const char *tenant, const char *id, const hx_buffer *bytes,
                           bool named)
{
    context_name name = name_of(id);
    hx_context_options context = {.name = name.text, .pin = HX_DISK, .ttl_ms = TTL_MS};
    hx_put_options options = {.deadline_ns = hx_deadline_in_ms(PATIENCE_MS), .context = named ? &context : NULL};
    hx_chain *chain;
    HX_TRY(open_chain(own, tenant, id, bytes->size / BLOCK_BYTES, named, &chain));
    hx_status status = put_chain(chain, bytes, &options);
    hx_chain_free(chain);
    return status;
}

hx_status hx_response_store_put(hx_response_store *responses, const hx_grant *grant, const hx_response_id *id,
                                const json_t *record)
{
    int64_t deadline_ns = hx_deadline_in_ms(PATIENCE_MS);
    hx_buffer bytes = {0};
    hx_status status = encode(record, &bytes);
    if (status == HX_OK)
        status = claim_namespace(responses, grant->tenant, deadline_ns);
    if (status == HX_OK && (take_room(responses, grant, bytes.size, deadline_ns) != HX_OK ||
                            put_bytes(responses, grant->tenant, id->text, &bytes, true) != HX_OK))
        status = put_bytes(responses, grant->tenant, id->text, &bytes, false);
    free(bytes.bytes);
    return status;
}

/* ---- Gets and deletes */

static hx_status append_read(void *buffer, const void *bytes, size_t size)
{
    return hx_buffer_append(buffer, bytes, size);
}

/* Reads on until `bytes` has this many blocks. */
static hx_status read_blocks(const hx_response_store *own, const char *tenant, const char *id, bool named,
                             size_t blocks, hx_buffer *bytes)
{
    hx_range wanted = {(uint32_t)(bytes->size / BLOCK_BYTES), (uint32_t)(blocks - bytes->size / BLOCK_BYTES)};
    hx_chain *chain;
    if (!wanted.count)
        return HX_OK;
    HX_TRY(open_chain(own, tenant, id, blocks, named, &chain));
    hx_status status =
        hx_chain_copy(chain, wanted, (hx_block_sink){append_read, bytes}, hx_deadline_in_ms(PATIENCE_MS), &(size_t){0});
    hx_chain_free(chain);
    HX_TRY(status);
    return bytes->size == blocks * BLOCK_BYTES ? HX_OK : HX_NOT_FOUND;
}

static hx_status read_record(const hx_response_store *own, const char *tenant, const char *id, hx_buffer *bytes,
                             json_t **record_out)
{
    hx_chain *chain = NULL;
    hx_status status = hx_context_open(own->store, tenant, name_of(id).text, &(hx_context_info){0}, &chain);
    hx_chain_free(chain);
    HX_TRY(status == HX_NOT_FOUND ? HX_OK : status);
    bool named = status == HX_OK;
    uint64_t size;
    HX_TRY(read_blocks(own, tenant, id, named, 1, bytes));
    memcpy(&size, bytes->bytes, sizeof size);
    size = le64toh(size);
    if (size > MAX_RECORD_BYTES)
        return HX_NOT_FOUND;
    HX_TRY(read_blocks(own, tenant, id, named, hx_div_up(sizeof size + size, BLOCK_BYTES), bytes));
    *record_out = json_loadb((char *)bytes->bytes + sizeof size, size, JSON_ALLOW_NUL, NULL);
    return *record_out ? HX_OK : HX_NOT_FOUND;
}

hx_status hx_response_store_get(hx_response_store *responses, const hx_grant *grant, const char *id,
                                json_t **record_out)
{
    hx_buffer bytes = {0};
    hx_status status = is_live_id(id) ? read_record(responses, grant->tenant, id, &bytes, record_out) : HX_NOT_FOUND;
    free(bytes.bytes);
    return status == HX_NOT_FOUND
               ? HX_FAIL(status, "response '%.100s' was not found, as it was never stored, or is no longer", id)
               : status;
}

hx_status hx_response_store_delete(hx_response_store *responses, const hx_grant *grant, const char *id)
{
    int64_t deadline_ns = hx_deadline_in_ms(PATIENCE_MS);
    size_t deleted;
    hx_status status =
        hx_context_delete(responses->store, grant->tenant, name_of(id).text, false, deadline_ns, &deleted);
    responses->tenants[grant->tenant_index].puts_until_count = 0;
    if (status != HX_NOT_FOUND)
        return status;
    /* It is ordinary cache. The blocks to delete are those of a chain that is at least as long as its own. */
    hx_chain *chain;
    HX_TRY(open_chain(responses, grant->tenant, id, MAX_RECORD_BYTES / BLOCK_BYTES, false, &chain));
    status = hx_chain_delete(chain, 0, false, deadline_ns, &deleted);
    hx_chain_free(chain);
    return status;
}

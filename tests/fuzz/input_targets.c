/* What users and peers supply: model files, configs, traces, token lists and RPC messages. */
#include "base/arith.h"
#include "base/options/options.h"
#include "cli/common/token_file.h"
#include "cli/store/group_file.h"
#include "cli/store/kv_file.h"
#include "client/namespaces.h"
#include "cluster/etcd/mirror.h"
#include "engine/model/checkpoint/checkpoint.h"
#include "engine/model/checkpoint/weight_files.h"
#include "engine/model/config/model_config.h"
#include "engine/text/chat/chat_input.h"
#include "engine/text/jinja/jinja.h"
#include "engine/text/reply/reply_parts.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "gpu/ipc/page_layout.h"
#include "helixkv/v1/store.pb-c.h"
#include "plan/capacity/drive_speeds.h"
#include "plan/capacity/prices.h"
#include "plan/cost/timings.h"
#include "plan/helix/search.h"
#include "plan/replay/optimum.h"
#include "plan/replay/replay.h"
#include "rpc/access/tenants.h"
#include "rpc/dataplane/device_buffer.h"
#include "rpc/transport/wire.h"
#include "tests/fuzz/target.h"

#include <math.h>

/* The samples have this tensor. */
static hx_status read_checkpoint(void)
{
    hx_checkpoint *checkpoint;
    hx_tensor tensor;
    float values[2 * 3];
    HX_TRY(hx_checkpoint_open(fuzz_dir.text, &checkpoint));
    hx_status status = hx_checkpoint_find(checkpoint, "weight", 2, 3, &tensor);
    if (status == HX_OK)
        assert_ok(hx_file_read_at(tensor.fd, tensor.path, values, HX_COUNT(values) * hx_dtype_bytes(tensor.dtype),
                                  tensor.offset));
    hx_checkpoint_close(checkpoint);
    return status;
}

static hx_status parse_safetensors(const uint8_t *bytes, size_t size)
{
    write_file(fuzz_dir.text, HX_WEIGHTS_FILE, bytes, size);
    return read_checkpoint();
}

/* As an import does, up to where it would call the server. */
static hx_status read_context(hx_kv_file *file)
{
    hx_kv_stream *stream;
    char checksum[HX_CHECKSUM_DIGITS + 1];
    file->spec.block_tokens = file->spec.block_tokens ? file->spec.block_tokens : HX_DEFAULT_BLOCK_TOKENS;
    HX_TRY(hx_spec_check(&file->spec));
    if (!hx_spec_has_groups(&file->spec) &&
        file->tensor_tokens < file->token_count - file->token_count % file->spec.block_tokens)
        return HX_INVALID;
    HX_TRY(hx_kv_stream_open(file, &stream));
    assert_ok(hx_kv_stream_checksum(stream, checksum));
    hx_kv_stream_close(stream);
    return HX_OK;
}

static hx_status parse_import(const uint8_t *bytes, size_t size)
{
    hx_path path = write_file(fuzz_dir.text, "context.safetensors", bytes, size);
    hx_kv_file file;
    hx_status status = hx_kv_file_open(path.text, &file);
    status = status == HX_OK ? read_context(&file) : status;
    hx_kv_file_close(&file);
    return status;
}

/* Whatever is accepted must read back the same from what is printed of it. */
static hx_status parse_group_file(const uint8_t *bytes, size_t size)
{
    hx_namespace_spec spec, again;
    hx_client_namespace space;
    HX_TRY(hx_group_file_read(write_file(fuzz_dir.text, "groups.yaml", bytes, size).text, "a", 16, &spec));
    assert_ok(hx_spec_check(&spec));
    if (!hx_spec_has_groups(&spec))
        return HX_OK;
    hx_namespace_from_spec(&spec, &space);
    json_t *groups = hx_groups_json(&space);
    char *text = json_dumps(groups, 0);
    assert_ok(hx_groups_text_read("printed", text, &again));
    require(!memcmp(&spec.groups, &again.groups, sizeof spec.groups), "printed groups read back as others");
    json_decref(groups);
    free(text);
    return HX_OK;
}

static hx_status parse_shard_index(const uint8_t *bytes, size_t size)
{
    hx_file_name *names;
    size_t count;
    write_file(fuzz_dir.text, HX_WEIGHTS_INDEX, bytes, size);
    HX_TRY(hx_weight_files(fuzz_dir.text, &names, &count));
    for (size_t i = 0; i < count; i++)
        require(!strchr(names[i].text, '/'), "a shard is outside the model's directory");
    free(names);
    return HX_OK;
}

static hx_status parse_model_config(const uint8_t *bytes, size_t size)
{
    hx_model_config config;
    write_file(fuzz_dir.text, "config.json", bytes, size);
    HX_TRY(hx_model_config_read(fuzz_dir.text, &config));
    uint32_t widest = config.latent.dim ? HX_KERNEL_MAX_LATENT_HEAD_DIM : (uint32_t)HX_MAX_HEAD_DIM;
    require(config.kv_heads && config.heads % config.kv_heads == 0 && config.head_dim % 2 == 0 &&
                config.head_dim <= widest && config.rope_dim <= HX_MAX_HEAD_DIM &&
                config.eos_count <= HX_MAX_EOS_TOKENS,
            "an impossible model was accepted");
    return HX_OK;
}

/* A tokenizer.json, a NUL, and a text. */
static hx_status parse_tokenizer(const uint8_t *bytes, size_t size)
{
    size_t json_bytes = strnlen((const char *)bytes, size), start = HX_MIN(json_bytes + 1, size), count;
    hx_tokenizer *tokenizer;
    uint32_t *tokens = NULL;
    char *text = NULL;
    write_file(fuzz_dir.text, "tokenizer.json", bytes, json_bytes);
    HX_TRY(hx_tokenizer_open(fuzz_dir.text, &tokenizer));
    hx_status status = hx_tokenizer_encode(tokenizer, (const char *)bytes + start, size - start, &tokens, &count);
    if (status == HX_OK)
        assert_ok(hx_tokenizer_decode(tokenizer, tokens, count, &text, &(size_t){0}));
    free(text);
    free(tokens);
    hx_tokenizer_close(tokenizer);
    return status;
}

static hx_status render(hx_text source, const json_t *variables)
{
    hx_jinja *template;
    hx_buffer text = {0};
    HX_TRY(hx_jinja_compile(source, &template));
    hx_status status = hx_jinja_render(template, variables, &(hx_jinja_limits){100000, HX_MIB, 10000}, &text);
    require(hx_utf8_valid_bytes(hx_text_of(&text)) == text.size, "a template wrote what is not UTF-8");
    free(text.bytes);
    hx_jinja_free(template);
    return status;
}

/* A template, a NUL, and a chat request. */
static hx_status parse_chat_template(const uint8_t *bytes, size_t size)
{
    hx_text source = {(const char *)bytes, strnlen((const char *)bytes, size)};
    size_t start = HX_MIN(source.size + 1, size);
    json_t *request = json_loadb(source.bytes + start, size - start, JSON_ALLOW_NUL, NULL), *variables = json_object();
    hx_conversation conversation = {hx_json_get(request, "messages"), hx_json_get(request, "tools"),
                                    hx_json_get(request, "kwargs"), false};
    hx_status checked = hx_chat_input_add(&conversation, &(hx_chat_traits){0}, variables),
              rendered = render(source, variables);
    json_decref(variables);
    json_decref(request);
    return checked == HX_OK ? rendered : checked;
}

static hx_status check_event(void *context, const hx_reply_event *event)
{
    size_t *room_bytes = context;
    if (event->kind == HX_REPLY_WAS_REASONING)
        return HX_OK;
    require(event->text.size && event->text.size <= *room_bytes, "a reply has more text than its model wrote");
    require(hx_utf8_valid_bytes(event->text) == event->text.size, "a reply splits a character");
    *room_bytes -= event->text.size;
    json_t *arguments = json_loadb(event->text.bytes, event->text.size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    require(event->kind != HX_REPLY_CALL || json_is_object(arguments), "a call's arguments are not an object");
    json_decref(arguments);
    return HX_OK;
}

/* A model's words, read in the commonest formats and one more. */
static hx_status parse_reply(const uint8_t *bytes, size_t size)
{
    hx_text text = {(const char *)bytes, hx_utf8_valid_bytes((hx_text){(const char *)bytes, size})};
    size_t rows = 1;
    while (HX_CALL_SYNTAXES[rows].name)
        rows++;
    const hx_call_syntax *tried[] = {NULL, hx_call_syntax_named("hermes"), hx_call_syntax_named("llama3"),
                                     &HX_CALL_SYNTAXES[size % rows]};
    for (size_t i = 0; i < HX_COUNT(tried); i++) {
        const hx_call_syntax *calls = tried[i];
        const hx_reasoning_syntax *reasoning = calls ? hx_reasoning_syntax_named(calls->name) : NULL;
        for (hx_thinking thinking = HX_THINKING_NEVER; thinking <= HX_THINKING_OPEN; thinking++) {
            hx_reply_parts parts;
            size_t room_bytes = calls && calls->values != HX_VALUES_JSON ? 6 * size : size; /* JSON has escapes */
            hx_reply_parts_init(&parts, &(hx_reply_options){.format = {calls, thinking, reasoning},
                                                            .on_event = check_event,
                                                            .context = &room_bytes});
            assert_ok(hx_reply_parts_add(&parts, text));
            assert_ok(hx_reply_parts_end(&parts, false));
            hx_reply_parts_free(&parts);
        }
    }
    return HX_OK;
}

static hx_status parse_config(const uint8_t *bytes, size_t size)
{
    hx_option accepted[HX_OPTION_COUNT] = {HX_OPT_NONE};
    for (size_t i = 0; i + 1 < HX_OPTION_COUNT; i++)
        accepted[i] = (hx_option)(i + 1);
    hx_path path = write_file(fuzz_dir.text, "config.yaml", bytes, size);
    hx_options options;
    HX_TRY(hx_options_parse(accepted, (char *[]){"--config", path.text}, 2, &options));
    hx_options_free(&options);
    return HX_OK;
}

static hx_status parse_tenants(const uint8_t *bytes, size_t size)
{
    hx_path path = write_file(fuzz_dir.text, "tenants.yaml", bytes, size);
    hx_tenants *tenants;
    hx_status status = hx_tenants_load(path.text, &tenants);
    require(status == HX_OK || !strstr(hx_last_error(), "s3cret"), "an error quotes a token");
    HX_TRY(status);
    for (size_t i = 0; i < tenants->grant_count; i++)
        require(tenants->grants[i].tenant_index < tenants->count, "a token has no tenant");
    hx_tenants_free(tenants);
    return HX_OK;
}

/* Whatever is accepted must give a plan with finite times, or a reason. */
static hx_status parse_hardware(const uint8_t *bytes, size_t size)
{
    static const hx_model_shape model = {.config = {.layers = 2,
                                                    .hidden = 64,
                                                    .ffn = 64,
                                                    .heads = 2,
                                                    .kv_heads = 1,
                                                    .head_dim = 32,
                                                    .value_dim = 32,
                                                    .vocab = 9}};
    hx_hardware hardware;
    hx_search_result result;
    HX_TRY(hx_hardware_read(write_file(fuzz_dir.text, "hardware.yaml", bytes, size).text, &hardware));
    HX_TRY(hx_search_run(&(hx_search){{&model, &hardware, 100}, 2, 1, HX_PLAN_FP4, HX_PLAN_FP4, 0, 0, 0, 2}, &result));
    require(result.best.step.seconds > 0 && isfinite(result.best.step.seconds), "a step takes no time, or for ever");
    hx_search_result_free(&result);
    return HX_OK;
}

/* The first byte chooses the table. */
static hx_status parse_timings(const uint8_t *bytes, size_t size)
{
    if (!size)
        return HX_INVALID;
    hx_timing_kind kind = bytes[0] % HX_TIMING_KINDS;
    char name[32];
    hx_timings timings;
    snprintf(name, sizeof name, "%s.csv", hx_timing_kind_name(kind));
    write_file(fuzz_dir.text, name, bytes + 1, size - 1);
    HX_TRY(hx_timings_read(fuzz_dir.text, kind, NULL, &timings));
    for (const hx_timing *row = timings.rows; row < timings.rows + timings.count; row++)
        require(isfinite(hx_timing_predict_s(&timings, row) / row->seconds), "a row's error is not a number");
    hx_timings_free(&timings);
    return HX_OK;
}

static hx_status parse_trace(const uint8_t *bytes, size_t size)
{
    hx_path path = write_file(fuzz_dir.text, "trace.jsonl", bytes, size);
    hx_trace trace;
    hx_replay_totals result;
    uint64_t best_tokens;
    HX_TRY(hx_trace_read(path.text, (hx_trace_units){0}, &trace));
    assert_ok(hx_replay(&trace, (hx_replay_tier){.rule = HX_POLICY_LRU, .capacity_blocks = 3}, NULL, &result));
    assert_ok(hx_optimum(&trace, 3, &best_tokens));
    require(result.hit_tokens <= best_tokens, "LRU beats the optimum");
    require(best_tokens <= trace.input_tokens, "more tokens hit than there were");
    for (size_t i = 1; i < trace.request_count; i++)
        require(trace.requests[i].at_s >= trace.requests[i - 1].at_s, "time runs backwards");
    hx_trace_free(&trace);
    return HX_OK;
}

static hx_status parse_prices(const uint8_t *bytes, size_t size)
{
    hx_path path = write_file(fuzz_dir.text, "prices.yaml", bytes, size);
    hx_prices prices;
    HX_TRY(hx_prices_read(path.text, &prices));
    for (size_t item = 0; item < HX_PRICED_ITEMS; item++)
        require(!(prices.price[item] < 0) && !(prices.price[item] > 0 && !(prices.years > 0)), "a price is unusable");
    return HX_OK;
}

static hx_status parse_drive_speeds(const uint8_t *bytes, size_t size)
{
    hx_path path = write_file(fuzz_dir.text, "bench.json", bytes, size);
    hx_drive_speeds speeds;
    HX_TRY(hx_drive_speeds_read(path.text, &speeds));
    require(speeds.read_bytes_per_s > 0 && speeds.write_bytes_per_s > 0, "a drive has no speed");
    return HX_OK;
}

static hx_status parse_token_file(const uint8_t *bytes, size_t size)
{
    hx_path path = write_file(fuzz_dir.text, "tokens.json", bytes, size);
    uint32_t *tokens;
    HX_TRY(hx_token_file_read(path.text, &tokens, &(size_t){0}));
    free(tokens);
    return HX_OK;
}

/* A byte picks a method's request or response, and another where the message is cut in two. Whatever is accepted,
 * protobuf-c must accept too. */
static hx_status parse_message(const uint8_t *bytes, size_t size)
{
    const ProtobufCServiceDescriptor *service = &helixkv__v1__store__descriptor;
    if (size < 2)
        return HX_INVALID;
    const ProtobufCMethodDescriptor *method = &service->methods[bytes[0] / 2 % service->n_methods];
    const ProtobufCMessageDescriptor *type = bytes[0] % 2 ? method->output : method->input;
    size_t length = size - 2, cut = HX_MIN(bytes[1], length);
    hx_span spans[] = {{bytes + 2, cut}, {bytes + 2 + cut, length - cut}};
    ProtobufCMessage *message;
    hx_cursor data;
    HX_TRY(hx_wire_decode(type, spans, HX_COUNT(spans), &message, &data));
    protobuf_c_message_free_unpacked(message, NULL);
    while (data.size) {
        hx_span run = hx_cursor_take(&data, SIZE_MAX);
        require(run.bytes >= bytes && run.bytes + run.size <= bytes + size, "the data is outside the message");
    }
    message = protobuf_c_message_unpack(type, NULL, length, bytes + 2);
    require(message, "protobuf-c refuses this %s", type->name);
    protobuf_c_message_free_unpacked(message, NULL);
    return HX_OK;
}

/* Up to where the server would open a GPU. */
static hx_status parse_device_buffer(const uint8_t *bytes, size_t size)
{
    hx_device_buffer *buffer;
    HX_TRY(hx_device_buffer_read(bytes, size, false, &buffer));
    hx_page_layout layout = buffer->options.layout;
    free(buffer);
    HX_TRY(hx_page_layout_complete(&layout));
    uint64_t row_bytes = 0;
    for (const hx_plane *plane = layout.planes; plane < layout.planes + layout.plane_count; plane++) {
        __uint128_t end = (__uint128_t)plane->head_stride_bytes * (layout.heads - 1) + plane->last_start;
        uint64_t runs = layout.heads;
        for (const hx_axis *axis = plane->axes; axis < plane->axes + plane->axis_count; runs *= axis++->count)
            end += (__uint128_t)axis->stride_bytes * (axis->count - 1);
        require(end + plane->run_bytes <= plane->tensor_bytes, "a run is outside its tensor");
        row_bytes += runs * plane->run_bytes;
    }
    require(row_bytes == layout.row_bytes, "the runs do not make a row");
    return HX_OK;
}

static hx_status parse_etcd_endpoints(const uint8_t *bytes, size_t size)
{
    char *text = memcpy(test_alloc(size + 1), bytes, size);
    hx_status status = hx_etcd_check_endpoints(text);
    free(text);
    return status;
}

/* A watch's reply, applied to a mirror, which must stay sorted. */
static hx_status parse_etcd_events(const uint8_t *bytes, size_t size)
{
    ProtobufCMessage *message;
    HX_TRY(hx_wire_decode(&etcd__watch_reply__descriptor, &(hx_span){bytes, size}, 1, &message, &(hx_cursor){0}));
    const Etcd__WatchReply *reply = (Etcd__WatchReply *)message;
    hx_mirror mirror = {0};
    for (size_t i = 0; i < reply->n_events; i++)
        assert_ok(hx_mirror_apply(&mirror, "/", reply->events[i]->pair, reply->events[i]->is_removal));
    hx_etcd_list all;
    assert_ok(hx_mirror_select(&mirror, &(hx_etcd_query){.key = "", .is_prefix = true}, &all));
    for (size_t i = 1; i < all.count; i++)
        require(strcmp(all.entries[i - 1].key, all.entries[i].key) < 0, "the mirror is out of order");
    hx_etcd_list_free(&all);
    hx_etcd_list_free(&mirror.list);
    protobuf_c_message_free_unpacked(message, NULL);
    return HX_OK;
}

const fuzz_target input_targets[] = {{"safetensors", parse_safetensors},
                                     {"import", parse_import},
                                     {"group_file", parse_group_file},
                                     {"shard_index", parse_shard_index},
                                     {"model_config", parse_model_config},
                                     {"tokenizer", parse_tokenizer},
                                     {"chat_template", parse_chat_template},
                                     {"reply", parse_reply},
                                     {"etcd_endpoints", parse_etcd_endpoints},
                                     {"etcd_events", parse_etcd_events},
                                     {"config", parse_config},
                                     {"tenants", parse_tenants},
                                     {"hardware", parse_hardware},
                                     {"timings", parse_timings},
                                     {"trace", parse_trace},
                                     {"prices", parse_prices},
                                     {"drive_speeds", parse_drive_speeds},
                                     {"token_file", parse_token_file},
                                     {"message", parse_message},
                                     {"device_buffer", parse_device_buffer},
                                     {NULL}};

#include "plan/replay/trace.h"

#include "base/arith.h"
#include "base/file.h"
#include "kvstore/events/trace_recorder.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define DIGITS "0123456789"
#define MAX_TIMESTAMP 2e19
enum { MAX_BLOCKS = 1 << 30, MAX_LINE_MIB = 16, FIRST_CAPACITY = 1024 };

typedef struct trace_reader {
    hx_trace trace;
    hx_trace_units units;
    bool has_id_tokens; /* from the user */
    size_t path_count, path_capacity, request_capacity;
    uint64_t *ids;         /* of each block */
    uint32_t *slots;       /* a hash table of block numbers plus one, at most half full */
    size_t block_capacity; /* half the slots */
    /* The timestamps since the trace's clock last started again, and how long the trace was before that. */
    double first_ms, latest_ms, previous_ms, before_ms;
} trace_reader;

static hx_status resize(void *array_pointer, size_t count, size_t item_bytes)
{
    void *array;
    memcpy(&array, array_pointer, sizeof array);
    array = reallocarray(array, count, item_bytes);
    if (!array)
        return HX_FAIL(HX_NO_MEMORY, "the trace does not fit in memory; replay a part of it");
    memcpy(array_pointer, &array, sizeof array);
    return HX_OK;
}

static uint32_t *slot_of(const trace_reader *in, uint32_t parent, uint64_t id)
{
    for (uint64_t at = hx_mix(hx_mix(id) + parent);; at++) {
        uint32_t *slot = &in->slots[at & (2 * in->block_capacity - 1)];
        if (!*slot || (in->ids[*slot - 1] == id && in->trace.parents[*slot - 1] == parent))
            return slot;
    }
}

static hx_status grow_blocks(trace_reader *in)
{
    size_t capacity = HX_MAX(2 * in->block_capacity, (size_t)FIRST_CAPACITY);
    if (capacity > MAX_BLOCKS)
        return HX_FAIL(HX_INVALID, "a trace has at most %d different blocks; replay a part of it", MAX_BLOCKS);
    HX_TRY(resize(&in->ids, capacity, sizeof *in->ids));
    HX_TRY(resize(&in->trace.parents, capacity, sizeof *in->trace.parents));
    HX_TRY(resize(&in->slots, 2 * capacity, sizeof *in->slots));
    memset(in->slots, 0, 2 * capacity * sizeof *in->slots);
    in->block_capacity = capacity;
    for (uint32_t block = 0; block < in->trace.block_count; block++)
        *slot_of(in, in->trace.parents[block], in->ids[block]) = block + 1;
    return HX_OK;
}

static hx_status add_block(trace_reader *in, uint32_t parent, uint64_t id)
{
    hx_trace *trace = &in->trace;
    if (trace->block_count == in->block_capacity)
        HX_TRY(grow_blocks(in));
    if (in->path_count == in->path_capacity) {
        in->path_capacity = 2 * in->path_capacity + FIRST_CAPACITY;
        HX_TRY(resize(&trace->path, in->path_capacity, sizeof *trace->path));
    }
    uint32_t *slot = slot_of(in, parent, id);
    if (!*slot) {
        in->ids[trace->block_count] = id;
        trace->parents[trace->block_count] = parent;
        *slot = ++trace->block_count;
    }
    trace->path[in->path_count++] = *slot - 1;
    return HX_OK;
}

/* Some tools write a whole number as 512.0. Beyond 2^53 that form has lost digits. */
static bool read_integer(const json_t *value, json_int_t *integer_out)
{
    double real = json_real_value(value);
    bool whole = json_is_real(value) && real > -0x1p53 && real < 0x1p53 && real == (double)(json_int_t)real;
    *integer_out = whole ? (json_int_t)real : json_integer_value(value);
    return whole || json_is_integer(value);
}

/* A recording's clock starts again at each restart, and joined files' too. A step back that is small beside the time so
 * far is only a request that was logged late. */
static double read_time(trace_reader *in, const json_t *timestamp)
{
    double ticks = json_number_value(timestamp), ms = ticks * in->units.tick_ms;
    if (!json_is_number(timestamp) || fabs(ticks) > MAX_TIMESTAMP) {
        in->trace.untimed_requests++;
    } else {
        bool is_first = in->trace.request_count == in->trace.untimed_requests;
        in->trace.first_timestamp = is_first ? ticks : in->trace.first_timestamp;
        in->trace.backward_requests += !is_first && ms < in->previous_ms;
        if (is_first || ms < (in->first_ms + in->latest_ms) / 2) {
            in->before_ms += in->latest_ms - in->first_ms;
            in->first_ms = in->latest_ms = ms;
        }
        in->latest_ms = HX_MAX(in->latest_ms, ms);
        in->previous_ms = ms;
    }
    return (in->before_ms + (in->latest_ms - in->first_ms)) / 1e3;
}

static hx_status keep_request(trace_reader *in, hx_trace_request request)
{
    hx_trace *trace = &in->trace;
    if (trace->request_count == in->request_capacity) {
        in->request_capacity = 2 * in->request_capacity + FIRST_CAPACITY;
        HX_TRY(resize(&trace->requests, in->request_capacity, sizeof *trace->requests));
    }
    trace->requests[trace->request_count++] = request;
    trace->longest_blocks = HX_MAX(trace->longest_blocks, request.blocks);
    trace->input_tokens += request.tokens;
    return HX_OK;
}

static bool covers(size_t ids, uint64_t tokens, uint32_t id_tokens)
{
    return ids == tokens / id_tokens || ids == tokens / id_tokens + 1;
}

/* Traces with the same fields differ in the tokens that an id stands for, and only their number shows it. The last,
 * partial block may have one. So may the reply's blocks, but that can pass for smaller ids unless their size is given.
 */
static hx_status check_id_count(const trace_reader *in, const json_t *line, uint64_t tokens, size_t ids)
{
    json_int_t reply = 0;
    uint32_t id_tokens = in->units.id_tokens, likely = 1;
    bool has_reply = in->has_id_tokens && read_integer(json_object_get(line, "output_length"), &reply) && reply > 0 &&
                     reply <= UINT32_MAX;
    if (covers(ids, tokens, id_tokens) || (has_reply && covers(ids, tokens + (uint64_t)reply, id_tokens)))
        return HX_OK;
    while (likely < MAX_BLOCKS && hx_div_up(tokens, likely) > ids)
        likely *= 2;
    char guess[16] = "N";
    if (covers(ids, tokens, likely))
        snprintf(guess, sizeof guess, "%u", likely);
    return HX_FAIL(HX_INVALID,
                   "input_length %" PRIu64 " needs %" PRIu64 " hash_ids, one for each %u tokens, but there are %zu; if "
                   "the trace has other units, give --trace-block-tokens %s, and for a plan check --trace-time-unit",
                   tokens, tokens / id_tokens, id_tokens, ids, guess);
}

/* A block is told apart by all ids up to the one in which it ends. */
static hx_status add_blocks(trace_reader *in, const json_t *ids, hx_trace_request *request)
{
    uint64_t mixed = 0;
    for (size_t at = 0; at < json_array_size(ids); at++) {
        json_int_t id;
        if (!read_integer(json_array_get(ids, at), &id))
            return HX_FAIL(HX_INVALID, "hash_ids[%zu] must be an integer", at);
        mixed = hx_mix(mixed + hx_mix((uint64_t)id) + 1);
        uint64_t end = HX_MIN((at + 1) * (uint64_t)in->units.id_tokens, request->tokens);
        for (; request->blocks < end / HX_TRACE_BLOCK_TOKENS; request->blocks++)
            HX_TRY(add_block(in, request->blocks ? in->trace.path[in->path_count - 1] : HX_TRACE_NO_PARENT, mixed));
    }
    return HX_OK;
}

static hx_status add_request(trace_reader *in, const json_t *line)
{
    const json_t *ids = json_object_get(line, "hash_ids");
    json_int_t tokens;
    if (!json_is_object(line))
        return HX_FAIL(HX_INVALID, "a request must be a JSON object, one on each line");
    if (!read_integer(json_object_get(line, "input_length"), &tokens) || tokens < 0 || tokens > UINT32_MAX)
        return HX_FAIL(HX_INVALID, "input_length must be a whole number of tokens");
    if (!json_is_array(ids))
        return HX_FAIL(HX_INVALID, "hash_ids must be an array of integers");
    HX_TRY(check_id_count(in, line, (uint64_t)tokens, json_array_size(ids)));
    hx_trace_request request = {in->path_count, 0, (uint32_t)tokens, read_time(in, json_object_get(line, "timestamp"))};
    HX_TRY(add_blocks(in, ids, &request));
    return keep_request(in, request);
}

/* The parser takes only signed integers, but ids are often unsigned hashes. Only their equality matters, so those
 * above its range are hashed again, to 63 bits. */
static void make_integers_signed(char *text)
{
    for (char *next = text; *(next += strcspn(next, DIGITS));) {
        size_t length = strspn(next, DIGITS);
        errno = 0;
        uint64_t value = strtoull(next, NULL, 10);
        if (!errno && value > INT64_MAX) {
            char smaller[24];
            snprintf(smaller, sizeof smaller, "%*" PRIu64, (int)length, hx_mix(value) >> 1);
            memcpy(next, smaller, length);
        }
        next += length;
    }
}

/* Python writes these for numbers that JSON lacks. As empty arrays they can stand in fields that are not read. */
static void blank_non_numbers(char *text)
{
    static const char *const words[] = {"NaN", "-Infinity", "Infinity"};
    for (size_t i = 0; i < HX_COUNT(words); i++) {
        for (char *word = text; (word = strstr(word, words[i]));) {
            memset(word, ' ', strlen(words[i]));
            word[0] = '[';
            word[1] = ']';
        }
    }
}

static hx_status add_line(trace_reader *in, char *text, size_t length)
{
    /* Files that were joined may have a mark on any line. */
    size_t start = strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) ? 0 : strlen(BYTE_ORDER_MARK);
    if (start + strspn(text + start, " \t\r\n") == length)
        return HX_OK;
    json_error_t error;
    json_t *line = json_loadb(text + start, length - start, JSON_ALLOW_NUL, &error);
    if (!line) {
        blank_non_numbers(text);
        make_integers_signed(text);
        line = json_loadb(text + start, length - start, JSON_ALLOW_NUL, NULL);
    }
    if (!line)
        return HX_FAIL(HX_INVALID, "%s; a trace is UTF-8 with one JSON object on each line", error.text);
    hx_status status = add_request(in, line);
    json_decref(line);
    return status;
}

/* As getline, but it gives up past the limit. Empty at the end, or after an error. */
static hx_status read_line(FILE *file, char *text_out, size_t *length_out)
{
    size_t length = 0;
    for (int next = 0; next != '\n' && (next = getc_unlocked(file)) != EOF; text_out[length++] = (char)next)
        if (length == MAX_LINE_MIB * HX_MIB)
            return HX_FAIL(HX_INVALID, "it is longer than %d MiB; a trace has one JSON object on each line",
                           MAX_LINE_MIB);
    text_out[length] = '\0';
    *length_out = length;
    return HX_OK;
}

static hx_status read_lines(trace_reader *in, FILE *file, const char *path)
{
    char *text = malloc(MAX_LINE_MIB * HX_MIB + 1); /* backed only as far as it is used */
    if (!text)
        return HX_OUT_OF_MEMORY();
    size_t number = 0;
    hx_status status = HX_OK;
    for (size_t length = 1; status == HX_OK && length; number++) {
        status = read_line(file, text, &length);
        status = status == HX_OK ? add_line(in, text, length) : status;
    }
    if (status != HX_OK)
        hx_error_set("%s, line %zu: %s", path, number, hx_last_error());
    else if (!feof(file))
        status = hx_file_fail("read", path);
    else if (!in->trace.request_count)
        status = HX_FAIL(HX_INVALID, "%s has no requests; a trace has one JSON object on each line", path);
    free(text);
    return status;
}

static hx_status finish(trace_reader *in, hx_status status, hx_trace *trace_out)
{
    free(in->ids);
    free(in->slots);
    if (status == HX_OK)
        *trace_out = in->trace;
    else
        hx_trace_free(&in->trace);
    return status;
}

hx_status hx_trace_read(const char *path, hx_trace_units units, hx_trace *trace_out)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return hx_file_fail("open", path);
    trace_reader in = {
        .has_id_tokens = units.id_tokens > 0,
        .units = {units.id_tokens ? units.id_tokens : HX_TRACE_BLOCK_TOKENS, units.tick_ms > 0 ? units.tick_ms : 1}};
    hx_status status = read_lines(&in, file, path);
    fclose(file);
    return finish(&in, status, trace_out);
}

static hx_status spread_requests(trace_reader *in, const hx_trace *trace, uint32_t servers)
{
    for (size_t i = 0; i < trace->request_count; i++) {
        hx_trace_request request = trace->requests[i];
        uint64_t server = hx_mix(i + 1) % servers;
        for (size_t depth = 0; depth < request.blocks; depth++)
            HX_TRY(add_block(in, depth ? in->trace.path[in->path_count - 1] : HX_TRACE_NO_PARENT,
                             server << 32 | trace->path[request.first + depth]));
        HX_TRY(keep_request(in, request));
    }
    return HX_OK;
}

hx_status hx_trace_spread(const hx_trace *trace, uint32_t servers, hx_trace *spread_out)
{
    trace_reader in = {0};
    return finish(&in, spread_requests(&in, trace, servers), spread_out);
}

void hx_trace_free(hx_trace *trace)
{
    free(trace->requests);
    free(trace->path);
    free(trace->parents);
}

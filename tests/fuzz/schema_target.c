/* The schema compiler, and the masks of what it accepts. */
#include "base/arith.h"
#include "engine/grammar/constraint.h"
#include "engine/grammar/matcher.h"
#include "tests/fuzz/target.h"

#include <stdio.h>

enum { END_TOKEN = 256, VOCAB, MAX_REPLY_BYTES = 80 };

static hx_tokenizer *tokenizer;
static hx_token_index *token_index;

/* Token n is byte n. */
static void open_tokenizer(const char *corpus __attribute__((unused)))
{
    json_t *vocab = json_object();
    for (unsigned byte = 0, unprintable = 0; byte <= UINT8_MAX; byte++) {
        unsigned letter = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad) ? byte : 256 + unprintable++;
        char wide[] = {(char)(0xc0 | letter >> 6), (char)(0x80 | (letter & 0x3f)), 0}, narrow[] = {(char)letter, 0};
        json_object_set_new(vocab, letter < 0x80 ? narrow : wide, json_integer(byte));
    }
    json_t *file =
        json_pack("{s{sssos[]}s{sssb}s{ss}}", "model", "type", "BPE", "vocab", vocab, "merges", "pre_tokenizer", "type",
                  "ByteLevel", "add_prefix_space", false, "decoder", "type", "ByteLevel");
    char *text = json_dumps(file, 0);
    write_file(fuzz_dir.text, "tokenizer.json", text, strlen(text));
    assert_ok(hx_tokenizer_open(fuzz_dir.text, &tokenizer));
    assert_ok(hx_token_index_open(tokenizer, VOCAB, &token_index));
    free(text);
    json_decref(file);
}

static uint32_t choose(const uint32_t *mask, uint64_t *seed)
{
    static const uint32_t ways_out[] = {END_TOKEN, '"', '}', ']', ','};
    uint32_t token =
        test_random(seed) % 2 ? ways_out[test_random(seed) % HX_COUNT(ways_out)] : test_random(seed) % VOCAB;
    while (!(mask[token / 32] >> token % 32 & 1))
        token = (token + 1) % VOCAB;
    return token;
}

/* No reply may come to a dead end. */
static hx_status write_reply(const hx_constraint_spec *spec, uint64_t seed)
{
    hx_constraint *constraint;
    hx_matcher *matcher;
    char text[MAX_REPLY_BYTES];
    HX_TRY(hx_constraint_open(token_index, spec, &constraint));
    assert_ok(hx_matcher_open(constraint, &(uint32_t){END_TOKEN}, 1, &matcher));
    for (size_t size = 0; size < sizeof text; size++) {
        const uint32_t *mask = hx_matcher_mask(matcher);
        uint32_t token = mask ? choose(mask, &seed) : END_TOKEN;
        hx_status status = hx_matcher_advance(matcher, token);
        require(status == HX_OK || strstr(hx_last_error(), "too complex"), "%s", hx_last_error());
        if (status == HX_OK && token == END_TOKEN && spec->schema) {
            json_t *value = json_loadb(text, size, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
            require(value || memmem(text, size, "\\u0000", 6), "a reply is not JSON: %.*s", (int)size, text);
            json_decref(value);
        }
        if (token == END_TOKEN)
            break;
        text[size] = (char)token;
    }
    hx_matcher_close(matcher);
    hx_constraint_close(constraint);
    return HX_OK;
}

static hx_status parse_schema(const uint8_t *bytes, size_t size)
{
    static const char *const syntaxes[] = {"qwen3-coder", "gemma4", "lfm2", "kimi-k3"};
    json_t *schema = json_loadb((const char *)bytes, size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    if (!schema)
        return HX_INVALID;
    json_t *tools =
        json_pack("[{s{sssOsb}}]", "function", "name", "f", "parameters", schema, "strict", (int)(size / 4 % 2));
    hx_reply_format format = {.calls = hx_call_syntax_named(syntaxes[size % HX_COUNT(syntaxes)])};
    (void)write_reply(&(hx_constraint_spec){format, .tools = tools, .requires_call = true}, size);
    hx_status status = write_reply(&(hx_constraint_spec){.schema = schema}, size);
    json_decref(tools);
    json_decref(schema);
    return status;
}

const fuzz_target schema_targets[] = {{"schema", parse_schema, open_tokenizer}, {NULL}};

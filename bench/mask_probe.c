/* What a constraint costs the scheduler's thread: `mask_probe MODEL_DIR`, which needs only the tokenizer's files. Each
 * case follows one document with a new matcher, as a request does, and times the mask of every token in CPU time. */
#include "bench/probe.h"
#include "engine/grammar/constraint.h"
#include "engine/grammar/matcher.h"

#include <time.h>

enum { ROUNDS = 9 };

#define PROSE                                                                                                          \
    "The ferry left an hour late because of fog, so we reached the island after dark and found the only caf\u00e9 "    \
    "closed. The next morning was clear. We walked the northern cliffs, counted 14 seals below the lighthouse, and "   \
    "were back in time for the afternoon boat."
#define TEXT_IN(keywords) "{\"properties\": {\"text\": {\"type\": \"string\"" keywords "}}, \"required\": [\"text\"]}"
#define ORDER_SCHEMA                                                                                                   \
    "{\"type\": \"object\", \"properties\": {\"id\": {\"type\": \"string\", \"format\": \"uuid\"}, \"placed\": "       \
    "{\"type\": \"string\", \"format\": \"date-time\"}, \"customer\": {\"type\": \"string\"}, \"items\": {\"type\": "  \
    "\"array\", \"items\": {\"properties\": {\"name\": {\"type\": \"string\"}, \"count\": {\"type\": \"integer\", "    \
    "\"minimum\": 1}, \"price\": {\"type\": \"number\"}, \"size\": {\"enum\": [\"small\", \"large\", null]}}, "        \
    "\"required\": [\"name\", \"count\"]}}}, \"required\": [\"id\", \"items\"]}"
#define ORDER                                                                                                          \
    "{\"id\": \"9f1c2e34-5a6b-4c7d-8e9f-0a1b2c3d4e5f\", \"placed\": \"2025-03-14T09:26:53Z\", \"customer\": \"Ada "    \
    "Lindqvist\", \"items\": [{\"name\": \"Wool socks\", \"count\": 3, \"price\": 12.5, \"size\": \"large\"}, "        \
    "{\"name\": \"Map of the northern cliffs\", \"count\": 1, \"price\": 8}]}"

static const struct {
    const char *name, *schema, *document;
} cases[] = {
    {"any JSON", "true", ORDER},
    {"an order, with formats", ORDER_SCHEMA, ORDER},
    {"reasoning, then the order", ORDER_SCHEMA, HX_THINK PROSE "\n\n" PROSE HX_THINK_END ORDER},
    {"a text", TEXT_IN(""), "{\"text\": \"" PROSE "\"}"},
    {"a text, maxLength", TEXT_IN(", \"maxLength\": 260"), "{\"text\": \"" PROSE "\"}"},
    {"a text, pattern", TEXT_IN(", \"pattern\": \"^[^@#]+$\""), "{\"text\": \"" PROSE "\"}"},
    {"a text, both", TEXT_IN(", \"pattern\": \"^[^@#]+$\", \"maxLength\": 260"), "{\"text\": \"" PROSE "\"}"},
};

static double cpu_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void measure(const hx_tokenizer *tokenizer, hx_token_index *index, size_t number)
{
    json_t *schema = json_loads(cases[number].schema, JSON_DECODE_ANY, NULL);
    uint32_t *tokens, end_token = (uint32_t)hx_tokenizer_size(tokenizer) - 1;
    size_t count;
    must(hx_tokenizer_encode_with(tokenizer, hx_text_from(cases[number].document), &(hx_encoding){.bare = true},
                                  &tokens, &count));
    double compile_us = 0, mask_us = 0;
    for (int round = 0; round < ROUNDS; round++) {
        hx_constraint *constraint;
        hx_matcher *matcher;
        double start_us = cpu_us();
        must(hx_constraint_open(index, &(hx_constraint_spec){{.thinking = HX_THINKING_MAYBE}, .schema = schema},
                                &constraint));
        double compiled_us = cpu_us();
        must(hx_matcher_open(constraint, &end_token, 1, &matcher));
        for (size_t i = 0; i < count; i++)
            must(hx_matcher_advance(matcher, tokens[i])); /* which asks for the mask */
        hx_matcher_close(matcher);
        compile_us += compiled_us - start_us;
        mask_us += cpu_us() - compiled_us;
        hx_constraint_close(constraint);
    }
    printf("%-26s compiles in %5.2f ms, %4zu tokens, %6.1f us each\n", cases[number].name, compile_us / ROUNDS / 1e3,
           count, mask_us / ROUNDS / (double)count);
    free(tokens);
    json_decref(schema);
}

int main(int argc, char **argv)
{
    hx_tokenizer *tokenizer;
    hx_token_index *index;
    const hx_token_tables *tables;
    must(hx_tokenizer_open(argc > 1 ? argv[1] : ".", &tokenizer));
    must(hx_token_index_open(tokenizer, (uint32_t)hx_tokenizer_size(tokenizer), &index));
    double start_us = cpu_us();
    must(hx_token_index_tables(index, &tables));
    printf("%u tokens are indexed in %.0f ms\n", tables->vocab, (cpu_us() - start_us) / 1e3);
    for (size_t number = 0; number < HX_COUNT(cases); number++)
        measure(tokenizer, index, number);
    hx_token_index_close(index);
    hx_tokenizer_close(tokenizer);
    return 0;
}

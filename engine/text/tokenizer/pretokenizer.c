#include "engine/text/tokenizer/pretokenizer.h"

#include "base/error.h"

#include <oniguruma.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STEPS = 16 };

/* GPT-2's pattern, which ByteLevel implies and tokenizer.json does not spell out. */
static const char byte_level_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* Each step cuts the pieces that the one before it left. */
typedef struct step {
    OnigRegex pattern; /* NULL for the step that puts a space before a piece that has none */
    bool drop_matches, drop_gaps;
} step;

struct hx_pretokenizer {
    step steps[MAX_STEPS];
    size_t step_count;
    bool byte_level;
};

static void start_oniguruma(void)
{
    onig_initialize((OnigEncoding[]){ONIG_ENCODING_UTF8}, 1);
}

static hx_status add_step(hx_pretokenizer *pretokenizer, const char *pattern, OnigSyntaxType *syntax, step added)
{
    if (pretokenizer->step_count == MAX_STEPS)
        return HX_FAIL(HX_UNSUPPORTED, "a pre_tokenizer of more than %d steps is not supported", MAX_STEPS);
    if (pattern) {
        OnigErrorInfo info;
        const OnigUChar *start = (const OnigUChar *)pattern;
        int result = onig_new(&added.pattern, start, start + strlen(pattern), ONIG_OPTION_NONE, ONIG_ENCODING_UTF8,
                              syntax, &info);
        if (result != ONIG_NORMAL) {
            OnigUChar cause[ONIG_MAX_ERROR_MESSAGE_LEN];
            onig_error_code_to_str(cause, result, &info);
            return HX_FAIL(HX_INVALID, "the pre_tokenizer's pattern is not valid: %s", (const char *)cause);
        }
    }
    pretokenizer->steps[pretokenizer->step_count++] = added;
    return HX_OK;
}

static hx_status add_split(hx_pretokenizer *pretokenizer, const json_t *description)
{
    const char *behavior = hx_json_text(description, "behavior", "unnamed");
    bool removed = !strcmp(behavior, "Removed"), invert = hx_json_flag(description, "invert", false);
    if (!removed && strcmp(behavior, "Isolated") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "Split with behavior %s is not supported", behavior);
    const json_t *pattern = hx_json_get(description, "pattern");
    const char *regex = hx_json_text(pattern, "Regex", NULL), *literal = hx_json_text(pattern, "String", NULL);
    if (!regex && !literal)
        return HX_FAIL(HX_INVALID, "the pre_tokenizer's Split has no pattern");
    return add_step(pretokenizer, regex ? regex : literal, regex ? ONIG_SYNTAX_DEFAULT : ONIG_SYNTAX_ASIS,
                    (step){.drop_matches = removed && !invert, .drop_gaps = removed && invert});
}

/* The mapping of bytes to characters needs no step: the vocabulary undoes it instead. */
static hx_status add_byte_level(hx_pretokenizer *pretokenizer, const json_t *description)
{
    pretokenizer->byte_level = true;
    if (hx_json_flag(description, "add_prefix_space", true))
        HX_TRY(add_step(pretokenizer, NULL, NULL, (step){0}));
    if (hx_json_flag(description, "use_regex", true))
        HX_TRY(add_step(pretokenizer, byte_level_pattern, ONIG_SYNTAX_DEFAULT, (step){0}));
    return HX_OK;
}

static hx_status add_described(hx_pretokenizer *pretokenizer, const json_t *description)
{
    const char *type = hx_json_text(description, "type", "unnamed");
    if (!strcmp(type, "Sequence")) {
        const json_t *parts = hx_json_get(description, "pretokenizers");
        for (size_t i = 0; i < json_array_size(parts); i++)
            HX_TRY(add_described(pretokenizer, json_array_get(parts, i)));
        return HX_OK;
    }
    if (pretokenizer->byte_level)
        return HX_FAIL(HX_UNSUPPORTED, "pre_tokenizer %s after ByteLevel is not supported", type);
    if (!strcmp(type, "ByteLevel"))
        return add_byte_level(pretokenizer, description);
    if (!strcmp(type, "Split"))
        return add_split(pretokenizer, description);
    if (!strcmp(type, "Digits"))
        return add_step(pretokenizer, hx_json_flag(description, "individual_digits", false) ? "\\p{N}" : "\\p{N}+",
                        ONIG_SYNTAX_DEFAULT, (step){0});
    return HX_FAIL(HX_UNSUPPORTED, "pre_tokenizer %s is not supported", type);
}

hx_status hx_pretokenizer_open(const json_t *description, hx_pretokenizer **pretokenizer_out)
{
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_oniguruma);
    hx_pretokenizer *pretokenizer = calloc(1, sizeof *pretokenizer);
    if (!pretokenizer)
        return HX_OUT_OF_MEMORY();
    hx_status status = description ? add_described(pretokenizer, description) : HX_OK;
    if (status == HX_OK && !pretokenizer->byte_level)
        status = HX_FAIL(HX_UNSUPPORTED, "a pre_tokenizer without ByteLevel is not supported");
    if (status != HX_OK) {
        hx_pretokenizer_close(pretokenizer);
        return status;
    }
    *pretokenizer_out = pretokenizer;
    return HX_OK;
}

void hx_pretokenizer_close(hx_pretokenizer *pretokenizer)
{
    for (size_t i = 0; pretokenizer && i < pretokenizer->step_count; i++)
        onig_free(pretokenizer->steps[i].pattern);
    free(pretokenizer);
}

typedef struct splitter {
    const hx_pretokenizer *pretokenizer;
    const hx_word_sink *sink;
    OnigRegion *match; /* shared by the steps, so each copies its result before the next runs */
    hx_buffer spaced;
} splitter;

static hx_status run_step(splitter *job, size_t index, hx_text text);

static hx_status cut_at_matches(splitter *job, size_t index, hx_text text)
{
    const step *rule = &job->pretokenizer->steps[index];
    const OnigUChar *first = (const OnigUChar *)text.bytes, *last = first + text.size;
    size_t done = 0;
    for (size_t from = 0; from < text.size;) {
        int found = onig_search(rule->pattern, first, last, first + from, last, job->match, ONIG_OPTION_NONE);
        if (found == ONIG_MISMATCH)
            break;
        if (found < 0)
            return HX_FAIL(HX_INVALID, "the tokenizer's pattern gave up on a very long run of like characters in the "
                                       "text; shorten the run");
        size_t begin = (size_t)found, end = (size_t)job->match->end[0];
        if (!rule->drop_gaps)
            HX_TRY(run_step(job, index + 1, hx_text_slice(text, done, begin)));
        if (!rule->drop_matches)
            HX_TRY(run_step(job, index + 1, hx_text_slice(text, begin, end)));
        from = done = end;
        if (begin == end && end < text.size)
            hx_utf8_next(text, &from);
    }
    return rule->drop_gaps ? HX_OK : run_step(job, index + 1, hx_text_slice(text, done, text.size));
}

static hx_status run_step(splitter *job, size_t index, hx_text text)
{
    if (!text.size)
        return HX_OK;
    if (index == job->pretokenizer->step_count)
        return job->sink->take(job->sink->context, text);
    if (job->pretokenizer->steps[index].pattern)
        return cut_at_matches(job, index, text);
    job->spaced.size = 0;
    HX_TRY(hx_buffer_append(&job->spaced, " ", text.bytes[0] != ' '));
    HX_TRY(hx_buffer_append(&job->spaced, text.bytes, text.size));
    return run_step(job, index + 1, hx_text_of(&job->spaced));
}

hx_status hx_pretokenizer_split(const hx_pretokenizer *pretokenizer, hx_text text, const hx_word_sink *sink)
{
    splitter job = {.pretokenizer = pretokenizer, .sink = sink, .match = onig_region_new()};
    if (!job.match)
        return HX_OUT_OF_MEMORY();
    hx_status status = run_step(&job, 0, text);
    onig_region_free(job.match, 1);
    free(job.spaced.bytes);
    return status;
}

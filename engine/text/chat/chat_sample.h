/* Renders made-up conversations, to learn what a template writes. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_SAMPLE_H
#define HX_ENGINE_TEXT_CHAT_CHAT_SAMPLE_H

#include "engine/text/chat/chat_traits.h"

#define HX_SAMPLE_QUESTION "sample question"
#define HX_SAMPLE_FUNCTION "sample_function"
#define HX_SAMPLE_CONTENT "sample content"
#define HX_SAMPLE_VALUE "sample value"
/* With what a template might escape in a way of its own. */
#define HX_SAMPLE_ARGUMENTS "{\"key\": \"" HX_SAMPLE_VALUE "\\n<a> & b\", \"list\": [1, true, \"c\"]}"

/* Both are borrowed. `named` has the tokens that the template gets as variables. */
typedef struct hx_chat_sampler {
    const hx_jinja *template;
    const json_t *named;
} hx_chat_sampler;

enum {
    HX_SAMPLE_QUESTION_ONLY = 1,
    HX_SAMPLE_BARE_TOOL = 2, /* with a name alone */
    HX_SAMPLE_TWO_CALLS = 4,
    HX_SAMPLE_WITH_CONTENT = 8,
    HX_SAMPLE_WITH_REASONING = 16
};

/* A question, a call and its result, and the opening of the next reply, in the shape that the traits ask for.
 * `variant` has any of the flags above. Empty if the template fails. The caller frees the bytes, here and below. */
hx_buffer hx_chat_sample_calls(const hx_chat_sampler *sampler, const hx_chat_traits *traits, unsigned variant);
/* A question without tools, with one more variable, whose value is taken over. */
hx_buffer hx_chat_sample_with(const hx_chat_sampler *sampler, const char *name, json_t *value);
/* The texts of conversations with every role, with and without tools, reasoning and the opening of a reply. */
hx_buffer hx_chat_sample_all(const hx_jinja *template, const json_t *named);

#endif

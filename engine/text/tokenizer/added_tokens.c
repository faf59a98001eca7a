#include "engine/text/tokenizer/added_tokens.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>

/* Node 0 is the root, so 0 in a link is "none". */
typedef struct trie_node {
    uint32_t first_child, next_sibling;
    char byte;
    bool ends_token;
    hx_added_token token;
} trie_node;

static uint32_t child_of(const trie_node *nodes, uint32_t parent, char byte)
{
    uint32_t child = nodes[parent].first_child;
    while (child && nodes[child].byte != byte)
        child = nodes[child].next_sibling;
    return child;
}

hx_status hx_added_tokens_insert(hx_added_tokens *tokens, hx_text content, hx_added_token token)
{
    if (!tokens->nodes.size)
        HX_TRY(hx_buffer_append(&tokens->nodes, NULL, sizeof(trie_node)));
    trie_node *nodes = tokens->nodes.bytes;
    uint32_t place = 0;
    for (size_t i = 0; i < content.size; i++) {
        uint32_t child = child_of(nodes, place, content.bytes[i]);
        if (!child) {
            child = (uint32_t)(tokens->nodes.size / sizeof(trie_node));
            trie_node added = {.next_sibling = nodes[place].first_child, .byte = content.bytes[i]};
            HX_TRY(hx_buffer_append(&tokens->nodes, &added, sizeof added));
            nodes = tokens->nodes.bytes;
            nodes[place].first_child = child;
        }
        place = child;
    }
    nodes[place].ends_token = true;
    nodes[place].token = token;
    return HX_OK;
}

void hx_added_tokens_free(hx_added_tokens *tokens)
{
    free(tokens->nodes.bytes);
}

/* The longest token that starts at `begin` and that the writers of its bytes may spell, or NULL. */
static const hx_added_token *longest_at(const trie_node *nodes, const hx_added_scan *scan, size_t begin,
                                        size_t *end_out)
{
    const hx_added_token *token = NULL;
    uint32_t place = 0;
    uint8_t origin = 0;
    for (size_t end = begin; end < scan->text.size; end++) {
        place = child_of(nodes, place, scan->text.bytes[end]);
        if (!place)
            break;
        origin = scan->origins ? HX_MAX(origin, scan->origins[end]) : 0;
        if (nodes[place].ends_token && (!origin || origin <= scan->allowed[nodes[place].token.id])) {
            token = &nodes[place].token;
            *end_out = end + 1;
        }
    }
    return token;
}

static bool touches_word(hx_text text, size_t begin, size_t end)
{
    return (begin > 0 && hx_unicode_is_word(hx_utf8_previous(text, &begin))) ||
           (end < text.size && hx_unicode_is_word(hx_utf8_next(text, &end)));
}

static size_t start_of_space(hx_text text, size_t offset, size_t least)
{
    for (size_t before = offset; before > least && hx_unicode_is_space(hx_utf8_previous(text, &before));)
        offset = before;
    return offset;
}

static size_t end_of_space(hx_text text, size_t offset)
{
    for (size_t after = offset; after < text.size && hx_unicode_is_space(hx_utf8_next(text, &after));)
        offset = after;
    return offset;
}

bool hx_added_tokens_next(const hx_added_tokens *tokens, hx_added_scan *scan, hx_text *plain_out, uint32_t *id_out)
{
    hx_text text = scan->text;
    while (tokens->nodes.size && scan->searched < text.size) {
        size_t begin = scan->searched, end = begin + 1;
        const hx_added_token *token = longest_at(tokens->nodes.bytes, scan, begin, &end);
        /* Hugging Face searches on from here, and so also finds tokens within space that was swallowed. */
        scan->searched = end;
        if (!token || token->stays_text || (token->single_word && touches_word(text, begin, end)))
            continue;
        if (token->strip_left)
            begin = start_of_space(text, begin, scan->consumed);
        if (token->strip_right)
            end = scan->stripped = end_of_space(text, HX_MAX(end, scan->stripped));
        *plain_out = hx_text_slice(text, scan->consumed, HX_MAX(begin, scan->consumed));
        bool swallowed = token->strip_left && end <= scan->consumed;
        scan->consumed = end;
        if (!swallowed) {
            *id_out = token->id;
            return true;
        }
    }
    *plain_out = hx_text_slice(text, scan->consumed, text.size);
    return false;
}

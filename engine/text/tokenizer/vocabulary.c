#include "engine/text/tokenizer/vocabulary.h"

#include "base/arith.h"
#include "base/error.h"

#include <assert.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

typedef struct piece {
    uint32_t offset, size;
    bool defined, special;
} piece;

/* tokenizer.json spells a visible Latin-1 byte as itself, and the other 68 as U+0100 onwards, in order. */
static int byte_spelled_by(int32_t character)
{
    if ((character >= '!' && character <= '~') || (character >= 0xa1 && character <= 0xff && character != 0xad))
        return character;
    if (character >= 0x100 && character <= 0x120)
        return character - 0x100;
    if (character >= 0x121 && character <= 0x142)
        return character - 0x121 + 0x7f;
    return character == 0x143 ? 0xad : -1;
}

/* Leaves `bytes` empty if the spelling is not in that alphabet, as that of an added token may not be. */
static hx_status unspell(hx_text spelling, hx_buffer *bytes)
{
    bytes->size = 0;
    for (size_t offset = 0; offset < spelling.size;) {
        int byte = byte_spelled_by(hx_utf8_next(spelling, &offset));
        if (byte < 0) {
            bytes->size = 0;
            break;
        }
        HX_TRY(hx_buffer_append(bytes, &(uint8_t){(uint8_t)byte}, 1));
    }
    return HX_OK;
}

int hx_fallback_byte(hx_text spelling)
{
    bool is_byte = spelling.size == 6 && hx_text_starts(spelling, hx_text_from("<0x")) &&
                   isxdigit((uint8_t)spelling.bytes[3]) && isxdigit((uint8_t)spelling.bytes[4]) &&
                   spelling.bytes[5] == '>';
    return is_byte ? (int)strtol(spelling.bytes + 3, NULL, 16) : -1;
}

static hx_status append_decoded(hx_vocabulary *vocabulary, hx_text spelling)
{
    int byte = vocabulary->decodes_bytes ? hx_fallback_byte(spelling) : -1;
    if (byte >= 0)
        return hx_buffer_append(&vocabulary->bytes, &(uint8_t){(uint8_t)byte}, 1);
    hx_text mark = hx_text_from(HX_SPACE_MARK);
    while (spelling.size) {
        bool is_space = hx_text_starts(spelling, mark);
        HX_TRY(hx_buffer_append(&vocabulary->bytes, is_space ? " " : spelling.bytes, 1));
        spelling = hx_text_slice(spelling, is_space ? mark.size : 1, spelling.size);
    }
    return HX_OK;
}

static size_t pair_at(const char *bytes)
{
    return (size_t)(uint8_t)bytes[0] << 8 | (uint8_t)bytes[1];
}

size_t hx_vocabulary_size(const hx_vocabulary *vocabulary)
{
    return vocabulary->pieces.size / sizeof(piece);
}

static piece *piece_of(const hx_vocabulary *vocabulary, uint32_t token)
{
    return token < hx_vocabulary_size(vocabulary) ? (piece *)vocabulary->pieces.bytes + token : NULL;
}

static hx_text text_of(const hx_vocabulary *vocabulary, const piece *place)
{
    return hx_text_slice(hx_text_of(&vocabulary->bytes), place->offset, place->offset + place->size);
}

/* The slot that holds the token with these bytes, or the free one where it belongs. */
static uint32_t *slot_for(const hx_vocabulary *vocabulary, hx_text text)
{
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (size_t i = 0; i < text.size; i++)
        hash = (hash ^ (uint8_t)text.bytes[i]) * 0x100000001b3;
    for (hash ^= hash >> 32;; hash++) {
        uint32_t *slot = &vocabulary->slots[hash & vocabulary->slot_mask];
        const piece *place = piece_of(vocabulary, *slot);
        if (!place || (place->size == text.size && !memcmp(text_of(vocabulary, place).bytes, text.bytes, text.size)))
            return slot;
    }
}

hx_status hx_vocabulary_add(hx_vocabulary *vocabulary, uint32_t token, hx_text text, bool special)
{
    size_t needed_bytes = ((size_t)token + 1) * sizeof(piece);
    if (needed_bytes > vocabulary->pieces.size)
        HX_TRY(hx_buffer_append(&vocabulary->pieces, NULL, needed_bytes - vocabulary->pieces.size));
    piece *place = piece_of(vocabulary, token);
    assert(place);
    place->special = special;
    if (place->defined && vocabulary->is_byte_level)
        return HX_OK;
    *place = (piece){(uint32_t)vocabulary->bytes.size, (uint32_t)text.size, true, special};
    vocabulary->longest_bytes = HX_MAX(vocabulary->longest_bytes, text.size);
    if (text.size > 1 && vocabulary->longest_after[pair_at(text.bytes)] < text.size)
        vocabulary->longest_after[pair_at(text.bytes)] = (uint32_t)text.size;
    if (vocabulary->is_byte_level || special)
        return hx_buffer_append(&vocabulary->bytes, text.bytes, text.size);
    HX_TRY(append_decoded(vocabulary, text));
    place->size = (uint32_t)vocabulary->bytes.size - place->offset;
    return HX_OK;
}

static hx_status add_spellings(hx_vocabulary *vocabulary, json_t *spellings, hx_buffer *bytes)
{
    for (void *item = json_object_iter(spellings); item; item = json_object_iter_next(spellings, item)) {
        const char *key = json_object_iter_key(item);
        uint64_t id = 0;
        if (!hx_json_unsigned(json_object_iter_value(item), HX_MAX_TOKEN_ID, &id))
            return HX_FAIL(HX_INVALID, "the id of token '%.60s' must be from 0 to %d", key, HX_MAX_TOKEN_ID);
        const piece *taken = piece_of(vocabulary, (uint32_t)id);
        if (taken && taken->defined)
            return HX_FAIL(HX_INVALID, "token '%.60s' has the id of another, %u", key, (uint32_t)id);
        hx_text spelling = {key, strlen(key)};
        if (vocabulary->is_byte_level)
            HX_TRY(unspell(spelling, bytes));
        HX_TRY(hx_vocabulary_add(vocabulary, (uint32_t)id, bytes->size ? hx_text_of(bytes) : spelling, false));
        if (bytes->size)
            *slot_for(vocabulary, hx_text_of(bytes)) = (uint32_t)id;
    }
    return HX_OK;
}

hx_status hx_vocabulary_load(hx_vocabulary *vocabulary, json_t *spellings)
{
    if (!json_object_size(spellings))
        return HX_FAIL(HX_INVALID, "model.vocab must map tokens to ids");
    size_t slot_count = 2;
    while (slot_count < 2 * json_object_size(spellings))
        slot_count *= 2;
    vocabulary->slots = malloc(slot_count * sizeof *vocabulary->slots);
    vocabulary->longest_after = calloc(1 << 16, sizeof *vocabulary->longest_after);
    if (!vocabulary->slots || !vocabulary->longest_after)
        return HX_OUT_OF_MEMORY();
    memset(vocabulary->slots, 0xff, slot_count * sizeof *vocabulary->slots); /* HX_NO_TOKEN */
    vocabulary->slot_mask = slot_count - 1;
    HX_TRY(hx_buffer_append(&vocabulary->bytes, "", 0));
    hx_buffer bytes = {0};
    hx_status status = add_spellings(vocabulary, spellings, &bytes);
    free(bytes.bytes);
    return status;
}

void hx_vocabulary_free(hx_vocabulary *vocabulary)
{
    free(vocabulary->pieces.bytes);
    free(vocabulary->bytes.bytes);
    free(vocabulary->slots);
    free(vocabulary->longest_after);
}

uint32_t hx_vocabulary_find(const hx_vocabulary *vocabulary, hx_text text)
{
    return *slot_for(vocabulary, text);
}

hx_text hx_vocabulary_piece(const hx_vocabulary *vocabulary, uint32_t token)
{
    const piece *place = piece_of(vocabulary, token);
    return place && !place->special ? text_of(vocabulary, place) : (hx_text){"", 0};
}

hx_text hx_vocabulary_special(const hx_vocabulary *vocabulary, uint32_t token)
{
    const piece *place = piece_of(vocabulary, token);
    return place && place->special ? text_of(vocabulary, place) : (hx_text){"", 0};
}

bool hx_vocabulary_could_cover(const hx_vocabulary *vocabulary, hx_text text, size_t tokens)
{
    size_t reached = 0; /* by the tokens so far, at best; the next may start anywhere up to there */
    for (size_t start = 0; tokens && reached < text.size && text.size - reached > tokens; tokens--) {
        size_t farthest = reached + 1;
        for (; start <= reached && start + 1 < text.size; start++)
            farthest = HX_MAX(farthest, start + vocabulary->longest_after[pair_at(text.bytes + start)]);
        reached = farthest;
    }
    return reached >= text.size || text.size - reached <= tokens;
}

uint32_t hx_token_spelled(const json_t *spellings, const char *spelling)
{
    const json_t *id = json_object_get(spellings, spelling);
    return id ? (uint32_t)json_integer_value(id) : HX_NO_TOKEN;
}

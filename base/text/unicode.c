#include "base/text/unicode.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    FIRST_COMBINING_MARK = 0x300,
    HANGUL_O_YAE = 0x11a7,
    COMBINING_CLASSES = 256,
    MAX_DECOMPOSITION = 4,
    MAX_CHARACTER_BYTES = 4
};

static utf8proc_ssize_t decode(hx_text text, size_t offset, int32_t *character_out)
{
    return utf8proc_iterate((const uint8_t *)text.bytes + offset, (utf8proc_ssize_t)(text.size - offset),
                            character_out);
}

size_t hx_utf8_valid_bytes(hx_text text)
{
    size_t offset = 0;
    int32_t character;
    for (utf8proc_ssize_t size; offset < text.size && (size = decode(text, offset, &character)) > 0;)
        offset += (size_t)size;
    return offset;
}

/* A broken sequence is the longest start of a character, or else one byte. */
static size_t broken_bytes(hx_text text)
{
    size_t size = 1;
    for (; size < HX_MIN(text.size, MAX_CHARACTER_BYTES - 1); size++) {
        char completed[] = "\x80\x80\x80\x80";
        memcpy(completed, text.bytes, size + 1);
        if (!hx_utf8_valid_bytes((hx_text){completed, MAX_CHARACTER_BYTES}))
            break;
    }
    return size;
}

size_t hx_utf8_unfinished_bytes(hx_text text)
{
    for (size_t size = 1; size <= HX_MIN(text.size, MAX_CHARACTER_BYTES - 1); size++) {
        hx_text tail = hx_text_slice(text, text.size - size, text.size);
        uint8_t lead = (uint8_t)tail.bytes[0];
        if (!hx_utf8_is_continuation(tail.bytes[0]))
            return lead >= 0xc2 && lead <= 0xf4 && !hx_utf8_valid_bytes(tail) && broken_bytes(tail) == size ? size : 0;
    }
    return 0;
}

hx_status hx_utf8_repair(hx_text text, hx_buffer *repaired)
{
    while (text.size) {
        size_t done = hx_utf8_valid_bytes(text);
        HX_TRY(hx_buffer_append(repaired, text.bytes, done));
        if (done < text.size) {
            HX_TRY(hx_buffer_append(repaired, "\xef\xbf\xbd", 3));
            done += broken_bytes(hx_text_slice(text, done, text.size));
        }
        text = hx_text_slice(text, done, text.size);
    }
    return HX_OK;
}

int32_t hx_utf8_next(hx_text text, size_t *offset)
{
    int32_t character = 0;
    *offset += (size_t)decode(text, *offset, &character);
    return character;
}

int32_t hx_utf8_previous(hx_text text, size_t *offset)
{
    do
        --*offset;
    while (hx_utf8_is_continuation(text.bytes[*offset]));
    size_t start = *offset;
    return hx_utf8_next(text, &start);
}

bool hx_unicode_is_space(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool hx_unicode_is_word(int32_t character)
{
    /* The two joiners, and the circled and squared letters, which are filed as symbols. */
    static const int32_t others[][2] = {
        {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};
    for (size_t i = 0; i < HX_COUNT(others); i++) {
        if (character >= others[i][0] && character <= others[i][1])
            return true;
    }
    /* From LU to NL lie all letters and marks, and decimal and letter numbers. */
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC;
}

static size_t combining_class(int32_t character)
{
    return (size_t)utf8proc_get_property(character)->combining_class;
}

/* A counting sort, because utf8proc's own ordering is quadratic in a run of marks. */
static hx_status sort_marks(int32_t *marks, size_t count)
{
    int32_t *unsorted = malloc(count * sizeof *marks);
    if (!unsorted)
        return HX_OUT_OF_MEMORY();
    memcpy(unsorted, marks, count * sizeof *marks);
    size_t places[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++)
        places[combining_class(unsorted[i]) + 1]++;
    for (size_t i = 1; i < COMBINING_CLASSES; i++)
        places[i] += places[i - 1];
    for (size_t i = 0; i < count; i++)
        marks[places[combining_class(unsorted[i])]++] = unsorted[i];
    free(unsorted);
    return HX_OK;
}

static hx_status append_composed(hx_buffer *decomposed, hx_buffer *normalized)
{
    HX_TRY(hx_buffer_append(decomposed, NULL, 1)); /* utf8proc_reencode ends its text with a NUL */
    int32_t *characters = decomposed->bytes;
    size_t count = decomposed->size / sizeof *characters;
    for (size_t begin = 0, end = 0; begin < count; begin = ++end) {
        while (end < count && combining_class(characters[end]))
            end++;
        if (end - begin > 1)
            HX_TRY(sort_marks(characters + begin, end - begin));
    }
    utf8proc_ssize_t size = utf8proc_reencode(characters, (utf8proc_ssize_t)count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    decomposed->size = 0;
    return hx_buffer_append(normalized, characters, (size_t)size);
}

static hx_status normalize_runs(hx_text text, hx_buffer *decomposed, hx_buffer *normalized)
{
    for (size_t offset = 0; offset < text.size;) {
        int32_t character = hx_utf8_next(text, &offset), parts[MAX_DECOMPOSITION];
        /* These never join what precedes them, so a run can end here. utf8proc 2.8 would swallow the vowel. */
        if (character < FIRST_COMBINING_MARK || character == HANGUL_O_YAE)
            HX_TRY(append_composed(decomposed, normalized));
        utf8proc_ssize_t count = utf8proc_decompose_char(character, parts, MAX_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
        HX_TRY(hx_buffer_append(decomposed, parts, (size_t)count * sizeof *parts));
    }
    return append_composed(decomposed, normalized);
}

hx_status hx_unicode_nfc(hx_text text, hx_buffer *normalized)
{
    size_t plain = 0;
    while (plain < text.size && (uint8_t)text.bytes[plain] < 0x80)
        plain++;
    if (plain == text.size)
        return hx_buffer_append(normalized, text.bytes, text.size);
    hx_buffer decomposed = {0};
    hx_status status = normalize_runs(text, &decomposed, normalized);
    free(decomposed.bytes);
    return status;
}

#include "engine/text/reply/stop_strings.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>

/* Knuth, Morris and Pratt's. */
typedef struct matcher {
    size_t *fallbacks; /* for each length, the longest shorter start that ends the same; the string follows them */
    hx_text stop;
    size_t matched_bytes;
} matcher;

static size_t advance(const matcher *m, size_t matched_bytes, char byte)
{
    while (matched_bytes && m->stop.bytes[matched_bytes] != byte)
        matched_bytes = m->fallbacks[matched_bytes];
    return matched_bytes + (m->stop.bytes[matched_bytes] == byte);
}

hx_status hx_stop_strings_add(hx_stop_strings *stops, hx_text stop)
{
    matcher m = {.fallbacks = calloc(stop.size, sizeof *m.fallbacks + 1)};
    if (!m.fallbacks)
        return HX_OUT_OF_MEMORY();
    m.stop = (hx_text){memcpy(m.fallbacks + stop.size, stop.bytes, stop.size), stop.size};
    for (size_t size = 2; size < stop.size; size++)
        m.fallbacks[size] = advance(&m, m.fallbacks[size - 1], stop.bytes[size - 1]);
    hx_status status = hx_buffer_append(&stops->matchers, NULL, sizeof m);
    if (status == HX_OK)
        ((matcher *)stops->matchers.bytes)[stops->matchers.size / sizeof m - 1] = m;
    else
        free(m.fallbacks);
    return status;
}

void hx_stop_strings_free(hx_stop_strings *stops)
{
    matcher *matchers = stops->matchers.bytes;
    for (size_t i = 0; i < stops->matchers.size / sizeof *matchers; i++)
        free(matchers[i].fallbacks);
    free(matchers);
    free(stops->text.bytes);
}

bool hx_stop_strings_has(const hx_stop_strings *stops, hx_text stop)
{
    const matcher *matchers = stops->matchers.bytes;
    for (size_t i = 0; i < stops->matchers.size / sizeof *matchers; i++)
        if (hx_text_equal(matchers[i].stop, stop))
            return true;
    return false;
}

/* The length of the longest stop string that this byte ends, or else of the longest start of one. */
static size_t match_byte(hx_stop_strings *stops, char byte)
{
    matcher *matchers = stops->matchers.bytes;
    size_t whole = 0, begun = 0;
    for (matcher *m = matchers; m < matchers + stops->matchers.size / sizeof *m; m++) {
        m->matched_bytes = advance(m, m->matched_bytes, byte);
        begun = HX_MAX(begun, m->matched_bytes);
        if (m->matched_bytes == m->stop.size && m->stop.size > whole) {
            whole = m->stop.size;
            stops->met_string = m->stop;
        }
    }
    stops->met = whole;
    return whole ? whole : begun;
}

hx_status hx_stop_strings_pass(hx_stop_strings *stops, hx_text piece, bool last, hx_text *released_out)
{
    if (stops->met || !stops->matchers.size) {
        *released_out = stops->met ? hx_text_from("") : piece;
        return HX_OK;
    }
    hx_buffer_drop_front(&stops->text, stops->released_bytes);
    stops->released_bytes = 0;
    size_t held_bytes = stops->text.size, taken = 0;
    while (taken < piece.size && !stops->met)
        held_bytes = match_byte(stops, piece.bytes[taken++]);
    HX_TRY(hx_buffer_append(&stops->text, piece.bytes, taken));
    stops->released_bytes = stops->text.size - (last && !stops->met ? 0 : held_bytes);
    *released_out = (hx_text){stops->text.bytes, stops->released_bytes};
    for (size_t i = 0; last && i < stops->matchers.size / sizeof(matcher); i++)
        ((matcher *)stops->matchers.bytes)[i].matched_bytes = 0;
    return HX_OK;
}

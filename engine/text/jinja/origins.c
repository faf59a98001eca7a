/* Who wrote each byte. Values borrow and slice their text freely, so origins are kept by address, and only copying has
 * to pass them on. */
#include "engine/text/jinja/render.h"

#include <search.h>

typedef struct region {
    uintptr_t begin, end;
    const uint8_t *origins; /* of each byte, or NULL if they all have: */
    hx_origin origin;
} region;

/* Regions never overlap, so one that overlaps the key is the one that holds it. */
static int compare(const void *one, const void *other)
{
    const region *left = one, *right = other;
    return left->end <= right->begin ? -1 : left->begin >= right->end;
}

static void add_region(jj_render *render, hx_text text, const uint8_t *origins, hx_origin origin)
{
    region *added = jj_allocate(render, sizeof *added);
    *added = (region){(uintptr_t)text.bytes, (uintptr_t)text.bytes + text.size, origins, origin};
    if (!tsearch(added, &render->regions, compare))
        jj_stop(render, HX_NO_MEMORY, "out of memory");
}

static const region *find_region(const jj_render *render, const char *byte)
{
    region key = {.begin = (uintptr_t)byte, .end = (uintptr_t)byte + 1};
    const region *const *found = tfind(&key, &render->regions, compare);
    return found ? *found : NULL;
}

void jj_set_origin(jj_render *render, hx_text text, hx_origin origin)
{
    if (render->traces && text.size)
        add_region(render, text, NULL, origin);
}

static void copy_from(const region *holder, hx_text text, uint8_t *origins_out)
{
    if (holder && holder->origins)
        memcpy(origins_out, holder->origins + ((uintptr_t)text.bytes - holder->begin), text.size);
    else
        memset(origins_out, holder ? (int)holder->origin : HX_FROM_TEMPLATE, text.size);
}

void jj_copy_origins(const jj_render *render, hx_text text, uint8_t *origins_out)
{
    copy_from(text.size ? find_region(render, text.bytes) : NULL, text, origins_out);
}

hx_origin jj_origin_of(const jj_render *render, const char *byte)
{
    uint8_t origin;
    jj_copy_origins(render, (hx_text){byte, 1}, &origin);
    return origin;
}

static uint8_t *origins_of(jj_render *render, jj_buffer *buffer)
{
    if (!buffer->origins) {
        buffer->origins = jj_allocate(render, buffer->capacity);
        add_region(render, (hx_text){buffer->bytes, buffer->capacity}, buffer->origins, HX_FROM_TEMPLATE);
    }
    return buffer->origins;
}

void jj_inherit_origins(jj_render *render, jj_buffer *buffer, hx_text text)
{
    const region *holder = text.size ? find_region(render, text.bytes) : NULL;
    if (holder)
        copy_from(holder, text, origins_of(render, buffer) + buffer->size - text.size);
}

void jj_mark_origin(jj_render *render, jj_buffer *buffer, size_t first, hx_origin origin)
{
    if (origin != HX_FROM_TEMPLATE && first < buffer->size)
        memset(origins_of(render, buffer) + first, (int)origin, buffer->size - first);
}

void jj_move_origins(jj_render *render, jj_buffer *buffer)
{
    const uint8_t *old = buffer->origins;
    buffer->origins = NULL;
    if (old)
        memcpy(origins_of(render, buffer), old, buffer->size);
}

static void leave_to_the_run(void *key)
{
    (void)key;
}

void jj_free_origins(jj_render *render)
{
    tdestroy(render->regions, leave_to_the_run);
    render->regions = NULL;
}

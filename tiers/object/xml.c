#include "tiers/object/xml.h"

#include <expat.h>
#include <stdlib.h>
#include <string.h>

typedef struct xml_walk {
    hx_xml_visitor *visit;
    void *context;
    hx_buffer text;
    hx_status status;
} xml_walk;

static void on_start(void *context, const char *element, const char **attributes)
{
    (void)element, (void)attributes;
    ((xml_walk *)context)->text.size = 0;
}

static void on_text(void *context, const char *text, int size)
{
    xml_walk *walk = context;
    if (walk->status == HX_OK)
        walk->status = hx_buffer_append(&walk->text, text, (size_t)size);
}

static void on_end(void *context, const char *element)
{
    xml_walk *walk = context;
    on_text(walk, "", 1);
    if (walk->status == HX_OK)
        walk->status = walk->visit(walk->context, element, walk->text.bytes);
    walk->text.size = 0;
}

hx_status hx_xml_visit(const hx_buffer *document, hx_xml_visitor *visit, void *context)
{
    XML_Parser parser = XML_ParserCreate(NULL);
    if (!parser)
        return HX_OUT_OF_MEMORY();
    xml_walk walk = {visit, context, .status = HX_OK};
    XML_SetUserData(parser, &walk);
    XML_SetElementHandler(parser, on_start, on_end);
    XML_SetCharacterDataHandler(parser, on_text);
    if (XML_Parse(parser, document->bytes, (int)document->size, 1) != XML_STATUS_OK && walk.status == HX_OK)
        walk.status = HX_FAIL(HX_IO, "its answer is not XML: %s", XML_ErrorString(XML_GetErrorCode(parser)));
    XML_ParserFree(parser);
    free(walk.text.bytes);
    return walk.status;
}

typedef struct xml_search {
    const char *element;
    char *text;
    size_t capacity;
} xml_search;

static hx_status keep_if_sought(void *context, const char *element, const char *text)
{
    const xml_search *search = context;
    if (!strcmp(element, search->element) && strlen(text) < search->capacity)
        memcpy(search->text, text, strlen(text) + 1);
    return HX_OK;
}

void hx_xml_find(const hx_buffer *document, const char *element, char *text_out, size_t capacity)
{
    *text_out = '\0';
    (void)hx_xml_visit(document, keep_if_sought, &(xml_search){element, text_out, capacity});
}

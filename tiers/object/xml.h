/* The little XML that S3 and STS answer with, through expat. Any thread. */
#ifndef HX_TIERS_OBJECT_XML_H
#define HX_TIERS_OBJECT_XML_H

#include "base/buffer.h"
#include "base/error.h"

/* Is told of each element as it ends, with the text since the last tag. */
typedef hx_status hx_xml_visitor(void *context, const char *element, const char *text);

/* HX_IO if the document is not well formed. */
hx_status hx_xml_visit(const hx_buffer *document, hx_xml_visitor *visit, void *context);
/* The text of the last such element. It is empty if there is none, or if that does not fit. */
void hx_xml_find(const hx_buffer *document, const char *element, char *text_out, size_t capacity);

#endif

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char thread_text[HX_ERROR_BYTES], *fiber_text;

static char *last_error(void)
{
    return fiber_text ? fiber_text : thread_text;
}

const char *hx_last_error(void)
{
    return last_error();
}

char *hx_error_use_buffer(char *text)
{
    char *before = fiber_text;
    fiber_text = text;
    return before;
}

void hx_error_set(const char *format, ...)
{
    char text[HX_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (char *c = text; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = ' ';
    memcpy(last_error(), text, strlen(text) + 1);
}

void hx_error_save(hx_error *error, hx_status status)
{
    error->status = status;
    if (status != HX_OK)
        memcpy(error->text, last_error(), HX_ERROR_BYTES);
}

hx_status hx_error_restore(const hx_error *error)
{
    if (error->status != HX_OK)
        hx_error_set("%s", error->text);
    return error->status;
}

char *hx_error_text_to_ascii(char *text)
{
    for (char *next = text; *next; next++)
        if ((unsigned char)*next > 0x7f)
            *next = '?';
    return text;
}

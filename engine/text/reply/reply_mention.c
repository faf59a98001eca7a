#include "engine/text/reply/reply_mention.h"

void hx_mention_scan_text(hx_mention_scan *scan, hx_text text)
{
    for (size_t i = 0; i < text.size; i++) {
        scan->last_byte = text.bytes[i];
        scan->in_code ^= text.bytes[i] == '`';
    }
}

static bool is_one_of(char byte, const char *bytes)
{
    return byte && strchr(bytes, byte);
}

static bool goes_on_or_ends(hx_text after)
{
    if (after.size > 1)
        return after.bytes[1] >= 'a' && after.bytes[1] <= 'z';
    return !after.size || is_one_of(after.bytes[0], " .,;:!?)\"'");
}

bool hx_is_mention(const hx_mention_scan *scan, bool starts_line, hx_text after)
{
    if (starts_line || scan->last_byte == '\n')
        return scan->in_code && scan->has_opening;
    return scan->in_code || ((scan->has_opening || is_one_of(scan->last_byte, " (\"'")) && goes_on_or_ends(after));
}

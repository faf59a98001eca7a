#include "gpu/topology/bus_id.h"

#include "base/arith.h"

#include <stdio.h>
#include <stdlib.h>

hx_bus_id hx_bus_id_make(uint32_t domain, uint32_t bus, uint32_t device, uint32_t function)
{
    return (uint64_t)domain << 16 | bus << 8 | device << 3 | function;
}

hx_bus_id hx_bus_id_parse(const char *text)
{
    static const struct {
        uint32_t most;
        char ends_with;
    } fields[] = {{UINT32_MAX, ':'}, {0xff, ':'}, {0x1f, '.'}, {7, '\0'}};
    uint32_t values[HX_COUNT(fields)];
    for (size_t i = 0; i < HX_COUNT(fields); i++) {
        char *end;
        unsigned long long value = strtoull(text, &end, 16);
        if (end == text || value > fields[i].most || *end != fields[i].ends_with)
            return HX_NO_BUS_ID;
        values[i] = (uint32_t)value;
        text = end + 1;
    }
    return hx_bus_id_make(values[0], values[1], values[2], values[3]);
}

hx_bus_id_text hx_bus_id_format(hx_bus_id id)
{
    hx_bus_id_text out = {""};
    if (id != HX_NO_BUS_ID)
        snprintf(out.text, sizeof out.text, "%04x:%02x:%02x.%x", (unsigned)(id >> 16), (unsigned)(id >> 8 & 0xff),
                 (unsigned)(id >> 3 & 0x1f), (unsigned)(id & 7));
    return out;
}

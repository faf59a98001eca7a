#include "engine/grammar/automata/interner.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { FIRST_SLOTS = 64 };

static bool grow(hx_budget *budget, hx_interner *interner)
{
    uint32_t slot_count = HX_MAX(2 * HX_ITEMS(interner->slots, uint32_t), FIRST_SLOTS);
    interner->slots.size = 0;
    if (!hx_budget_append(budget, &interner->slots, NULL, slot_count * sizeof(uint32_t)))
        return false;
    uint32_t *slots = interner->slots.bytes;
    for (uint32_t number = 0; number < hx_interner_count(interner); number++) {
        uint32_t at = hx_interner_entry(interner, number)->hash;
        while (slots[at % slot_count])
            at++;
        slots[at % slot_count] = number + 1;
    }
    return true;
}

uint32_t hx_intern(hx_budget *budget, hx_interner *interner, const void *key, size_t size)
{
    uint32_t count = hx_interner_count(interner);
    while (2 * count >= HX_ITEMS(interner->slots, uint32_t))
        if (!grow(budget, interner))
            return 0;
    uint32_t *slots = interner->slots.bytes, mask = HX_ITEMS(interner->slots, uint32_t) - 1;
    uint32_t hash = (uint32_t)XXH3_64bits(key, size), at = hash;
    for (; hx_budget_spend(budget, 4 + size / 16) && slots[at & mask]; at++) {
        uint32_t number = slots[at & mask] - 1;
        const hx_interned *entry = hx_interner_entry(interner, number);
        if (entry->hash == hash && entry->size == size &&
            (!size || !memcmp(hx_interner_key(interner, number), key, size)))
            return number;
    }
    hx_interned entry = {(uint32_t)interner->keys.size, (uint32_t)size, hash, 0};
    if (!hx_budget_append(budget, &interner->keys, key, size) ||
        !hx_budget_append(budget, &interner->entries, &entry, sizeof entry))
        return 0;
    slots[at & mask] = count + 1;
    return count;
}

void hx_interner_clear(hx_interner *interner)
{
    interner->keys.size = interner->entries.size = interner->slots.size = 0;
}

void hx_interner_free(hx_interner *interner)
{
    free(interner->keys.bytes);
    free(interner->entries.bytes);
    free(interner->slots.bytes);
    *interner = (hx_interner){0};
}

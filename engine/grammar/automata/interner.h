/* Numbers distinct keys from 0, in the order in which they come. It copies them. One thread at a time. */
#ifndef HX_ENGINE_GRAMMAR_AUTOMATA_INTERNER_H
#define HX_ENGINE_GRAMMAR_AUTOMATA_INTERNER_H

#include "engine/grammar/automata/budget.h"

typedef struct hx_interned {
    uint32_t offset, size, hash;
    uint32_t value; /* the owner's; 0 at first */
} hx_interned;

/* Zeroed is empty. Keys of one type keep its alignment. */
typedef struct hx_interner {
    hx_buffer keys, entries;
    hx_buffer slots; /* a hash table of numbers, plus 1 */
} hx_interner;

/* 0 if the budget has failed. It may move the keys and entries, so `key` must not be one of them. */
uint32_t hx_intern(hx_budget *budget, hx_interner *interner, const void *key, size_t size);
/* Keeps its memory. */
void hx_interner_clear(hx_interner *interner);
void hx_interner_free(hx_interner *interner);

static inline uint32_t hx_interner_count(const hx_interner *interner)
{
    return HX_ITEMS(interner->entries, hx_interned);
}

static inline hx_interned *hx_interner_entry(const hx_interner *interner, uint32_t number)
{
    return &HX_ITEM(interner->entries, hx_interned, number);
}

static inline const void *hx_interner_key(const hx_interner *interner, uint32_t number)
{
    return (const char *)interner->keys.bytes + hx_interner_entry(interner, number)->offset;
}

#endif

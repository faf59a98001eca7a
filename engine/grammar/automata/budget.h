/* Bounds the time and memory of a piece of work on a caller's schema, and keeps its first failure. Functions that take
 * a budget do nothing once it has failed, so that their caller need only ask at the end. One thread at a time. */
#ifndef HX_ENGINE_GRAMMAR_AUTOMATA_BUDGET_H
#define HX_ENGINE_GRAMMAR_AUTOMATA_BUDGET_H

#include "base/arith.h"
#include "base/buffer.h"
#include "base/error.h"

#include <stdbool.h>

typedef struct hx_budget {
    size_t steps; /* that are left; each is a few nanoseconds, or two bytes */
    hx_status status;
} hx_budget;

#define HX_GIVE_UP(budget, failure, ...)                                                                               \
    ((void)((budget)->status == HX_OK && ((budget)->status = HX_FAIL(failure, __VA_ARGS__))))

/* The number of a buffer's items, and one of them. */
#define HX_ITEMS(buffer, type) ((uint32_t)((buffer).size / sizeof(type)))
#define HX_ITEM(buffer, type, index) (((type *)(buffer).bytes)[index])

static inline bool hx_budget_spend(hx_budget *budget, size_t steps)
{
    if (steps > budget->steps)
        HX_GIVE_UP(budget, HX_UNSUPPORTED,
                   "the schema is too complex to enforce; give fewer parts, lower minimums or simpler patterns");
    else
        budget->steps -= steps;
    return budget->status == HX_OK;
}

/* As hx_buffer_append. */
static inline bool hx_budget_append(hx_budget *budget, hx_buffer *buffer, const void *bytes, size_t size)
{
    return hx_budget_spend(budget, size / 2 + 1) && (budget->status = hx_buffer_append(buffer, bytes, size)) == HX_OK;
}

#define HX_PUSH(budget, buffer, type, ...) hx_budget_append(budget, buffer, (type[]){__VA_ARGS__}, sizeof(type))

#endif

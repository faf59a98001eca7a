/* The decimal numbers within some bounds, as an automaton. One thread at a time. */
#ifndef HX_ENGINE_GRAMMAR_AUTOMATA_NUMBERS_H
#define HX_ENGINE_GRAMMAR_AUTOMATA_NUMBERS_H

#include "engine/grammar/automata/dfa.h"

enum { HX_MAX_MULTIPLE = 1000, HX_DECIMAL_BYTES = 400 };

/* A long double holds every double and every 64-bit integer. */
typedef struct hx_number_range {
    long double least, most; /* both are included, and may be infinite */
    uint32_t multiple;       /* 0 if a number may have a fraction */
} hx_number_range;

/* The nearest value past an exclusive bound that a reader tells apart from it, towards the sign of `direction`. */
long double hx_number_past(long double bound, int direction);
/* The fewest digits that read back as this finite value, without an exponent. */
void hx_number_write(long double value, char text[HX_DECIMAL_BYTES]);
/* Without exponents, and within 64-bit integers. Each is in the range both as written and as rounded to a double. */
hx_dfa hx_number_dfa(hx_budget *budget, hx_number_range range);

#endif

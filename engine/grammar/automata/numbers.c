#include "engine/grammar/automata/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* A number with more whole digits gets no fraction: as a double, it could be rounded past an integer bound. */
enum { MAX_FRACTION_DIGITS = 24, MAX_DIGITS_BEFORE_FRACTION = DBL_DIG };
enum { LEAST, MOST, ENDS };

long double hx_number_past(long double bound, int direction)
{
    long double next = nextafter((double)bound, direction * (double)INFINITY);
    return fabsl(bound) >= 0x1p53L && fabsl(bound) <= 0x1p63L ? bound + direction : next;
}

void hx_number_write(long double value, char text[HX_DECIMAL_BYTES])
{
    int decimals = 0;
    for (int digits = 0; value != truncl(value) && digits < DBL_DECIMAL_DIG; digits++) {
        snprintf(text, HX_DECIMAL_BYTES, "%.*e", digits, (double)value);
        decimals = digits - (int)strtol(strchr(text, 'e') + 1, NULL, 10);
        if (strtod(text, NULL) == (double)value)
            break;
    }
    snprintf(text, HX_DECIMAL_BYTES, "%.*Lf", decimals, value);
}

/* One end of the magnitudes that a sign allows. */
typedef struct bound {
    char text[HX_DECIMAL_BYTES];
    const char *fraction;
    size_t whole_digits, fraction_digits;
} bound;

typedef struct number_bounds {
    bound ends[2][ENDS]; /* without a minus, and with one */
    bool has_sign[2];
    uint32_t multiple;
} number_bounds;

/* What has been read. It is a key, so it has no padding. */
typedef struct number_scan {
    int16_t is_negative, is_zero, in_fraction;
    int16_t digits;      /* of the current part */
    int16_t order[ENDS]; /* of those digits against a bound's; in the fraction, of all digits */
    int16_t remainder;
} number_scan;

static void set_bound(bound *end, long double magnitude)
{
    hx_number_write(fabsl(magnitude), end->text);
    end->whole_digits = strcspn(end->text, ".");
    end->fraction = end->text + end->whole_digits + (end->text[end->whole_digits] == '.');
    end->fraction_digits = strlen(end->fraction);
}

static int whole_order(const number_scan *scan, const bound *end, int which)
{
    int by_size = HX_COMPARE((size_t)scan->digits, end->whole_digits);
    return by_size ? by_size : scan->order[which];
}

static bool is_complete(const number_bounds *bounds, const number_scan *scan)
{
    int order[ENDS];
    for (int which = LEAST; which < ENDS; which++) {
        const bound *end = &bounds->ends[scan->is_negative][which];
        order[which] = scan->in_fraction ? scan->order[which] : whole_order(scan, end, which);
        if (!order[which] && end->fraction_digits > (size_t)(scan->in_fraction ? scan->digits : 0))
            order[which] = -1;
    }
    return scan->digits && !scan->remainder && order[LEAST] >= 0 && order[MOST] <= 0;
}

/* False if no number goes on with this character. */
static bool advance(const number_bounds *bounds, number_scan *scan, char next)
{
    const bound *ends = bounds->ends[scan->is_negative];
    if (next == '-') {
        bool is_first = !scan->is_negative && !scan->digits && !scan->in_fraction;
        scan->is_negative = true;
        return is_first && bounds->has_sign[true];
    }
    if (next == '.') {
        if (bounds->multiple || scan->in_fraction || !scan->digits || scan->digits > MAX_DIGITS_BEFORE_FRACTION)
            return false;
        *scan = (number_scan){
            scan->is_negative, .in_fraction = true,
            .order = {(int16_t)whole_order(scan, &ends[LEAST], LEAST), (int16_t)whole_order(scan, &ends[MOST], MOST)}};
        return true;
    }
    size_t at = scan->digits++;
    if (!bounds->has_sign[scan->is_negative] || scan->is_zero ||
        at == (scan->in_fraction ? MAX_FRACTION_DIGITS : ends[MOST].whole_digits))
        return false;
    for (int which = LEAST; which < ENDS; which++) {
        const char *own = scan->in_fraction ? ends[which].fraction : ends[which].text;
        bool has_digit = at < (scan->in_fraction ? ends[which].fraction_digits : ends[which].whole_digits);
        if (!has_digit && !scan->in_fraction)
            scan->order[which] = 1;
        else if (!scan->order[which])
            scan->order[which] = (int16_t)HX_COMPARE(next, has_digit ? own[at] : '0');
    }
    scan->is_zero = (int16_t)(!scan->in_fraction && !at && next == '0');
    scan->remainder = (int16_t)((scan->remainder * 10 + next - '0') % HX_MAX(bounds->multiple, 1));
    return true;
}

hx_dfa hx_number_dfa(hx_budget *budget, hx_number_range range)
{
    long double least = fmaxl(range.least, (long double)INT64_MIN), most = fminl(range.most, (long double)INT64_MAX);
    number_bounds bounds = {.has_sign = {least <= most && most >= 0, least <= most && least < 0},
                            .multiple = range.multiple};
    for (int is_negative = 0; is_negative < 2; is_negative++) {
        long double near = is_negative ? fminl(most, 0) : fmaxl(least, 0), far = is_negative ? least : most;
        set_bound(&bounds.ends[is_negative][LEAST], bounds.has_sign[is_negative] ? near : 0);
        set_bound(&bounds.ends[is_negative][MOST], bounds.has_sign[is_negative] ? far : 0);
    }
    hx_dfa dfa = {0};
    hx_interner scans = {0};
    hx_intern(budget, &scans, &(number_scan){0}, sizeof(number_scan));
    for (uint32_t state = 0; state < hx_interner_count(&scans) && budget->status == HX_OK; state++) {
        number_scan scan = *(const number_scan *)hx_interner_key(&scans, state);
        hx_dfa_add_state(budget, &dfa, is_complete(&bounds, &scan));
        for (const char *next = "-.0123456789"; *next; next++) {
            number_scan after = scan;
            if (advance(&bounds, &after, *next))
                hx_dfa_add_edge(budget, &dfa, *next, *next, hx_intern(budget, &scans, &after, sizeof after));
        }
    }
    hx_interner_free(&scans);
    return dfa;
}

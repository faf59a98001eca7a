/* Small integer arithmetic. */
#ifndef HX_BASE_ARITH_H
#define HX_BASE_ARITH_H

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

#define HX_COUNT(array) (sizeof(array) / sizeof((array)[0]))
/* As qsort wants it. */
#define HX_COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define HX_MIN(a, b) ((a) < (b) ? (a) : (b))
#define HX_MAX(a, b) ((a) > (b) ? (a) : (b))

#define HX_KIB ((uint64_t)1 << 10)
#define HX_MIB ((uint64_t)1 << 20)
#define HX_GIB ((uint64_t)1 << 30)

static inline uint64_t hx_div_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit;
}

static inline uint64_t hx_round_up(uint64_t value, uint64_t unit)
{
    return hx_div_up(value, unit) * unit;
}

static inline uint64_t hx_round_down(uint64_t value, uint64_t unit)
{
    return value - value % unit;
}

/* Scrambles the bits, one to one: SplitMix64's last step. */
static inline uint64_t hx_mix(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

typedef struct hx_range {
    uint32_t first;
    uint32_t count;
} hx_range;

static inline hx_range hx_scaled(hx_range range, uint32_t factor)
{
    hx_range scaled = {range.first * factor, range.count * factor};
    return scaled;
}

/* Part `index` of `total` items cut into `parts`; the first parts take the remainder, and the last may be empty. */
static inline hx_range hx_split(uint32_t total, uint32_t parts, uint32_t index)
{
    uint32_t each = total / parts, extra = total % parts;
    hx_range range = {index * each + HX_MIN(index, extra), each + (index < extra)};
    return range;
}

/* Linux gives a process no higher address unless it asks, so a struct that there are millions of may keep no more. */
enum { HX_ADDRESS_BITS = 48 };

static inline uint64_t hx_address_pack(const void *address)
{
    assert((uintptr_t)address >> HX_ADDRESS_BITS == 0);
    return (uintptr_t)address;
}

static inline void *hx_address_unpack(uint64_t bits)
{
    return (void *)(uintptr_t)bits; /* NOLINT(performance-no-int-to-ptr) */
}

#endif

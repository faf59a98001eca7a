#include "cli/bench/pattern.h"

#include "base/arith.h"

#include <pthread.h>
#include <string.h>

enum { PAGE = HX_BENCH_PAGE_BYTES, STAMP = sizeof(uint64_t), NOISE_PAGES = 61 };

static uint64_t noise[NOISE_PAGES][PAGE / STAMP];

static void make_noise(void)
{
    for (size_t page = 0; page < NOISE_PAGES; page++)
        for (size_t word = 0; word < PAGE / STAMP; word++)
            noise[page][word] = hx_mix(~(page * PAGE + word));
}

static const char *noise_at(uint64_t offset)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_noise);
    return (const char *)noise[offset / PAGE % NOISE_PAGES];
}

static void stamp_page(char *page, uint64_t context, uint64_t offset)
{
    uint64_t stamp = hx_mix((context << 32) + offset / PAGE + 1);
    memcpy(page, &stamp, STAMP);
}

static void fill_page(char *page, uint64_t context, uint64_t offset)
{
    memcpy(page, noise_at(offset), PAGE);
    stamp_page(page, context, offset);
}

void hx_bench_pattern_fill(char *bytes, uint64_t context, uint64_t from, uint64_t to)
{
    for (uint64_t offset = hx_round_down(from, PAGE); offset < to; offset += PAGE)
        fill_page(bytes + offset, context, offset);
}

void hx_bench_pattern_stamp(char *bytes, uint64_t context, uint64_t size)
{
    for (uint64_t offset = 0; offset < size; offset += PAGE)
        stamp_page(bytes + offset, context, offset);
}

uint64_t hx_bench_pattern_check(const char *bytes, uint64_t context, uint64_t size)
{
    char page[PAGE];
    for (uint64_t offset = 0; offset < size; offset += PAGE) {
        fill_page(page, context, offset);
        if (memcmp(bytes + offset, page, HX_MIN(size - offset, (uint64_t)PAGE)) == 0)
            continue;
        for (size_t i = 0; i < PAGE; i++)
            if (bytes[offset + i] != page[i])
                return offset + i;
    }
    return size;
}

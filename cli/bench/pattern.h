/* The bytes of the benchmark's contexts: noise, with each page stamped by its context and its place. So they do not
 * compress, no two pages are alike, and one context becomes another at little cost. Any thread.
 *
 * `bytes` is a context's start, and has room for whole pages. */
#ifndef HX_CLI_BENCH_PATTERN_H
#define HX_CLI_BENCH_PATTERN_H

#include <stdint.h>

enum { HX_BENCH_PAGE_BYTES = 4096 };

/* Writes at least the bytes from `from` up to `to`. */
void hx_bench_pattern_fill(char *bytes, uint64_t context, uint64_t from, uint64_t to);
/* Turns another context's bytes into this one's. */
void hx_bench_pattern_stamp(char *bytes, uint64_t context, uint64_t size);
/* The offset of the first wrong byte, or `size`. */
uint64_t hx_bench_pattern_check(const char *bytes, uint64_t context, uint64_t size);

#endif

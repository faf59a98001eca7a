/* The buckets of a hash table that grows one bucket at a time (linear hashing), so that it never pauses. Only
 * arithmetic. */
#ifndef HX_KVSTORE_INDEX_BUCKETS_H
#define HX_KVSTORE_INDEX_BUCKETS_H

#include <stddef.h>
#include <stdint.h>

/* Cache misses overlap only if they are started together, so buckets are read and split this many at a time. */
enum { HX_EXPECTED_KEYS = 32, HX_EXPECTED_LINKS = 4 };

typedef struct hx_buckets {
    size_t count;
    uint64_t mask; /* the lowest that covers them */
} hx_buckets;

static inline hx_buckets hx_buckets_of(size_t count)
{
    return (hx_buckets){count, count > 1 ? UINT64_MAX >> __builtin_clzll(count - 1) : 0};
}

static inline size_t hx_bucket_of(const hx_buckets *buckets, uint64_t hash)
{
    uint64_t bucket = hash & buckets->mask;
    return bucket < buckets->count ? bucket : bucket & buckets->mask >> 1;
}

/* Adds one. Returns the older bucket whose items must be linked again, since half of them belong to the new one. */
static inline size_t hx_buckets_add(hx_buckets *buckets)
{
    buckets->mask |= buckets->count;
    return buckets->count++ & buckets->mask >> 1;
}

#endif

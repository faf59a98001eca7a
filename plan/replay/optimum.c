/* Belady's rule: evict the block whose next use is furthest off. A use is named by its place in the trace's path, where
 * a block's next use always comes after its parent's. So the rule takes leaves first, and all that it keeps can hit. */
#include "plan/replay/optimum.h"

#include "kvstore/events/trace_recorder.h"

#include <stdbool.h>
#include <stdlib.h>

enum { NEVER = 0 }; /* no use follows another at place 0 */

typedef struct oracle {
    size_t *next_use; /* of each place's block */
    bool *awaited;    /* whether each place's block is being kept for it */
    size_t *heap;     /* of awaited places, the furthest on top; those that have passed stay, below the rest */
    size_t heap_count;
} oracle;

static void push(oracle *cache, size_t place)
{
    size_t at = cache->heap_count++;
    for (; at && cache->heap[(at - 1) / 2] < place; at = (at - 1) / 2)
        cache->heap[at] = cache->heap[(at - 1) / 2];
    cache->heap[at] = place;
}

static size_t pop(oracle *cache)
{
    size_t *heap = cache->heap, top = heap[0], last = heap[--cache->heap_count], at = 0;
    for (size_t child; (child = 2 * at + 1) < cache->heap_count; at = child) {
        child += child + 1 < cache->heap_count && heap[child + 1] > heap[child];
        if (heap[child] < last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return top;
}

static uint64_t count_hits(oracle *cache, const hx_trace *trace, uint64_t capacity_blocks)
{
    uint64_t hits = 0, kept = 0;
    for (const hx_trace_request *next = trace->requests; next < trace->requests + trace->request_count; next++) {
        for (size_t place = next->first; place < next->first + next->blocks; place++) {
            hits += cache->awaited[place];
            kept -= cache->awaited[place];
            if (cache->next_use[place] == NEVER)
                continue;
            cache->awaited[cache->next_use[place]] = true;
            push(cache, cache->next_use[place]);
            kept++;
        }
        for (; kept > capacity_blocks; kept--)
            cache->awaited[pop(cache)] = false;
    }
    return hits;
}

hx_status hx_optimum(const hx_trace *trace, uint64_t capacity_blocks, uint64_t *hit_tokens_out)
{
    const hx_trace_request *last = &trace->requests[trace->request_count - 1];
    size_t places = last->first + last->blocks, *later_use = calloc(trace->block_count + 1, sizeof *later_use);
    oracle cache = {.next_use = calloc(places + 1, sizeof *cache.next_use),
                    .awaited = calloc(places + 1, sizeof *cache.awaited),
                    .heap = calloc(places + 1, sizeof *cache.heap)};
    hx_status status = later_use && cache.next_use && cache.awaited && cache.heap ? HX_OK : HX_OUT_OF_MEMORY();
    if (status == HX_OK) {
        for (size_t place = places; place-- > 0;) {
            cache.next_use[place] = later_use[trace->path[place]];
            later_use[trace->path[place]] = place;
        }
        *hit_tokens_out = count_hits(&cache, trace, capacity_blocks) * HX_TRACE_BLOCK_TOKENS;
    }
    free(later_use);
    free(cache.next_use);
    free(cache.awaited);
    free(cache.heap);
    return status;
}

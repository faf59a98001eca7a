#include "plan/helix/frontier.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

static size_t count_no_slower(const hx_frontier *frontier, double seconds)
{
    size_t low = 0, high = frontier->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (frontier->points[middle].step.seconds <= seconds)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

hx_status hx_frontier_add(hx_frontier *frontier, const hx_frontier_point *candidate)
{
    size_t place = count_no_slower(frontier, candidate->step.seconds), end = place;
    if (place && frontier->points[place - 1].tokens_per_gpu_s >= candidate->tokens_per_gpu_s)
        return HX_OK;
    place -= place && frontier->points[place - 1].step.seconds == candidate->step.seconds;
    while (end < frontier->count && frontier->points[end].tokens_per_gpu_s <= candidate->tokens_per_gpu_s)
        end++;
    if (frontier->count == frontier->room) {
        hx_frontier_point *points = reallocarray(frontier->points, 2 * frontier->room + 64, sizeof *points);
        if (!points)
            return HX_OUT_OF_MEMORY();
        frontier->points = points;
        frontier->room = 2 * frontier->room + 64;
    }
    memmove(frontier->points + place + 1, frontier->points + end, (frontier->count - end) * sizeof *candidate);
    frontier->points[place] = *candidate;
    frontier->count = frontier->count + 1 + place - end;
    return HX_OK;
}

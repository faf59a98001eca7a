/* The DRAM tier's memory: an arena for each NUMA node, on huge pages. A block gets one range where a free one is large
 * enough, and else several, so any free bytes serve any block. It knows no keys and no policy. The owner serialises all
 * calls but those that take only a place. Each call is short, however many ranges a block has. */
#ifndef HX_TIERS_MEMORY_DRAM_H
#define HX_TIERS_MEMORY_DRAM_H

#include "base/scatter.h"
#include "gpu/device/device.h"
#include "gpu/topology/memory_nodes.h"

/* Sizes are multiples of this. */
enum { HX_DRAM_UNIT_BYTES = 64 };

typedef struct hx_dram hx_dram;

/* Where a block's bytes are. Zeroed is nowhere. */
typedef struct hx_dram_place {
    char *bytes;                   /* the first */
    struct hx_dram_ranges *ranges; /* NULL if they are one range */
} hx_dram_place;

typedef struct hx_dram_options {
    hx_gpu *gpu; /* that will copy to and from it, or NULL; it outlives the tier */
    uint64_t bytes;
    const hx_memory_nodes *nodes; /* borrowed until the close */
    /* The nodes of the devices that will read it, which then share the bytes as they do the devices. */
    const int *reader_nodes;
    uint32_t reader_count;
    bool checks_pages; /* for hx_dram_describe; it takes a millisecond or so */
} hx_dram_options;

hx_status hx_dram_open(const hx_dram_options *options, hx_dram **dram_out);
/* Takes NULL. */
void hx_dram_close(hx_dram *dram);
/* For the user: the pages and the nodes that it got. Any thread. */
void hx_dram_describe(const hx_dram *dram, char *text_out, size_t size);
/* Lists its mappings, at most HX_MAX_MEMORY_NODES, and returns how many. Any thread. */
size_t hx_dram_arenas(const hx_dram *dram, struct iovec *ranges_out);

typedef struct hx_dram_request {
    uint64_t bytes;
    bool wants_pages; /* whole pages if they can be had, so that a drive can read and write them in place */
    int numa_node;    /* to try first; with HX_ANY_NODE, the calling thread's */
} hx_dram_request;

uint64_t hx_dram_capacity_bytes(const hx_dram *dram);
/* These leave out what hx_dram_settle has yet to free. The second counts only whole pages. */
uint64_t hx_dram_free_bytes(const hx_dram *dram);
uint64_t hx_dram_free_page_bytes(const hx_dram *dram);

/* False unless one range serves it, on the first node that has long ranges for it. */
bool hx_dram_take_whole(hx_dram *dram, const hx_dram_request *request, hx_dram_place *place_out);
/* Adds one range to a place that starts zeroed, and lowers `rest->bytes` by its size. That many must be free. Repeat
 * until none are left. After a failure, give the place back. */
hx_status hx_dram_take_range(hx_dram *dram, hx_dram_request *rest, hx_dram_place *place);
/* `bytes` is the size that was asked for. Of many ranges, only some are free at once. */
void hx_dram_give_back(hx_dram *dram, hx_dram_place place, uint64_t bytes);
/* Frees another of those. False if none was left. */
bool hx_dram_settle(hx_dram *dram);

/* Its first `size` bytes. */
hx_scatter hx_dram_place_bytes(hx_dram_place place, size_t size);
/* Whether every range starts at a page, and all but the last end at one. */
bool hx_dram_place_is_paged(hx_dram_place place);
/* For tests: the node that an address was meant for. */
int hx_dram_node_of(const hx_dram *dram, const char *address);

#endif

#include "gpu/host/graph.h"

#include "base/error.h"
#include "base/list.h"
#include "gpu/host/stream.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

typedef struct graph_node {
    hx_link link;
    hx_stream *stream; /* NULL for a collective */
    hx_work work;
    hx_collective collective;
    hx_member members[];
} graph_node;

typedef struct host_graph {
    hx_graph base;
    hx_link nodes;
    uint32_t count;
    hx_stream *streams[];
} host_graph;

hx_status hx_host_graph_begin(hx_stream *const *streams, uint32_t count, hx_graph **graph_out)
{
    host_graph *graph = malloc(sizeof *graph + count * sizeof *streams);
    if (!graph)
        return HX_OUT_OF_MEMORY();
    *graph = (host_graph){.base.gpu = streams[0]->gpu, .count = count};
    hx_list_init(&graph->nodes);
    for (uint32_t i = 0; i < count; i++)
        hx_host_stream_divert(graph->streams[i] = streams[i], &graph->base);
    *graph_out = &graph->base;
    return HX_OK;
}

hx_status hx_host_graph_add(hx_graph *base, hx_stream *stream, const hx_work *work, const hx_collective *collective)
{
    assert(collective || work->kind == HX_WORK_LAUNCH);
    size_t member_bytes = collective ? collective->count * sizeof(hx_member) : 0;
    graph_node *added = malloc(sizeof *added + member_bytes);
    if (!added)
        return HX_OUT_OF_MEMORY();
    added->stream = stream;
    if (collective) {
        added->collective = *collective;
        added->collective.members = memcpy(added->members, collective->members, member_bytes);
    } else {
        added->work = *work;
    }
    hx_list_insert_before(&((host_graph *)base)->nodes, &added->link);
    return HX_OK;
}

hx_status hx_host_graph_end(hx_graph *base)
{
    host_graph *graph = (host_graph *)base;
    for (uint32_t i = 0; i < graph->count; i++)
        hx_host_stream_divert(graph->streams[i], NULL);
    return HX_OK;
}

hx_status hx_host_graph_launch(hx_graph *base)
{
    HX_LIST_EACH (link, &((host_graph *)base)->nodes) {
        const graph_node *next = HX_CONTAINER(link, graph_node, link);
        HX_TRY(next->stream ? hx_host_submit(next->stream, &next->work) : hx_host_collective(&next->collective));
    }
    return HX_OK;
}

void hx_host_graph_close(hx_graph *base)
{
    HX_LIST_EACH (link, &((host_graph *)base)->nodes)
        free(HX_CONTAINER(link, graph_node, link));
    free(base);
}

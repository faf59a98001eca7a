/* The host back end's graphs: a list of work, queued again at each launch. gpu/device/device.h has the contracts. */
#ifndef HX_GPU_HOST_GRAPH_H
#define HX_GPU_HOST_GRAPH_H

#include "gpu/device/backend.h"

hx_status hx_host_graph_begin(hx_stream *const *streams, uint32_t count, hx_graph **graph_out);
/* Either a stream and its work, or a collective. */
hx_status hx_host_graph_add(hx_graph *base, hx_stream *stream, const hx_work *work, const hx_collective *collective);
hx_status hx_host_graph_end(hx_graph *base);
hx_status hx_host_graph_launch(hx_graph *base);
void hx_host_graph_close(hx_graph *base);

#endif

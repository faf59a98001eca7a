/* CUDA graphs. gpu/device/device.h has the contracts. */
#ifndef HX_GPU_CUDA_GRAPH_H
#define HX_GPU_CUDA_GRAPH_H

#include "gpu/device/backend.h"

hx_status hx_cuda_graph_begin(hx_stream *const *streams, uint32_t count, hx_graph **graph_out);
hx_status hx_cuda_graph_end(hx_graph *base);
hx_status hx_cuda_graph_launch(hx_graph *base);
void hx_cuda_graph_close(hx_graph *base);

#endif

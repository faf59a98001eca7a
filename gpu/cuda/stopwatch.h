/* Times work on the GPU for the timeline, with an event on either side of it. Failures are left to the sticky one. For
 * the thread that queues on the stream. */
#ifndef HX_GPU_CUDA_STOPWATCH_H
#define HX_GPU_CUDA_STOPWATCH_H

#include "gpu/cuda/stream.h"

typedef struct hx_cuda_stopwatch hx_cuda_stopwatch;

/* `lane` is the stream's own handle or its exchange. NULL if the span has no name or cannot be timed. */
hx_cuda_stopwatch *hx_cuda_stopwatch_start(hx_cuda_stream *stream, cudaStream_t lane, const hx_timeline_span *span);
/* The span is added once the work queued since the start has ended. NULL is ignored. */
void hx_cuda_stopwatch_stop(hx_cuda_stopwatch *watch);

#endif

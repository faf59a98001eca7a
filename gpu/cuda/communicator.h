/* NCCL, which is loaded when a communicator first connects. One communicator holds every rank of every process: an
 * all-to-all among some of them is sends and receives within it, so two communicators never wait for each other.
 *
 * It is a blocking communicator, since a non-blocking one starts a thread for every group of calls. A blocking call
 * may wait for a peer with no deadline, so one lasting thread makes the calls, and the caller keeps the deadline. Any
 * thread. */
#ifndef HX_GPU_CUDA_COMMUNICATOR_H
#define HX_GPU_CUDA_COMMUNICATOR_H

#include "gpu/cuda/state.h"

hx_status hx_cuda_communicator_open(hx_cuda *cuda, hx_cuda_communicator **communicator_out);
/* Does the slow part, the first time. A store without an engine never needs it. */
hx_status hx_cuda_communicator_connect(hx_cuda_communicator *communicator);
/* Queues a collective on its members' exchange streams. */
hx_status hx_cuda_communicator_queue(hx_cuda_communicator *communicator, const hx_collective *collective);

/* These three ignore NULL. */
/* Fails the devices if NCCL has met an error in the background. */
void hx_cuda_communicator_poll(hx_cuda_communicator *communicator);
/* Has the collectives that wait on a GPU give up, once no call is in NCCL. Returns at once. */
void hx_cuda_communicator_abort(hx_cuda_communicator *communicator);
void hx_cuda_communicator_close(hx_cuda_communicator *communicator);

#endif

/* A transport for tests, which wraps a client's call and its real transport, and makes the network fail.
 *
 * It is on in a process that has HX_FAULTS=FILE in its environment. The file may be replaced at any time, and each of
 * its lines is "ADDRESS FAULT [PROBABILITY]". ADDRESS is that of a helixkv server as this process calls it, or *. The
 * probability is for each message, and 1 by default.
 *
 *   drop-requests    nothing more reaches the server until the line is gone
 *   drop-responses   the server acts, but nothing more comes back until the line is gone
 *   break            the call is lost
 *   flip             one bit of the message's blocks is wrong, in either direction
 *   delay            the message is up to 20 ms late
 *
 * Only this folder includes it. The call's thread. */
#ifndef HX_RPC_TRANSPORT_FAULTS_H
#define HX_RPC_TRANSPORT_FAULTS_H

#include "rpc/transport/transports.h"

extern const hx_transport hx_faulty_transport;

/* For a gRPC call that has just started. Without HX_FAULTS it does nothing. */
void hx_faults_wrap(hx_call *call);

#endif

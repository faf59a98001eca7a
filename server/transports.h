/* The options that say how a server's blocks cross the network, to its clients and to other members. Main thread only.
 */
#ifndef HX_SERVER_TRANSPORTS_H
#define HX_SERVER_TRANSPORTS_H

#include "base/options/options.h"
#include "rpc/transport/transport.h"

/* A usage check: refuses a --ucx that would undo the server's other protections. `listen` is resolved. */
hx_status hx_server_transports_check(const hx_options *options, const hx_address *listen);
hx_status hx_server_transports_open(const hx_options *options, hx_transport_settings *settings_out);
/* After every channel and listener that has them. */
void hx_server_transports_close(hx_transport_settings *settings);

#endif

hx_part(USES rpc/dataplane rpc/dataplane/client cluster/membership)

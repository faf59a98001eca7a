hx_part(USES rpc/dataplane rpc/server)

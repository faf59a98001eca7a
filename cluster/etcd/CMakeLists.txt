hx_part(USES base proto rpc/transport)

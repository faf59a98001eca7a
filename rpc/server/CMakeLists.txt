hx_part(USES rpc/access rpc/http LIBRARIES hx_rpc_health hx_rpc_openai)
set_property(TARGET hx_rpc_server PROPERTY LINK_INTERFACE_MULTIPLICITY 4)

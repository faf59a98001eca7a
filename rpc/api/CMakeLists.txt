hx_part(USES rpc/store)
target_link_libraries(hx_rpc_api PUBLIC hx_engine)

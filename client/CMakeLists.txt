hx_part(USES rpc/transport rpc/dataplane/client)

# libhelixkv.so exports what include/helixkv marks HX_PUBLIC, and nothing else.
add_library(hx_client_shared SHARED $<TARGET_OBJECTS:hx_client>)
target_link_libraries(hx_client_shared PRIVATE hx_rpc_dataplane_client)
target_link_options(hx_client_shared PRIVATE LINKER:--as-needed)
set_target_properties(hx_client_shared PROPERTIES
  OUTPUT_NAME helixkv
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
)

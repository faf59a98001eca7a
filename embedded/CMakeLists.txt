# libhelixkv_store.so, which libhelixkv loads for hx_client_embed. It exports one symbol.
hx_folder_uses(client server)
add_library(helixkv_store MODULE module.c)
target_link_libraries(helixkv_store PRIVATE hx_server)
target_link_options(helixkv_store PRIVATE LINKER:--as-needed,--exclude-libs,ALL)
set_target_properties(helixkv_store PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(hx_client_shared helixkv_store)

file(GLOB sources etcd/*.c)
add_library(hx_etcd STATIC ${sources} membership/placement.c)

pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
file(GLOB sources *.c records/*.c membership/*.c data/*.c contexts/*.c deletes/*.c rebuild/*.c)
list(FILTER sources EXCLUDE REGEX placement.c)
add_library(hx_cluster STATIC ${sources})
target_link_libraries(hx_etcd PUBLIC hx_rpc_transport)
target_link_libraries(hx_cluster PUBLIC hx_etcd hx_rpc_store hx_rpc_dataplane_client PRIVATE PkgConfig::CRYPTO)

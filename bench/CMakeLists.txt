# What bench/store.py runs beside the helixkv command.
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc)

add_executable(bare_grpc bare_grpc.c)
target_link_libraries(bare_grpc PRIVATE hx_base PkgConfig::GRPC)

add_executable(store_probe store_probe.c)
target_link_libraries(store_probe PRIVATE hx_kvstore)

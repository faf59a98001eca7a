add_subdirectory(schema)
add_subdirectory(client)

pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
hx_part(USES gpu/ipc kvstore rpc/transport rpc/dataplane/schema LIBRARIES PkgConfig::CRYPTO)

pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
hx_part(USES rpc/transport LIBRARIES hx_kvstore hx_rpc_store PkgConfig::CRYPTO)

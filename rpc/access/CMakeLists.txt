pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
hx_part(USES base/options rpc/transport LIBRARIES hx_kvstore PkgConfig::CRYPTO)

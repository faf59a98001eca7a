pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
hx_part(USES base/options kvstore rpc/transport LIBRARIES PkgConfig::CRYPTO)

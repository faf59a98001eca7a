pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
hx_part(USES rpc/access rpc/http LIBRARIES PkgConfig::CRYPTO)

pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
hx_part(USES kvstore cluster/etcd LIBRARIES PkgConfig::CRYPTO)

pkg_check_modules(KEY_DIGESTS REQUIRED IMPORTED_TARGET libcrypto)
hx_part(USES base tiers/common LIBRARIES PkgConfig::KEY_DIGESTS)

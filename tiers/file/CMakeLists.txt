pkg_check_modules(URING REQUIRED IMPORTED_TARGET liburing)
hx_part(USES base tiers/common LIBRARIES PkgConfig::URING)

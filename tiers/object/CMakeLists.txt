pkg_check_modules(S3 REQUIRED IMPORTED_TARGET libcurl>=7.87 libcrypto expat)
hx_part(USES base base/text LIBRARIES PkgConfig::S3)

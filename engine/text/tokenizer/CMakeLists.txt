pkg_check_modules(ONIGURUMA REQUIRED IMPORTED_TARGET oniguruma)
hx_part(USES base/text LIBRARIES PkgConfig::JANSSON PkgConfig::ONIGURUMA)

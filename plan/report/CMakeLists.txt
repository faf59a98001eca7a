pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
hx_part(USES base LIBRARIES PkgConfig::UTF8PROC)

# Apart from base, so that the client library needs neither of these.
pkg_check_modules(TEXT_LIBS REQUIRED IMPORTED_TARGET jansson libutf8proc)
hx_part(USES base LIBRARIES PkgConfig::TEXT_LIBS)

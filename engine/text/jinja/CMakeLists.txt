pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
hx_part(USES base/text engine/text/tokenizer LIBRARIES PkgConfig::JANSSON PkgConfig::UTF8PROC)

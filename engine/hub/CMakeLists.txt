pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
hx_part(USES engine/model/config engine/model/checkpoint LIBRARIES PkgConfig::CURL)

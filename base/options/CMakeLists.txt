# Apart from base, so that the client library does not need libyaml.
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
hx_part(USES base LIBRARIES PkgConfig::YAML)

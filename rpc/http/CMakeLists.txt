pkg_check_modules(HTTP REQUIRED IMPORTED_TARGET libevent_extra libevent_core libevent_openssl libssl libcrypto)
hx_part(USES rpc/transport LIBRARIES PkgConfig::HTTP)

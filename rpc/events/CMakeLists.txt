pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET libzmq)
hx_part(USES kvstore rpc/transport LIBRARIES PkgConfig::ZMQ)

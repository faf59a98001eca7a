pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET libzmq)
hx_part(USES rpc/transport LIBRARIES hx_kvstore PkgConfig::ZMQ)

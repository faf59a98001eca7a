add_subdirectory(config)
add_subdirectory(checkpoint)
add_subdirectory(weights)
hx_part(USES engine/model/config engine/model/checkpoint LIBRARIES PkgConfig::CRYPTO hx_kvstore)

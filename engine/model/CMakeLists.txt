add_subdirectory(config)
add_subdirectory(checkpoint)
add_subdirectory(weights)
hx_part(USES kvstore engine/model/config engine/model/checkpoint LIBRARIES PkgConfig::CRYPTO)

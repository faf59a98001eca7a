include(CheckSymbolExists)
pkg_check_modules(KVSTORE REQUIRED IMPORTED_TARGET libcrypto libxxhash)
# Not through pkg-config, whose flags for RocksDB are C++ ones.
find_library(ROCKSDB rocksdb REQUIRED)

hx_folder_uses(base tiers)
file(GLOB_RECURSE sources *.c)
add_library(hx_kvstore STATIC ${sources})
target_link_libraries(hx_kvstore PUBLIC hx_tiers PRIVATE PkgConfig::KVSTORE ${ROCKSDB} m)

set(CMAKE_REQUIRED_LIBRARIES PkgConfig::KVSTORE)
check_symbol_exists(XXH3_64bits_withSeed_dispatch xxh_x86dispatch.h HX_XXHASH_DISPATCH)
if(HX_XXHASH_DISPATCH)
  target_compile_definitions(hx_kvstore PRIVATE HX_XXHASH_DISPATCH)
endif()

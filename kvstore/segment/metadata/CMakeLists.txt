include(CheckSymbolExists)
pkg_check_modules(CHECKSUMS REQUIRED IMPORTED_TARGET libxxhash)
# Not through pkg-config, whose flags for RocksDB are C++ ones.
find_library(ROCKSDB rocksdb REQUIRED)
hx_part(USES base tiers/common kvstore/schema LIBRARIES PkgConfig::CHECKSUMS ${ROCKSDB})

set(CMAKE_REQUIRED_LIBRARIES PkgConfig::CHECKSUMS)
check_symbol_exists(XXH3_64bits_withSeed_dispatch xxh_x86dispatch.h HX_XXHASH_DISPATCH)
if(HX_XXHASH_DISPATCH)
  target_compile_definitions(hx_kvstore_segment_metadata PRIVATE HX_XXHASH_DISPATCH)
endif()

include(CheckSymbolExists)
pkg_check_modules(KVSTORE REQUIRED IMPORTED_TARGET libcrypto libxxhash)
# Not through pkg-config, whose flags for RocksDB are C++ ones.
find_library(ROCKSDB rocksdb REQUIRED)

add_library(hx_kvstore STATIC
  chain.c compaction.c context.c context_file.c context_keeper.c context_table.c deletion.c pin.c shrink.c
  counters.c data_dirs.c disk.c disk_read.c draft.c eviction.c format.c journal.c key.c lease.c load.c
  namespace.c partial.c placement.c policy.c policy_history.c policy_odds.c policy_tree.c pool.c prefix_index.c put.c
  reader.c recorder.c recovery.c resident.c run.c run_index.c store.c tenant.c turn.c write_budget.c writer.c
  sequence.c sequence_spill.c
  feed.c feed_source.c
  owned.c remote_source.c witness.c
  check.c defragment.c drive_drop.c hit_rate.c reservation.c drive_health.c stripe_file.c probe.c scrub.c watchdog.c writer_thread.c)
target_link_libraries(hx_kvstore PUBLIC hx_tiers PRIVATE PkgConfig::KVSTORE ${ROCKSDB} m)

set(CMAKE_REQUIRED_LIBRARIES PkgConfig::KVSTORE)
check_symbol_exists(XXH3_64bits_withSeed_dispatch xxh_x86dispatch.h HX_XXHASH_DISPATCH)
if(HX_XXHASH_DISPATCH)
  target_compile_definitions(hx_kvstore PRIVATE HX_XXHASH_DISPATCH)
endif()

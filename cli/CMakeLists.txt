pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

add_executable(helixkv delete.c demo.c demo_stage.c generate.c get.c help.c main.c namespace.c output.c output_file.c
                       prefetch.c prompt.c put.c remote.c runtime.c serve.c stats.c store_options.c token_file.c tokenize.c
                       topology.c topology_json.c topology_text.c)
target_sources(helixkv PRIVATE bench/crew.c bench/limits.c bench/pattern.c bench/plan.c bench/report.c bench/session.c
                               bench/target.c bench/workloads.c bench_store.c child.c)
target_sources(helixkv PRIVATE access.c check.c cluster.c context_prefill.c events.c replay.c replay_live.c served_model.c)
target_sources(helixkv PRIVATE context.c context_export.c context_import.c context_report.c kv_file.c kv_file_header.c)
target_sources(helixkv PRIVATE drive_drop.c hosts.c)
if(TARGET helixkv_mpi)
  add_dependencies(helixkv helixkv_mpi)
endif()
target_link_libraries(helixkv PRIVATE hx_client hx_engine hx_base_options hx_plan hx_rpc_server hx_topology PkgConfig::JANSSON
                                      PkgConfig::XXHASH)
target_sources(helixkv PRIVATE plan.c plan_capacity.c)
target_link_libraries(helixkv PRIVATE hx_capacity hx_report)
target_sources(helixkv PRIVATE pool.c)
target_link_libraries(helixkv PRIVATE hx_cluster)
set_target_properties(helixkv PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_sources(helixkv PRIVATE plan_helix.c plan_validate.c)
target_link_libraries(helixkv PRIVATE hx_helix_plan)

pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# hx_test(kvstore/key hx_kvstore [SUFFIX text]) builds tests/kvstore/test_key.c as the test kvstore_key.
function(hx_test path)
  cmake_parse_arguments(ARG "" SUFFIX "" ${ARGN})
  get_filename_component(folder ${path} DIRECTORY)
  get_filename_component(name ${path} NAME)
  set(test ${folder}_${name}${ARG_SUFFIX})
  add_executable(${test} ${PROJECT_SOURCE_DIR}/tests/${folder}/test_${name}.c)
  target_link_libraries(${test} PRIVATE ${ARG_UNPARSED_ARGUMENTS} PkgConfig::CMOCKA)
  add_test(NAME ${test} COMMAND ${test})
  set_tests_properties(${test} PROPERTIES TIMEOUT 600)
endfunction()

hx_test(base/dtype hx_base)
hx_test(base/size hx_base)
hx_test(base/options hx_options)
hx_test(tiers/extents hx_tiers)
hx_test(tiers/io_queue hx_tiers)

foreach(library test_store aligned_test_store)
  add_library(${library} STATIC support/faulty_io.c support/io_record.c support/test_store.c)
  target_link_libraries(${library} PUBLIC hx_kvstore PkgConfig::CMOCKA)
  target_link_options(${library} INTERFACE LINKER:--wrap=preadv,--wrap=pwritev,--wrap=pwrite,-u,__wrap_preadv
                                           LINKER:--wrap=fsync,--wrap=fdatasync,--wrap=fallocate,--wrap=ftruncate
                                           LINKER:--wrap=open,--wrap=mkdir,--wrap=rename,--wrap=unlink)
  target_compile_options(${library} PUBLIC -Wno-missing-field-initializers) # a context is mostly an id and a length
endforeach()
target_compile_definitions(aligned_test_store PUBLIC ALIGNED_LAYERS)
hx_test(kvstore/key hx_kvstore)
hx_test(kvstore/memory test_store)
hx_test(kvstore/policy hx_kvstore)
hx_test(kvstore/eviction test_store)
hx_test(kvstore/disk test_store)
hx_test(kvstore/disk aligned_test_store SUFFIX _aligned)
hx_test(kvstore/power_cut test_store)
hx_test(kvstore/late_damage test_store)
target_link_options(kvstore_late_damage PRIVATE LINKER:--wrap=pthread_cond_clockwait)
hx_test(kvstore/space test_store)
hx_test(kvstore/sick_drive test_store)
hx_test(kvstore/contexts test_store)
hx_test(kvstore/windows test_store)
hx_test(kvstore/windows aligned_test_store SUFFIX _aligned)
hx_test(kvstore/sequence test_store)

add_executable(simulator sim/actions.c sim/blocks.c sim/main.c sim/model.c sim/peek.c sim/restart.c)
target_link_libraries(simulator PRIVATE test_store)
add_test(NAME simulator COMMAND simulator)

# Run by pytest, which makes the models.
add_executable(engine_reuse engine/test_reuse.c)
target_link_libraries(engine_reuse PRIVATE test_store hx_engine)

hx_test(rpc/wire hx_rpc)
hx_test(client/client hx_client hx_rpc_server)
hx_test(client/transfers hx_client)
target_compile_definitions(client_transfers PRIVATE HX_COMMAND="$<TARGET_FILE:helixkv>")
add_dependencies(client_transfers helixkv)

add_executable(confine chaos/confine.c)
add_executable(model_probe engine/model_probe.c)
target_link_libraries(model_probe PRIVATE hx_model_files)
add_subdirectory(fuzz)
add_subdirectory(gpu)

if(TARGET hx_cuda_headers)
  add_subdirectory(cuda)
endif()
add_subdirectory(topology)

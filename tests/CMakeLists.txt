pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# hx_test(kvstore/key hx_kvstore) builds tests/kvstore/test_key.c as the test kvstore_key.
function(hx_test path)
  get_filename_component(folder ${path} DIRECTORY)
  get_filename_component(name ${path} NAME)
  add_executable(${folder}_${name} ${PROJECT_SOURCE_DIR}/tests/${folder}/test_${name}.c)
  target_link_libraries(${folder}_${name} PRIVATE ${ARGN} PkgConfig::CMOCKA)
  add_test(NAME ${folder}_${name} COMMAND ${folder}_${name})
  set_tests_properties(${folder}_${name} PROPERTIES TIMEOUT 600)
endfunction()

hx_test(base/dtype hx_base)
hx_test(base/size hx_base)
hx_test(base/options hx_options)
hx_test(tiers/extents hx_tiers)

add_library(test_store STATIC support/faulty_io.c support/test_store.c)
target_link_libraries(test_store PUBLIC hx_kvstore PkgConfig::CMOCKA)
target_link_options(test_store INTERFACE
                    LINKER:--wrap=pread,--wrap=pwrite,--wrap=fsync,--wrap=fdatasync,--wrap=rename,-u,__wrap_pread)
target_compile_options(test_store PUBLIC -Wno-missing-field-initializers) # a context is mostly an id and a length
hx_test(kvstore/key hx_kvstore)
hx_test(kvstore/memory test_store)
hx_test(kvstore/disk test_store)
hx_test(kvstore/sequence test_store)

# Run by pytest, which makes the models.
add_executable(engine_reuse engine/test_reuse.c)
target_link_libraries(engine_reuse PRIVATE test_store hx_engine)

hx_test(rpc/wire hx_rpc)
hx_test(client/client hx_client hx_rpc_server)

add_executable(model_probe engine/model_probe.c)
target_link_libraries(model_probe PRIVATE hx_model_files)
add_subdirectory(gpu)

if(TARGET hx_cuda_headers)
  add_subdirectory(cuda)
endif()
add_subdirectory(topology)

# What the GPU kit takes from the build. `pack` installs this component, and adds the libraries and the Python code.
add_executable(gpu_probe probe.c)
target_link_libraries(gpu_probe PRIVATE hx_gpu)

add_custom_command(OUTPUT _schema.binpb
                   COMMAND ${PROTOC_C} --proto_path=${PROJECT_SOURCE_DIR}/proto --descriptor_set_out=_schema.binpb
                           helixkv/v1/store.proto
                   DEPENDS ${PROJECT_SOURCE_DIR}/proto/helixkv/v1/store.proto)
add_custom_target(gpu_kit DEPENDS _schema.binpb)
set(in_kit COMPONENT gpu_kit EXCLUDE_FROM_ALL)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_schema.binpb DESTINATION python/helixkv ${in_kit})

function(hx_kit_folder folder)
  add_dependencies(gpu_kit ${ARGN})
  install(TARGETS ${ARGN} DESTINATION ${folder} ${in_kit})
endfunction()

hx_kit_folder(bin helixkv gpu_probe attention_check conformance cuda_accuracy cuda_workload)
hx_kit_folder(lib helixkv_cuda)
hx_kit_folder(emulator helixkv_cuda_emulated hx_cuda_emulator hx_emulated_cublaslt)
foreach(link libcufile.so.0 libnccl.so.2)
  install(FILES $<TARGET_FILE_DIR:hx_cuda_emulator>/${link} DESTINATION emulator ${in_kit})
endforeach()

# The kit's CUDA module can be built again on the GPU's host, which lacks the other libraries.
add_test(NAME gpu_only_configures COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR} -B gpu_only_without_cuda
                                          -G ${CMAKE_GENERATOR} -DHELIXKV_GPU_ONLY=ON -DHELIXKV_CUDA=OFF)
add_test(NAME cuda_gpu_only_build CONFIGURATIONS long
         COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/gpu_only
                 --build-generator ${CMAKE_GENERATOR} --build-target helixkv_cuda --build-options -DHELIXKV_GPU_ONLY=ON
                 -DCMAKE_CUDA_ARCHITECTURES=90-real -DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..)
set_tests_properties(cuda_gpu_only_build PROPERTIES LABELS long)

# The real CUDA sources on the CPU. A program uses them when this directory's emulated/ is on its LD_LIBRARY_PATH.
set(emulated_dir ${CMAKE_CURRENT_BINARY_DIR}/emulated)

add_library(hx_cuda_emulator SHARED runtime/device.c runtime/graph.c runtime/ipc.c runtime/memory.c runtime/nccl.c
                                    runtime/queue.c runtime/post.c runtime/shortage.c runtime/stream.c)
target_sources(hx_cuda_emulator PRIVATE runtime/copy_batch.c runtime/cufile.c)
target_link_libraries(hx_cuda_emulator PUBLIC hx_cuda_headers Threads::Threads)
target_compile_options(hx_cuda_emulator PRIVATE -Wno-missing-prototypes) # nccl.h declares some functions with ()
target_link_options(hx_cuda_emulator PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/runtime/exports.map)
target_link_options(hx_cuda_emulator PRIVATE LINKER:-Bsymbolic-functions) # torch brings a real runtime with the same names
set_target_properties(hx_cuda_emulator PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${emulated_dir}
)

# It is also each library that the module loads by name.
file(MAKE_DIRECTORY ${emulated_dir})
foreach(library libcufile.so.0 libnccl.so.2)
  file(CREATE_LINK libcuda.so.1 ${emulated_dir}/${library} SYMBOLIC)
endforeach()

add_subdirectory(simt)

add_library(hx_checked_copy OBJECT checked_copy.c unbacked.c)
target_link_libraries(hx_checked_copy PRIVATE hx_cuda_headers)

function(hx_emulated_module target directory)
  hx_cuda_module(${target} ${directory} ${ARGN})
  target_link_libraries(${target} PRIVATE hx_checked_copy hx_cuda_kernels_emulated)
  target_link_options(${target} PRIVATE LINKER:--wrap=hx_cuda_copy_batch,--wrap=madvise)
endfunction()

hx_emulated_module(helixkv_cuda_emulated ${emulated_dir} $<TARGET_OBJECTS:hx_cuda_runtime>)

# Copies of the module with one wait taken out, or replaced. test_runtime.py shows that the tests catch each.
function(hx_mutant name file wait)
  set(original ${PROJECT_SOURCE_DIR}/gpu/cuda/${file})
  set(directory ${CMAKE_CURRENT_BINARY_DIR}/without_wait/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  set(replacement ${ARGN} HX_OK)
  list(GET replacement 0 replacement)
  string(REPLACE "${wait}" "${replacement}" mutated "${text}")
  if(mutated STREQUAL text)
    message(FATAL_ERROR "${original} no longer holds ${wait}")
  endif()
  file(GENERATE OUTPUT ${directory}/${file} CONTENT "${mutated}")
  hx_emulated_module(without_${name} ${directory} ${directory}/${file}
                     $<FILTER:$<TARGET_OBJECTS:hx_cuda_runtime>,EXCLUDE,/${file}>)
  target_compile_options(without_${name} PRIVATE -w -O0)
  set_target_properties(without_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(without_${name} hx_cuda_runtime)
endfunction()

hx_mutant(event stream.c "HX_CUDA(device, cudaStreamWaitEvent(stream->handle, event, cudaEventWaitDefault))")
hx_mutant(lap stream.c "hx_cuda_await_event(stream->device, stream->slot_ends[stream->slot], INT64_MAX)")
hx_mutant(callback stream.c "hx_cuda_await_event(due->device, due->reached, INT64_MAX)")
hx_mutant(before_exchange exchange.c "hx_cuda_follow(agent_of(all, i)->exchange, own, own->handle)")
hx_mutant(after_exchange exchange.c "hx_cuda_follow(stream_of(all, i)->handle, agent, agent->exchange)")
hx_mutant(overlap exchange.c "all->overlaps" "(all->kind == HX_ALL_TO_ALL)")
hx_mutant(graph_join graph.c "HX_TRY(join_branches(graph))")

add_executable(cuda_workload workload.c)
target_link_libraries(cuda_workload PRIVATE hx_gpu)

# hx_emulated_test(NAME "SETTING;..." COMMAND...). runtime/emulated.h lists the settings.
function(hx_emulated_test name settings)
  hx_simt_test(NAME ${name} COMMAND ${ARGN})
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT ${settings})
endfunction()

add_executable(cuda_module test_module.c)
target_link_libraries(cuda_module PRIVATE hx_gpu PkgConfig::CMOCKA)
hx_emulated_test(cuda_module "" cuda_module)

# Run by pytest, which makes the model.
add_executable(engine_no_memory ../engine/test_no_memory.c)
target_link_libraries(engine_no_memory PRIVATE engine_rig hx_cuda_emulator)

hx_emulated_test(cuda_conformance_1_gpu EMULATED_GPUS=1 conformance cuda 1)
hx_emulated_test(cuda_conformance_4_gpus "" conformance cuda 4)
hx_emulated_test(cuda_conformance_4_ranks_on_1_gpu EMULATED_GPUS=1 conformance cuda 4)
hx_emulated_test(cuda_conformance_4_ranks_on_2_distant_gpus "EMULATED_GPUS=2;EMULATED_PEER_ACCESS=0" conformance cuda 4)
foreach(gpus 1 2 4)
  hx_emulated_test(cuda_workload_${gpus}_peers EMULATED_GPUS=${gpus} cuda_workload long)
endforeach()
foreach(gpus 2 4)
  hx_emulated_test(cuda_workload_${gpus}_distant "EMULATED_GPUS=${gpus};EMULATED_PEER_ACCESS=0" cuda_workload long)
endforeach()

# On this host's own GPUs. Without any they print the reason and are skipped.
add_test(NAME cuda_conformance_real COMMAND conformance cuda)
add_test(NAME cuda_workload_real COMMAND cuda_workload long)
set_tests_properties(cuda_conformance_real cuda_workload_real PROPERTIES LABELS cuda SKIP_RETURN_CODE 77)

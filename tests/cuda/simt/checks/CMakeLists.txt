# hx_simt_test(NAME name COMMAND ... [EXPECT regex] [ORDER order] [MODULE_DIR dir]) runs under emulation.
function(hx_simt_test)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "NAME;EXPECT;ORDER;MODULE_DIR" COMMAND)
  string(JOIN : path ${arg_MODULE_DIR} ${emulated_dir})
  set(environment LD_LIBRARY_PATH=${path})
  if(arg_ORDER)
    list(APPEND environment HX_SIMT_ORDER=${arg_ORDER})
  endif()
  add_test(NAME ${arg_NAME} COMMAND ${arg_COMMAND})
  set_tests_properties(${arg_NAME} PROPERTIES LABELS cuda-emulated TIMEOUT 600 ENVIRONMENT "${environment}")
  if(arg_EXPECT)
    set_tests_properties(${arg_NAME} PROPERTIES PASS_REGULAR_EXPRESSION "${arg_EXPECT}")
  endif()
endfunction()

# The shim exposes what it says it does.
hx_emulated_kernels(shim_check_objects shim_check.cu)
add_executable(shim_check $<TARGET_OBJECTS:shim_check_objects>)
target_link_libraries(shim_check PRIVATE hx_cuda_kernels_emulated)
hx_simt_test(NAME simt_divergent_barrier COMMAND shim_check barrier EXPECT "shim_check.cu:[0-9]+: .*deadlock")
hx_simt_test(NAME simt_divergent_shuffle COMMAND shim_check shuffle EXPECT "shim_check.cu:[0-9]+: .*deadlock")
hx_simt_test(NAME simt_poison COMMAND shim_check poison EXPECT "poison poison")
foreach(fault overrun alignment)
  hx_simt_test(NAME simt_${fault} COMMAND shim_check ${fault} EXPECT "stopped by a signal")
endforeach()
foreach(limit grid threads shared)
  hx_simt_test(NAME simt_limit_${limit} COMMAND shim_check ${limit} EXPECT "^refused")
endforeach()
hx_simt_test(NAME simt_forward COMMAND shim_check order ORDER forward EXPECT "^0:0 0:31 0:62 1:0 1:31 1:62")
hx_simt_test(NAME simt_reverse COMMAND shim_check order ORDER reverse EXPECT "^1:62 1:31 1:0 0:62 0:31 0:0")

# Other runs of the suite take the default, seeded order.
foreach(order forward reverse)
  hx_simt_test(NAME cuda_kernels_${order} COMMAND conformance cuda 1 ORDER ${order})
endforeach()

add_executable(cuda_accuracy accuracy.c ${PROJECT_SOURCE_DIR}/tests/gpu/product_cases.c
                             ${PROJECT_SOURCE_DIR}/tests/gpu/rig.c)
target_compile_options(cuda_accuracy PRIVATE -Wno-missing-field-initializers)
target_link_libraries(cuda_accuracy PRIVATE hx_gpu)
hx_simt_test(NAME cuda_kernels_accuracy COMMAND cuda_accuracy)

hx_simt_test(NAME cuda_attention COMMAND attention_check cuda)
# The oldest cards have no wgmma, and less shared memory.
hx_simt_test(NAME cuda_attention_sm_80 COMMAND ${CMAKE_COMMAND} -E env EMULATED_CAPABILITY=80
                                               $<TARGET_FILE:attention_check> cuda mixed)
include(planted_bugs.cmake)

# Where ptxas cannot follow the registers of warpgroup products, it runs them one by one, and does not call it a warning.
add_test(NAME cuda_wgmma_stays_asynchronous CONFIGURATIONS long
         COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -cubin
                 -gencode=arch=compute_90a,code=sm_90a -Xptxas=-v -o prefill.cubin ${kernel_dir}/attention_prefill.cu)
set_tests_properties(cuda_wgmma_stays_asynchronous PROPERTIES LABELS long FAIL_REGULAR_EXPRESSION "serialized|injected")

# Builds `unit` with the index-th of `file`'s `count` calls of `call` left out. The suite must then fail `check`.
function(hx_kernel_mutant name unit file call index count check)
  set(root ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(mutated ${root}/gpu/cuda/kernels/${file})
  add_custom_command(OUTPUT ${mutated}
                     COMMAND ${CMAKE_COMMAND} -DFROM=${kernel_dir}/${file} -DTO=${mutated} -DCALL=${call}
                             -DINDEX=${index} -DCOUNT=${count} -P ${CMAKE_CURRENT_SOURCE_DIR}/drop_line.cmake
                     DEPENDS ${kernel_dir}/${file} drop_line.cmake VERBATIM)
  set(sources ${mutated})
  if(NOT unit STREQUAL file)
    list(APPEND sources ${kernel_dir}/${unit})
  endif()
  hx_emulated_kernels(${name}_objects ${sources})
  target_include_directories(${name}_objects BEFORE PRIVATE ${root})
  set_target_properties(${name}_objects PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  # The mutant comes first, so the linker leaves the library's own unit out.
  hx_cuda_module(${name} ${root} $<TARGET_OBJECTS:hx_cuda_runtime> $<TARGET_OBJECTS:${name}_objects>)
  target_link_libraries(${name} PRIVATE hx_cuda_kernels_emulated)
  # Through a shell, since CTest fails any test that crashes, as a mutant well may after its first wrong answer.
  # Once grep has ended, the mutant's next report ends the suite.
  hx_simt_test(NAME ${name} COMMAND sh -c "\"$0\" cuda 1 | grep -m 1 'FAILED ${check}'" $<TARGET_FILE:conformance>
               MODULE_DIR ${root} EXPECT "FAILED ${check}")
endfunction()

hx_kernel_mutant(cuda_without_merge_barrier merge.cu merge.cu __syncthreads 1 1 merge)
hx_kernel_mutant(cuda_without_reduce_barrier rowwise.cu reduce.h __syncthreads 1 1 argmax)
hx_kernel_mutant(cuda_without_product_barrier products/grouped.cu products/grouped.cu __syncthreads 1 3 matmul)
hx_kernel_mutant(cuda_without_norm_barrier products/inputs.cu products/inputs.cu __syncthreads 1 1 matmul)
# Every case's inputs arrive by the copy kernel, so here the suite's very first one fails.
hx_kernel_mutant(cuda_without_copy_first_barrier copy.cu copy.cu __syncthreads 1 2 matmul)
hx_kernel_mutant(cuda_without_copy_second_barrier copy.cu copy.cu __syncthreads 2 2 "a batch")

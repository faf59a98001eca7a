hx_folder_uses(gpu/host/kernels)
add_library(hx_gpu_host_vector INTERFACE)

# The same sources, once for each instruction set; the CPU picks one at run time.
function(hx_vector_kernels isa)
  add_library(hx_${isa} STATIC attention.c experts.c matmul.c matmul_fp8.c rowwise.c sampling.c span.c)
  target_compile_options(hx_${isa} PRIVATE ${ARGN} -fno-math-errno)
  target_link_libraries(hx_${isa} PUBLIC hx_gpu_host_kernels)
  target_link_libraries(hx_gpu_host_vector INTERFACE hx_${isa})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  hx_vector_kernels(avx2 -mavx2 -mfma -mf16c)
  hx_vector_kernels(avx512 -mavx512f -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass loads all of a tile's inputs at once, which spills its sums to the stack.
  hx_vector_kernels(neon $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

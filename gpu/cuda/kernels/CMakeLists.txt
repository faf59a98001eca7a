# nvcc runs as a plain command. That spares the project a third language, and keeps out of compile_commands.json
# entries that clang-tidy cannot read.
find_package(CUDAToolkit REQUIRED)
include(sources.cmake)

set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++17 -O2 -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
         -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra)
if(HELIXKV_WERROR)
  list(APPEND nvcc --Werror=all-warnings)
endif()
# One PTX serves all three, and lets the driver compile for any later GPU.
list(APPEND nvcc --gpu-architecture=compute_80 --gpu-code=sm_80,sm_90,sm_100,compute_80)

foreach(name ${HX_KERNEL_NAMES})
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object}
                     COMMAND ${nvcc} -MD -MF ${object}.d -c ${HX_KERNEL_DIR}/${name}.cu -o ${object}
                     DEPENDS ${name}.cu DEPFILE ${object}.d COMMENT "Compiling ${name}.cu with nvcc" VERBATIM)
  list(APPEND objects ${object})
endforeach()

add_library(hx_cuda_kernels STATIC ${objects})
set_target_properties(hx_cuda_kernels PROPERTIES LINKER_LANGUAGE C HX_NVCC "${nvcc}")
# Whoever links this also links the CUDA runtime, in the form that it prefers.
target_link_libraries(hx_cuda_kernels INTERFACE CUDA::cublas stdc++)

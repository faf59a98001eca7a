# What bench/gpu/run builds. It needs only the CUDA toolkit and NCCL.
cmake_minimum_required(VERSION 3.20)
project(helixkv_gpu_bench LANGUAGES C)

set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
set(HELIXKV_GPU_ONLY ON CACHE BOOL "" FORCE)
# Programs find the CUDA module beside themselves.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/helixkv)
get_filename_component(root ${PROJECT_SOURCE_DIR}/../.. ABSOLUTE)
add_subdirectory(${root} helixkv)

find_package(CUDAToolkit REQUIRED QUIET)
set(CMAKE_BUILD_RPATH $ORIGIN)
include_directories(${root} ${root}/include)
add_executable(gpu_bandwidth bandwidth.c ${root}/tests/gpu/rig.c)
target_link_libraries(gpu_bandwidth PRIVATE hx_gpu CUDA::cudart_static)
add_executable(cuda_accuracy ${root}/tests/cuda/simt/checks/accuracy.c ${root}/tests/gpu/rig.c)
target_link_libraries(cuda_accuracy PRIVATE hx_gpu)
add_executable(cuda_ipc ${root}/tests/cuda/ipc_check.c)
target_link_libraries(cuda_ipc PRIVATE hx_gpu hx_gpu_ipc CUDA::cudart_static)

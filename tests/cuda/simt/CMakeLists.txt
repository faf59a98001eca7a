# The CUDA kernels, compiled as C++ against the SIMT shim. Whoever links them has C++ enabled too.
enable_language(CXX)
find_package(CUDAToolkit REQUIRED)
include(${PROJECT_SOURCE_DIR}/gpu/cuda/kernels/sources.cmake)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})
add_compile_options(-Wall -Wextra -Wshadow -Wno-unknown-pragmas -fno-strict-aliasing $<$<BOOL:${HELIXKV_WERROR}>:-Werror>)

add_library(hx_simt OBJECT cublas.cpp fiber.cpp grid.cpp instructions.cpp launch.cpp)
target_compile_options(hx_simt PRIVATE -O3 -fopenmp-simd)
# Sanitizers take a jump to another stack for the end of this one.
set_source_files_properties(fiber.cpp PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-fcf-protection=none")

# A misaligned load traps, as it does on a GPU.
function(hx_emulated_kernels target)
  add_library(${target} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_compile_options(${target} PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/simt.h -fsanitize=alignment
                                           -fsanitize-undefined-trap-on-error)
endfunction()

add_library(hx_cuda_kernels_emulated STATIC $<TARGET_OBJECTS:hx_simt>)
target_link_libraries(hx_cuda_kernels_emulated PUBLIC hx_base)
foreach(name ${HX_KERNEL_NAMES})
  hx_emulated_kernels(hx_emulated_${name} ${HX_KERNEL_DIR}/${name}.cu)
  target_sources(hx_cuda_kernels_emulated PRIVATE $<TARGET_OBJECTS:hx_emulated_${name}>)
endforeach()

# The CUDA kernels, compiled as C++ against the SIMT shim.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
link_libraries(hx_cuda_headers)
add_compile_options(-Wall -Wextra -Wshadow -Wno-unknown-pragmas -fno-strict-aliasing $<$<BOOL:${HELIXKV_WERROR}>:-Werror>)

add_library(hx_simt OBJECT fiber.cpp grid.cpp instructions.cpp launch.cpp tensor_cores.cpp)
target_compile_options(hx_simt PRIVATE -O3 -fopenmp-simd)
# A shadow stack cannot follow a jump to another fiber.
set_source_files_properties(fiber.cpp PROPERTIES COMPILE_OPTIONS -fcf-protection=none)

# A misaligned load traps, as it does on a GPU.
function(hx_emulated_kernels target)
  add_library(${target} OBJECT ${ARGN})
  list(FILTER ARGN INCLUDE REGEX "[.]cu$")
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_compile_options(${target} PRIVATE -include ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/simt.h -fsanitize=alignment
                                           -fsanitize-undefined-trap-on-error)
endfunction()

get_target_property(kernel_dir hx_cuda_kernels SOURCE_DIR)
get_target_property(kernel_files hx_cuda_kernels SOURCES)
list(TRANSFORM kernel_files PREPEND ${kernel_dir}/)
hx_emulated_kernels(hx_emulated_objects ${kernel_files})
add_library(hx_cuda_kernels_emulated STATIC $<TARGET_OBJECTS:hx_simt> $<TARGET_OBJECTS:hx_emulated_objects>)
target_link_libraries(hx_cuda_kernels_emulated PUBLIC hx_base hx_gpu_cuda_library hx_cuda_emulator)

# The module loads it by name.
add_library(hx_emulated_cublaslt SHARED cublaslt.cpp)
target_compile_options(hx_emulated_cublaslt PRIVATE -O3 -fopenmp-simd)
target_link_libraries(hx_emulated_cublaslt PRIVATE hx_base hx_cuda_emulator)
set_target_properties(hx_emulated_cublaslt PROPERTIES
  OUTPUT_NAME cublasLt
  SOVERSION ${CUDAToolkit_VERSION_MAJOR}
  LIBRARY_OUTPUT_DIRECTORY ${emulated_dir}
)
add_dependencies(hx_cuda_kernels_emulated hx_emulated_cublaslt)

add_subdirectory(checks)

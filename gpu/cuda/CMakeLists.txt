add_subdirectory(library)
add_subdirectory(kernels)
hx_folder_uses(gpu/comm gpu/device gpu/cuda/library gpu/cuda/kernels)

# Programs link only the loader, which needs no toolkit. The other sources are the module that it loads.
add_library(hx_gpu_cuda STATIC loader.c)
target_link_libraries(hx_gpu_cuda PUBLIC hx_gpu_device PRIVATE ${CMAKE_DL_LIBS})
if(NOT TARGET hx_cuda_headers)
  return()
endif()

# A module in `directory` from the back end's objects or sources; the caller adds the kernels and the CUDA libraries.
function(hx_cuda_module target directory)
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE hx_base hx_gpu_cuda_library hx_cuda_headers)
  target_link_options(${target} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/gpu/cuda/exports.map
                                        LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME helixkv_cuda LIBRARY_OUTPUT_DIRECTORY ${directory})
endfunction()

add_library(hx_cuda_runtime OBJECT communicator.c copy.c exchange.c failure.c graph.c memory.c module.c pinned.c
                                   direct_storage.c rows.c stopwatch.c stream.c)
target_link_libraries(hx_cuda_runtime PRIVATE hx_cuda_headers)

hx_cuda_module(helixkv_cuda ${PROJECT_BINARY_DIR} $<TARGET_OBJECTS:hx_cuda_runtime>)
target_link_libraries(helixkv_cuda PRIVATE hx_cuda_kernels CUDA::cudart_static)
# In the build tree, the libraries that it loads are found where the build found their headers.
set_property(TARGET helixkv_cuda APPEND PROPERTY BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR} ${NCCL_INCLUDE_DIR}/../lib)

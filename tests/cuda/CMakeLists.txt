# The real CUDA sources on the CPU. A program uses them when this directory's emulated/ is on its LD_LIBRARY_PATH.
set(emulated_dir ${CMAKE_CURRENT_BINARY_DIR}/emulated)

add_library(hx_cuda_emulator SHARED runtime/device.c runtime/graph.c runtime/memory.c runtime/nccl.c runtime/queue.c
                                    runtime/stream.c)
target_link_libraries(hx_cuda_emulator PUBLIC hx_cuda_headers Threads::Threads)
target_compile_options(hx_cuda_emulator PRIVATE -Wno-missing-prototypes) # nccl.h declares some functions with ()
target_link_options(hx_cuda_emulator PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/runtime/exports.map)
set_target_properties(hx_cuda_emulator PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${emulated_dir}
)

add_subdirectory(simt)

add_library(hx_checked_copy OBJECT checked_copy.c)
target_link_libraries(hx_checked_copy PRIVATE hx_cuda_headers)

function(hx_emulated_module target directory)
  hx_cuda_module(${target} ${directory} ${ARGN})
  target_link_libraries(${target} PRIVATE hx_checked_copy hx_cuda_kernels_emulated)
  target_link_options(${target} PRIVATE LINKER:--wrap=hx_cuda_copy_batch)
endfunction()

hx_emulated_module(helixkv_cuda_emulated ${emulated_dir} $<TARGET_OBJECTS:hx_cuda_runtime>)

hx_folder_uses(gpu/device gpu/cuda/library)
if(NOT TARGET hx_cuda_headers)
  return()
endif()

add_library(hx_cuda_kernels STATIC attention.cu attention_decode.cu attention_prefill.cu
                                   copy.cu experts.cu launcher.cu merge.cu rope.cu rowwise.cu
                                   products/blas.cu products/grouped.cu products/grouped_fp8.cu products/inputs.cu
                                   products/product.cu sampling.cu sum.cu)
target_sources(hx_cuda_kernels PRIVATE row_hash.cu rows.cu)
target_compile_options(hx_cuda_kernels PRIVATE -Xcompiler=-Wall,-Wextra $<$<BOOL:${HELIXKV_WERROR}>:--Werror=all-warnings>)
target_link_libraries(hx_cuda_kernels PRIVATE hx_base hx_gpu_cuda_library)
set_target_properties(hx_cuda_kernels PROPERTIES
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden
  EXPORT_COMPILE_COMMANDS OFF # clang-tidy cannot read nvcc's flags; it checks the emulated build of the same files
)
# wgmma needs sm_90a, whose code runs on every card that sm_90's does. Its PTX would run on no later one.
string(REGEX REPLACE "(^|;)90(;|$)" "\\190-real;90-virtual\\2" architectures "${CMAKE_CUDA_ARCHITECTURES}")
list(TRANSFORM architectures REPLACE "^90-real$" 90a-real)
set_target_properties(hx_cuda_kernels PROPERTIES CUDA_ARCHITECTURES "${architectures}")
# These are only fast while they stay in registers. HELIXKV_WERROR makes these errors.
set_source_files_properties(attention_decode.cu attention_prefill.cu products/grouped.cu products/grouped_fp8.cu
                            products/inputs.cu PROPERTIES
  COMPILE_OPTIONS -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)

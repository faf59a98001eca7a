# cmake -DNVCC=path -DROOT=source_dir -P no_spills.cmake
# Fails if an attention kernel spills registers or uses any stack, on any of the three architectures.
execute_process(COMMAND ${NVCC} -std=c++17 -I${ROOT} -I${ROOT}/include --fatbin --resource-usage
                        -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
                        -gencode=arch=compute_100,code=sm_100
                        ${ROOT}/gpu/cuda/kernels/attention.cu -o attention.fatbin
                OUTPUT_VARIABLE report ERROR_VARIABLE report RESULT_VARIABLE status)
string(REGEX MATCHALL "Compiling entry function" kernels "${report}")
string(REGEX MATCHALL " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" clean "${report}")
list(LENGTH kernels kernel_count)
list(LENGTH clean clean_count)
if(NOT status EQUAL 0 OR kernel_count EQUAL 0 OR NOT clean_count EQUAL kernel_count)
  message(FATAL_ERROR "${clean_count} of ${kernel_count} kernels stay in registers:\n${report}")
endif()
message(STATUS "all ${kernel_count} kernels stay in registers")

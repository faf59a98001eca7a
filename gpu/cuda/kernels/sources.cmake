# The kernels' sources, for nvcc and for the emulated build.
set(HX_KERNEL_DIR ${CMAKE_CURRENT_LIST_DIR})
set(HX_KERNEL_NAMES attention copy launcher matmul merge rope rowwise sum)

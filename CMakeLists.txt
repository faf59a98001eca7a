cmake_minimum_required(VERSION 3.20)
project(helixkv VERSION 0.1.0 LANGUAGES C)

option(HELIXKV_TESTS "Build the tests (needs cmocka)" OFF)
option(HELIXKV_WERROR "Treat warnings as errors" OFF)
option(HELIXKV_CUDA "Build the CUDA back end if the toolkit, cuBLAS and NCCL are found" ON)
option(HELIXKV_MPI "Build the MPI module if MPI is found" ON)
option(HELIXKV_GPU_ONLY "Build only gpu/ and its conformance suite, which need no library but CUDA's and NCCL" OFF)
set(HELIXKV_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
# Assertions guard invariants, so they stay on in every build.
set(CMAKE_C_FLAGS_RELEASE "-O2 -g")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Where programs look for the CUDA and MPI modules, after LD_LIBRARY_PATH and before the system's directories.
set(CMAKE_BUILD_RPATH $ORIGIN $ORIGIN/../lib)
set(CMAKE_INSTALL_RPATH ${CMAKE_BUILD_RPATH})
add_link_options(LINKER:--enable-new-dtags)

add_compile_definitions(_GNU_SOURCE HX_VERSION="${PROJECT_VERSION}")
# A multiply-add fused in one code path and not in another would make logits depend on the batch.
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wvla;-Wformat=2;-Wmissing-prototypes;-ffp-contract=off>")
if(HELIXKV_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-Werror>)
endif()
if(HELIXKV_SANITIZE)
  # Instrumented code takes far longer to optimize, and a report needs only line numbers.
  set(CMAKE_C_FLAGS_RELEASE "-O1 -g1")
  add_compile_definitions(HX_SANITIZED)
  add_compile_options(-fsanitize=${HELIXKV_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${HELIXKV_SANITIZE})
endif()
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

find_package(Threads REQUIRED)
include(parts.cmake)
include(gpu/cuda/toolkit.cmake)

if(HELIXKV_GPU_ONLY)
  add_subdirectory(base)
  add_subdirectory(gpu)
  enable_testing()
  list(APPEND CMAKE_BUILD_RPATH ${PROJECT_BINARY_DIR})
  add_subdirectory(tests/gpu)
  return()
endif()

find_package(PkgConfig REQUIRED)

# In order of dependence: a folder links only to those before it.
foreach(folder base gpu tiers kvstore engine proto rpc cluster client plan server embedded cli bench deploy)
  add_subdirectory(${folder})
endforeach()

if(HELIXKV_TESTS)
  enable_testing()
  list(APPEND CMAKE_BUILD_RPATH ${PROJECT_BINARY_DIR})
  add_subdirectory(tests)
  if(TARGET hx_cuda_headers)
    add_subdirectory(bench/gpu)
  endif()
endif()

# Builds kvext.ops._cpu and, if KVEXT_NVCC names a compiler, kvext.ops._cuda. setup.py drives it.
cmake_minimum_required(VERSION 3.24)
project(kvext LANGUAGES CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is GCC ${CMAKE_CXX_COMPILER_VERSION}, which is too old")
endif()

include(csrc/shared.cmake)
find_package(OpenMP REQUIRED)

pybind11_add_module(_cpu NO_EXTRAS
  csrc/cpu/module.cpp csrc/cpu/indices.cpp csrc/cpu/program.cpp
  csrc/cpu/append.cpp csrc/cpu/compact.cpp csrc/cpu/pack.cpp)
target_link_libraries(_cpu PRIVATE bind OpenMP::OpenMP_CXX)
set_target_properties(_cpu PROPERTIES UNITY_BUILD ON)

# Keep these in order from the plainest. Of a standard-library function that several builds emit,
# the linker keeps the first copy, and every later build's processor can run that one.
function(add_instruction_set name header kernels)
  list(TRANSFORM kernels REPLACE "(.+)" "csrc/cpu/\\1.cpp")
  add_library(${name} OBJECT ${kernels})
  target_compile_definitions(${name} PRIVATE KVEXT_SIMD_HEADER="cpu/simd/${header}.h")
  target_compile_options(${name} PRIVATE -fno-math-errno ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

set(kernels activate attention block_linear experts linear look_up norm quantize recurrent rope_append)
add_instruction_set(portable portable "${kernels}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_cpu PRIVATE KVEXT_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 avx2 "${kernels}" ${avx2})
  add_instruction_set(avx2vnni avx2 "attention;block_linear" ${avx2} -mavxvnni)
  add_instruction_set(avx512 avx512 "${kernels}" ${avx512})
  add_instruction_set(avx512vnni avx512 "attention;block_linear" ${avx512} -mavx512vnni)
endif()

if(KVEXT_NVCC)
  set(CMAKE_CUDA_COMPILER ${KVEXT_NVCC})
  # Machine code serves its whole major version; newer GPUs compile the PTX.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/module.cpp csrc/cuda/program.cpp ${KVEXT_CUDA_KERNELS})
  target_include_directories(_cuda PRIVATE csrc/cuda/platform)
  target_compile_definitions(_cuda PRIVATE
    KVEXT_CUDA_BUILD="nvcc ${CMAKE_CUDA_COMPILER_VERSION} for sm_80 and up")
  target_link_libraries(_cuda PRIVATE bind)
endif()

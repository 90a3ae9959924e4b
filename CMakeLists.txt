# Builds kvext.ops._cpu and, if KVEXT_NVCC names a compiler, kvext.ops._cuda. setup.py drives it.
cmake_minimum_required(VERSION 3.24)
project(kvext LANGUAGES CXX)
set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
# Microsoft's compiler has no vector types, and GCC on Windows misaligns them on the stack.
if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is ${compiler}, but must be Clang")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is GCC ${CMAKE_CXX_COMPILER_VERSION}, which is too old")
endif()

include(CheckCXXSymbolExists)
include(csrc/shared.cmake)
find_package(Threads REQUIRED)

pybind11_add_module(_cpu NO_EXTRAS
  csrc/cpu/module.cpp csrc/cpu/indices.cpp csrc/cpu/program.cpp csrc/cpu/system.cpp
  csrc/cpu/append.cpp csrc/cpu/compact.cpp csrc/cpu/pack.cpp)
target_link_libraries(_cpu PRIVATE bind Threads::Threads)
set_target_properties(_cpu PROPERTIES UNITY_BUILD ON)

# Keep these in order from the plainest. Of a standard-library function that several builds emit,
# the linker keeps the first copy, and every later build's processor can run that one.
# `macro` is what the compiler defines for a processor that has the set, if some lack it.
function(add_instruction_set name header macro kernels)
  list(TRANSFORM kernels REPLACE "(.+)" "csrc/cpu/\\1.cpp")
  add_library(${name} OBJECT ${kernels})
  target_compile_definitions(${name} PRIVATE KVEXT_SIMD_HEADER="cpu/simd/${header}.h")
  target_compile_options(${name} PRIVATE $<$<NOT:$<BOOL:${MSVC}>>:-fno-math-errno> ${ARGN})
  # `make demo` and `make sanitize` spend little time on a set that this processor cannot run.
  # It is still linked, so the module gives right results on any processor.
  if(KVEXT_THIS_CPU_ONLY AND macro)
    set(CMAKE_REQUIRED_FLAGS -march=native)
    check_cxx_symbol_exists(${macro} "" KVEXT_RUNS_${name})
    if(NOT KVEXT_RUNS_${name})
      target_compile_options(${name} PRIVATE -O0 -g0 -fno-sanitize=all)
    endif()
  endif()
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

set(kernels activate attention block_linear experts linear look_up norm quantize recurrent rope_append)
add_instruction_set(portable portable "" "${kernels}")
# The compiler is asked, because the system's own processor may not be the one that it builds for.
check_cxx_symbol_exists(__aarch64__ "" KVEXT_ARM)
check_cxx_symbol_exists(__x86_64__ "" KVEXT_X86)
if(KVEXT_ARM)
  # GCC orders instructions before it gives out registers, and then has too few for the tiles.
  add_instruction_set(neon neon "" "${kernels}" $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
elseif(KVEXT_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 avx2 __AVX2__ "${kernels}" ${avx2})
  add_instruction_set(avx2vnni avx2 __AVXVNNI__ "attention;block_linear" ${avx2} -mavxvnni)
  add_instruction_set(avx512 avx512 __AVX512VL__ "${kernels}" ${avx512})
  add_instruction_set(avx512vnni avx512 __AVX512VNNI__ "attention;block_linear" ${avx512} -mavx512vnni)
endif()

if(KVEXT_NVCC)
  set(CMAKE_CUDA_COMPILER ${KVEXT_NVCC})
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/module.cpp csrc/cuda/program.cpp ${KVEXT_CUDA_KERNELS})
  target_include_directories(_cuda PRIVATE csrc/cuda/platform)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  set_source_files_properties(csrc/cuda/module.cpp PROPERTIES COMPILE_DEFINITIONS
    "KVEXT_CUDA_BUILD=\"nvcc ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}\"")
  target_link_libraries(_cuda PRIVATE bind)
endif()

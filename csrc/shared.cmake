# What the product's build and the tests' host build of the CUDA kernels have in common.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(MSVC)  # clang-cl, to which -Wall means every warning that there is
  add_compile_options(/W4)
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
endif()
include_directories(${CMAKE_CURRENT_LIST_DIR})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_library(bind OBJECT
  ${CMAKE_CURRENT_LIST_DIR}/bind/tensor.cpp ${CMAKE_CURRENT_LIST_DIR}/bind/arguments.cpp
  ${CMAKE_CURRENT_LIST_DIR}/bind/weights.cpp ${CMAKE_CURRENT_LIST_DIR}/bind/layers.cpp)
target_link_libraries(bind PUBLIC pybind11::module)
set_target_properties(bind PROPERTIES UNITY_BUILD ON)  # pybind11 takes ten seconds a file

file(GLOB KVEXT_CUDA_KERNELS CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/cuda/*.cu)

cmake_minimum_required(VERSION 3.26)
project(hotshoe LANGUAGES NONE)

# Without a compiler hotshoe still installs, and `cpu` says that it was not built.
# A compile error is not caught here: it fails the install.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: hotshoe is installed without its CPU kernel.")
  return()
endif()
enable_language(CXX)

# The kernel is written in the vector extensions of GCC and Clang.
if(MSVC OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11))
  message(WARNING "The CPU kernel needs GCC 11 or Clang 14: hotshoe is installed without it.")
  return()
endif()

add_subdirectory(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_cpu STABLE_ABI NOMINSIZE csrc/bindings.cpp)
target_link_libraries(_cpu PRIVATE hotshoe_kernel)
install(TARGETS _cpu LIBRARY DESTINATION hotshoe)

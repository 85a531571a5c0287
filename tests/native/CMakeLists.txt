cmake_minimum_required(VERSION 3.18)
project(hotshoe_driver LANGUAGES CXX)
add_subdirectory(../../csrc kernel)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE hotshoe_kernel)

# GCC is slow to split vectors wider than the processor's.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  target_sources(driver PRIVATE wide.cpp)
  target_compile_options(driver PRIVATE -Wno-psabi)
  target_compile_definitions(driver PRIVATE HOTSHOE_WIDE)
endif()

# The same driver, for bochs.py.
add_executable(guest EXCLUDE_FROM_ALL driver.cpp guest.cpp)
target_link_libraries(guest PRIVATE hotshoe_kernel -static)

# The kernel as a static library, without Python.
option(HOTSHOE_OPENMP "Share torch's OpenMP pool where the compiler has OpenMP" ON)

add_library(hotshoe_kernel STATIC attention.cpp dispatch.cpp schedule.cpp threads.cpp)
set_target_properties(hotshoe_kernel PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(hotshoe_kernel PUBLIC cxx_std_17)
target_include_directories(hotshoe_kernel PUBLIC .)
# Masks rely on infinities and NaN, whatever CXXFLAGS says.
target_compile_options(hotshoe_kernel PRIVATE -Wall -Wextra -fno-fast-math -ffp-contract=fast -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 warns about its own AVX-512 header.
  target_compile_options(hotshoe_kernel PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
endif()

# Only these files get their instruction set's flags: dispatch.cpp picks among them at run time.
function(instruction_set name)
  target_sources(hotshoe_kernel PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" HOTSHOE_X86_64)
check_cxx_symbol_exists(__aarch64__ "" HOTSHOE_AARCH64)
instruction_set(generic)
if(HOTSHOE_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  instruction_set(avx2 ${avx2})
  instruction_set(avx512 ${avx512})
  instruction_set(avx512vnni ${avx512} -mavx512vnni)
  instruction_set(avx512bf16 ${avx512} -mavx512vnni -mavx512bf16)
elseif(HOTSHOE_AARCH64)
  instruction_set(neon)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    instruction_set(neonbf16 -march=armv8.2-a+bf16)
  endif()
endif()

find_package(Threads REQUIRED)
target_link_libraries(hotshoe_kernel PUBLIC Threads::Threads)
# torch's Linux wheels load GNU OpenMP. Any other runtime would be a second pool in the process.
if(HOTSHOE_OPENMP AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(hotshoe_kernel PUBLIC OpenMP::OpenMP_CXX)
  endif()
endif()

cmake_minimum_required(VERSION 3.18)
project(forerun LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/bindings.cpp native/blocks.cpp native/kv_cache.cpp native/kv_export.cpp native/machine.cpp
  native/matrix.cpp native/memory.cpp native/operation.cpp native/pages.cpp native/pool.cpp native/program.cpp native/states.cpp
  native/isa/portable.cpp native/operations/attention.cpp native/operations/products.cpp
  native/operations/recurrent.cpp native/operations/rowwise.cpp)
target_include_directories(_native PRIVATE native)
target_link_libraries(_native PRIVATE Threads::Threads)
# The standard headers take most of the time, so the files without kernels are compiled as one.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(native/isa/portable.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A multiply and an add that the compiler fused in one tile and not in another would break invariance.
target_compile_options(_native PRIVATE -ffp-contract=off -Wall -Wextra)

# Only these files see wider instructions, and machine.cpp asks the CPU before it calls into them.
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
else()
  set(processor "${CMAKE_SYSTEM_PROCESSOR}")
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(_native PRIVATE FORERUN_X86)
  set(instruction_sets avx2 avxvnni avx512bw avx512)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avxvnni ${avx2}) # its two instructions are in assembly
  set(avx512bw ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512 ${avx512bw} -mavx512vnni)
  if(FORERUN_EMULATED) # for .ci/emulate
    target_compile_definitions(_native PRIVATE FORERUN_EMULATED)
    target_include_directories(_native BEFORE PRIVATE tests/emulated)
    target_compile_options(_native PRIVATE -Wno-unused-function)
    set(avx512bw ${avx2} -O1 -Wno-psabi)
    set(avx512 ${avx512bw})
  endif()
elseif(processor MATCHES "^(aarch64|arm64)$")
  target_compile_definitions(_native PRIVATE FORERUN_ARM)
  set(instruction_sets neon neondot)
  set(neon -march=armv8-a)
  set(neondot -march=armv8.2-a+dotprod)
elseif(processor MATCHES ";")
  message(FATAL_ERROR "Build for one architecture at a time: set ARCHFLAGS to '-arch arm64' or '-arch x86_64'.")
endif()
foreach(isa ${instruction_sets})
  target_sources(_native PRIVATE native/isa/${isa}.cpp)
  set_source_files_properties(native/isa/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}}")
endforeach()

nanobind_add_module(_numerics NOMINSIZE NB_SUPPRESS_WARNINGS native/numerics_bindings.cpp)
# Without traps, the exponential's choices become vector operations. That changes no result.
target_compile_options(_numerics PRIVATE -O3 -ffp-contract=off -fno-trapping-math -Wall -Wextra)

# For a model's fingerprint, which must tell the kernels of two development builds apart.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp native/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source CMakeLists.txt ${sources})
  get_filename_component(source "${source}" ABSOLUTE)
  file(SHA256 "${source}" own)
  string(APPEND digests ${own})
endforeach()
string(SHA256 digest ${digests})
target_compile_definitions(_numerics PRIVATE FORERUN_SOURCES="${digest}")

function(install_module module package)
  install(TARGETS ${module} LIBRARY DESTINATION ${package})
  # mypy reads the types from build/stubs. Making them imports the module, which a build for another CPU cannot.
  if(SKBUILD AND NOT CMAKE_CROSSCOMPILING AND processor STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
    file(MAKE_DIRECTORY ${CMAKE_SOURCE_DIR}/build/stubs/${package})
    nanobind_add_stub(${module}_stub MODULE ${module} DEPENDS ${module} PYTHON_PATH $<TARGET_FILE_DIR:${module}>
      OUTPUT ${CMAKE_SOURCE_DIR}/build/stubs/${package}/${module}.pyi)
  endif()
endfunction()
install_module(_native forerun/engines/cpu)
install_module(_numerics forerun/numerics)

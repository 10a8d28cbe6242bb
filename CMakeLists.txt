# For FetchContent and add_subdirectory. It gives the same targets as find_package(vmmpool):
#
# vmmpool::vmmpool  the shared library and its headers
# vmmpool::wrap     sends a target's cudaMalloc and cudaFree to the pool, with no source change
#
# It installs nothing: `make install` does that.
cmake_minimum_required(VERSION 3.18...3.31)

# A process has one pool, so a copy that the build already has is kept.
if(TARGET vmmpool::vmmpool)
  return()
endif()

file(STRINGS Cargo.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(vmmpool VERSION ${version} LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "vmmpool runs on Linux only")
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  message(FATAL_ERROR "vmmpool is not cross-compiled here: install it for the target, and use find_package")
endif()
find_program(VMMPOOL_CARGO cargo PATHS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin" DOC "Rust's cargo")
if(NOT VMMPOOL_CARGO)
  message(FATAL_ERROR
    "Building vmmpool needs Rust, and `cargo` was not found: install it with rustup, or set VMMPOOL_CARGO")
endif()
set(VMMPOOL_CARGO_PROFILE release CACHE STRING "The cargo profile of the pool, whatever the build type")
set(VMMPOOL_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/target" CACHE PATH "Where cargo builds; builds may share it")

string(REGEX REPLACE "^dev$" "debug" profile_folder "${VMMPOOL_CARGO_PROFILE}")
set(library "${PROJECT_BINARY_DIR}/lib/libvmmpool.so.1")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

# It always runs, since only cargo knows what is stale. An unchanged copy makes nothing link again.
add_custom_target(vmmpool_cargo
  COMMAND "${VMMPOOL_CARGO}" build --locked --lib --package vmmpool
    --profile "${VMMPOOL_CARGO_PROFILE}" --target-dir "${VMMPOOL_CARGO_TARGET_DIR}"
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different
    "${VMMPOOL_CARGO_TARGET_DIR}/${profile_folder}/libvmmpool.so" "${library}"
  BYPRODUCTS "${library}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

add_library(vmmpool::vmmpool SHARED IMPORTED GLOBAL)
add_dependencies(vmmpool::vmmpool vmmpool_cargo)
set_target_properties(vmmpool::vmmpool PROPERTIES
  IMPORTED_LOCATION "${library}"
  IMPORTED_SONAME libvmmpool.so.1
  INTERFACE_INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/include")

file(GLOB wrap_sources CONFIGURE_DEPENDS tools/interpose/*.[ch])
list(FILTER wrap_sources EXCLUDE REGEX "/preload[^/]*$")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${wrap_sources})

# Macros make the wrappers' names, so the preprocessor is asked for them.
execute_process(COMMAND "${CMAKE_C_COMPILER}" -E -P -Iinclude tools/interpose/wrap.c
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE expanded ERROR_VARIABLE complaint)
string(REGEX MATCHALL "__wrap_[A-Za-z0-9_]+" wrap_options "${expanded}")
if(NOT wrap_options)
  message(FATAL_ERROR "${CMAKE_C_COMPILER} could not preprocess vmmpool's wrap.c: ${complaint}")
endif()
list(REMOVE_DUPLICATES wrap_options)
list(TRANSFORM wrap_options REPLACE "^__wrap_" "--wrap=")
# This brings the hooks in even where the first cudaMalloc comes later on the link line.
list(PREPEND wrap_options --undefined=__wrap_cudaMalloc)
list(TRANSFORM wrap_options REPLACE ".+" "$<HOST_LINK:LINKER:\\0>")

add_library(vmmpool_wrap STATIC EXCLUDE_FROM_ALL ${wrap_sources})
add_library(vmmpool::wrap ALIAS vmmpool_wrap)
# Link-time optimization does not follow --wrap, and a unity build would join the files' static names.
set_target_properties(vmmpool_wrap PROPERTIES
  C_STANDARD 11 C_EXTENSIONS ON POSITION_INDEPENDENT_CODE ON INTERPROCEDURAL_OPTIMIZATION OFF UNITY_BUILD OFF)
target_compile_options(vmmpool_wrap PRIVATE -O2)
target_link_libraries(vmmpool_wrap PUBLIC vmmpool::vmmpool pthread ${CMAKE_DL_LIBS})
target_link_options(vmmpool_wrap INTERFACE ${wrap_options})

cmake_minimum_required(VERSION 3.18)
project(drop_in LANGUAGES CUDA)

find_package(vmmpool REQUIRED)

# By the linker. This works with the static CUDA runtime, the default, and with the shared one.
add_executable(wrapped main.cu)
target_link_libraries(wrapped PRIVATE vmmpool::wrap)

# By the loader, with the shared runtime only: vmmpool run -- ./plain
add_executable(plain main.cu)
set_target_properties(plain PROPERTIES CUDA_RUNTIME_LIBRARY Shared)

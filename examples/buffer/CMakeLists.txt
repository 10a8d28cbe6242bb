cmake_minimum_required(VERSION 3.18)
project(buffer LANGUAGES CXX)

find_package(vmmpool 0.1 REQUIRED)

add_executable(buffer main.cpp)
target_compile_features(buffer PRIVATE cxx_std_17)
target_link_libraries(buffer PRIVATE vmmpool::vmmpool)

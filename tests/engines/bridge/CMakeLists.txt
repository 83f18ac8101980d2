cmake_minimum_required(VERSION 3.14)
project(bridge C CXX)
include_directories(../../../engine/kernels)
add_subdirectory("${LLAMA_SOURCE}" llama.cpp)
target_compile_options(llama PRIVATE -O0)  # Only ggml's kernels matter here, and this halves the compile.
add_executable(bridge bridge.cpp)
target_link_libraries(bridge llama)

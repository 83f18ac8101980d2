cmake_minimum_required(VERSION 3.21)
project(bridge C CXX)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(LLAMA_BUILD_MTMD OFF CACHE BOOL "")
add_subdirectory(../../../engine engine)
target_compile_options(llama PRIVATE -O0)  # It only lays out the graph, and this halves the compile.
add_executable(bridge bridge.cpp)
target_link_libraries(bridge llama ${CMAKE_DL_LIBS})

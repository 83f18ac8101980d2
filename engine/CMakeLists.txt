# Builds the package trimtab_engine: llama.cpp with Trimtab's patches and kernels, its bindings and its converter.

cmake_minimum_required(VERSION 3.21)
project(trimtab_engine NONE)
option(TRIMTAB_NATIVE "Compile for this processor alone" OFF)
option(TRIMTAB_NEEDS_ENGINE "Fail where llama.cpp cannot be compiled" OFF)

set(package trimtab_engine)
function(ship folder)
  install(${ARGN} DESTINATION ${package}/${folder} COMPONENT trimtab)
endfunction()

ship(. FILES ${CMAKE_BINARY_DIR}/__init__.py)
ship(recipe FILES CMakeLists.txt __init__.py.in pin.json pyproject.toml runs.cpp source.py variants.cmake)
ship(recipe DIRECTORY kernels patches)

if(SKBUILD_STATE STREQUAL "editable")
  cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH checkout)
  file(WRITE ${CMAKE_BINARY_DIR}/trimtab.pth "${checkout}/src\n")
  install(FILES ${CMAKE_BINARY_DIR}/trimtab.pth DESTINATION . COMPONENT trimtab)
endif()

# The sampler, the gateway and the plug-ins need no engine, so a machine without a compiler can still have them.
include(CheckLanguage)
if(TRIMTAB_NEEDS_ENGINE OR NOT "$ENV{TRIMTAB_NO_ENGINE}")
  check_language(CXX)
  set(can_compile ${CMAKE_CXX_COMPILER})
endif()
if(NOT can_compile)
  unset(CMAKE_CXX_COMPILER CACHE)
  if(TRIMTAB_NEEDS_ENGINE)
    message(FATAL_ERROR "Trimtab's engine needs a C++ compiler, such as g++. Install one, or name yours in CXX.")
  endif()
  message(WARNING "Installing Trimtab without llama.cpp. `trimtab build-engine` adds it.")
  configure_file(__init__.py.in __init__.py @ONLY)
  return()
endif()
enable_language(C CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/source.py prepare ${CMAKE_BINARY_DIR}
  OUTPUT_VARIABLE ENGINE_NAME OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
set(bindings ${CMAKE_BINARY_DIR}/source)
set(llama ${bindings}/vendor/llama.cpp)

set(BUILD_SHARED_LIBS ON)
set(LLAMA_BUILD_MTMD ON CACHE BOOL "")
set(MTMD_VIDEO OFF CACHE BOOL "")  # It would start ffmpeg.
foreach(rival BLAS ACCELERATE LLAMAFILE CPU_REPACK)  # Our kernels do their work, and they would round otherwise.
  set(GGML_${rival} OFF CACHE BOOL "" FORCE)
endforeach()
if(NOT TRIMTAB_NATIVE AND CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|aarch64")
  set(GGML_NATIVE OFF CACHE BOOL "")
  set(GGML_BACKEND_DL ON CACHE BOOL "")
  set(GGML_CPU_ALL_VARIANTS ON CACHE BOOL "")
  set(GGML_CPU_VARIANTS_FILE ${PROJECT_SOURCE_DIR}/variants.cmake)
endif()

set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)  # A wheel has no links, and would hold each library three times.
set(CMAKE_INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-w>)  # Thousands of lines of warnings would bury an error.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-gnu-unique>)  # Or another llama.cpp would share statics.
add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-ffp-contract=off>)  # Or each compiler fuses what it likes.
# Or a compiler may join a sine and a cosine into a call that is not in elementary.c.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fno-builtin-sinf;-fno-builtin-cosf>")
set(ENV{GIT_DIR} ${CMAKE_BINARY_DIR}/none)  # Or llama.cpp takes Trimtab's commit for its own, and recompiles at each.
add_subdirectory(${llama} llama.cpp)

target_sources(llama PRIVATE runs.cpp)
add_library(elementary OBJECT kernels/elementary.c)
set_target_properties(elementary PROPERTIES POSITION_INDEPENDENT_CODE ON)

foreach(library llama mtmd ggml ggml-base ${GGML_AVAILABLE_BACKENDS})
  if(NOT TARGET ${library})
    continue()
  endif()
  if(library MATCHES "^ggml-cpu")
    target_sources(${library} PRIVATE kernels/kernels.cpp kernels/portability.cpp)
    target_include_directories(${library} PRIVATE kernels)
  endif()
  if(library MATCHES "^(llama|ggml-base|ggml-cpu)")
    target_sources(${library} PRIVATE $<TARGET_OBJECTS:elementary>)
  endif()
  # The loader knows a library by its name, so ours must differ from any other llama.cpp's that it can find.
  get_target_property(kind ${library} TYPE)
  if(kind STREQUAL "SHARED_LIBRARY")
    set_target_properties(${library} PROPERTIES OUTPUT_NAME trimtab-${library})
  endif()
  if(library STREQUAL "ggml-cuda")  # The toolkit's libraries are seldom where the loader looks.
    find_package(CUDAToolkit REQUIRED)
    set_property(TARGET ${library} APPEND PROPERTY INSTALL_RPATH $<TARGET_FILE_DIR:CUDA::cudart>)
  endif()
  set_target_properties(${library} PROPERTIES PUBLIC_HEADER "" PRIVATE_HEADER "")
  ship(lib TARGETS ${library})
endforeach()

get_property(variants GLOBAL PROPERTY TRIMTAB_VARIANTS)
list(JOIN variants " " variant_names)
list(TRANSFORM GGML_AVAILABLE_BACKENDS REPLACE "^ggml-" "" OUTPUT_VARIABLE back_ends)
list(FILTER back_ends EXCLUDE REGEX "^cpu")
list(JOIN back_ends " " back_end_names)
configure_file(__init__.py.in __init__.py @ONLY)
foreach(module _ctypes_extensions llama_cpp mtmd_cpp)
  ship(. FILES ${bindings}/llama_cpp/${module}.py)
endforeach()
ship(converter DIRECTORY ${llama}/conversion ${llama}/gguf-py/gguf)
ship(licenses/llama-cpp-python FILES ${bindings}/LICENSE.md)
ship(licenses/llama.cpp FILES ${llama}/LICENSE ${llama}/licenses/LICENSE-jsonhpp)
foreach(part gguf-py vendor/hash/rotate-bits vendor/hash/sha256 vendor/hash/xxhash)
  file(GLOB license ${llama}/${part}/LICENSE*)
  ship(licenses/llama.cpp/${part} FILES ${license})
endforeach()

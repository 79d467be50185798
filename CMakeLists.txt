cmake_minimum_required(VERSION 3.20...3.31)
project(paceline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(PACELINE_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined or thread")
if(PACELINE_SANITIZE)
  add_compile_options(-fsanitize=${PACELINE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS PACELINE_SANITIZED)
  add_link_options(-fsanitize=${PACELINE_SANITIZE})
endif()

# No -march flag: a wheel runs on any CPU of its architecture, and picks instructions at run time.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS native/core/*.cpp)
add_library(core STATIC ${core_sources})
target_include_directories(core PUBLIC native)
target_compile_options(core PRIVATE -Wall -Wextra)
target_link_libraries(core PUBLIC Threads::Threads)

# native/bindings/NAME.cpp becomes paceline._native.NAME, so a process loads only what it uses.
# Its further parts are in native/bindings/NAME/.
file(GLOB bindings CONFIGURE_DEPENDS native/bindings/*.cpp)
foreach(source ${bindings})
  get_filename_component(name ${source} NAME_WE)
  file(GLOB parts CONFIGURE_DEPENDS native/bindings/${name}/*.cpp)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN paceline ${source} ${parts})
  target_link_libraries(${name} PRIVATE core)
  install(TARGETS ${name} LIBRARY DESTINATION paceline/_native)
endforeach()

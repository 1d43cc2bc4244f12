# Every dependency of libwarpfit.so is used as headers only, so that it needs nothing at run time.

include(FetchContent)
find_package(Threads REQUIRED)

# warpfit_headers(<name> <header> <repository> <tag> <folder>) makes the target headers::<name>
# from the installed <header> or, if there is none, from <folder> of a pinned checkout.
function(warpfit_headers name header repository tag folder)
  find_path(WARPFIT_${name}_INCLUDE "${header}")
  set(include "${WARPFIT_${name}_INCLUDE}")
  if(NOT include)
    message(STATUS "${header} is not installed: fetching ${name} ${tag}")
    FetchContent_Declare(${name} GIT_REPOSITORY "${repository}" GIT_TAG "${tag}" GIT_SHALLOW ON
                         SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${name})
    set(include "${${name}_SOURCE_DIR}/${folder}")
  endif()
  add_library(headers::${name} INTERFACE IMPORTED)
  target_include_directories(headers::${name} INTERFACE "${include}")
  target_compile_definitions(headers::${name} INTERFACE ${ARGN})
endfunction()

warpfit_headers(fmt fmt/format.h https://github.com/fmtlib/fmt 10.2.1 include)
warpfit_headers(xxhash xxhash.h https://github.com/Cyan4973/xxHash v0.8.2 . XXH_INLINE_ALL)
warpfit_headers(msgpack msgpack.hpp https://github.com/msgpack/msgpack-c cpp-6.1.1 include
                MSGPACK_NO_BOOST)
warpfit_headers(json nlohmann/json.hpp https://github.com/nlohmann/json v3.11.3 single_include)
warpfit_headers(toml toml++/toml.h https://github.com/marzer/tomlplusplus v3.4.0 include)

# Used as headers only, fmt takes two thirds of the build's time.
if(WARPFIT_fmt_INCLUDE)
  file(STRINGS "${WARPFIT_fmt_INCLUDE}/fmt/core.h" is_fmt_9 REGEX "define FMT_VERSION 9")
endif()
if(is_fmt_9)
  add_library(warpfit_fmt STATIC "${CMAKE_CURRENT_LIST_DIR}/fmt.cpp")
  target_include_directories(warpfit_fmt SYSTEM PRIVATE "${WARPFIT_fmt_INCLUDE}")
  set_target_properties(warpfit_fmt PROPERTIES COMPILE_OPTIONS "")  # The plugin has no sanitizer.
  target_link_libraries(headers::fmt INTERFACE warpfit_fmt)
else()
  target_compile_definitions(headers::fmt INTERFACE FMT_HEADER_ONLY)
endif()

# CUDA's headers come from a toolkit, or from NVIDIA's wheels in the Python environment.
find_package(Python 3.10 COMPONENTS Interpreter QUIET)
set(WARPFIT_SITE_PACKAGES "")
if(Python_FOUND)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(sys.path), end='')"
                  OUTPUT_VARIABLE WARPFIT_SITE_PACKAGES)
endif()
add_library(headers::cuda INTERFACE IMPORTED)
foreach(header cudaTypedefs.h nvrtc.h nvtx3/nvToolsExt.h)
  string(MAKE_C_IDENTIFIER "WARPFIT_${header}_INCLUDE" include)
  find_path(${include} ${header}
            HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda ${WARPFIT_SITE_PACKAGES}
            PATH_SUFFIXES include nvidia/cu13/include nvidia/cuda_runtime/include
                          nvidia/cuda_nvrtc/include nvidia/nvtx/include)
  if(NOT ${include})
    message(FATAL_ERROR "${header} was not found. Set CUDA_HOME to a CUDA 12 or 13 toolkit, or run: "
                        "pip install nvidia-cuda-runtime nvidia-cuda-nvrtc nvidia-nvtx")
  endif()
  target_include_directories(headers::cuda INTERFACE "${${include}}")
endforeach()

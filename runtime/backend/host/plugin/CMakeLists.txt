# LLVM's own CMake packages fail unless every one of its tools is installed, so look for the files.
set(WARPFIT_LLVM_ROOT /usr/lib/llvm-19 CACHE PATH "Where Clang and LLVM 19 are installed")
set(llvm HINTS "${WARPFIT_LLVM_ROOT}" NO_DEFAULT_PATH PATH_SUFFIXES include lib lib64)
find_path(WARPFIT_LLVM_INCLUDE llvm/ExecutionEngine/Orc/Core.h ${llvm})
find_path(WARPFIT_CLANG_INCLUDE clang/Frontend/CompilerInstance.h ${llvm})
find_library(WARPFIT_LLVM_LIBRARY LLVM-19 ${llvm})
find_library(WARPFIT_CLANG_LIBRARY NAMES libclang-cpp.so.19.1 ${llvm})
find_path(WARPFIT_BOOST_INCLUDE boost/context/detail/fcontext.hpp)
find_library(WARPFIT_BOOST_LIBRARY NAMES libboost_context.a boost_context)
foreach(part LLVM_INCLUDE CLANG_INCLUDE LLVM_LIBRARY CLANG_LIBRARY BOOST_INCLUDE BOOST_LIBRARY)
  if(NOT WARPFIT_${part})
    message(STATUS "Building without the host back end: WARPFIT_${part} was not found. It needs "
                   "llvm-19-dev, libclang-19-dev, libclang-cpp19-dev and libboost-context-dev.")
    return()
  endif()
endforeach()

# Sanitizers cannot follow fibers that are dropped halfway, and the kernels on them have none.
foreach(property COMPILE_OPTIONS LINK_OPTIONS)
  get_directory_property(options ${property})
  list(FILTER options EXCLUDE REGEX "sanitize|frame-pointer|^-[Og]1$")
  set_directory_properties(PROPERTIES ${property} "${options}")
endforeach()

add_library(warpfit_host MODULE barriers.cpp buffers.cpp compiler.cpp copy_engine.cpp emulator.cpp
                                guarded_memory.cpp intrinsics.cpp linker.cpp shared_memory.cpp
                                signals.cpp table.cpp tensor_cores.cpp worker.cpp)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH host)
warpfit_embed(warpfit_host host_shim "${host}" "${host}/shim/cuda.cuh" "${host}/shim/half.cuh"
              "${host}/shim/math.cuh")
set_target_properties(warpfit_host PROPERTIES OUTPUT_NAME warpfit-host
                                              INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(warpfit_host PRIVATE "${PROJECT_SOURCE_DIR}"
                                                "${PROJECT_SOURCE_DIR}/runtime/include")
target_include_directories(warpfit_host SYSTEM PRIVATE "${WARPFIT_LLVM_INCLUDE}"
                           "${WARPFIT_CLANG_INCLUDE}" "${WARPFIT_BOOST_INCLUDE}")
target_link_libraries(warpfit_host PRIVATE "${WARPFIT_CLANG_LIBRARY}" "${WARPFIT_LLVM_LIBRARY}"
                      "${WARPFIT_BOOST_LIBRARY}" headers::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(warpfit_host PRIVATE LINKER:--no-undefined
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

include(GNUInstallDirs)
install(TARGETS warpfit_host LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(TARGETS warpfit_host LIBRARY DESTINATION warpfit COMPONENT python EXCLUDE_FROM_ALL)

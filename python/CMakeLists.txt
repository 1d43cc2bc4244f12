find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED HINTS ${WARPFIT_SITE_PACKAGES} PATH_SUFFIXES pybind11/share/cmake/pybind11)
# Distributions' own dlpack.h is too old for the exchange API.
find_path(WARPFIT_DLPACK_INCLUDE dlpack/dlpack.h HINTS ${WARPFIT_SITE_PACKAGES}
          PATH_SUFFIXES tvm_ffi/include NO_DEFAULT_PATH)
if(NOT WARPFIT_DLPACK_INCLUDE)
  message(FATAL_ERROR "dlpack.h was not found. Run: pip install apache-tvm-ffi")
endif()

pybind11_add_module(_native NO_EXTRAS binding/arguments.cpp binding/deploy.cpp binding/inspect.cpp
                                      binding/model.cpp binding/module.cpp)
target_include_directories(_native PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(_native SYSTEM PRIVATE "${WARPFIT_DLPACK_INCLUDE}")
target_link_libraries(_native PRIVATE warpfit)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS _native LIBRARY DESTINATION warpfit COMPONENT python EXCLUDE_FROM_ALL)
# A wheel cannot hold links, so the library goes in once, under the name that the binding asks for.
install(PROGRAMS "$<TARGET_FILE:warpfit>" RENAME "$<TARGET_SONAME_FILE_NAME:warpfit>"
        DESTINATION warpfit COMPONENT python EXCLUDE_FROM_ALL)

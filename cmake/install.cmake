# What `cmake --install` gives C and C++ users. Nothing in it names the prefix, so it can be moved.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/warpfit")
file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
file(RELATIVE_PATH lib_to_include "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")

set_target_properties(warpfit_prewarm PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS warpfit_prewarm)
install(TARGETS warpfit EXPORT warpfit INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY runtime/include/ TYPE INCLUDE)
install(FILES NOTICES.txt DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/warpfit")
# Only to be read: a built-in's declaration says how to call it. The library has its own copy.
install(DIRECTORY templates DESTINATION "${CMAKE_INSTALL_DATADIR}/warpfit")

# The library needs no other package, so its exported target is the whole configuration.
install(EXPORT warpfit NAMESPACE warpfit:: FILE warpfitConfig.cmake DESTINATION "${package}")
write_basic_package_version_file(warpfitConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/warpfitConfigVersion.cmake" DESTINATION "${package}")

configure_file(cmake/warpfit.pc.in warpfit.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/warpfit.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

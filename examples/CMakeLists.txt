add_executable(example_dlopen dlopen.c)
target_include_directories(example_dlopen PRIVATE "${PROJECT_SOURCE_DIR}/runtime/include")
target_link_libraries(example_dlopen PRIVATE m ${CMAKE_DL_LIBS})
add_dependencies(example_dlopen warpfit)

add_executable(example_graph graph.cpp)
target_link_libraries(example_graph PRIVATE warpfit::warpfit)
set_target_properties(example_graph PROPERTIES CXX_STANDARD 17)  # All that warpfit.hpp needs.

add_executable(example_train train.cpp)
target_link_libraries(example_train PRIVATE warpfit::warpfit)

add_executable(example_generate generate.c)
target_link_libraries(example_generate PRIVATE warpfit::warpfit)

set(cache "${CMAKE_CURRENT_BINARY_DIR}/cache")
add_test(NAME examples.empty_cache COMMAND "${CMAKE_COMMAND}" -E rm -rf "${cache}")
add_test(NAME examples.dlopen COMMAND example_dlopen $<TARGET_FILE:warpfit>)
add_test(NAME examples.graph COMMAND example_graph "${CMAKE_CURRENT_SOURCE_DIR}/axpy.cu")
add_test(NAME examples.train COMMAND example_train)
set_tests_properties(examples.train PROPERTIES FIXTURES_REQUIRED example_cache
                     ENVIRONMENT "WARPFIT_CACHE=${cache};WARPFIT_MODE=default")
set_tests_properties(examples.empty_cache PROPERTIES FIXTURES_SETUP example_cache)
set_tests_properties(examples.dlopen examples.graph PROPERTIES FIXTURES_REQUIRED example_cache
                     ENVIRONMENT "WARPFIT_CACHE=${cache};WARPFIT_MODE=tune")
set_tests_properties(examples.graph PROPERTIES FAIL_REGULAR_EXPRESSION "wrong"
                     PASS_REGULAR_EXPRESSION "y = 105 .*1 tuned, 60 launches, [45] graph replays")

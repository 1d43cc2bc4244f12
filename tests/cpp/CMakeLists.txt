find_package(GTest REQUIRED)
include(GoogleTest)

# Tests spend their time in the library, and GoogleTest's templates are slow to optimize.
add_compile_options(-O0)

# The tests of a label are built by the target <label>_tests. CI runs `core` under AddressSanitizer
# and UndefinedBehaviorSanitizer, and `concurrent` under ThreadSanitizer.
add_custom_target(core_tests)
add_custom_target(concurrent_tests)

# warpfit_test(<name> [SERIAL] [LABELS <label>...] SOURCES <file>... LIBRARIES <target>...)
#
# Each test gets a process of its own, so it may fork before it has touched a GPU.
function(warpfit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg SERIAL "" "LABELS;SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  foreach(label IN LISTS arg_LABELS)
    add_dependencies(${label}_tests ${name})
  endforeach()
  string(JOIN + label ${name} ${arg_LABELS})  # Discovery would flatten a list.
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES LABELS "${label}" RUN_SERIAL ${arg_SERIAL} TIMEOUT 300)
endfunction()

warpfit_test(spec_test LABELS core LIBRARIES warpfit_core
             SOURCES spec/declaration_test.cpp spec/expression_test.cpp spec/space_test.cpp)
if(TARGET warpfit_host)
  warpfit_test(host_test LABELS core concurrent LIBRARIES warpfit_host_loader
               SOURCES host/backend_test.cpp)
  warpfit_test(emulation_test LABELS core LIBRARIES warpfit_host_loader
               SOURCES host/emulation_test.cpp)
endif()

# These use only the public interface, on the GPU if there is one.
add_library(api_fixture STATIC api/fixture.cpp)
target_include_directories(api_fixture PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(api_fixture PUBLIC warpfit::warpfit GTest::gmock)
warpfit_test(api_test LABELS core LIBRARIES api_fixture
             SOURCES api/call_test.cpp api/contest_test.cpp api/description_test.cpp api/guest_test.cpp
                     api/process_test.cpp api/region_test.cpp api/settings_test.cpp api/tuning_test.cpp)
warpfit_test(concurrency_test LABELS core concurrent LIBRARIES api_fixture
             SOURCES api/concurrency_test.cpp)
# No label: a sanitizer cannot live with the memory limit that one of these sets.
warpfit_test(exclusive_test SERIAL LIBRARIES api_fixture ${CMAKE_DL_LIBS}
             SOURCES api/exclusive_test.cpp)

add_subdirectory(cache)
add_subdirectory(deploy)

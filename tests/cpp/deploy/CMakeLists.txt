add_library(readers STATIC readers.cpp)
target_link_libraries(readers PUBLIC warpfit_core headers::xxhash)

warpfit_test(workload_test LABELS core LIBRARIES readers
             SOURCES cards_test.cpp compatibility_test.cpp readers_test.cpp workload_test.cpp)
target_compile_definitions(workload_test PRIVATE VERSION_1="${CMAKE_CURRENT_SOURCE_DIR}/version-1")
warpfit_test(prewarm_test LABELS core concurrent LIBRARIES api_fixture SOURCES prewarm_test.cpp)
file(ARCHIVE_EXTRACT INPUT "${CMAKE_CURRENT_SOURCE_DIR}/version-1/decoder.tar.gz")
warpfit_test(model_test LABELS core concurrent LIBRARIES api_fixture
             SOURCES bucket_test.cpp model_test.cpp)
target_compile_definitions(model_test PRIVATE EXPORTED_DECODER="${CMAKE_CURRENT_BINARY_DIR}/decoder")

# fuzz.cpp says how to build and run it.
if(WARPFIT_SANITIZE MATCHES fuzzer-no-link)
  add_executable(fuzz fuzz.cpp)
  target_link_libraries(fuzz PRIVATE readers)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()

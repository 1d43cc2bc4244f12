warpfit_test(cache_test LABELS core LIBRARIES warpfit_cache headers::xxhash
             SOURCES artifact_test.cpp bundle_test.cpp record_test.cpp store_test.cpp)
warpfit_test(cache_sharing_test LABELS core concurrent LIBRARIES warpfit_cache headers::xxhash
             SOURCES sharing_test.cpp)

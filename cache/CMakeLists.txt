add_library(warpfit_cache STATIC bundle.cpp file.cpp folder.cpp key.cpp layer.cpp legacy.cpp
                                 lock.cpp maintenance.cpp record.cpp store.cpp)
target_include_directories(warpfit_cache PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(warpfit_cache PRIVATE headers::fmt headers::msgpack headers::xxhash
                                            Threads::Threads)

add_executable(benchmark_dispatch dispatch.cpp)
target_link_libraries(benchmark_dispatch PRIVATE warpfit::warpfit headers::cuda headers::fmt ${CMAKE_DL_LIBS})

add_executable(benchmark_deployment deployment.cpp)
target_link_libraries(benchmark_deployment PRIVATE warpfit::warpfit warpfit_cache headers::cuda
                                                   headers::fmt Threads::Threads ${CMAKE_DL_LIBS})

add_executable(benchmark_exported exported.cpp)
target_link_libraries(benchmark_exported PRIVATE warpfit::warpfit warpfit_core)

add_subdirectory(backend/host)

# Everything but the C boundary, so that tests can reach inside.
add_library(warpfit_core STATIC
  backend/cuda/cuda.cpp backend/cuda/driver.cpp backend/cuda/graph.cpp backend/cuda/nvrtc.cpp
  backend/cuda/params.cpp backend/cuda/resources.cpp
  deploy/artifacts.cpp deploy/entry.cpp deploy/prewarm.cpp deploy/recorder.cpp deploy/stand_in.cpp
  deploy/workload.cpp
  dispatch/recording.cpp dispatch/region.cpp dispatch/runtime.cpp dispatch/settings.cpp
  dispatch/shortcut.cpp dispatch/template.cpp dispatch/variant.cpp
  inspect/inspect.cpp
  model/decoder.cpp model/export.cpp model/generator.cpp model/model.cpp model/program.cpp
  model/safetensors.cpp model/schedule.cpp model/session.cpp model/variants.cpp
  plan/blueprint.cpp plan/device.cpp plan/launch.cpp plan/plan.cpp
  spec/call.cpp spec/conditions.cpp spec/declaration.cpp spec/describe.cpp spec/directives.cpp
  spec/expression.cpp spec/expression_parser.cpp spec/fields.cpp spec/flags.cpp spec/generate.cpp
  spec/host_code.cpp spec/includes.cpp spec/layout.cpp spec/macros.cpp spec/signatures.cpp
  spec/space.cpp spec/text.cpp spec/tokens.cpp
  support/profiler.cpp support/threads.cpp
  tune/bench.cpp tune/budget.cpp tune/compare.cpp tune/contest.cpp tune/invent.cpp tune/numbers.cpp
  tune/sample.cpp tune/search.cpp)
target_include_directories(warpfit_core PUBLIC "${PROJECT_SOURCE_DIR}" include)
target_link_libraries(warpfit_core
  PUBLIC warpfit_cache headers::fmt Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE warpfit_host_loader headers::cuda headers::json headers::toml)
# Nearly every file uses fmt, whose header takes longer to read than the file itself.
target_precompile_headers(warpfit_core PRIVATE <fmt/ranges.h> <algorithm> <filesystem> <functional>
                                               <map> <memory> <mutex> <vector>)

file(GLOB_RECURSE templates CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/templates/*.cu"
                                              "${PROJECT_SOURCE_DIR}/templates/*.cuh")
# The Python package hands these over with the templates that it generates or exports.
list(FILTER templates EXCLUDE REGEX "templates/(lib/fused|export)/")
warpfit_embed(warpfit_core embedded_templates "${PROJECT_SOURCE_DIR}/templates" ${templates})

add_library(warpfit SHARED api/boundary.cpp api/deploy.cpp api/inspect.cpp api/model.cpp
                           api/region.cpp api/runtime.cpp api/template.cpp)
add_library(warpfit::warpfit ALIAS warpfit)
target_include_directories(warpfit PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_definitions(warpfit PRIVATE WARPFIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(warpfit PRIVATE warpfit_core)
# Threads and thread-local storage may outlive a dlclose, so the library is never unloaded.
target_link_options(warpfit PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map"
                                    "LINKER:-z,nodelete")
set_target_properties(warpfit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
if(TARGET warpfit_host)
  add_dependencies(warpfit warpfit_host)
endif()

add_executable(warpfit_prewarm deploy/main.cpp)
target_link_libraries(warpfit_prewarm PRIVATE warpfit)
set_target_properties(warpfit_prewarm PROPERTIES OUTPUT_NAME warpfit-prewarm)

# A project of its own, since the tokenizer takes longer to build than warpfit does.
cmake_minimum_required(VERSION 3.25)
project(chat C CXX)

find_package(warpfit 0.1 REQUIRED)

set(TOKENIZERS_ARCHIVE "" CACHE FILEPATH "The sdist of pytorch-tokenizers")
if(NOT EXISTS "${TOKENIZERS_ARCHIVE}")
  message(FATAL_ERROR "Set TOKENIZERS_ARCHIVE to the file that this fetches: "
                      "pip download --no-deps --no-binary pytorch-tokenizers pytorch-tokenizers==1.0.1")
endif()
include(FetchContent)
set(SUPPORT_REGEX_LOOKAHEAD ON CACHE BOOL "Most tokenizers split their text by such a pattern")
set(TOKENIZERS_ENABLE_LOGGING OFF CACHE BOOL "It would write between the tokens")
FetchContent_Declare(tokenizers URL "${TOKENIZERS_ARCHIVE}")
FetchContent_MakeAvailable(tokenizers)
set_property(DIRECTORY "${tokenizers_SOURCE_DIR}" PROPERTY EXCLUDE_FROM_ALL ON)

add_executable(chat main.cpp)
target_compile_features(chat PRIVATE cxx_std_17)
target_link_libraries(chat PRIVATE warpfit::warpfit tokenizers::tokenizers)

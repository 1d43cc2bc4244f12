// fuzz READER CORPUS [libFuzzer's options]. The folder CORPUS is given the reader's seeds.
// With the packages clang-19 and libclang-rt-19-dev:
//
//     export CC=clang-19 CXX=clang++-19 CMAKE_BUILD_TYPE=RelWithDebInfo
//     . .venv/bin/activate
//     cmake -B build/fuzz -DWARPFIT_TESTS=ON -DWARPFIT_SANITIZE=address,undefined,fuzzer-no-link
//     cmake --build build/fuzz --target fuzz
//     build/fuzz/bin/fuzz workload build/fuzz/workloads -max_total_time=60

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "tests/cpp/deploy/readers.hpp"

namespace {

const warpfit::test::Reader* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::span args(*argv, *argc);
  for (const auto& reader : warpfit::test::readers()) {
    if (args.size() > 2 && reader.name == args[1]) chosen = &reader;
  }
  if (chosen == nullptr) {
    std::fputs("usage: fuzz template|workload|record|bundle|plan|weights CORPUS [options]\n",
               stderr);
    std::_Exit(2);
  }
  const std::filesystem::path corpus = args[2];
  std::filesystem::create_directories(corpus);
  int number = 0;
  for (const std::string& seed : chosen->seeds()) {
    std::ofstream(corpus / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  }
  std::shift_left(args.begin() + 1, args.end(), 1);
  --*argc;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->read({reinterpret_cast<const char*>(data), size});
  return 0;
}

// Stands for the headers whose names libcu++ has in cuda::std.
#pragma once

#include <cuda/std/array>
#include <cuda/std/limits>
#include <cuda/std/type_traits>
#include <cuda/std/utility>

namespace std {
using namespace ::cuda::std;
}

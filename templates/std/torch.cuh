// Stands for PyTorch's headers, of which device code uses little but the types of 16 bits.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#if !defined(WF_HOST) || __has_include(<cuda_fp16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace c10 {
using Half = __half;
using BFloat16 = __nv_bfloat16;
}  // namespace c10

namespace at {
using namespace c10;
}

namespace torch {
using namespace at;
}

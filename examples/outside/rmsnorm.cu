// RMSNorm, from the package nvidia-cutlass, whose authors give each 8 columns a thread.
#pragma warpfit nvcc
#pragma warpfit in      x[rows..., COLS]: f16
#pragma warpfit in      weight[COLS]: f16
#pragma warpfit out     y[rows..., COLS]: f16
#pragma warpfit scalar  eps: f32 = 1e-5
#pragma warpfit require aligned(8, x, weight, y) && rows * COLS < 2147483648
#pragma warpfit tune    THREADS = min(1024, ceil_div(COLS / 8, 32) * 32), 64, 128, 256, 512
#pragma warpfit launch  cutlass::rmsnorm_twoPassAlgo_e8((float4*)y, (const float4*)x, \
                                                        (const float4*)weight, rows, COLS, eps) \
                        grid(rows) block(THREADS)

#include <cutlass/util/device_rmsnorm.h>

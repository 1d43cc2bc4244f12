// RWKV-4's recurrence, from the package rwkv, whose authors launch blocks of 32 threads.
#pragma warpfit nvcc    "--use_fast_math --extra-device-vectorization"
#pragma warpfit in      decay[CHANNELS]: f32 values(-2, 0)
#pragma warpfit in      bonus[CHANNELS]: f32
#pragma warpfit in      k[batch, tokens, CHANNELS]: Elem
#pragma warpfit in      v[batch, tokens, CHANNELS]: Elem
#pragma warpfit out     y[batch, tokens, CHANNELS]: Elem
#pragma warpfit inout   numerator[batch, CHANNELS]: f32
#pragma warpfit inout   denominator[batch, CHANNELS]: f32 values(1, 2)
#pragma warpfit inout   exponent[batch, CHANNELS]: f32
#pragma warpfit type    Elem = f32, f16
#pragma warpfit require batch * tokens * CHANNELS < 2147483648 "the kernel's indices have 32 bits"
#pragma warpfit tune    THREADS = 32, 64, 128, 256, 16
#pragma warpfit require CHANNELS % THREADS == 0
#pragma warpfit launch  kernel_wkv_forward<Elem>(batch, tokens, CHANNELS, decay, bonus, k, v, y, \
                                                 numerator, denominator, exponent) \
                        grid(batch * CHANNELS / THREADS) block(THREADS)

#include <rwkv/cuda/operators.cu>

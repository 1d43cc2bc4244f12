// Unpacks 4-bit integers, from the package optimum-quanto, whose authors launch 256 threads.
#pragma warpfit nvcc    "--use_fast_math"
#pragma warpfit in      packed[n]: u8 values(0, 256)
#pragma warpfit out     nibbles[2, n]: u8
#pragma warpfit require n < 1073741824 "the kernel's indices have 32 bits"
#pragma warpfit tune    THREADS = 256, 128, 512, 1024
#pragma warpfit launch  unpack_4bit_kernel(const_cast<unsigned char*>(packed), nibbles, n) \
                        grid(ceil_div(n, THREADS)) block(THREADS)

#include <optimum/quanto/library/extensions/cuda/unpack.cu>

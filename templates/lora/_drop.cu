// y = x with the elements zeroed that the seed's dropout mask drops. The others are not scaled.
#pragma warpfit in      x[n...]: Elem
#pragma warpfit in      seed[1]: i64 values(0, 1000000)
#pragma warpfit out     y[n...]: Elem
#pragma warpfit scalar  threshold: i32
#pragma warpfit type    Elem = f16, bf16
#pragma warpfit require n % 8 == 0 && aligned(8, x, y)

#pragma warpfit tune    PACKS = 2, 1, 4
#pragma warpfit tune    THREADS = 256, 128
#pragma warpfit cpu     PACKS = 1024
#pragma warpfit cpu     THREADS = 1
#pragma warpfit launch  grid(ceil_div(n, THREADS * PACKS * 8)) block(THREADS)

#include "lib/tile.cuh"
#include "lora/philox.cuh"

__global__ void drop(const Elem* x, const i64* seed, Elem* __restrict__ y, u32 threshold, i64 n) {
  const Dropout dropout{*seed, threshold};
  for_tile<THREADS, PACKS>(
      blockIdx.x, n / 8, [&](i64 i) { return load_pack<8>(x + i * 8); },
      [&](i64 i, const auto& pack) { store_pack(y + i * 8, dropout(pack, i)); });
}

// y = table[code] * absmax, for 4-bit weights as bitsandbytes stores them: two codes to a byte, the
// upper half first, and an absmax for each BLOCK of them. With double quantisation that is itself
// absmax_table[absmax_codes] * absmax_scales + absmax_offset, with a scale for each 256.
#pragma warpfit out     y[n]: Elem
#pragma warpfit option  BLOCK = 64
#pragma warpfit in      codes[ceil_div(n, 2)]: u8 values(0, 256)
#pragma warpfit in      table[16]: f32
#pragma warpfit in      absmax[ceil_div(n, BLOCK)]: f32 optional
#pragma warpfit in      absmax_codes[ceil_div(n, BLOCK)]: u8 optional values(0, 256)
#pragma warpfit in      absmax_table[256]: f32 optional
#pragma warpfit in      absmax_scales[ceil_div(n, 256 * BLOCK)]: f32 optional
#pragma warpfit in      absmax_offset[1]: f32 optional
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require BLOCK >= 8 && BLOCK % 8 == 0
#pragma warpfit require HAS_ABSMAX || \
                        (HAS_ABSMAX_CODES && HAS_ABSMAX_TABLE && HAS_ABSMAX_SCALES && HAS_ABSMAX_OFFSET)

#pragma warpfit tune    VEC = min(alignment(16 / sizeof(Elem), y), 2 * alignment(4, codes))
#pragma warpfit tune    PACKS = 4, 8, 2
#pragma warpfit tune    THREADS = 256, 128, 512
#pragma warpfit cpu     PACKS = 1024
#pragma warpfit cpu     THREADS = 1
#pragma warpfit launch  grid(ceil_div(n, THREADS * PACKS * VEC)) block(THREADS)

#include "lib/tile.cuh"
#include "quantized/codes.cuh"

__global__ void expand_4bit(const u8* codes, const float* table, const float* absmax,
                            const u8* absmax_codes, const float* absmax_table,
                            const float* absmax_scales, const float* absmax_offset,
                            Elem* __restrict__ y, i64 n) {
  __shared__ float levels[16];  // Each in a bank of its own, so no look-up waits for another.
  for (int first = 0; first < 16; first += THREADS) {
    if (const int i = first + threadIdx.x; i < 16) levels[i] = table[i];
  }
  const float offset = HAS_ABSMAX ? 0 : *absmax_offset;
  __syncthreads();

  const auto absmax_of = [&](unsigned long long block) {
    if constexpr (HAS_ABSMAX) return absmax[block];
    return nested_absmax(absmax_table[absmax_codes[block]], absmax_scales[block / 256], offset);
  };
  for_elements<THREADS, PACKS, VEC>(
      blockIdx.x, n,
      [&]<int N>(unsigned long long i, Width<N>) {
        return Quantized<N>{Quantized<N>::codes_at(codes, i), absmax_of(i / BLOCK)};
      },
      [&](i64 i, const auto& held) { store(y + i, held.values(levels)); });
}

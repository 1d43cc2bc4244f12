// Rounds the matrices of up to three adapters of one input, and lays them out for the products:
//
//   joined_a        their A's, one below the other, for S
//   transposed_b    their B.T's, side by side, for dS
//   scaled_b        their scale * B's on a diagonal, for a step of the base product
#pragma warpfit in      a[RANK, COLS]: Small
#pragma warpfit in      b[OUT, RANK]: SmallB
#pragma warpfit in      a2[RANK2, COLS]: Small optional
#pragma warpfit in      b2[OUT2, RANK2]: SmallB optional
#pragma warpfit in      a3[RANK3, COLS]: Small optional
#pragma warpfit in      b3[OUT3, RANK3]: SmallB optional
#pragma warpfit option  PIECES = 1
#pragma warpfit out     joined_a[PIECES, RANK + RANK2 + RANK3, COLS]: Elem optional
#pragma warpfit out     transposed_b[PIECES, max(RANK, max(RANK2, RANK3)), OUT + OUT2 + OUT3]: Elem optional
#pragma warpfit out     scaled_b[OUT + OUT2 + OUT3, RANK + RANK2 + RANK3]: Elem optional
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit scalar  scale2: f32 = 1
#pragma warpfit scalar  scale3: f32 = 1
#pragma warpfit type    Elem = f16, bf16
#pragma warpfit type    Small = f32, f16, bf16
#pragma warpfit type    SmallB = f32, f16, bf16
#pragma warpfit require HAS_A2 == HAS_B2 && HAS_A3 == HAS_B3 && RANK > 0 && PIECES >= 1 && PIECES <= 2
#pragma warpfit require !HAS_TRANSPOSED_B || OUT % 8 + OUT2 % 8 + OUT3 % 8 == 0
#pragma warpfit require aligned(8, joined_a, transposed_b, scaled_b)

#pragma warpfit let     RANKS = RANK + RANK2 + RANK3
#pragma warpfit let     OUTS = OUT + OUT2 + OUT3
#pragma warpfit let     MOST = max(RANK, max(RANK2, RANK3))
#pragma warpfit let     JOINED = HAS_JOINED_A * RANKS * COLS / 8
#pragma warpfit let     TRANSPOSED = HAS_TRANSPOSED_B * MOST * OUTS / 8
#pragma warpfit let     SCALED = HAS_SCALED_B * OUTS * RANKS / 8
#pragma warpfit require JOINED + TRANSPOSED + SCALED < 134217728
#pragma warpfit launch  grid(ceil_div(JOINED + TRANSPOSED + SCALED, 128)) block(128) dependent

#include "lora/pieces.cuh"

// Its matrices are read at their places among those of all three.
struct Adapter {
  const Small* a;
  const SmallB* b;
  float scale;
  int rank, first_rank, first_out;

  __forceinline__ float of_a(int row, int col) const { return a[(row - first_rank) * COLS + col]; }
  __forceinline__ float of_b(int out, int own) const {
    return own >= 0 && own < rank ? float(b[(out - first_out) * rank + own]) : 0;
  }
};

// A thread writes eight neighbours.
__global__ void low_rank_operands(const Small* a, const SmallB* b, const Small* a2,
                                  const SmallB* b2, const Small* a3, const SmallB* b3,
                                  Elem* joined_a, Elem* transposed_b, Elem* scaled_b, float scale,
                                  float scale2, float scale3) {
  const auto adapter_at = [&](int place, int second, int third) {
    if (place < second) return Adapter{a, b, scale, RANK, 0, 0};
    if (place < third) return Adapter{a2, b2, scale2, RANK2, RANK, OUT};
    return Adapter{a3, b3, scale3, RANK3, RANK + RANK2, OUT + OUT2};
  };
  wait_for_previous_kernel();
  admit_next_kernel();
  int i = blockIdx.x * 128 + threadIdx.x;
  Floats<8> values;

  if (i < JOINED) {
    const int row = 8 * i / max(COLS, 1), col = 8 * i - row * COLS;
    const Adapter own = adapter_at(row, RANK, RANK + RANK2);
    WF_UNROLL
    for (int j = 0; j < 8; ++j) values[j] = own.of_a(row, col + j);
    split(values, [&](int piece, const auto& pack) {
      store_pack(joined_a + (piece * RANKS + row) * COLS + col, pack);
    });
  } else if ((i -= JOINED) < TRANSPOSED) {
    const int row = i % MOST, out = i / MOST * 8;
    const Adapter own = adapter_at(out, OUT, OUT + OUT2);
    WF_UNROLL
    for (int j = 0; j < 8; ++j) values[j] = own.of_b(out + j, row);
    split(values, [&](int piece, const auto& pack) {
      store_pack(transposed_b + (piece * MOST + row) * OUTS + out, pack);
    });
  } else if ((i -= TRANSPOSED) < SCALED) {
    const Adapter own = adapter_at(8 * i / RANKS, OUT, OUT + OUT2);
    WF_UNROLL
    for (int j = 0; j < 8; ++j) {
      values[j] = own.scale * own.of_b((8 * i + j) / RANKS, (8 * i + j) % RANKS - own.first_rank);
    }
    store(scaled_b + 8 * i, values);
  }
}

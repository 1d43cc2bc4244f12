// An adapter's product that writes a wide matrix: y = factor * s @ b.T + bias, or factor * s @ a.
// With a seed, the product passes through that dropout mask. With ADDS, it is added to y. PIECES is
// as in pieces.cuh.
//
// A warp keeps its columns of the small matrix in registers, and goes down the rows. It hands them
// to the tensor cores in an order that leaves each lane with eight neighbours: one 16-byte store.
#pragma warpfit in      s[rows, RANK]: Narrow strided
#pragma warpfit in      a[RANK, COLS]: Small optional
#pragma warpfit in      b[COLS, RANK]: Small optional
#pragma warpfit in      bias[COLS]: Elem optional
#pragma warpfit inout   y[rows, COLS]: Elem
#pragma warpfit option  ADDS = 0
#pragma warpfit scalar  factor: f32 = 1
#pragma warpfit option  PIECES = 1
#pragma warpfit in      seed[1]: i64 optional values(0, 1000000)
#pragma warpfit scalar  threshold: i32 = 0
#pragma warpfit type    Elem = f16, bf16
#pragma warpfit type    Small = f32, f16, bf16
#pragma warpfit type    Narrow = f32, f16, bf16
#pragma warpfit require SM > 0 "it needs tensor cores, or their emulation"
#pragma warpfit require COLS > 0 && COLS % 8 == 0 && aligned(8, y, bias) && RANK > 0 && RANK <= 64
#pragma warpfit require HAS_A + HAS_B == 1 && PIECES >= 1 && PIECES <= 2

#pragma warpfit let     DEPTH = ceil_div(RANK, 16)
#pragma warpfit tune    GROUPS = DEPTH * PIECES <= 4 ? 2 : 1, 1
#pragma warpfit tune    TURNS = bucket(rows) < 1024 ? 2 : 8, 16, 4
#pragma warpfit tune    WARPS = 4, 8
#pragma warpfit let     across = ceil_div(COLS, 32 * GROUPS * WARPS)
#pragma warpfit launch  grid(across * ceil_div(rows, 16 * TURNS)) block(32 * WARPS)

#include "lib/mma.cuh"
#include "lora/philox.cuh"
#include "lora/pieces.cuh"

// A lane's four of every 16 ranks. A sum does not care which, as long as both operands agree.
struct Ranks {
  Pack<Elem, 4> pieces[PIECES];

  static __forceinline__ Ranks read(int depth, bool is_real, auto value_at) {
    Floats<4> values;
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int rank = 16 * depth + threadIdx.x % 4 * 4 + i;
      values[i] = is_real && rank < RANK ? value_at(rank) : 0.f;
    }
    Ranks ranks;
    split(values, [&](int piece, const auto& pack) { ranks.pieces[piece] = pack; });
    return ranks;
  }
};

// The product of the two lower pieces is too small to count.
__forceinline__ void multiply_add(Floats<4>& sums, const Ranks (&rows)[2], const Ranks& column) {
  WF_UNROLL
  for (int left = 0; left < PIECES; ++left) {
    const u32 *upper = rows[0].pieces[left].words, *lower = rows[1].pieces[left].words;
    const u32 words[] = {upper[0], lower[0], upper[1], lower[1]};
    WF_UNROLL
    for (int right = 0; left + right < PIECES; ++right) {
      multiply_fragments<Elem>(sums.values, words, column.pieces[right].words);
    }
  }
}

__global__ void low_rank_expand(Strided<const Narrow, 2> s, const Small* a, const Small* b,
                                const Elem* bias, Elem* __restrict__ y, float factor,
                                const i64* seed, u32 threshold, i64 rows, i64 across) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int left = (blockIdx.x % u32(across) * WARPS + threadIdx.x / 32) * 32 * GROUPS;
  const i64 top = i64{blockIdx.x / u32(across)} * 16 * TURNS;
  const Dropout dropout{HAS_SEED ? *seed : 0, threshold};
  if (left >= COLS) return;

  // Product `pair` of a group gives lane t its columns 8 * t + 2 * pair and the next.
  Ranks columns[GROUPS][4][DEPTH];
  WF_UNROLL
  for (int i = 0; i < GROUPS * 4 * DEPTH; ++i) {
    const int group = i / DEPTH / 4, pair = i / DEPTH % 4, depth = i % DEPTH;
    const int col = left + 32 * group + g / 2 * 8 + 2 * pair + g % 2;
    columns[group][pair][depth] = Ranks::read(depth, col < COLS, [&](int rank) -> float {
      return HAS_A ? a[rank * COLS + col] : b[col * RANK + rank];
    });
  }

  for (i64 first = top; first < min(rows, top + 16 * TURNS); first += 16) {
    Ranks own[DEPTH][2];
    WF_UNROLL
    for (int i = 0; i < DEPTH * 2; ++i) {
      const i64 row = first + g + i % 2 * 8;
      own[i / 2][i % 2] =
          Ranks::read(i / 2, row < rows, [&](int at) -> float { return s.row(row)[at]; });
    }
    WF_UNROLL
    for (int group = 0; group < GROUPS; ++group) {
      Floats<8> halves[2];
      WF_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        Floats<4> sums = 0;
        WF_UNROLL
        for (int i = 0; i < DEPTH; ++i) multiply_add(sums, own[i], columns[group][pair][i]);
        WF_UNROLL
        for (int i = 0; i < 4; ++i) halves[i / 2][2 * pair + i % 2] = factor * sums[i];
      }
      WF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const i64 row = first + g + 8 * half;
        const int col = left + 32 * group + 8 * t;
        if (row >= rows || col >= COLS) continue;
        // From an index of elements, the compiler loses the alignment and splits the store.
        const i64 index = row * (COLS / 8) + col / 8;
        Elem* const to = y + 8 * index;
        auto pack = narrow<Elem>(HAS_BIAS ? halves[half] + load<8>(bias + col) : halves[half]);
        if constexpr (HAS_SEED) pack = dropout(pack, index);
        store_pack(to, ADDS ? narrow<Elem>(widen(pack) + load<8>(to)) : pack);
      }
    }
  }
}

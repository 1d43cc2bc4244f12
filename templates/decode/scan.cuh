// The pass of attend.cu over a stretch of the KV cache, with an online softmax.
#pragma once

#include "lib/math.cuh"
#include "lib/mma.cuh"
#include "lib/reduce.cuh"
#include "lib/stream.cuh"

constexpr int kTeams = THREADS / LANES;

// Attention over some of the keys: `total` sums e^(score - peak), and `sums` the values so
// weighted.
struct Part {
  float sums[DIM], peak, total;
};
using Parts = Part[TOGETHER][kTeams];
using Queries = Elem[TOGETHER][DIM];

// The new token's number, and that of its sequence's first.
struct Token {
  i64 position, start;

  __forceinline__ Token(const volatile i64* position, const volatile i64* start)
      : position(*position), start(HAS_STARTS ? *start : 0) {}
};

// The tokens that this block reads, counted backwards: the new token's age is 0.
struct Stretch {
  int youngest, end, newest_slot, capacity;

  __forceinline__ Stretch(Token token, int window, int slots) : capacity(slots) {
    const i64 newest = max(token.position, i64{0});
    const i64 first = min(max(token.start, i64{0}), newest);
    const int seen = min(newest - first, i64{max(min(window, capacity), 1) - 1}) + 1;
    const int share = (seen + SPLITS - 1) / SPLITS;
    youngest = blockIdx.x * share;
    end = min(youngest + share, seen);
    newest_slot = u32(newest) % u32(capacity);
  }

  __forceinline__ i64 offset(int age) const {
    return i64{newest_slot - age + (age > newest_slot ? capacity : 0)} * DIM;
  }

  // Its youngest tokens, as far as their slots are neighbours.
  __forceinline__ void prefetch_from(const Elem* cache) const {
    constexpr int kBytes = DIM * sizeof(Elem), kMost = (THREADS > 128 ? 32768 : 16384) / kBytes;
    const int count = min(min(end, newest_slot + 1) - youngest, kMost);
    if (count > 0) prefetch_span(cache + offset(youngest + count - 1), count * kBytes);
  }
};

// Each team goes through its share of the stretch, DEPTH keys at a time, and leaves a part per
// head.
__forceinline__ void scan_on_plain_cores(const Stretch& stretch, const Elem* keys,
                                         const Elem* values, const Queries& queries, float scale,
                                         Parts& parts) {
  const int team = threadIdx.x / LANES, own = threadIdx.x % LANES * VEC;
  // Where DIM is no power of two, the spare lanes read the first columns and count for nothing.
  const bool is_spare = LANES * VEC > DIM && own >= DIM;
  const int col = is_spare ? 0 : own;
  Floats<VEC> qs[TOGETHER], sums[TOGETHER];
  Floats<TOGETHER> peaks = kLowest, totals = 0;
  WF_UNROLL
  for (int head = 0; head < TOGETHER; ++head) {
    qs[head] = load<VEC>(queries[head] + col) * (is_spare ? 0 : scale);
    sums[head] = 0;
  }

  for (int round = stretch.youngest; round < stretch.end; round += DEPTH * kTeams) {
    Pack<Elem, VEC> ks[DEPTH], vs[DEPTH];
    WF_UNROLL
    for (int i = 0; i < DEPTH; ++i) {
      const i64 at = stretch.offset(min(round + i * kTeams + team, stretch.end - 1)) + col;
      ks[i] = load_pack<VEC>(keys + at);
      vs[i] = load_pack<VEC>(values + at);
    }
    WF_UNROLL
    for (int head = 0; head < TOGETHER; ++head) {
      Floats<DEPTH> scores;
      WF_UNROLL
      for (int i = 0; i < DEPTH; ++i) scores[i] = sum(qs[head] * widen(ks[i]));
      scores = sum_in_warp<LANES>(scores);
      WF_UNROLL
      for (int i = 0; i < DEPTH; ++i) {
        if (round + i * kTeams + team >= stretch.end) scores[i] = minus_infinity();
      }
      const float peak = fmaxf(peaks[head], largest(scores));
      const float kept = exp_for<Elem>(peaks[head] - peak);
      const Floats<DEPTH> shares = exp_for<Elem>(scores - peak);
      peaks[head] = peak;
      totals[head] = totals[head] * kept + sum(shares);
      sums[head] *= kept;
      WF_UNROLL
      for (int i = 0; i < DEPTH; ++i) sums[head] += widen(vs[i]) * shares[i];
    }
  }

  if (is_spare) return;
  WF_UNROLL
  for (int head = 0; head < TOGETHER; ++head) {
    Part& part = parts[head][team];
    WF_UNROLL
    for (int i = 0; i < VEC; ++i) part.sums[col + i] = sums[head][i];
    if (col == 0) part.peak = peaks[head], part.total = totals[head];
  }
}

// The same by warps, 16 keys at a time, from registers alone. Lane 4 * g + t has head g's scores
// for keys 2t, 2t + 1, 2t + 8 and 2t + 9, which is how the product with the transposed values takes
// them. That leaves it 8 neighbouring columns in every 64, of heads 2t and 2t + 1.
template <typename T>
__forceinline__ void scan_on_tensor_cores(const Stretch& stretch, const T* keys, const T* values,
                                          const Queries& queries, float scale, Parts& parts) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto key_of = [t](int i) { return 2 * t + i % 2 + i / 2 * 8; };
  const T* query = queries[min(g, TOGETHER - 1)] + 8 * t;
  Floats<4> sums[DIM / 16];
  for (auto& each : sums) each = 0;
  float peak = kLowest, total = 0;

#pragma unroll 1
  for (int first = stretch.youngest + 16 * warp; first < stretch.end; first += 16 * kTeams) {
    const auto at = [&](int key) { return stretch.offset(min(first + key, stretch.end - 1)); };
    Pack<T, 8> ks[2][DIM / 32], vs[4][DIM / 64];
    WF_UNROLL
    for (int i = 0; i < DIM / 16; ++i) {
      ks[i % 2][i / 2] = stream_pack(keys + at(i % 2 * 8 + g) + i / 2 * 32 + 8 * t);
    }
    WF_UNROLL
    for (int i = 0; i < DIM / 16; ++i) {
      vs[i % 4][i / 4] = stream_pack(values + at(key_of(i % 4)) + i / 4 * 64 + 8 * g);
    }
    __syncwarp();  // Or the compiler puts most of the loads off until their first use.

    Floats<4> products[] = {0, 0}, scores;
    WF_UNROLL
    for (int i = 0; i < DIM / 16; ++i) {
      multiply_add(products[i % 2], load_pack<8>(query + i / 2 * 32), {}, ks[i % 2][i / 2]);
    }
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool is_seen = first + key_of(i) < stretch.end;
      scores[i] = is_seen ? products[i / 2][i % 2] * scale : minus_infinity();
    }
    float new_peak = fmaxf(peak, largest(scores));
    for (int flip = 1; flip < 4; flip *= 2) {
      new_peak = fmaxf(new_peak, __shfl_xor_sync(~0u, new_peak, flip));
    }
    const float kept = exp_for<T>(peak - new_peak);
    const Pack<T, 4> shares = narrow<T>(exp_for<T>(scores - new_peak));
    peak = new_peak;
    total = total * kept + sum(widen(shares));

    Floats<4> factors;
    factors[0] = factors[2] = __shfl_sync(~0u, kept, 8 * t);
    factors[1] = factors[3] = __shfl_sync(~0u, kept, 8 * t + 4);
    WF_UNROLL
    for (int i = 0; i < DIM / 16; ++i) {
      u32 transposed[4];
      WF_UNROLL
      for (int j = 0; j < 4; ++j) {
        transposed[j] = __byte_perm(vs[j / 2 * 2][i / 4].words[i % 4],
                                    vs[j / 2 * 2 + 1][i / 4].words[i % 4], j % 2 ? 0x7632 : 0x5410);
      }
      sums[i] *= factors;
      multiply_fragments<T>(sums[i].values, transposed, shares.words);
    }
  }

  total = sum_in_warp<4>(Floats<1>(total))[0];
  if (g < TOGETHER && t == 0) parts[g][warp].peak = peak, parts[g][warp].total = total;
  WF_UNROLL
  for (int i = 0; i < DIM / 4; ++i) {
    const int head = 2 * t + i % 2, col = i / 16 * 64 + 8 * g + i % 16 / 2;
    if (head < TOGETHER) parts[head][warp].sums[col] = sums[i / 4][i % 4];
  }
}

// A template, so that the path which is not taken is not compiled.
template <typename T>
__forceinline__ void scan(const Stretch& stretch, const T* keys, auto&&... others) {
  if constexpr (MMA) {
    scan_on_tensor_cores(stretch, keys, others...);
  } else {
    scan_on_plain_cores(stretch, keys, others...);
  }
}

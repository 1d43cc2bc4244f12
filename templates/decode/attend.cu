// One new token's attention over a cache, for grouped heads.
//
// The token is number `position` of its sequence, and sees the last `window` tokens up to itself,
// but none before `starts` (left padding). Token i lies in slot i % capacity, so a sliding layer's
// cache need be no longer than its window. Only what the token sees is read.
//
// On the way in, q and k go through RMSNorm (NORM_QK) and RoPE, v through a norm without a weight
// (NORM_V), and k and v into the cache. Without k and v the cache must already hold the token.
// With HALF_TABLES, cos and sin have one column for each pair that turns. A head's sink is one more
// score in its softmax, with no value.
#pragma warpfit in      q[batch, HEADS, DIM]: Elem strided
#pragma warpfit in      k[batch, GROUPS, DIM]: Elem strided optional
#pragma warpfit in      v[batch, GROUPS, DIM]: Elem strided optional
#pragma warpfit inout   keys[batch, GROUPS, capacity, DIM]: Elem
#pragma warpfit inout   values[batch, GROUPS, capacity, DIM]: Elem
#pragma warpfit in      position[1]: i64 values(capacity / 2, capacity / 2 + 1)
#pragma warpfit out     y[batch, HEADS, DIM]: Elem
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit scalar  window: i32 = 2147483647
#pragma warpfit in      starts[batch]: i64 optional values(0, 1)
#pragma warpfit in      cos[batch?, ROTATED]: Table strided optional
#pragma warpfit in      sin[batch?, ROTATED]: Table strided optional
#pragma warpfit option  NORM_QK = 0
#pragma warpfit option  NORM_V = 0
#pragma warpfit in      q_weight[DIM]: Elem optional
#pragma warpfit in      k_weight[DIM]: Elem optional
#pragma warpfit scalar  eps: f32 = 1e-6
#pragma warpfit scalar  offset: f32 = 0
#pragma warpfit in      sinks[HEADS]: Sink optional
#pragma warpfit option  HALF_TABLES = 0
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Table = f32, f16, bf16
#pragma warpfit type    Sink = f32, f16, bf16
#pragma warpfit require GROUPS > 0 && HEADS >= GROUPS && HEADS % GROUPS == 0
#pragma warpfit require DIM > 0 && DIM <= 512 && DIM % (DIM > 256 ? 16 : 8) == 0
#pragma warpfit require HAS_K == HAS_V && HAS_COS == HAS_SIN
#pragma warpfit require HALF_TABLES ? 2 * ROTATED <= DIM : ROTATED % 2 == 0 && ROTATED <= DIM
#pragma warpfit require NORM_QK || !(HAS_Q_WEIGHT || HAS_K_WEIGHT) "the weights need NORM_QK"
#pragma warpfit require aligned(16 / sizeof(Elem), keys, values)
#pragma warpfit require capacity > 0 && capacity <= 1073741824 && batch <= 65535

// A team of LANES threads holds one key. A block serves TOGETHER heads of a group from one reading,
// for one of SPLITS stretches of the cache.
#pragma warpfit tune    VEC = DIM > 256 ? 16 : 8
#pragma warpfit cpu     VEC = DIM
#pragma warpfit let     LANES = ceil_pow2(DIM / VEC)
#pragma warpfit let     SIZE = HEADS / GROUPS
#pragma warpfit tune    TOGETHER = SIZE % 4 == 0 && VEC == 8 ? 4 : SIZE % 3 == 0 && VEC == 8 ? 3 : \
                                   2 - SIZE % 2, 1
#pragma warpfit let     UNITS = HEADS / TOGETHER
#pragma warpfit tune    SPLITS = \
    floor_pow2(min(min(256 / bucket(batch) / UNITS, bucket(capacity) / 16), 32)), \
    floor_pow2(min(min(128 / bucket(batch) / UNITS, bucket(capacity) / 64), 16)), \
    floor_pow2(min(min(1024 / bucket(batch) / UNITS, bucket(capacity) / 16), 64))
#pragma warpfit tune    THREADS = 128, 256
#pragma warpfit tune    DEPTH = VEC * sizeof(Elem) > 16 ? 2 : 4
#pragma warpfit cpu     TOGETHER = 1
#pragma warpfit cpu     SPLITS = 1
#pragma warpfit cpu     THREADS = 1
#pragma warpfit cpu     DEPTH = 1
#pragma warpfit require THREADS / LANES * TOGETHER * (DIM + 2) <= 10240
#pragma warpfit workspace partial[batch, HEADS, SPLITS > 1 ? SPLITS : 0, DIM + 2]: f32
#pragma warpfit launch  attend grid(UNITS, SPLITS, batch) block(THREADS) dependent
#pragma warpfit launch  join grid(HEADS, batch) block(SM ? DIM : 1) dependent when(SPLITS > 1)

#include "lib/math.cuh"
#include "lib/reduce.cuh"
#include "lib/stream.cuh"

constexpr int kWarp = THREADS < 32 ? THREADS : 32, kTeams = THREADS / LANES;
constexpr int kTurned = HALF_TABLES ? 2 * ROTATED : ROTATED;

// Attention over some of the keys: `total` sums e^(score - peak), and `sums` the values so
// weighted.
struct Part {
  float sums[DIM], peak, total;
};

// One column of the same, over the keys of several parts.
struct Joined {
  float sum = 0, peak = kLowest, total = 0;

  template <int COUNT>
  static __forceinline__ Joined of(const Part* parts, int col) {
    Joined all;
    WF_UNROLL
    for (int i = 0; i < COUNT; ++i) all.peak = fmaxf(all.peak, parts[i].peak);
    WF_UNROLL
    for (int i = 0; i < COUNT; ++i) {
      const float share = exp_for<Elem>(parts[i].peak - all.peak);
      all.sum += share * parts[i].sums[col];
      all.total += share * parts[i].total;
    }
    return all;
  }

  // A sink far above the peak overflows to infinity, and rightly leaves zero.
  __forceinline__ Elem mean(const Sink* sinks, int head) const {
    return Elem(sum / (HAS_SINKS ? total + expf(float(sinks[head]) - peak) : total));
  }
};

// The tokens that this block reads, counted backwards: the new token's age is 0.
struct Stretch {
  int youngest, end, newest_slot, capacity;

  __forceinline__ Stretch(const volatile i64* position, const volatile i64* start, int window,
                          int slots)
      : capacity(slots) {
    const i64 newest = max(*position, i64{0});
    const i64 first = HAS_STARTS ? min(max(*start, i64{0}), newest) : 0;
    const int seen = min(newest - first, i64{max(min(window, capacity), 1) - 1}) + 1;
    const int share = (seen + SPLITS - 1) / SPLITS;
    youngest = blockIdx.y * share;
    end = min(youngest + share, seen);
    newest_slot = u32(newest) % u32(capacity);
  }

  __forceinline__ i64 offset(int age) const {
    return i64{newest_slot - age + (age > newest_slot ? capacity : 0)} * DIM;
  }

  // Its youngest tokens, as far as their slots are neighbours.
  __forceinline__ void prefetch_from(const Elem* cache) const {
    constexpr int kBytes = DIM * sizeof(Elem), kMost = 16384 / kBytes;
    const int count = min(min(end, newest_slot + 1) - youngest, kMost);
    if (count > 0) prefetch_span(cache + offset(youngest + count - 1), count * kBytes);
  }
};

// What happens to a head on its way in. One warp does it.
struct Entrance {
  const Table *cos, *sin;
  float eps, offset;

  template <bool NORM, bool WEIGHTED, int TURNED>
  __forceinline__ void pass(const Elem* from, const Elem* weight, Elem* to) const {
    constexpr int kEach = (DIM + kWarp - 1) / kWarp;
    const auto weighted = [&](int col) {
      return float(from[col]) * (WEIGHTED ? weight[col] + offset : 1);
    };
    // The norm's scale commutes with the rotation, so that all loads can come before the reduction.
    float turned[kEach], squares = 0;
#if WF_SM
    WF_UNROLL
#endif
    for (int i = 0; i < kEach; ++i) {
      const int col = i * kWarp + threadIdx.x % kWarp;
      if (DIM % kWarp != 0 && col >= DIM) break;
      squares += float(from[col]) * float(from[col]);
      turned[i] = weighted(col);
      if (TURNED == DIM || col < TURNED) {
        const bool is_low = col < TURNED / 2;
        const int partner = is_low ? col + TURNED / 2 : col - TURNED / 2;
        const int angle = HALF_TABLES && !is_low ? partner : col;
        const float across = weighted(partner) * sin[angle];
        turned[i] = turned[i] * cos[angle] + (is_low ? -across : across);
      }
    }
    const float scale =
        NORM ? rsqrtf(sum_in_warp<kWarp>(Floats<1>(squares))[0] * (1.f / DIM) + eps) : 1;
#if WF_SM
    WF_UNROLL
#endif
    for (int i = 0; i < kEach; ++i) {
      const int col = i * kWarp + threadIdx.x % kWarp;
      if (DIM % kWarp == 0 || col < DIM) to[col] = Elem(turned[i] * scale);
    }
  }
};

// Each team goes through its share of the stretch, DEPTH keys at a time, and leaves a part per
// head.
__forceinline__ void scan(const Stretch& stretch, const Elem* keys, const Elem* values,
                          const Elem (&queries)[TOGETHER][DIM], float scale,
                          Part (&parts)[TOGETHER][kTeams]) {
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

__global__ void attend(Strided<const Elem, 3> q, Strided<const Elem, 3> k, Strided<const Elem, 3> v,
                       Elem* keys, Elem* values, const i64* position, Elem* y, float scale,
                       int window, const i64* starts, Strided<const Table, 2> cos,
                       Strided<const Table, 2> sin, const Elem* q_weight, const Elem* k_weight,
                       float eps, float offset, const Sink* sinks, float* partial, int capacity) {
  admit_next_kernel();
  const int sample = blockIdx.z, first_head = blockIdx.x * TOGETHER, group = first_head / SIZE;
  keys += (i64{sample} * GROUPS + group) * capacity * DIM;
  values += (i64{sample} * GROUPS + group) * capacity * DIM;
  if (SM >= 90 && threadIdx.x == 0) {
    // The position may still be the last step's. That is good enough for a hint, and in bounds.
    const Stretch likely(position, starts + sample, window, capacity);
    likely.prefetch_from(keys);
    likely.prefetch_from(values);
  }
  wait_for_previous_kernel();
  const Stretch stretch(position, starts + sample, window, capacity);

  // Each block that reads the new token writes it first, so none has to wait for another.
  __shared__ __align__(16) Elem queries[TOGETHER][DIM];
  const Entrance entrance{cos.row(sample), sin.row(sample), eps, offset};
  const int jobs = TOGETHER + (HAS_K && blockIdx.y == 0 ? 2 : 0);
  for (int job = threadIdx.x / kWarp; job < jobs; job += THREADS / kWarp) {
    if (job < TOGETHER) {
      entrance.pass<NORM_QK, HAS_Q_WEIGHT, kTurned>(q.row(sample, first_head + job), q_weight,
                                                    queries[job]);
    } else if (job == TOGETHER) {
      entrance.pass<NORM_QK, HAS_K_WEIGHT, kTurned>(k.row(sample, group), k_weight,
                                                    keys + stretch.offset(0));
    } else {
      entrance.pass<NORM_V, false, 0>(v.row(sample, group), nullptr, values + stretch.offset(0));
    }
  }
  __syncthreads();

  __shared__ Part parts[TOGETHER][kTeams];
  scan(stretch, keys, values, queries, scale, parts);
  __syncthreads();
  for (int i = threadIdx.x; i < TOGETHER * DIM; i += THREADS) {
    const int col = i % DIM;
    const i64 head = i64{sample} * HEADS + first_head + i / DIM;
    const Joined all = Joined::of<kTeams>(parts[i / DIM], col);
    if (SPLITS == 1) {
      y[head * DIM + col] = all.mean(sinks, first_head + i / DIM);
    } else {
      Part& part = reinterpret_cast<Part*>(partial)[head * SPLITS + blockIdx.y];
      part.sums[col] = all.sum;
      if (col == 0) part.peak = all.peak, part.total = all.total;
    }
  }
}

__global__ void join(const float* partial, const Sink* sinks, Elem* y) {
  admit_next_kernel();
  wait_for_previous_kernel();
  const i64 head = i64{blockIdx.y} * HEADS + blockIdx.x;
  const Part* parts = reinterpret_cast<const Part*>(partial) + head * SPLITS;
  y[head * DIM + threadIdx.x] = Joined::of<SPLITS>(parts, threadIdx.x).mean(sinks, blockIdx.x);
}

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
//
// `moved` lets a recorded call follow a cache that has since moved or grown. It holds how many
// elements the keys and the values lie past these tensors, and how many more slots they have.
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
#pragma warpfit in      moved[3]: i64 optional values(0, 1)
#pragma warpfit work    bytes(2 * batch * GROUPS * min(capacity / 2, window) * DIM * sizeof(Elem))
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

// A block serves TOGETHER heads of a group from one reading, for one of SPLITS stretches of the
// cache. Its teams of LANES threads take turns: with MMA a warp takes 16 keys, and else a team one.
#pragma warpfit let     MMA = SM >= 80 && sizeof(Elem) == 2 && DIM % 64 == 0 && DIM <= 256
#pragma warpfit tune    VEC = DIM > 256 ? 16 : 8
#pragma warpfit cpu     VEC = DIM
#pragma warpfit let     LANES = MMA ? 32 : ceil_pow2(DIM / VEC)
#pragma warpfit let     SIZE = HEADS / GROUPS
#pragma warpfit let     FEW = SIZE % 4 == 0 && VEC == 8 ? 4 : SIZE % 3 == 0 && VEC == 8 ? 3 : 2 - SIZE % 2
#pragma warpfit tune    TOGETHER = MMA && SIZE <= 8 ? SIZE : MMA && SIZE % 8 == 0 ? 8 : FEW, 1
#pragma warpfit require !MMA || TOGETHER >= FEW
#pragma warpfit let     UNITS = HEADS / TOGETHER
// A dependent launch piles its blocks on the idlest SMs. With two to an SM, 256 must spread evenly.
#pragma warpfit tune    SPLITS = \
    floor_pow2(min(min(256 / bucket(batch) / UNITS, 64), \
                   bucket(capacity) / (bucket(batch) > 1 ? 64 : 32) / TOGETHER)), \
    floor_pow2(min(min(128 / bucket(batch) / UNITS, bucket(capacity) / 64), 16)), \
    floor_pow2(min(min(1024 / bucket(batch) / UNITS, bucket(capacity) / 32), 64))
#pragma warpfit tune    THREADS = MMA && DIM <= 128 ? 256 : 128, 256
#pragma warpfit tune    DEPTH = VEC * sizeof(Elem) > 16 ? 2 : 4
#pragma warpfit cpu     TOGETHER = 1
#pragma warpfit cpu     SPLITS = 1
#pragma warpfit cpu     THREADS = 1
#pragma warpfit cpu     DEPTH = 1
#pragma warpfit let     TURNED = HALF_TABLES ? 2 * ROTATED : ROTATED
#pragma warpfit let     RUN = alignment(DIM > 64 ? 4 : 2, TURNED / 2, q, k, v, cos, sin, q_weight, k_weight)
#pragma warpfit require THREADS / LANES * TOGETHER * (DIM + 2) <= 10240
// A cluster saves the second launch, but on a full GPU a large one waits for room in one GPC.
#pragma warpfit let     most_joined = SM < 90 ? 1 : SPLITS * UNITS * bucket(batch) > 128 ? 2 : \
                                      SM == 90 ? 16 : 8
#pragma warpfit tune    CLUSTER = SPLITS <= most_joined ? SPLITS : 1
#pragma warpfit workspace partial[batch, HEADS, SPLITS > CLUSTER ? SPLITS : 0, DIM + 2]: f32
#pragma warpfit launch  attend grid(SPLITS, UNITS, batch) block(THREADS) cluster(CLUSTER) \
                        occupancy(MMA && DIM <= 128 ? 512 / THREADS : 1) dependent
#pragma warpfit launch  join grid(HEADS, batch) block(SM ? DIM : 1) dependent when(SPLITS > CLUSTER)

#include "decode/entrance.cuh"
#include "decode/scan.cuh"

// One column of a part, over the keys of several parts.
struct Joined {
  float sum = 0, peak = kLowest, total = 0;

  template <int COUNT>
  static __forceinline__ Joined of(int col, auto part_at) {
    Joined all;
    WF_UNROLL
    for (int i = 0; i < COUNT; ++i) all.peak = fmaxf(all.peak, part_at(i)->peak);
    WF_UNROLL
    for (int i = 0; i < COUNT; ++i) {
      const float share = exp_for<Elem>(part_at(i)->peak - all.peak);
      all.sum += share * part_at(i)->sums[col];
      all.total += share * part_at(i)->total;
    }
    return all;
  }

  __forceinline__ void write(Part& part, int col) const {
    part.sums[col] = sum;
    if (col == 0) part.peak = peak, part.total = total;
  }

  // A sink far above the peak overflows to infinity, and rightly leaves zero.
  __forceinline__ Elem mean(const Sink* sinks, int head) const {
    return Elem(sum / (HAS_SINKS ? total + expf(float(sinks[head]) - peak) : total));
  }
};

__global__ void attend(Strided<const Elem, 3> q, Strided<const Elem, 3> k, Strided<const Elem, 3> v,
                       Elem* keys, Elem* values, const i64* position, Elem* y, float scale,
                       int window, const i64* starts, Strided<const Table, 2> cos,
                       Strided<const Table, 2> sin, const Elem* q_weight, const Elem* k_weight,
                       float eps, float offset, const Sink* sinks, const i64* moved, float* partial,
                       int capacity) {
  if (HAS_MOVED) keys += moved[0], values += moved[1], capacity += moved[2];
  const int sample = blockIdx.z, first_head = blockIdx.y * TOGETHER, group = first_head / SIZE;
  keys += (i64{sample} * GROUPS + group) * capacity * DIM;
  values += (i64{sample} * GROUPS + group) * capacity * DIM;
  if (SM >= 90 && threadIdx.x == 0) {
    // The position may still be the last step's. That is good enough for a hint, and in bounds.
    const Stretch likely(Token(position, starts + sample), window, capacity);
    likely.prefetch_from(keys);
    likely.prefetch_from(values);
  }
  if (SM >= 90 && threadIdx.x < DIM) {
    if (HAS_Q_WEIGHT) prefetch(q_weight + threadIdx.x);
    if (HAS_K_WEIGHT) prefetch(k_weight + threadIdx.x);
  }
  wait_for_previous_kernel();
  const Token token(position, starts + sample);

  // Each block that reads the new token writes it first, so none has to wait for another.
  __shared__ __align__(16) Queries queries;
  const Entrance entrance{cos.row(sample), sin.row(sample), eps, offset};
  const auto newest = [&] { return Stretch(token, window, capacity).offset(0); };
  const int jobs = TOGETHER + (HAS_K && blockIdx.x == 0 ? 2 : 0);
  for (int job = threadIdx.x / kWarp; job < jobs; job += THREADS / kWarp) {
    if (job < TOGETHER) {
      entrance.pass<NORM_QK, HAS_Q_WEIGHT, TURNED>(q.row(sample, first_head + job), q_weight,
                                                   [&] { return queries[job]; });
    } else if (job == TOGETHER) {
      entrance.pass<NORM_QK, HAS_K_WEIGHT, TURNED>(k.row(sample, group), k_weight,
                                                   [&] { return keys + newest(); });
    } else {
      entrance.pass<NORM_V, false, 0>(v.row(sample, group), nullptr,
                                      [&] { return values + newest(); });
    }
  }
  __syncthreads();

  __shared__ Parts parts;
  scan(Stretch(token, window, capacity), keys, values, queries, scale, parts);
  admit_next_kernel();  // Any sooner, and the next weights would hold up the keys and values.
  __syncthreads();
  const i64 first_row = i64{sample} * HEADS + first_head;
  __shared__ Part of_block[CLUSTER > 1 ? TOGETHER : 1];
  for (int i = threadIdx.x; i < TOGETHER * DIM; i += THREADS) {
    const int head = i / DIM, col = i % DIM;
    const Joined all = Joined::of<kTeams>(col, [&](int team) { return &parts[head][team]; });
    if (SPLITS == 1) {
      y[first_row * DIM + i] = all.mean(sinks, first_head + head);
    } else if (CLUSTER > 1) {
      all.write(of_block[head], col);
    } else {
      all.write(reinterpret_cast<Part*>(partial)[(first_row + head) * SPLITS + blockIdx.x], col);
    }
  }
  if constexpr (CLUSTER > 1) {
    constexpr int kShare = TOGETHER * DIM / CLUSTER;
    cluster_sync();
    for (int i = blockIdx.x * kShare + threadIdx.x; i < (blockIdx.x + 1) * kShare; i += THREADS) {
      const auto part_at = [&](int rank) { return in_block(rank, &of_block[i / DIM]); };
      y[first_row * DIM + i] =
          Joined::of<CLUSTER>(i % DIM, part_at).mean(sinks, first_head + i / DIM);
    }
    cluster_sync();  // A block's shared memory ends with it.
  }
}

__global__ void join(const float* partial, const Sink* sinks, Elem* y) {
  admit_next_kernel();
  wait_for_previous_kernel();
  const i64 head = i64{blockIdx.y} * HEADS + blockIdx.x;
  const Part* parts = reinterpret_cast<const Part*>(partial) + head * SPLITS;
  y[head * DIM + threadIdx.x] =
      Joined::of<SPLITS>(threadIdx.x, [&](int i) { return parts + i; }).mean(sinks, blockIdx.x);
}

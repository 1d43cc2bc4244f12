// Chooses each row's next token as Transformers' processors and torch.multinomial do, with no sort.
//
// A token that is `seen` has its score multiplied or divided by `penalty`, whichever lowers it, and
// one that is `banned` is ruled out. Then come the temperature, top-k, top-p and min-p. Of the
// tokens that are left, the one with the highest probability over its exponential `noise` wins.
// `is_sound` is cleared if a row has no distribution. Without `noise` the highest score wins.
#pragma warpfit in      logits[batch, VOCAB]: f32 strided
#pragma warpfit out     tokens[batch]: i64
#pragma warpfit in      noise[batch, VOCAB]: f32 optional values(1, 2)
#pragma warpfit inout   is_sound[1]: bool optional values(1, 2)
#pragma warpfit in      seen[batch, length]: i64 strided values(0, VOCAB)
#pragma warpfit in      banned[bans]: i64 values(0, VOCAB)
#pragma warpfit scalar  penalty: f32 = 1
#pragma warpfit scalar  temperature: f32 = 1
#pragma warpfit scalar  top_k: i32 = 2147483647
#pragma warpfit scalar  top_p: f32 = 1
#pragma warpfit scalar  min_p: f32 = 0
#pragma warpfit require VOCAB > 0 && VOCAB <= 16777216 && batch <= 65535
#pragma warpfit require HAS_NOISE == HAS_IS_SOUND

// A warp takes a chunk of the vocabulary at a time. Most chunks are ruled out by their peak alone.
#pragma warpfit let     CHUNK = 256
#pragma warpfit let     CHUNKS = ceil_div(VOCAB, CHUNK)
#pragma warpfit let     LANES = SM ? 32 : 1
#pragma warpfit let     SCORING_WARPS = SM ? 8 : 1
#pragma warpfit let     WARPS = SM ? clamp(ceil_pow2(CHUNKS), 2, 32) : 1
#pragma warpfit workspace scores[batch, CHUNKS, CHUNK]: f32
#pragma warpfit workspace peaks[batch, CHUNKS]: i64
#pragma warpfit launch  score grid(ceil_div(CHUNKS, 8), batch) block(SCORING_WARPS * LANES)
#pragma warpfit launch  choose grid(batch) block(WARPS * LANES) dependent

#include "decode/rank.cuh"
#include "lib/math.cuh"
#include "lib/reduce.cuh"

constexpr int kEach = CHUNK / LANES, kThreads = WARPS * LANES;

// Which of a block's 8 chunks of tokens a list names.
struct Marks {
  u32 words[8 * CHUNK / 32];

  __forceinline__ void fill(const i64* list, i64 count) {
    for (int i = threadIdx.x; i < 8 * CHUNK / 32; i += blockDim.x) words[i] = 0;
    __syncthreads();
    for (i64 i = threadIdx.x; i < count; i += blockDim.x) {
      const unsigned long long own = list[i] - blockIdx.x * i64{8 * CHUNK};
      if (own < 8 * CHUNK) atomicOr(&words[own / 32], 1u << own % 32);
    }
    __syncthreads();
  }
  __forceinline__ bool has(u32 token) const {
    return words[token % (8 * CHUNK) / 32] >> token % 32 & 1;
  }
};

__global__ void score(Strided<const f32, 2> logits, Strided<const i64, 2> seen, float penalty,
                      const i64* banned, float temperature, f32* scores, i64* peaks, i64 length,
                      i64 bans) {
  admit_next_kernel();
  __shared__ Marks is_seen, is_banned;
  is_seen.fill(seen.row(blockIdx.y), length);
  is_banned.fill(banned, bans);
  const int end = min(CHUNKS, int(blockIdx.x + 1) * 8);
  for (int chunk = blockIdx.x * 8 + threadIdx.x / LANES; chunk < end; chunk += SCORING_WARPS) {
    const int first = chunk * CHUNK + threadIdx.x % LANES;
    float own[kEach];
    for (int i = 0; i < kEach; ++i)
      own[i] = logits.row(blockIdx.y)[min(first + i * LANES, VOCAB - 1)];
    Rank peak = 0;
    for (int i = 0; i < kEach; ++i) {
      const int token = first + i * LANES;
      float x = own[i];
      if (is_seen.has(token)) x = x < 0 ? x * penalty : x / penalty;
      x = token >= VOCAB || is_banned.has(token) ? minus_infinity() : x * (1 / temperature);
      peak = higher(peak, rank_of(x, token));
      if (HAS_NOISE) scores[i64{blockIdx.y} * CHUNKS * CHUNK + token] = x;
    }
    peak = highest<LANES>(peak);
    if (threadIdx.x % LANES == 0) peaks[i64{blockIdx.y} * CHUNKS + chunk] = peak;
  }
}

// Orders as stock's stable sort does: by score, and then by the later token. It has 7 bytes.
using Key = unsigned long long;
constexpr int kKeyBytes = 7, kScoreBytes = 4;
constexpr Key kScoreBits = ~Key{0} << 32;

__forceinline__ Key key_of(float score, u32 token) {
  return (rank_of(score, 0) & kScoreBits) | token << 8;
}

// The tokens of a row whose key is at least `floor`.
struct Kept {
  const f32* scores;
  const Rank* peaks;
  Key floor = 0;

  // Calls `visit(key, score)` for each chunk's peak, which thus stands in for the chunk.
  __forceinline__ void each_peak(Key least, auto visit) const {
    for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += kThreads) {
      const Key key = peaks[chunk] & kScoreBits;
      if (key >= least) visit(key, value_of(key));
    }
  }

  // Calls `visit(first token)` in each lane, for the chunks that reach `least`.
  __forceinline__ void each_chunk(Key least, auto visit) const {
    const int lane = threadIdx.x % LANES;
    for (int first = threadIdx.x / LANES; first < CHUNKS; first += kThreads) {
      const int own = first + lane * WARPS;
      u32 wanted = __ballot_sync(~0u, own < CHUNKS && (peaks[own] | ~kScoreBits) >= least);
      for (; wanted; wanted &= wanted - 1)
        visit((first + (__ffs(wanted) - 1) * WARPS) * CHUNK + lane);
    }
  }

  __forceinline__ void each_token(Key least, auto visit) const {
    each_chunk(least, [&](int first) {
      float own[kEach];
      for (int i = 0; i < kEach; ++i) own[i] = scores[first + i * LANES];
      for (int i = 0; i < kEach; ++i) {
        if (const Key key = key_of(own[i], first + i * LANES); key >= least) visit(key, own[i]);
      }
    });
  }

  // Keeps the fewest of the best tokens that weigh `target`, judged by so many bytes of their keys.
  // The peaks alone give a lower bound, which spares the later passes most of the chunks.
  __forceinline__ void keep(u32 target, int bytes, auto weight) {
    raise_floor(target, 2, weight, [&](Key least, auto visit) { each_peak(least, visit); });
    raise_floor(target, bytes, weight, [&](Key least, auto visit) { each_token(least, visit); });
  }

 private:
  // A radix select. Weights are integers, so that their sums do not depend on the order.
  __forceinline__ void raise_floor(u32 target, int bytes, auto weight, auto each) {
    __shared__ u32 bins[256];
    Key prefix = 0;
#pragma unroll 1
    for (int shift = 56; shift >= 64 - 8 * bytes; shift -= 8) {
      __syncthreads();
      for (int i = threadIdx.x; i < 256; i += kThreads) bins[i] = 0;
      __syncthreads();
      each(floor, [&](Key key, float score) {
        const Key digit = (key - prefix) >> shift;
        if (digit < 256) atomicAdd(&bins[digit], weight(score));
      });
      __syncthreads();
      const int digit = last_to_reach(bins, target);
      if (digit < 0) return;
      prefix |= Key(digit) << shift;
      floor = higher(floor, prefix);
    }
  }

  // Returns the highest bin from which on they hold `target`, or -1. Takes those above off
  // `target`.
  static __forceinline__ int last_to_reach(const u32* bins, u32& target) {
    constexpr int kBins = 256 / LANES;
    const int lane = threadIdx.x % LANES;
    int bin = 255 - lane * kBins;
    u32 own = 0;
    for (int i = 0; i < kBins; ++i) own += bins[bin - i];
    u32 through = own;
    for (int step = 1; step < LANES; step *= 2) {
      const u32 before = __shfl_up_sync(~0u, through, step);
      if (lane >= step) through += before;
    }
    const int owner = __ffs(__ballot_sync(~0u, through >= target)) - 1;
    if (owner < 0) return -1;
    u32 left = target - (through - own);
    for (; lane == owner && bins[bin] < left; --bin) left -= bins[bin];
    target = __shfl_sync(~0u, left, owner);
    return __shfl_sync(~0u, bin, owner);
  }
};

__global__ void choose(const f32* scores, const i64* peaks, const f32* noise, int top_k,
                       float top_p, float min_p, i64* tokens, bool* is_sound) {
  wait_for_previous_kernel();
  const i64 row = blockIdx.x;
  Kept kept{scores + row * CHUNKS * CHUNK, reinterpret_cast<const Rank*>(peaks) + row * CHUNKS};
  Rank best = 0;
  for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += kThreads) {
    best = higher(best, kept.peaks[chunk]);
  }
  best = highest<kThreads>(best);
  const float top = value_of(best);
  const bool has_distribution = top - top == 0;

  if (HAS_NOISE && has_distribution) {
    kept.floor = key_of(kLowest, 0);
    if (top_k < VOCAB) kept.keep(max(top_k, 1), kScoreBytes, [](float) { return 1u; });
    if (top_p < 1) {
      constexpr float kWhole = 2147483648.f;
      float mass = 0;
      kept.each_token(kept.floor, [&](Key, float score) { mass += expf(score - top); });
      const float unit = kWhole / team_sums<kThreads>(mass)[0];
      kept.keep(max(u32(top_p * kWhole), 1u), kKeyBytes,
                [&](float score) { return u32(expf(score - top) * unit + 0.5f); });
    }
    best = 0;
    kept.each_chunk(kept.floor, [&](int first) {
      float own[kEach], noises[kEach];
      for (int i = 0; i < kEach; ++i) {
        own[i] = kept.scores[first + i * LANES];
        noises[i] = noise[row * VOCAB + min(first + i * LANES, VOCAB - 1)];
      }
      for (int i = 0; i < kEach; ++i) {
        const float odds = expf(own[i] - top);
        if (key_of(own[i], first + i * LANES) < kept.floor || odds < min_p) continue;
        best = higher(best, rank_of(odds / noises[i], first + i * LANES));
      }
    });
    best = highest<kThreads>(best);
  }
  if (threadIdx.x > 0) return;
  tokens[row] = place_of(best);
  if (HAS_NOISE && !has_distribution) *is_sound = false;
}

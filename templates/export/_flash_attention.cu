// Flash attention's forward pass for any card, with grouped heads (GQA).
//
// If CAUSAL, query i is token number `position` + i. It sees the last `window` keys up to its own,
// but none before `starts` (left padding). A `mask` of booleans hides keys, and any other is added
// to the scores. If CAPPED, a score s becomes cap * tanh(s / cap). A head's sink is one more score
// in its softmax, with no value. A query that sees nothing gets zeros.
#pragma warpfit in      q[batch, tokens, HEADS, DIM]: Elem strided
#pragma warpfit in      k[batch, GROUPS, keys, DIM]: Elem strided
#pragma warpfit in      v[batch, GROUPS, keys, VALUE_DIM]: Elem strided
#pragma warpfit out     y[batch, tokens, HEADS, VALUE_DIM]: Elem
#pragma warpfit in      mask[batch, HEADS, tokens, keys]: Mask strided optional values(0, 2)
#pragma warpfit in      position[1]: i64 optional values(0, 1)
#pragma warpfit in      starts[batch]: i64 optional values(0, 1)
#pragma warpfit in      sinks[HEADS]: Sink optional
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit option  CAUSAL = 0
#pragma warpfit scalar  window: i32 = 2147483647
#pragma warpfit option  CAPPED = 0
#pragma warpfit scalar  cap: f32 = 1
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Mask = bool, f32, f16, bf16
#pragma warpfit type    Sink = f32, f16, bf16
#pragma warpfit require GROUPS > 0 && HEADS % GROUPS == 0 && DIM <= 1024 && VALUE_DIM <= 1024
#pragma warpfit require batch <= 65535 && tokens <= 1073741824 && keys <= 1073741824

#pragma warpfit let     WIDEST = max(DIM, VALUE_DIM)
// With MMA, each of four warps takes 16 queries on tensor cores. Without, a team takes one at a time.
#pragma warpfit let     MMA = SM >= 75 && sizeof(Elem) == 2 && aligned(8, q, k, v, y) && \
                              alignment(16, DIM, VALUE_DIM) == 16 && WIDEST <= 256
#pragma warpfit let     QUERIES = MMA ? 64 : 4
#pragma warpfit let     KEYS = WIDEST > 128 ? 32 : 64
#pragma warpfit let     THREADS = SM ? 128 : 1
#pragma warpfit let     tiles = ceil_div(tokens, QUERIES)
// A mask of booleans is often a window or padding. Over many keys it pays to find its edges first.
#pragma warpfit let     is_trimmed = MMA && HAS_MASK && sizeof(Mask) == 1 && keys > 256
#pragma warpfit workspace edges[is_trimmed * batch, HEADS, tiles, 2]: i32
#pragma warpfit launch  find_edges grid(tiles, batch) block(512) when(is_trimmed) dependent
#pragma warpfit launch  flash_attention grid(tiles, HEADS, batch) block(THREADS) \
                        occupancy(WIDEST <= 64 ? 4 : WIDEST <= 128 ? 3 : 1) dependent

#include "lib/math.cuh"
#include "lib/strip.cuh"

// One head of one sample.
struct Head {
  Strided<const Elem, 2> q, k, v;
  Strided<Elem, 2> y;
  Strided<const Mask, 2> mask;
  int tokens, keys, past, start, window;
  float scale, cap, sink;
  // The first key that the mask shows this block, and one past its last. Or null.
  const int* edges;

  int first_key(int query) const { return CAUSAL ? max(past + query - window + 1, start) : 0; }
  int end_key(int query) const { return CAUSAL ? min(past + query + 1, keys) : keys; }

  __forceinline__ float scaled(float product) const {
    return CAPPED ? cap * tanh_for<Elem>(product * (scale / cap)) : product * scale;
  }

  template <bool READS_MASK = HAS_MASK>
  __forceinline__ float masked(float score, int query, int key) const {
    if (query >= tokens || key < first_key(query) || key >= end_key(query)) return minus_infinity();
    if constexpr (!READS_MASK) {
      return score;
    } else if constexpr (kSame<Mask, bool>) {
      return float(mask.row(query)[key]) != 0 ? score : minus_infinity();
    } else {
      return score + float(mask.row(query)[key]);
    }
  }

  // A sink far above the peak overflows to infinity, and rightly leaves zero.
  __forceinline__ float share(float peak, float total) const {
    return total == 0 ? 0 : 1 / (HAS_SINKS ? total + expf(sink - peak) : total);
  }
};

__forceinline__ void fetch(auto& tile, Strided<const Elem, 2> from, int key, int end) {
  if (key < end)
    tile.template fetch<KEYS, THREADS>(0, from.row(key), from.strides[0], end - key, threadIdx.x);
}

// A strip's part of a mask of booleans, as bits. A lane's own elements lie in eight lines of
// memory, so the warp reads whole rows instead, and votes.
class ShownKeys {
 public:
  ShownKeys() = default;

  __forceinline__ ShownKeys(const Head& head, int first_query, int first_key) {
    const int lane = threadIdx.x % 32;
    bool shown[16][kWords];
    WF_UNROLL
    for (int i = 0; i < 16 * kWords; ++i) {
      const Mask* row = head.mask.row(min(first_query + i / kWords, head.tokens - 1));
      const int key = min(first_key + i % kWords * 32 + lane, head.keys - 1);
      shown[i / kWords][i % kWords] = float(row[key]) != 0;
    }
    WF_UNROLL
    for (int i = 0; i < 16 * kWords; ++i) {
      const int row = i / kWords;
      const u32 votes = __ballot_sync(~0u, shown[row][i % kWords]);
      if (row % 8 == lane / 4) words_[row / 8][i % kWords] = votes >> strip_col(0);
    }
  }

  __forceinline__ bool has(int i) const {
    return words_[i / 2 % 2][i / 16] >> (i / 4 % 4 * 8 + i % 2) & 1;
  }

 private:
  static constexpr int kWords = KEYS / 32;
  u32 words_[2][kWords] = {};
};

// The values travel while the scores are made, and the next keys while the values are summed.
template <typename T>
__forceinline__ void attend_by_tiles(const Head& head, int first) {
  __shared__ RowMajor<T, KEYS, DIM> keys;
  __shared__ RowMajor<T, KEYS, VALUE_DIM> values;
  const int last = min(first + QUERIES, head.tokens) - 1, own = first + threadIdx.x / 32 * 16;
  const int begin = max(head.first_key(first), head.edges ? head.edges[0] : 0);
  const int end = min(head.end_key(last), head.edges ? head.edges[1] : head.keys);
  fetch(keys, head.k, begin, end);
  const auto queries =
      load_strip<DIM>(static_cast<const T*>(head.q.row(own)), head.q.strides[0], head.tokens - own);
  Strip<VALUE_DIM> sums = 0;
  PerRow peaks = kLowest, totals = 0;
  for (int key = begin; key < end; key += KEYS) {
    constexpr bool kHasBits = HAS_MASK && kSame<Mask, bool>, kHasBias = HAS_MASK && !kHasBits;
    const ShownKeys shown = kHasBits ? ShownKeys(head, own, key) : ShownKeys();
    wait_for_copies();
    __syncthreads();
    fetch(values, head.v, key, end);
    Strip<KEYS> scores = map([&](float each) { return head.scaled(each); },
                             product<KEYS>(queries, view(keys).transposed()));
    if (kHasBias || key < head.first_key(last) || key + KEYS > head.end_key(first)) {
      for_strip<KEYS>([&](int i, int row, int col) {
        scores[i] = head.masked<kHasBias>(scores[i], own + row, key + col);
      });
    }
    for_strip<KEYS>([&](int i, int, int) {
      if (kHasBits && !shown.has(i)) scores[i] = minus_infinity();
    });
    PerRow raised = peaks;
    for_strip<KEYS>(
        [&](int i, int, int) { raised[i / 2 % 2] = fmaxf(raised[i / 2 % 2], scores[i]); });
    raised = reduce_in_warp<4>(raised, [](const PerRow& a, const PerRow& b) {
      return map([](float x, float y) { return fmaxf(x, y); }, a, b);
    });
    const PerRow shrinks = exp_for<T>(peaks - raised);
    const Strip<KEYS> weights = exp_for<T>(scores - by_row<KEYS>(raised));
    peaks = raised, totals = totals * shrinks + row_sums(weights);

    wait_for_copies();
    __syncthreads();
    fetch(keys, head.k, key + KEYS, end);
    sums = add_product(sums * by_row<VALUE_DIM>(shrinks), narrow<T>(weights), view(values));
  }
  const PerRow shares =
      map([&](float peak, float total) { return head.share(peak, total); }, peaks, totals);
  store_strip(static_cast<T*>(head.y.row(own)), head.y.strides[0], head.tokens - own,
              narrow<T>(sums * by_row<VALUE_DIM>(shares)));
}

constexpr int kLanes = THREADS < 32 ? THREADS : 32;

// Calls `visit(i, col)` for the columns of a row that are this lane's.
template <int WIDTH>
__forceinline__ void for_own_columns(auto visit) {
#if WF_SM
  WF_UNROLL
#endif
  for (int i = 0; i < (WIDTH + kLanes - 1) / kLanes; ++i) {
    const int col = i * kLanes + threadIdx.x % kLanes;
    if (WIDTH % kLanes == 0 || col < WIDTH) visit(i, col);
  }
}

__forceinline__ void attend_by_keys(const Head& head, int query) {
  float own[(DIM + kLanes - 1) / kLanes], sums[(VALUE_DIM + kLanes - 1) / kLanes] = {};
  for_own_columns<DIM>([&](int i, int col) { own[i] = head.q.row(query)[col]; });
  float peak = kLowest, total = 0;
  for (int key = head.first_key(query); key < head.end_key(query); ++key) {
    float part = 0;
    for_own_columns<DIM>([&](int i, int col) { part += own[i] * head.k.row(key)[col]; });
    const float score =
        head.masked(head.scaled(sum_in_warp<kLanes>(Floats<1>(part))[0]), query, key);
    const float raised = fmaxf(peak, score);
    const float shrink = exp_for<Elem>(peak - raised), weight = exp_for<Elem>(score - raised);
    peak = raised, total = total * shrink + weight;
    for_own_columns<VALUE_DIM>(
        [&](int i, int col) { sums[i] = sums[i] * shrink + weight * head.v.row(key)[col]; });
  }
  const float share = head.share(peak, total);
  for_own_columns<VALUE_DIM>(
      [&](int i, int col) { head.y.row(query)[col] = Elem(sums[i] * share); });
}

// A template, so that the branch which is not taken is not compiled.
template <typename T>
__forceinline__ void attend(const Head& head, int first) {
  if constexpr (MMA && sizeof(T) == 2) {
    attend_by_tiles<T>(head, first);
  } else {
    const int end = min(first + QUERIES, head.tokens);
    for (int query = first + threadIdx.x / kLanes; query < end; query += THREADS / kLanes) {
      attend_by_keys(head, query);
    }
  }
}

// Heads that share their mask share its edges.
__forceinline__ i64 place_of_edges(Strided<const Mask, 4> mask, i64 sample, int head, int tile) {
  return 2 * ((sample * HEADS + (mask.strides[1] == 0 ? 0 : head)) * gridDim.x + tile);
}

__global__ void find_edges(Strided<const Mask, 4> mask, int* edges, int tokens, int keys) {
  wait_for_previous_kernel();
  admit_next_kernel();
  __shared__ int begin, end;
  const int first = blockIdx.x * QUERIES;
  const int queries = mask.strides[2] == 0 ? 1 : min(QUERIES, tokens - first);
  for (int head = 0; head < (mask.strides[1] == 0 ? 1 : HEADS); ++head) {
    if (threadIdx.x == 0) begin = keys, end = 0;
    __syncthreads();
    for (int key = threadIdx.x; key < keys; key += blockDim.x) {
      bool is_shown = false;
#pragma unroll 16
      for (int query = first; query < first + queries; ++query) {
        is_shown |= float(mask.row(blockIdx.y, head, query)[key]) != 0;
      }
      if (is_shown) atomicMin(&begin, key), atomicMax(&end, key + 1);
    }
    __syncthreads();
    int* own = edges + place_of_edges(mask, blockIdx.y, head, blockIdx.x);
    if (threadIdx.x == 0) own[0] = begin, own[1] = end;
  }
}

__global__ void flash_attention(Strided<const Elem, 4> q, Strided<const Elem, 4> k,
                                Strided<const Elem, 4> v, Elem* y, Strided<const Mask, 4> mask,
                                const i64* position, const i64* starts, const Sink* sinks,
                                float scale, int window, float cap, const int* edges,
                                int is_trimmed, int tokens, int keys) {
  wait_for_previous_kernel();
  admit_next_kernel();
  // The last queries see the most keys, so they go first.
  const int tile = gridDim.x - 1 - blockIdx.x;
  const i64 sample = blockIdx.z;
  const int index = blockIdx.y, group = index / (HEADS / GROUPS);
  const auto slot = [&](i64 number) { return int(min(max(number, i64{0}), i64{keys})); };
  const Head head{
      {q.row(sample, 0, index), {q.strides[1]}},
      {k.row(sample, group, 0), {k.strides[2]}},
      {v.row(sample, group, 0), {v.strides[2]}},
      {y + (sample * tokens * HEADS + index) * VALUE_DIM, {HEADS * VALUE_DIM}},
      {mask.row(sample, index, 0), {mask.strides[2]}},
      tokens,
      keys,
      HAS_POSITION ? slot(*position) : 0,
      HAS_STARTS ? slot(starts[sample]) : 0,
      window,
      scale,
      cap,
      HAS_SINKS ? float(sinks[index]) : 0,
      HAS_MASK && is_trimmed ? edges + place_of_edges(mask, sample, index, tile) : nullptr};
  attend<Elem>(head, tile * QUERIES);
}

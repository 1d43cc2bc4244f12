// The product of a few rows with weights of any storage, and all that comes before and after it.
//
// `Weights` has `row(index)`, and `kRun`: the packs of 8 neighbours that one load of a lane brings.
// A row has:
//
//   read(col)            the load of a run, whose result is `Weights::Run`
//   values(run, i)       its i-th pack
//   load(col)            VEC values, for plain cores
#pragma once

#include "decode/epilogue.cuh"
#include "lib/mma.cuh"
#include "lib/reduce.cuh"
#include "lib/stream.cuh"

// Rows are worked on in pairs, one from each half of W, so that a gate meets what it multiplies.
struct Pair {
  int rows[2];

  __forceinline__ explicit Pair(int index)
      : rows{min(index, PAIRS - 1), min(index + PAIRS, HEIGHT - 1)} {}
};

struct Operands {
  Strided<const Elem, 2> x;
  const Elem *biases[3], *norm_weight, *residual;
  const f32* s;
  const Factor* b[3];
  Elem *y, *normed;
  float eps, offset;
  int batch;

  __forceinline__ float bias(int index) const {
    if (index >= ROWS + ROWS2) return HAS_BIAS3 ? float(biases[2][index - ROWS - ROWS2]) : 0;
    if (index >= ROWS) return HAS_BIAS2 ? float(biases[1][index - ROWS]) : 0;
    return HAS_BIAS ? float(biases[0][index]) : 0;
  }

  static __forceinline__ int place_of(int index) {
    return (index >= ROWS) + (index >= ROWS + ROWS2);
  }

  __forceinline__ const Factor* row_of_b(int index) const {
    const int place = place_of(index);
    const i64 own = index - one_of(place, 0, ROWS, ROWS + ROWS2);
    return one_of(place, b[0], b[1], b[2]) + own * one_of(place, RANK, RANK2, RANK3);
  }

  // The adapter's term in one result.
  __forceinline__ float update(int sample, int index) const {
    const int place = place_of(index), rank = one_of(place, RANK, RANK2, RANK3);
    const f32* left = s + sample * RANKS + one_of(place, 0, RANK, RANK + RANK2);
    const Factor* right = row_of_b(index);
    Floats<RANK_VEC> sums = 0;
#pragma unroll 4
    for (int i = 0; i < rank; i += RANK_VEC) {
      sums += load<RANK_VEC>(left + i) * load<RANK_VEC>(right + i);
    }
    return sum(sums);
  }

  // The norm's scale is the same for a whole row of x, so it can wait until the sums are done. The
  // norm then costs no pass of its own.
  __forceinline__ float scale(float squares) const {
    return NORM ? rsqrtf(squares * (1.f / COLS) + eps) : 1;
  }

  __forceinline__ void write_normed(int sample, int col, float scale) const {
    const float factor = HAS_NORM_WEIGHT ? norm_weight[col] + offset : 1;
    normed[i64{sample} * COLS + col] = Elem(x.row(sample)[col] * scale * factor);
  }
};

// The outputs of one pair for one row of x. It is made early, so that its loads are there in time.
class Ending {
 public:
  __forceinline__ Ending(const Operands& in, int pair, int sample)
      : count_(pair >= PAIRS || sample >= in.batch ? 0
               : GATED || pair + PAIRS >= HEIGHT   ? 1
                                                   : 2),
        first_(i64{sample} * (GATED ? PAIRS : HEIGHT) + pair) {
    WF_UNROLL
    for (int half = 0; half < 2; ++half) {
      biases_[half] = in.bias(Pair(pair).rows[half]);
      if (HAS_S && count_ > 0) biases_[half] += in.update(sample, Pair(pair).rows[half]);
      residuals_[half] =
          HAS_RESIDUAL && half < count_ ? float(in.residual[first_ + half * PAIRS]) : 0;
    }
  }

  __forceinline__ void write(Elem* y, const Floats<2>& products) const {
    const Floats<2> totals = products + biases_;
    Floats<2> results = gated(totals, Floats<2>(totals[1]));
    if (HAS_RESIDUAL) results += residuals_;
    if (count_ > 0) y[first_] = Elem(results[0]);
    if (count_ > 1) y[first_ + PAIRS] = Elem(results[1]);
  }

 private:
  int count_;
  i64 first_;
  Floats<2> biases_, residuals_;
};

// x * scale * (weight + offset). A bf16 comes with no scale, and takes two instructions a pair.
template <typename T>
__forceinline__ Pack<T, 8> weighted(Pack<T, 8> x, float scale, const Pack<T, 8>& weight,
                                    float offset) {
#if WF_SM
  if constexpr (kSame<T, bf16>) {
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      asm("{ .reg .b32 rest; fma.rn.bf16x2 rest, %0, %2, %3; fma.rn.bf16x2 %0, %0, %1, rest; }"
          : "+r"(x.words[i])
          : "r"(weight.words[i]), "r"(join_pair<T>(offset, offset)), "r"(0));
    }
    return x;
  }
#endif
  return narrow<T>(widen(x) * scale * (widen(weight) + offset));
}

// A block takes 8 pairs and the whole batch. Its warps take turns along the columns, DEPTH slices
// of 32 at a time.
template <typename T, typename Weights>
__forceinline__ void on_tensor_cores(const Operands& in, const Weights& weights,
                                     const T* norm_weight) {
  constexpr int kRound = WARPS * DEPTH * 32, kRun = Weights::kRun;
  const int warp = threadIdx.y, g = threadIdx.x / 4, t = threadIdx.x % 4;
  const int first = warp * DEPTH * 32 + t * kRun * 8;
  const Pair pair(blockIdx.x * 8 + g);
  const auto upper = weights.row(pair.rows[0]), lower = weights.row(pair.rows[1]);
  // Lanes past the batch repeat its last row, and nobody reads their sums.
  const T* x = in.x.row(min(g, in.batch - 1));

  const auto each_slice = [](int start, auto visit) {
    WF_UNROLL
    for (int i = 0; i < DEPTH; ++i) {
      const int col = start + i / kRun * kRun * 32 + i % kRun * 8;
      if (COLS % (DEPTH * 32) == 0 || col < COLS) visit(i, col);
    }
  };
  typename Weights::Run uppers[DEPTH / kRun], lowers[DEPTH / kRun];
  Pack<T, 8> factors[DEPTH], xs[DEPTH];
  const auto read_weights = [&](int i, int col) {
    if (i % kRun == 0) uppers[i / kRun] = upper.read(col), lowers[i / kRun] = lower.read(col);
    if (HAS_NORM_WEIGHT) factors[i] = load_pack<8>(norm_weight + col);
  };
  const auto read_x = [&](int i, int col) { xs[i] = load_pack<8>(x + col); };

  // To fetch more than a round ahead would delay the previous kernel by more than it saves here.
  if (first < COLS) each_slice(first, read_weights);
  if (HAS_S && warp == 1 && t < 2) {
    if (const Factor* row = in.row_of_b(t ? pair.rows[1] : pair.rows[0])) prefetch(row);
  }
  wait_for_previous_kernel();
  if (first < COLS) each_slice(first, read_x);
  const int thread = warp * 32 + threadIdx.x, row = thread % 8, sample = thread / 8;
  const Ending ending(in, blockIdx.x * 8 + row, sample);

  __shared__ float squares_of[WARPS][8];
  const auto share_squares = [&](float squares) {
    squares = sum_in_warp<4>(Floats<1>(squares))[0];
    if (t == 0) squares_of[warp][g] = squares;
  };
  const auto scale_of = [&](int index) {
    float squares = 0;
    for (int each = 0; NORM && each < WARPS; ++each) squares += squares_of[each][index];
    return in.scale(squares);
  };
  // An f16 has too little range for x times the norm's weight, so there the scale comes first.
  constexpr bool kScalesFirst = HAS_NORM_WEIGHT && kSame<T, f16>;
  float early_scale = 1;
  if constexpr (kScalesFirst) {
    float squares = 0;
    for (int start = first; start < COLS; start += kRound) {
      each_slice(start, [&](int, int col) { squares += sum(load<8>(x + col) * load<8>(x + col)); });
    }
    share_squares(squares);
    __syncthreads();
    early_scale = scale_of(g);
  }

  Floats<4> sums = 0, gram = 0;  // The diagonal of x x^T has the sums of squares.
#if WF_SM
#pragma unroll 1
#endif
  for (int start = first; start < COLS; start += kRound) {
    __syncwarp();  // Or the compiler puts some of the loads off until their first use.
    each_slice(start, [&](int i, int) {
      if (NORM && !kScalesFirst) multiply_add(gram, xs[i], xs[i], xs[i]);
      if (HAS_NORM_WEIGHT) xs[i] = weighted(xs[i], early_scale, factors[i], in.offset);
      multiply_add(sums, upper.values(uppers[i / kRun], i % kRun),
                   lower.values(lowers[i / kRun], i % kRun), xs[i]);
    });
    if (start + kRound >= COLS) break;
    each_slice(start + kRound, read_weights);
    each_slice(start + kRound, read_x);
  }

  __shared__ float sums_of[WARPS][2][8][8];  // By half, row of x and pair.
  WF_UNROLL
  for (int i = 0; i < 4; ++i) sums_of[warp][i / 2][2 * t + i % 2][g] = sums[i];
  if (NORM && !kScalesFirst) share_squares(t != g / 2 ? 0 : g % 2 ? gram[1] : gram[0]);
  __syncthreads();
  for (int each = 0; HAS_NORMED && each < in.batch; ++each) {
    for (int col = blockIdx.x * WARPS * 32 + thread; col < COLS; col += gridDim.x * WARPS * 32) {
      in.write_normed(each, col, scale_of(each));
    }
  }
  if (sample >= in.batch) return;
  Floats<2> products = 0;
  WF_UNROLL
  for (int each = 0; each < WARPS; ++each) {
    products[0] += sums_of[each][0][sample][row];
    products[1] += sums_of[each][1][sample][row];
  }
  ending.write(in.y, products * (kScalesFirst ? 1 : scale_of(sample)));
}

// A warp takes one pair, and finds it in the cache for all rows of x but the first.
__forceinline__ void on_plain_cores(const Operands& in, const auto& weights) {
  wait_for_previous_kernel();
  const int end = min(PAIRS, int(blockIdx.x + 1) * WARPS);
  for (int index = blockIdx.x * WARPS + threadIdx.y; index < end; index += blockDim.y) {
    const auto upper = weights.row(Pair(index).rows[0]), lower = weights.row(Pair(index).rows[1]);
    for (int sample = 0; sample < in.batch; ++sample) {
      Floats<VEC> uppers = 0, lowers = 0, squares = 0;
#if WF_SM
#pragma unroll DEPTH
#endif
      for (int col = threadIdx.x * VEC; col < COLS; col += LANES * VEC) {
        Floats<VEC> xs = load<VEC>(in.x.row(sample) + col);
        if (NORM) squares += xs * xs;
        if (HAS_NORM_WEIGHT) xs *= load<VEC>(in.norm_weight + col) + in.offset;
        uppers += xs * upper.load(col);
        lowers += xs * lower.load(col);
      }
      Floats<2> products;
      products[0] = sum(uppers), products[1] = sum(lowers);
      products = sum_in_warp<LANES>(products);
      const float scale = in.scale(sum_in_warp<LANES>(Floats<1>(sum(squares)))[0]);
      if (threadIdx.x == 0) Ending(in, index, sample).write(in.y, products * scale);
      for (int col = threadIdx.x; HAS_NORMED && index == 0 && col < COLS; col += LANES) {
        in.write_normed(sample, col, scale);
      }
    }
  }
}

// A template, so that the path which is not taken is not compiled.
template <typename T>
__forceinline__ void multiply(const Operands& in, const auto& weights, const T* norm_weight) {
  if constexpr (MMA) {
    on_tensor_cores(in, weights, norm_weight);
  } else {
    on_plain_cores(in, weights);
  }
}

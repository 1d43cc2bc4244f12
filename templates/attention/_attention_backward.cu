// The gradients of _attention.cu. The order of dq's sums differs from run to run.
//
// `dk` and `dv` may have several SHARES for each head of the keys, which the caller then sums: a
// share is one block's work, so more of them fill the GPU when there are few tokens. `dsinks` has
// each token's term.
#pragma warpfit in      dy[batch, tokens, HEADS, DIM]: Elem strided
#pragma warpfit in      q[batch, tokens, HEADS, DIM]: Elem strided
#pragma warpfit in      k[batch, tokens, GROUPS, DIM]: Elem strided
#pragma warpfit in      v[batch, tokens, GROUPS, DIM]: Elem strided
#pragma warpfit in      y[batch, tokens, HEADS, DIM]: Elem
#pragma warpfit in      log_sums[batch, HEADS, tokens]: f32 values(8, 9)
#pragma warpfit out     dq[batch, tokens, HEADS, DIM]: Elem
#pragma warpfit out     dk[batch, tokens, SHARES, DIM]: Elem
#pragma warpfit out     dv[batch, tokens, SHARES, DIM]: Elem
#pragma warpfit out     dsinks[batch, HEADS, tokens]: f32 optional
#include "attention/options.cuh"
#pragma warpfit work    flops(HAS_OFFSETS || window ? 0 : \
                              10 * batch * HEADS * DIM * tokens * tokens / (CAUSAL ? 2 : 1))
#pragma warpfit require SHARES > 0 && SHARES % GROUPS == 0 && HEADS % SHARES == 0
#pragma warpfit require aligned(8, y, dq)
#pragma warpfit require HAS_SINKS || !HAS_DSINKS

#pragma warpfit let     WIDE = DIM == 256
#pragma warpfit let     KEYS = WIDE ? 64 : 128
#pragma warpfit let     QUERIES = DIM == 64 ? 128 : 64
#pragma warpfit let     BUFFERS = WIDE ? 1 : 2
#pragma warpfit tune    STAGES = 2, 3
#pragma warpfit tune    BULK_ADDS = WIDE, !WIDE
#pragma warpfit let     SHARED_BYTES = 2 * (KEYS + STAGES * QUERIES) * DIM * 2 + \
                                       2 * KEYS * QUERIES * 2 + 8 * BUFFERS * 2048 + \
                                       ceil_div(STAGES * QUERIES * 8 + 64, 1024) * 1024
#pragma warpfit tma     q_map = q box(1, QUERIES, 1, 64) swizzled
#pragma warpfit tma     dy_map = dy box(1, QUERIES, 1, 64) swizzled
#pragma warpfit tma     k_map = k box(1, KEYS, 1, 64) swizzled
#pragma warpfit tma     v_map = v box(1, KEYS, 1, 64) swizzled
#pragma warpfit tma     dk_map = dk box(1, 16, 1, 64) swizzled
#pragma warpfit tma     dv_map = dv box(1, 16, 1, 64) swizzled

#pragma warpfit let     blocks = ceil_div(tokens, KEYS)
#pragma warpfit let     padded = ceil_div(tokens, QUERIES) * QUERIES
#pragma warpfit workspace samples[HAS_OFFSETS * tokens, 2]: i32
#pragma warpfit workspace sorted[HAS_OFFSETS * blocks, 4]: i32
#pragma warpfit workspace statistics[batch, HEADS, padded, 2]: f32
#pragma warpfit workspace dq_sums[batch, HEADS, padded, DIM]: f32
#pragma warpfit launch  sort_blocks<kKeys, KEYS> grid(blocks) block(KEYS) when(HAS_OFFSETS) dependent
#pragma warpfit launch  prepare_rows grid(batch * HEADS * padded * DIM / 2048) block(256) dependent
#pragma warpfit launch  attention_backward grid(min(batch * blocks * SHARES, processors)) \
                        block(384) shared(SHARED_BYTES) occupancy(1) dependent
#pragma warpfit launch  round_dq grid(batch * HEADS * padded * DIM / 4096) block(256) dependent

#include "attention/key_gradients.cuh"
#include "lib/reduce.cuh"

// Finds each query's statistics, and clears its dq. A thread has eight elements.
__global__ void prepare_rows(Strided<const Elem, 4> dy, const Elem* y, const f32* log_sums,
                             const f32* sinks, f32* dsinks, f32* statistics, f32* dq_sums,
                             i64 tokens, i64 padded) {
  wait_for_previous_kernel();
  admit_next_kernel();
  constexpr int kTeam = DIM / 8, kRows = 256 / kTeam;
  const u32 line = blockIdx.x / u32(padded / kRows), batch = line / HEADS, head = line % HEADS;
  const int token = blockIdx.x % u32(padded / kRows) * kRows + threadIdx.x / kTeam;
  const int col = threadIdx.x % kTeam * 8;
  float delta = 0;
  if (token < tokens) {
    delta = sum(load<8>(dy.row(batch, token, head) + col) *
                load<8>(y + ((batch * tokens + token) * HEADS + head) * DIM + col));
  }
  WF_UNROLL
  for (int half = 0; half < 2; ++half) {
    store(dq_sums + (2 * i64{blockIdx.x} + half) * 1024 + 4 * threadIdx.x, Floats<4>(0));
  }
  delta = sum_in_warp<kTeam>(Floats<1>(delta))[0];
  if (col != 0) return;

  const float log_sum = token < tokens ? log_sums[line * tokens + token] : 0;
  auto& own = reinterpret_cast<Statistics*>(statistics)[(line * padded + token) / QUERIES];
  own.exponents[token % QUERIES] = log_sum * Scaling::kLog2E;
  own.deltas[token % QUERIES] = delta;
  if (HAS_DSINKS && token < tokens)
    dsinks[line * tokens + token] = -expf(sinks[head] - log_sum) * delta;
}

__global__ void attention_backward(const auto& q_map, const auto& dy_map, const auto& k_map,
                                   const auto& v_map, const StripMap& dk_map,
                                   const StripMap& dv_map, int* samples, int* sorted,
                                   f32* statistics, f32* dq_sums, i64 batch, i64 blocks, i64 tokens,
                                   i64 padded, float scale, int window, float cap) {
  auto& shared = aligned_shared<Shared>();
  static_assert(sizeof(shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) {
    shared.keys.init(8);
    shared.queries.init(8 * 32);
  }
  publish_mbarriers();
  wait_for_previous_kernel();
  const Order order(samples, sorted, batch, blocks, tokens, window);
  const u32 query_blocks = padded / QUERIES;
  specialize_warps<24>(
      [&] {
        produce(shared, order, query_blocks, q_map, dy_map, k_map, v_map,
                reinterpret_cast<Statistics*>(statistics));
      },
      [&](int consumer) {
        consume(shared, order, query_blocks, scale, cap, dk_map, dv_map, dq_sums, consumer);
      });
}

// A thread takes what four lanes have added: eight columns of two rows.
__global__ void round_dq(const f32* dq_sums, Elem* dq, i64 tokens, i64 padded, float scale) {
  wait_for_previous_kernel();
  admit_next_kernel();
  constexpr int kRows = 4096 / DIM;
  const u32 line = blockIdx.x / u32(padded / kRows), batch = line / HEADS, head = line % HEADS;
  const int first =
      blockIdx.x % u32(padded / kRows) * kRows + threadIdx.x / DIM * 16 + threadIdx.x % 8;
  const Floats<16> sums = load<16>(dq_sums + i64{blockIdx.x} * 4096 + 16 * threadIdx.x) * scale;
  WF_UNROLL
  for (int row = 0; row < 2; ++row) {
    Floats<8> own;
    WF_UNROLL
    for (int i = 0; i < 8; ++i) own[i] = sums[i / 2 * 4 + 2 * row + i % 2];
    const int token = first + 8 * row, col = threadIdx.x % DIM / 8 * 8;
    if (token < tokens) store(dq + ((batch * tokens + token) * HEADS + head) * DIM + col, own);
  }
}

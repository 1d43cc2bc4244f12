// Puts new tokens into a KV cache from slot `position` on, as attend.cu does for one.
//
// On the way, q and k go through RMSNorm (NORM_QK) and RoPE. `queries` gets what becomes of q.
#pragma warpfit in      q[batch, HEADS, tokens, DIM]: Elem strided
#pragma warpfit in      k[batch, GROUPS, tokens, DIM]: Elem strided
#pragma warpfit in      v[batch, GROUPS, tokens, VALUE_DIM]: Elem strided
#pragma warpfit inout   keys[batch, GROUPS, capacity, DIM]: Elem
#pragma warpfit inout   values[batch, GROUPS, capacity, VALUE_DIM]: Elem
#pragma warpfit in      position[1]: i64 values(0, 1)
#pragma warpfit out     queries[batch, tokens, HEADS, DIM]: Elem
#pragma warpfit in      cos[batch?, tokens, ROTATED]: Table strided optional
#pragma warpfit in      sin[batch?, tokens, ROTATED]: Table strided optional
#pragma warpfit option  NORM_QK = 0
#pragma warpfit in      q_weight[DIM]: Elem optional
#pragma warpfit in      k_weight[DIM]: Elem optional
#pragma warpfit scalar  eps: f32 = 1e-6
#pragma warpfit scalar  offset: f32 = 0
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Table = f32, f16, bf16
#pragma warpfit require HAS_COS == HAS_SIN && ROTATED % 2 == 0 && ROTATED <= DIM && batch <= 65535

#pragma warpfit let     HALF_TABLES = 0
#pragma warpfit let     RUN = alignment(DIM > 64 ? 4 : 2, ROTATED / 2, q, k, keys, queries, cos, sin, \
                                        q_weight, k_weight)
#pragma warpfit let     VEC = alignment(16 / sizeof(Elem), v, values)
#pragma warpfit let     THREADS = SM ? 256 : 1
#pragma warpfit launch  grid(tokens, batch) block(THREADS) dependent

#include "decode/entrance.cuh"

__global__ void cache_tokens(Strided<const Elem, 4> q, Strided<const Elem, 4> k,
                             Strided<const Elem, 4> v, Elem* keys, Elem* values,
                             const i64* position, Elem* queries, Strided<const Table, 3> cos,
                             Strided<const Table, 3> sin, const Elem* q_weight,
                             const Elem* k_weight, float eps, float offset, i64 tokens,
                             i64 capacity) {
  wait_for_previous_kernel();
  admit_next_kernel();
  const i64 token = blockIdx.x, sample = blockIdx.y, slot = *position + token;
  const bool fits = slot >= 0 && slot < capacity;
  const auto cached = [&](int group) { return (sample * GROUPS + group) * capacity + slot; };
  const Entrance entrance{cos.row(sample, token), sin.row(sample, token), eps, offset};
  for (int head = threadIdx.x / kWarp; head < HEADS + GROUPS; head += THREADS / kWarp) {
    if (head < HEADS) {
      entrance.pass<NORM_QK, HAS_Q_WEIGHT, ROTATED>(q.row(sample, head, token), q_weight, [&] {
        return queries + ((sample * tokens + token) * HEADS + head) * DIM;
      });
    } else if (const int group = head - HEADS; fits) {
      entrance.pass<NORM_QK, HAS_K_WEIGHT, ROTATED>(k.row(sample, group, token), k_weight,
                                                    [&] { return keys + cached(group) * DIM; });
    }
  }
  for (int i = threadIdx.x * VEC; i < GROUPS * VALUE_DIM && fits; i += THREADS * VEC) {
    const int group = i / VALUE_DIM, col = i % VALUE_DIM;
    store_pack(values + cached(group) * VALUE_DIM + col,
               load_pack<VEC>(v.row(sample, group, token) + col));
  }
}

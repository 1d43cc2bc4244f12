// The gradients of delta_rule. It finds the states again, beside the scan of their gradients and in
// the same time, so the forward pass saves nothing.
#pragma warpfit in      dout[batch, length, HEADS, VALUE]: Elem strided
#pragma warpfit in      q[batch, length, GROUPS, KEY]: Elem strided
#pragma warpfit in      k[batch, length, GROUPS, KEY]: Elem strided
#pragma warpfit in      v[batch, length, HEADS, VALUE]: Elem strided
#pragma warpfit in      g[batch, length, HEADS]: f32 values(-1, 0)
#pragma warpfit in      beta[batch, length, HEADS]: Rate values(0, 1)
#pragma warpfit in      offsets[bounds]: i32 optional values(0, length) sorted
#pragma warpfit in      initial[max(batch, bounds - 1), HEADS, KEY, VALUE]: f32 optional
#pragma warpfit in      dfinal[max(batch, bounds - 1), HEADS, KEY, VALUE]: f32 optional
#pragma warpfit out     dq[batch, length, GROUPS, KEY]: Elem
#pragma warpfit out     dk[batch, length, GROUPS, KEY]: Elem
#pragma warpfit out     dv[batch, length, HEADS, VALUE]: Elem
#pragma warpfit out     dg[batch, length, HEADS]: f32
#pragma warpfit out     dbeta[batch, length, HEADS]: Rate
#pragma warpfit out     dinitial[max(batch, bounds - 1), HEADS, KEY, VALUE]: f32 optional
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Rate = f32, f16, bf16
#pragma warpfit require KEY > 0 && KEY <= 512 && VALUE > 0 && length <= 1073741824
#pragma warpfit require GROUPS > 0 && HEADS >= GROUPS && HEADS % GROUPS == 0
#pragma warpfit require !HAS_OFFSETS || (batch == 1 && bounds > 1) "offsets divide one row"
#pragma warpfit let     sequences = max(batch, bounds - 1)

#pragma warpfit let     GRADIENT_BYTES = 256 * (KEY + 8) + 128 * VALUE + \
                                         max(2 * KEY * VALUE, 16384) + 5120
#pragma warpfit let     CHUNKED = SM >= 80 && sizeof(Elem) == 2 && KEY <= 128 && KEY % 32 == 0 && \
                                  VALUE % 16 == 0 && GRADIENT_BYTES <= 99 * 1024 && \
                                  aligned(8, dout, q, k, v, dq, dk, dv)
#pragma warpfit tune    WARPS = CHUNKED ? alignment(4, VALUE / 16) : 1, \
                                CHUNKED ? alignment(2, VALUE / 16) : 1
#pragma warpfit tune    STAGES = 3, CHUNKED ? 2 : 3
#pragma warpfit let     LOADERS = WARPS == 4 ? 4 : 2
#pragma warpfit let     RECORD = 11264
#pragma warpfit let     PREPARE_BYTES = max(256 * (KEY + 8), 18432) + 1024
#pragma warpfit let     STAGE_BYTES = 256 * (KEY + 8) + RECORD + 2048 * WARPS + (WARPS > 2) * 1024
#pragma warpfit let     PIECE = CHUNKED ? 64 : 32
#pragma warpfit let     slots = HAS_OFFSETS ? length / PIECE + sequences : \
                                              batch * ceil_div(length, PIECE)
#pragma warpfit workspace prepared[CHUNKED * slots, HEADS, RECORD]: u8
#pragma warpfit workspace saved[CHUNKED * slots, HEADS, VALUE, 2 * KEY + 64]: Elem
#pragma warpfit launch  delta_prepare grid(slots * HEADS) block(128) occupancy(4) \
                        shared(CHUNKED * PREPARE_BYTES) when(CHUNKED)
#pragma warpfit launch  delta_scans grid(sequences * HEADS * VALUE / (16 * WARPS), 2) \
                        block(32 * (WARPS + LOADERS)) shared(CHUNKED * STAGES * STAGE_BYTES) \
                        when(CHUNKED)
#pragma warpfit launch  delta_gradients grid(slots * GROUPS) block(256) \
                        shared(CHUNKED * GRADIENT_BYTES) when(CHUNKED)

// Each warp has COLS columns, and its own terms in shared memory. It takes twice as many columns
// where there would be more than 32 warps, or more terms than fit into sm_75's 64 KiB.
#pragma warpfit let     TERM_BYTES = 4 * (2 * KEY + 2)
#pragma warpfit let     CROWDED = VALUE > 256 || (SM == 75 && VALUE / 8 * TERM_BYTES > 64 * 1024)
#pragma warpfit let     COLS = SM == 0 ? VALUE : \
                               alignment(CROWDED ? 16 : 8, VALUE, dfinal, initial, dinitial)
#pragma warpfit let     workers = CHUNKED ? 0 : min(sequences, SM > 0 ? 4 : 1)
#pragma warpfit workspace starts[!CHUNKED * slots, HEADS, KEY, VALUE]: f32
#pragma warpfit workspace trail[workers * PIECE, HEADS, KEY, VALUE]: f32
#pragma warpfit workspace terms[!CHUNKED * batch * length, HEADS, 2 * KEY + 2]: f32
#pragma warpfit launch  delta_recur_backward grid(HEADS, workers) \
                        block(SM > 0 && !CHUNKED ? 32 * VALUE / COLS : 1) \
                        shared(!CHUNKED * VALUE / COLS * TERM_BYTES) when(!CHUNKED)
#pragma warpfit launch  delta_join_heads grid(batch * length * GROUPS) block(SM > 0 ? 32 : 1) \
                        when(!CHUNKED)

#include "delta/chunk_gradients.cuh"
#include "delta/prepare.cuh"
#include "delta/recurrence_gradients.cuh"
#include "delta/scan.cuh"

using Heads = Strided<const Elem, 4>;

__global__ void delta_prepare(Heads q, Heads k, const float* g, const Rate* beta,
                              const int* offsets, u8* prepared, int sequences, int length) {
  if constexpr (CHUNKED) {
    prepare_chunk<Elem, KEY>({q, k, {}, g, beta}, {offsets, sequences, length}, prepared);
  }
}

__global__ void delta_scans(Heads dout, const float* dfinal, Heads q, Heads k, Heads v,
                            const int* offsets, const float* initial, const u8* prepared,
                            Elem* saved, Elem* dv, float* dinitial, int sequences, int length) {
  if constexpr (CHUNKED) {
    const Chunks chunks{offsets, sequences, length};
    if (blockIdx.y == 0) {
      scan_backward<Elem, KEY, VALUE>({q, k, dout}, chunks, prepared, dfinal, saved, dv, dinitial);
    } else {
      scan_again<Elem, KEY, VALUE>({q, k, v}, chunks, prepared, initial, saved);
    }
  }
}

__global__ void delta_gradients(Heads dout, Heads q, Heads k, const Rate* beta, const int* offsets,
                                const u8* prepared, const Elem* saved, Elem* dq, Elem* dk, Elem* dv,
                                float* dg, Rate* dbeta, int sequences, int length) {
  if constexpr (CHUNKED) {
    chunk_gradients<Elem, KEY, VALUE>({q, k, dout, nullptr, beta}, {offsets, sequences, length},
                                      prepared, saved, {dq, dk, dv, dg, dbeta});
  }
}

__global__ void delta_recur_backward(Heads dout, const float* dfinal, Heads q, Heads k, Heads v,
                                     const float* g, const Rate* beta, const int* offsets,
                                     const float* initial, float* starts, float* trail,
                                     float* terms, Elem* dv, float* dinitial, int sequences,
                                     int length) {
  if constexpr (!CHUNKED) {
    recur_backward<COLS, Elem>({q, k, v, g, beta}, {offsets, sequences, length}, initial, dout,
                               dfinal, starts, trail, terms, dv, dinitial);
  }
}

__global__ void delta_join_heads(Heads q, Heads k, const float* terms, Elem* dq, Elem* dk,
                                 float* dg, Rate* dbeta, int length) {
  if constexpr (!CHUNKED) join_heads<Elem>({q, k}, length, terms, {dq, dk, nullptr, dg, dbeta});
}

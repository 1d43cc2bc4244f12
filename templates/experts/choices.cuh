// Which experts a few tokens have chosen. Each block of a decoding kernel works that out for
// itself, which is quicker than one more launch.
//
// The choices and their scores are given, or are the K largest of a router's `logits` and their
// softmax: over all experts, or with RENORMALISED over the chosen. Of equal logits the first wins,
// as in PyTorch's topk on a GPU.
#pragma once

// clang-format off
#pragma warpfit in      choices[batch, K]: i64 optional values(0, EXPERTS)
#pragma warpfit in      scores[batch, K]: Score optional
#pragma warpfit in      logits[batch, EXPERTS]: Elem optional
#pragma warpfit option  RENORMALISED = 0
#pragma warpfit type    Elem = bf16, f16
#pragma warpfit type    Score = f32, f16, bf16
#pragma warpfit require HAS_CHOICES == HAS_SCORES && HAS_CHOICES != HAS_LOGITS
#pragma warpfit require K > 0 && K <= 16 && (HAS_CHOICES || (K <= EXPERTS && EXPERTS <= 1024))
#pragma warpfit require batch <= 8 "larger batches are a grouped GEMM's work"
#pragma warpfit require SM >= 80 "it needs Ampere's tensor cores"
// clang-format on

#include "lib/math.cuh"
#include "lib/reduce.cuh"

constexpr int kMostTokens = 8;

__forceinline__ u32 largest_in_warp(u32 key) {
#if WF_SM
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(key));
#else
  for (int flip = 16; flip > 0; flip /= 2) key = max(key, __shfl_xor_sync(~0u, key, flip));
#endif
  return key;
}

// It lives in shared memory. The block has 32 x WARPS threads, at least one for each pair.
struct Choices {
  int count;                                   // of the experts that some token has chosen
  int experts[kMostTokens * K];                // those, in the order of their first pairs
  float shares[kMostTokens * K][kMostTokens];  // each one's score for each token, or 0

  __forceinline__ void find(const i64* choices, const Score* scores, const Elem* logits,
                            int batch) {
    const int pair = threadIdx.y * 32 + threadIdx.x, pairs = batch * K;
    if (HAS_LOGITS) {
      for (int token = threadIdx.y; token < batch; token += WARPS) {
        route(logits + token * EXPERTS, token * K);
      }
    } else if (pair < pairs) {
      chosen_[pair] = choices[pair] >= 0 && choices[pair] < EXPERTS ? choices[pair] : -1;
      scores_[pair] = scores[pair];
    }
    __syncthreads();

    const int own = pair < pairs ? chosen_[pair] : -1;
    bool is_first = own >= 0;
    float of_tokens[kMostTokens] = {};
    WF_UNROLL
    for (int token = 0; token < kMostTokens; ++token) {
      if (token >= batch || own < 0) break;
      WF_UNROLL
      for (int other = token * K; other < token * K + K; ++other) {
        if (chosen_[other] == own) of_tokens[token] += scores_[other], is_first &= other >= pair;
      }
    }
    const u32 firsts = __ballot_sync(~0u, is_first);
    if (threadIdx.x == 0 && threadIdx.y < kWarps) firsts_[threadIdx.y] = __popc(firsts);
    __syncthreads();

    int place = __popc(firsts & ((1u << threadIdx.x) - 1)), total = 0;
    WF_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      place += warp < threadIdx.y ? firsts_[warp] : 0, total += firsts_[warp];
    }
    if (pair == 0) count = total;
    if (is_first) {
      experts[place] = own;
      WF_UNROLL
      for (int token = 0; token < kMostTokens; ++token) shares[place][token] = of_tokens[token];
    }
    __syncthreads();
  }

 private:
  static constexpr int kWarps = (kMostTokens * K + 31) / 32;

  // A key orders as its logit does, and then as the expert's number does backwards. None is 0.
  static __forceinline__ u32 key_of(Elem logit, int expert) {
    const u32 rank = logit.bits > 0x8000 ? u16(~logit.bits) : logit.bits | 0x8000;
    return rank << 16 | (0xffff - expert);
  }

  static __forceinline__ float logit_of(u32 key) {
    Elem logit;
    logit.bits = key >> 31 ? key >> 16 & 0x7fff : ~key >> 16;
    return logit;
  }

  // By a warp, for one token.
  __forceinline__ void route(const Elem* logits, int first_pair) {
    constexpr int kEach = (EXPERTS + 31) / 32;
    u32 keys[kEach], own = 0, best = 0;
    WF_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int expert = 32 * i + threadIdx.x;
      keys[i] = expert < EXPERTS ? key_of(logits[expert], expert) : 0;
    }
    WF_UNROLL
    for (u32 place = 0, last = 0; place < K; ++place) {
      u32 next = 0;
      WF_UNROLL
      for (int i = 0; i < kEach; ++i) next = max(next, place == 0 || keys[i] < last ? keys[i] : 0);
      last = largest_in_warp(next);
      if (place == 0) best = last;
      if (place == threadIdx.x) own = last;
    }
    const auto weight = [&](u32 key) { return key ? expf(logit_of(key) - logit_of(best)) : 0.f; };
    Floats<1> total = RENORMALISED ? weight(own) : 0;
    WF_UNROLL
    for (int i = 0; i < kEach * !RENORMALISED; ++i) total += weight(keys[i]);
    const float score = weight(own) / sum_in_warp<32>(total)[0];
    if (threadIdx.x < K) {
      chosen_[first_pair + threadIdx.x] = 0xffff - (own & 0xffff);
      scores_[first_pair + threadIdx.x] = score;
    }
  }

  int chosen_[kMostTokens * K], firsts_[kWarps];
  float scores_[kMostTokens * K];
};

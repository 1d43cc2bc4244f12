// Takes a warp's sums through an epilogue to global memory, in chunks of 16 rows.
//
// An epilogue is a type with:
//   inputs[kInputs], outputs[kOutputs]   the maps of the tensors that it reads and writes
//   operator()(col, sums, in, out)       makes a fragment of each output, from one of each
//                                        input and of each of the PARTS of the sums
//
// A chunk's inputs arrive by TMA in the buffers from which its outputs then leave. Each warp has
// its own SETS of those, so it waits for no other.
#pragma once

#include "gemm/schedule.cuh"
#include "lib/tma.cuh"
#include "lib/wgmma.cuh"

using ChunkMap = TensorMap<Elem, CHUNK_COLS * sizeof(Elem), 16, CHUNK_COLS>;
using Chunk = SharedTile<Elem, 16, CHUNK_COLS>;
using Fragment = Floats<8>;

template <typename Epilogue>
class ChunkStream {
 public:
  __forceinline__ ChunkStream(const Epilogue& epilogue, Chunk (&sets)[SETS][BUFFERS],
                              Mbarrier (&loaded)[SETS])
      : epilogue_(epilogue), sets_(sets), loaded_(loaded) {}

  // Fetches the inputs while the products run. `strip` is the warp's first element.
  __forceinline__ void prepare(Place strip) {
    if constexpr (kInputs > 0) {
      wait_for_stores();
      if (!is_elected()) return;
      WF_UNROLL
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        if (chunk < SETS) request(strip, chunk);
        for (int i = 0; i < kInputs && chunk >= SETS; ++i) {
          prefetch_box(*epilogue_.inputs[i], corner(strip, chunk));
        }
      }
    }
  }

  __forceinline__ void run(const Accumulator<TILE_N> (&sums)[SLABS], Place strip) {
    WF_UNROLL
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Chunk* buffers = sets_[chunk % SETS];
      wait_for_set(strip, chunk);
      WF_UNROLL
      for (int col = 0; col < CHUNK_COLS; col += 16) {
        const int own = chunk % kAcross * CHUNK_COLS + col;
        Fragment parts[PARTS], in[BUFFERS], out[BUFFERS];
        WF_UNROLL
        for (int i = 0; i < PARTS; ++i)
          parts[i] = sums[chunk / kAcross][(i * TILE_COLS + own) / 16];
        WF_UNROLL
        for (int i = 0; i < kInputs; ++i) in[i] = widen(load_fragment(buffers[i], 0, col));
        epilogue_(strip.col + own, parts, in, out);
        WF_UNROLL
        for (int i = 0; i < kOutputs; ++i) store_fragment(buffers[i], 0, col, narrow<Elem>(out[i]));
      }
      send_stores([&] {
        WF_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          store_box(*epilogue_.outputs[i], corner(strip, chunk), buffers[i].at(0, 0));
        }
      });
    }
  }

 private:
  static constexpr int kInputs = Epilogue::kInputs, kOutputs = Epilogue::kOutputs;
  static constexpr int kAcross = TILE_COLS / CHUNK_COLS;
  static_assert(kInputs <= BUFFERS && kOutputs <= BUFFERS);

  static __forceinline__ Corner<2> corner(Place strip, int chunk) {
    return {strip.row + chunk / kAcross * 64, strip.col + chunk % kAcross * CHUNK_COLS};
  }

  __forceinline__ void request(Place strip, int chunk) {
    const int set = chunk % SETS;
    loaded_[set].arrive_expecting(kInputs * sizeof(Chunk));
    WF_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      load_tile(sets_[set][i], *epilogue_.inputs[i], corner(strip, chunk), loaded_[set]);
    }
  }

  __forceinline__ void wait_for_set(Place strip, int chunk) {
    if constexpr (kInputs == 0) {
      wait_for_buffer<SETS>(chunk);
    } else {
      if (const int ahead = chunk - 1 + SETS; chunk > 0 && ahead < CHUNKS) {
        wait_for_stores();
        if (is_elected()) request(strip, ahead);
      }
      loaded_[chunk % SETS].wait(parities_ >> chunk % SETS & 1);
      parities_ ^= 1 << chunk % SETS;
    }
  }

  const Epilogue& epilogue_;
  Chunk (&sets_)[SETS][BUFFERS];
  Mbarrier (&loaded_)[SETS];
  u32 parities_ = 0;  // A bit for each set.
};

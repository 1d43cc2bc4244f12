// Takes a warp's sums through an epilogue to global memory, in chunks of 16 rows.
//
// An epilogue is a type with:
//   inputs[kInputs], outputs[kOutputs]   the maps of the tensors that it reads and writes
//   operator()(col, sums, in, out)       makes a fragment of each output, from one of each
//                                        input and of each of the PARTS of the sums
//   start(strip), finish(strip)          if it has them, run before and after each 16 rows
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

// The map is of one matrix, or of a stack that has one for each group.
template <int SWIZZLE, int... BOX>
__forceinline__ auto corner_in(const TensorMap<Elem, SWIZZLE, BOX...>&, int group, int row,
                               int col) {
  if constexpr (sizeof...(BOX) == 3) {
    return Corner<3>{group, row, col};
  } else {
    return Corner<2>{row, col};
  }
}

template <typename Epilogue>
class ChunkStream {
 public:
  __forceinline__ ChunkStream(const Epilogue& epilogue, Chunk (&sets)[SETS][BUFFERS],
                              Mbarrier (&loaded)[SETS])
      : epilogue_(epilogue), sets_(sets), loaded_(loaded) {}

  // Fetches the inputs while the products run. `strip` is the warp's first element, and it has
  // `live` slabs.
  __forceinline__ void prepare(Place strip, int live) {
    if constexpr (kInputs > 0) {
      wait_for_stores();
      if (!is_elected()) return;
      WF_UNROLL
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        if (chunk / kAcross >= live) break;
        if (chunk < SETS) request(strip, chunk);
        for (int i = 0; i < kInputs && chunk >= SETS; ++i) {
          prefetch_box(*epilogue_.inputs[i], corner(*epilogue_.inputs[i], strip, chunk));
        }
      }
    }
  }

  __forceinline__ void run(const Accumulator<TILE_N> (&sums)[SLABS], Place strip, int live) {
    WF_UNROLL
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      if (chunk / kAcross >= live) break;
      const Place slab{strip.row + chunk / kAcross * 64, strip.col, strip.group};
      if constexpr (requires { epilogue_.start(slab); }) {
        if (chunk % kAcross == 0) epilogue_.start(slab);
      }
      Chunk* buffers = sets_[chunk % SETS];
      wait_for_set(strip, chunk, live);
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
          const auto& map = *epilogue_.outputs[i];
          store_box(map, corner(map, strip, chunk), buffers[i].at(0, 0));
        }
      });
      if constexpr (requires { epilogue_.finish(slab); }) {
        if (chunk % kAcross == kAcross - 1) epilogue_.finish(slab);
      }
    }
  }

 private:
  static constexpr int kInputs = Epilogue::kInputs, kOutputs = Epilogue::kOutputs;
  static constexpr int kAcross = TILE_COLS / CHUNK_COLS;
  static_assert(kInputs <= BUFFERS && kOutputs <= BUFFERS);

  static __forceinline__ auto corner(const auto& map, Place strip, int chunk) {
    return corner_in(map, strip.group, strip.row + chunk / kAcross * 64,
                     strip.col + chunk % kAcross * CHUNK_COLS);
  }

  __forceinline__ void request(Place strip, int chunk) {
    const int set = chunk % SETS;
    loaded_[set].arrive_expecting(kInputs * sizeof(Chunk));
    WF_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      const auto& map = *epilogue_.inputs[i];
      load_tile(sets_[set][i], map, corner(map, strip, chunk), loaded_[set]);
    }
  }

  __forceinline__ void wait_for_set(Place strip, int chunk, int live) {
    if constexpr (kInputs == 0) {
      wait_for_buffer<SETS>(chunk);
    } else {
      if (const int ahead = chunk - 1 + SETS; chunk > 0 && ahead < live * kAcross) {
        wait_for_stores();
        if (is_elected()) request(strip, ahead);
      }
      loaded_[chunk % SETS].wait(parities_ >> chunk % SETS & 1);
      parities_ ^= 1 << chunk % SETS;
    }
  }

  Epilogue epilogue_;
  Chunk (&sets_)[SETS][BUFFERS];
  Mbarrier (&loaded_)[SETS];
  u32 parities_ = 0;  // A bit for each set.
};

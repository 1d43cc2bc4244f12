// Sends a warp's 16 tokens of one head to a [batch, tokens, heads, width] tensor.
#pragma once

#include "lib/tma.cuh"
#include "lib/wgmma.cuh"

using StripMap = TensorMap<Elem, 128, 1, 16, 1, 64>;
using Chunk = SharedTile<Elem, 16, 64>;

// A fragment that has one value in each of the lane's two rows.
__forceinline__ Floats<8> by_row(Floats<2> values) {
  Floats<8> fragment;
  WF_UNROLL
  for (int i = 0; i < 8; ++i) fragment[i] = values[i / 2 % 2];
  return fragment;
}

// Each of a lane's two rows is multiplied by its factor.
template <int FRAGMENTS, int BUFFERS>
__forceinline__ void store_strip(const StripMap& map, Corner<4> corner,
                                 const Floats<8> (&sums)[FRAGMENTS], Floats<2> factors,
                                 Chunk (&buffers)[BUFFERS]) {
  WF_UNROLL
  for (int chunk = 0; chunk < FRAGMENTS / 4; ++chunk, corner.at[3] += 64) {
    Chunk& buffer = buffers[chunk % BUFFERS];
    wait_for_buffer<BUFFERS>(chunk);
    WF_UNROLL
    for (int j = 0; j < 4; ++j) {
      store_fragment(buffer, 0, 16 * j, narrow<Elem>(sums[4 * chunk + j] * by_row(factors)));
    }
    send_stores([&] { store_box(map, corner, buffer.at(0, 0)); });
  }
}

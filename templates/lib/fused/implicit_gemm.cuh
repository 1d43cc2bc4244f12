// A convolution in 16 bits on tensor cores (an implicit GEMM), for operands of any layout.
//
// A block keeps the weights of CHANNELS output channels in shared memory, and goes through tiles of
// ROWS x COLUMNS pixels. It copies a tile's inputs once, with eight channels to a *line* of 16
// bytes. Tensor cores are fed line by line from any addresses, so a tap is only an offset there,
// and no patch is ever unfolded.
#pragma once

#include "filter.cuh"
#include "totals.cuh"

// The two families of headers have some names in common.
namespace mma {

#include "lib/matrix.cuh"
#include "lib/mma.cuh"

// Each of the WARPS computes all the block's channels of PIXELS pixels.
template <typename T, typename Depth, typename Height, typename Width, int INPUTS, int OUTPUTS,
          int CHANNELS, int ROWS, int COLUMNS, int WARPS, int PIXELS, int VEC, typename Index>
struct ImplicitGemm {
  Index batch;
  Volume<Index> in, out;

  // It takes what the direct convolution does.
  template <typename X, typename Weight, typename Finish>
  __forceinline__ void run(X x, Weight weight, Finish finish) const {
    Shared& shared = *dynamic_shared<Shared>();
    const Index first_output = blockIdx.y * CHANNELS;
    copy_weights(shared, weight, first_output);

    const Index down = (out.height + ROWS - 1) / ROWS, across = (out.width + COLUMNS - 1) / COLUMNS;
    for (Index tile = blockIdx.x; tile < batch * out.depth * down * across; tile += gridDim.x) {
      const Index plane = tile / across / down;
      const Pixel<Index> corner = {plane / out.depth, plane % out.depth,
                                   tile / across % down * ROWS, tile % across * COLUMNS};
      copy_patch(shared, x, corner);
      __syncthreads();
      Sums sums = {};
      multiply(sums, shared);
      __syncthreads();
      WF_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        hand_over(sums[slab], shared, finish, corner, first_output + 16 * slab);
      }
    }
  }

 private:
  static constexpr int kThreads = 32 * WARPS, kSlabs = CHANNELS / 16, kMostAtOnce = 6;
  static constexpr int kTaps = Depth::kTaps * Height::kTaps * Width::kTaps;
  static constexpr int kOctets = (INPUTS + 7) / 8;
  // A sum has a line for each octet of channels and each tap. One instruction takes two.
  static constexpr int kLines = kOctets * kTaps, kSteps = (kLines + 1) / 2;
  static constexpr int kPatchRows = Height::span(ROWS), kPatchColumns = Width::span(COLUMNS);
  static constexpr int kPatchLines = kOctets * Depth::kTaps * kPatchRows * kPatchColumns;

  using Sums = f32[kSlabs][PIXELS / 8][4];

  struct Shared {
    RowMajor<T, CHANNELS, 16 * kSteps> weights;
    T patch[kPatchLines][8];
    f32 results[WARPS][16][PIXELS + 8];
  };
  static_assert(sizeof(Shared) == SHARED_BYTES && COLUMNS % VEC == 0);

  // Where a line comes from. Channels past the last are zeros, as is a line that is not `is_real`.
  struct Origin {
    const T* first;
    int octet;
    bool is_real;
  };

  // A thread's loads have no branch between them, so those of several lines are under way at once.
  template <int LINES, typename Locate, typename Place>
  static __forceinline__ void copy_lines(i64 channel_stride, Locate origin_of, Place place_of) {
    constexpr int kTurns = (LINES + kThreads - 1) / kThreads;
    constexpr int kAtOnce = (kTurns - 1) / ((kTurns + kMostAtOnce - 1) / kMostAtOnce) + 1;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < LINES; first += kAtOnce * kThreads) {
      Pack<T, 8> lines[kAtOnce] = {};
      WF_UNROLL
      for (int turn = 0; turn < kAtOnce; ++turn) {
        const u32 line = first + turn * kThreads;
        const Origin origin = origin_of(min(line, u32{LINES - 1}));
        WF_UNROLL
        for (int i = 0; i < 8; ++i) {
          const bool exists = line < LINES && origin.is_real &&
                              (INPUTS % 8 == 0 || (kOctets > 1) * 8 * origin.octet + i < INPUTS);
          const u16* from = &origin.first[i * channel_stride].bits;
          lines[turn].words[i / 2] |= (exists ? u32{__ldg(from)} : 0) << i % 2 * 16;
        }
      }
      WF_UNROLL
      for (int turn = 0; turn < kAtOnce; ++turn) {
        const u32 line = first + turn * kThreads;
        if (line < LINES) store_pack(place_of(line), lines[turn]);
      }
    }
  }

  template <typename Weight>
  static __forceinline__ void copy_weights(Shared& shared, Weight weight, Index first_output) {
    constexpr u32 kPerChannel = 2 * kSteps;
    copy_lines<CHANNELS * kPerChannel>(
        weight(0, 0, 1, 0, 0, 0) - weight(0, 0, 0, 0, 0, 0),
        [&](u32 i) -> Origin {
          const Index output = first_output + int(i / kPerChannel);
          const int line = i % kPerChannel, octet = line / kTaps, tap = line % kTaps;
          return {weight(0, output, 8 * octet, tap / Width::kTaps / Height::kTaps,
                         tap / Width::kTaps % Height::kTaps, tap % Width::kTaps),
                  octet, line < kLines && output < OUTPUTS};
        },
        [&](u32 i) { return element(shared.weights, i / kPerChannel, i % kPerChannel * 8); });
  }

  template <typename X>
  __forceinline__ void copy_patch(Shared& shared, X x, const Pixel<Index>& corner) const {
    copy_lines<kPatchLines>(
        x(0, 1, 0, 0, 0) - x(0, 0, 0, 0, 0),
        [&](u32 i) -> Origin {
          const u32 row = i / kPatchColumns, plane = row / kPatchRows;
          const int octet = plane / Depth::kTaps;
          const Index z = Depth::input(corner.z, plane % Depth::kTaps);
          const Index y = Height::input(corner.y, 0) + int(row % kPatchRows);
          const Index at = Width::input(corner.x, 0) + int(i % kPatchColumns);
          return {x(corner.image, 8 * octet, z, y, at), octet,
                  Depth::has(z, in.depth) && Height::has(y, in.height) && Width::has(at, in.width)};
        },
        [&](u32 i) { return shared.patch[i]; });
  }

  // Where in the patch a pixel's sum starts. Those past the tile repeat its last.
  static __forceinline__ int start_of(u32 pixel) {
    pixel = min(pixel, u32{ROWS * COLUMNS - 1});
    return pixel / COLUMNS * Height::kStride * kPatchColumns + pixel % COLUMNS * Width::kStride;
  }

  // How far from that start a line of the sum lies.
  static constexpr int offset_of(int line) {
    const int row = line / Width::kTaps, plane = row / Height::kTaps;
    return (plane * kPatchRows + row % Height::kTaps * Height::kDilation) * kPatchColumns +
           line % Width::kTaps * Width::kDilation;
  }

  static __forceinline__ void multiply(Sums& sums, const Shared& shared) {
    const u32 first_pixel = threadIdx.x / 32 * PIXELS;
#pragma unroll(kSteps <= 20 ? kSteps : 2)
    for (int step = 0; step < kSteps; ++step) {
      const bool is_whole = kLines % 2 == 0 || step < kSteps - 1;
      const int first = offset_of(2 * step), second = offset_of(2 * step + is_whole);
      Pack<T, 8> weights[kSlabs];
      WF_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        weights[slab] = view(shared.weights).template quarters<false>(16 * slab, 16 * step);
      }
      WF_UNROLL
      for (int pixel = 0; pixel < PIXELS; pixel += 16) {
        Pack<T, 8> inputs = load_quarters<T>([&](u32 lane) {
          const int start = start_of(first_pixel + pixel + lane / 16 * 8 + lane % 8);
          return shared.patch[start + (lane & 8 ? second : first)];
        });
        // Weights of zero are not enough, since an input may be infinite.
        if (!is_whole) inputs.words[1] = inputs.words[3] = 0;
        WF_UNROLL
        for (int i = 0; i < 2 * kSlabs; ++i) {
          multiply_fragments<T>(sums[i / 2][pixel / 8 + i % 2], weights[i / 2].words,
                                inputs.words + i % 2 * 2);
        }
      }
    }
  }

  // A warp turns 16 channels through shared memory, so that each store is to one run of pixels.
  template <typename Finish>
  __forceinline__ void hand_over(const f32 (&sums)[PIXELS / 8][4], Shared& shared, Finish finish,
                                 const Pixel<Index>& corner, Index first_output) const {
    constexpr int kAcross = PIXELS / VEC < 32 ? PIXELS / VEC : 32, kDown = 32 / kAcross;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    auto& results = shared.results[warp];
    __syncwarp();
    WF_UNROLL
    for (int i = 0; i < PIXELS / 4; ++i) {
      const f32* pair = sums[i / 2] + i % 2 * 2;
      store_pack(&results[i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2],
                 Pack<f32, 2>{pair[0], pair[1]});
    }
    __syncwarp();
#pragma unroll 1
    for (u32 slot = lane % kAcross * VEC; slot < PIXELS; slot += kAcross * VEC) {
      const u32 pixel = warp * PIXELS + slot;
      const Index y = corner.y + int(pixel / COLUMNS), x = corner.x + int(pixel % COLUMNS);
      if (pixel >= ROWS * COLUMNS || y >= out.height || x >= out.width) continue;
#pragma unroll 4
      for (int turn = 0; turn < 16; turn += kDown) {
        const int channel = turn + lane / kAcross;
        if (OUTPUTS % CHANNELS != 0 && first_output + channel >= OUTPUTS) break;
        finish(corner.image, first_output + channel, corner.z, y, x,
               read_shared<VEC>(&results[channel][slot]));
      }
    }
  }
};

}  // namespace mma

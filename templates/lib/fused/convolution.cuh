// A direct convolution in f32, plain or transposed, for few input channels to a group.
//
// A block keeps the weights of CHANNELS output channels in shared memory. A thread computes those
// channels of PIXELS neighbouring pixels, so each input that it loads serves many products.
#pragma once

#include "filter.cuh"
#include "totals.cuh"

// INPUTS and OUTPUTS count the channels of one group.
template <typename Depth, typename Height, typename Width, int GROUPS, int INPUTS, int OUTPUTS,
          int CHANNELS, int PIXELS, int THREADS, int VEC, typename Index>
struct Convolution {
  static_assert(PIXELS % VEC == 0 && (!Width::kTransposed || PIXELS % Width::kStride == 0));
  static constexpr int kTaps = Depth::kTaps * Height::kTaps * Width::kTaps;
  static constexpr int kSlices = (OUTPUTS + CHANNELS - 1) / CHANNELS;
  // The inputs that a thread's pixels read, counted from the one that lines up with the first.
  static constexpr int kFirst = Width::input(0, Width::kTransposed ? Width::kTaps - 1 : 0);
  static constexpr int kLast = Width::input(PIXELS - 1, Width::kTransposed ? 0 : Width::kTaps - 1);

  struct alignas(CHANNELS % 4 == 0 ? 16 : 4) Weights {
    f32 of[CHANNELS];
  };

  Index batch;
  Volume<Index> in, out;

  // `x(image, channel, z, y, x)` and `weight(group, output, input, z, y, x)` give addresses.
  // `finish(image, channel, z, y, x, sums)` takes VEC neighbouring results.
  template <typename X, typename Weight, typename Finish>
  __forceinline__ void run(X x, Weight weight, Finish finish) const {
    const Index slice = blockIdx.x % (GROUPS * kSlices);
    const Index group = slice / kSlices, first_output = slice % kSlices * CHANNELS;
    Weights* weights = dynamic_shared<Weights>();
    for (int i = threadIdx.x; i < INPUTS * kTaps * CHANNELS; i += THREADS) {
      const int channel = i / (INPUTS * kTaps), row = i % (INPUTS * kTaps), tap = row % kTaps;
      const Index output = min(first_output + channel, Index{OUTPUTS - 1});
      weights[row].of[channel] =
          read(weight(group, output, row / kTaps, tap / Width::kTaps / Height::kTaps,
                      tap / Width::kTaps % Height::kTaps, tap % Width::kTaps));
    }
    __syncthreads();

    const Index first_strip = Index(blockIdx.x / (GROUPS * kSlices)) * THREADS;
    // Threads past the end repeat the last image, and their results are dropped.
    const Pixel<Index> own = start_of(first_strip + Index(threadIdx.x));
    const Index image = min(own.image, batch - 1), plane = own.z, row = own.y, column = own.x;

    f32 sums[CHANNELS][PIXELS] = {};
#if WF_SM
#pragma unroll 1
#endif
    for (int tap_z = 0; tap_z < Depth::kTaps; ++tap_z) {
      const Index z = Depth::input(plane, tap_z);
      if (!Depth::joins(plane, tap_z) || (Depth::kMayMiss && !Depth::has(z, in.depth))) continue;
#if WF_SM
#pragma unroll 1
#endif
      for (int input = 0; input < INPUTS; ++input) {
#if WF_SM
#pragma unroll(Height::kTaps* Width::kTaps* CHANNELS <= 160 ? Height::kTaps : 1)
#endif
        for (int tap_y = 0; tap_y < Height::kTaps; ++tap_y) {
          if (!Height::joins(row, tap_y)) continue;
          const Index y = Height::input(row, tap_y);
          const bool is_inside = !Height::kMayMiss || Height::has(y, in.height);
          const int line_of_taps = (input * Depth::kTaps + tap_z) * Height::kTaps + tap_y;
          add_line(sums, weights + line_of_taps * Width::kTaps, column, [&](Index at) {
            const bool exists = is_inside && Width::has(at, in.width);
            return exists ? read(x(image, group * INPUTS + input, z, y, at)) : 0.f;
          });
        }
      }
    }

    // A warp deals its results out afresh, so that each of its stores is to one run of memory.
    f32* results = dynamic_shared<f32>() + kWeightWords;
    WF_UNROLL
    for (int channel = 0; channel < CHANNELS; ++channel) {
      write<PIXELS>(results + (channel * THREADS + threadIdx.x) * PIXELS,
                    by_lane<PIXELS>([&](int pixel) { return sums[channel][pixel]; }));
    }
    if constexpr (THREADS > 1) __syncwarp();
#if WF_SM
#pragma unroll 1
#endif
    for (int turn = 0; turn < PIXELS / VEC; ++turn) {
      const int slot =
          threadIdx.x / kWarp * kWarp * PIXELS + (turn * kWarp + threadIdx.x % kWarp) * VEC;
      const Pixel<Index> at = start_of(first_strip + slot / PIXELS);
      if (at.image >= batch || at.x + slot % PIXELS >= out.width) continue;
#if WF_SM
#pragma unroll 4
#endif
      for (int channel = 0; channel < CHANNELS; ++channel) {
        if (OUTPUTS % CHANNELS != 0 && first_output + channel >= OUTPUTS) break;
        finish(at.image, group * OUTPUTS + first_output + channel, at.z, at.y, at.x + slot % PIXELS,
               read_shared<VEC>(results + channel * THREADS * PIXELS + slot));
      }
    }
  }

 private:
  static constexpr int kWarp = THREADS < 32 ? THREADS : 32;
  static constexpr int kWeightWords = (INPUTS * kTaps * CHANNELS + 3) / 4 * 4;

  // A strip is the PIXELS pixels of one thread.
  __forceinline__ Pixel<Index> start_of(Index strip) const {
    const Index strips = (out.width + PIXELS - 1) / PIXELS, line = strip / strips;
    return {line / out.height / out.depth, line / out.height % out.depth, line % out.height,
            strip % strips * PIXELS};
  }

  template <typename Read>
  static __forceinline__ void add_line(f32 (&sums)[CHANNELS][PIXELS], const Weights* weights,
                                       Index column, Read read_at) {
    const Index start = Width::kTransposed ? column / Width::kStride : column * Width::kStride;
    f32 line[kLast - kFirst + 1];
    WF_UNROLL
    for (int i = kFirst; i <= kLast; ++i) line[i - kFirst] = read_at(start + i);
    WF_UNROLL
    for (int tap = 0; tap < Width::kTaps; ++tap) {
      const Weights of_tap = weights[tap];
      WF_UNROLL
      for (int pixel = 0; pixel < PIXELS; ++pixel) {
        if (!Width::joins(pixel, tap)) continue;
        WF_UNROLL
        for (int channel = 0; channel < CHANNELS; ++channel) {
          sums[channel][pixel] += of_tap.of[channel] * line[Width::input(pixel, tap) - kFirst];
        }
      }
    }
  }
};

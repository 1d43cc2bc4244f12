// Which inputs of a convolution meet which outputs.
#pragma once

// The filter along one axis.
template <int TAPS, int STRIDE = 1, int PADDING = 0, int DILATION = 1, bool TRANSPOSED = false>
struct Filter {
  static constexpr int kTaps = TAPS, kStride = STRIDE, kDilation = DILATION;
  static constexpr bool kTransposed = TRANSPOSED, kMayMiss = TRANSPOSED || PADDING > 0;

  // Whether a tap joins this output to any input. A transposed stride leaves gaps.
  static constexpr bool joins(i64 output, int tap) {
    return !TRANSPOSED || (output + PADDING - tap * DILATION) % STRIDE == 0;
  }
  template <typename Index>
  static constexpr Index input(Index output, int tap) {
    return TRANSPOSED ? (output + PADDING - tap * DILATION) / STRIDE
                      : output * STRIDE - PADDING + tap * DILATION;
  }
  template <typename Index>
  static constexpr bool has(Index input, Index size) {
    return (!kMayMiss || input >= 0) && input < size;
  }
  // From the first input that so many outputs read to the last, unless it is transposed.
  static constexpr int span(int outputs) { return input(outputs - 1, TAPS - 1) + PADDING + 1; }
};

template <typename Index>
struct Volume {
  Index depth, height, width;
};

template <typename Index>
struct Pixel {
  Index image, z, y, x;
};

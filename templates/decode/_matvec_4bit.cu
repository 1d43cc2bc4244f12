// As matvec.cu, for weights in 4 bits, which become _expand_4bit.cu's values in registers. They
// share a table, and have blocks of 64. An absmax in u8 is a code of double quantisation, and needs
// the three operands that follow it.
#pragma warpfit in      x[batch..., COLS]: Elem strided
#pragma warpfit in      table[16]: f32
#pragma warpfit in      codes[ROWS, COLS / 2]: u8 values(0, 256)
#pragma warpfit in      absmax[ceil_div(ROWS * COLS, 64)]: Absmax
#pragma warpfit in      absmax_table[256]: f32 optional
#pragma warpfit in      absmax_scales[ceil_div(ROWS * COLS, 256 * 64)]: f32 optional
#pragma warpfit in      absmax_offset[1]: f32 optional
#pragma warpfit in      codes2[ROWS2, COLS / 2]: u8 optional values(0, 256)
#pragma warpfit in      absmax2[ceil_div(ROWS2 * COLS, 64)]: Absmax optional
#pragma warpfit in      absmax_table2[256]: f32 optional
#pragma warpfit in      absmax_scales2[ceil_div(ROWS2 * COLS, 256 * 64)]: f32 optional
#pragma warpfit in      absmax_offset2[1]: f32 optional
#pragma warpfit in      codes3[ROWS3, COLS / 2]: u8 optional values(0, 256)
#pragma warpfit in      absmax3[ceil_div(ROWS3 * COLS, 64)]: Absmax optional
#pragma warpfit in      absmax_table3[256]: f32 optional
#pragma warpfit in      absmax_scales3[ceil_div(ROWS3 * COLS, 256 * 64)]: f32 optional
#pragma warpfit in      absmax_offset3[1]: f32 optional
#include "decode/operands.cuh"
#pragma warpfit type    Absmax = f32, u8
#pragma warpfit let     HAS_NORMED = 0
#pragma warpfit let     NESTED = sizeof(Absmax) == 1
#pragma warpfit require COLS % 2 == 0
#pragma warpfit require HAS_ABSMAX2 == HAS_CODES2 && HAS_ABSMAX3 == HAS_CODES3
#pragma warpfit require HAS_ABSMAX_TABLE + HAS_ABSMAX_SCALES + HAS_ABSMAX_OFFSET == 3 * NESTED
#pragma warpfit require HAS_ABSMAX_TABLE2 + HAS_ABSMAX_SCALES2 + HAS_ABSMAX_OFFSET2 == \
                        3 * NESTED * HAS_CODES2
#pragma warpfit require HAS_ABSMAX_TABLE3 + HAS_ABSMAX_SCALES3 + HAS_ABSMAX_OFFSET3 == \
                        3 * NESTED * HAS_CODES3

#pragma warpfit let     BYTES = alignment(16, codes, codes2, codes3)
#pragma warpfit let     VEC = min(alignment(16 / sizeof(Elem), x, norm_weight), 2 * BYTES)
#pragma warpfit let     MMA = SM >= 80 && VEC == 8 && BYTES == 16 && COLS % 128 == 0
#pragma warpfit tune    WARPS = PAIRS > 2048 ? 4 : COLS < 2048 ? 8 : 16, 8, 4, 16
#pragma warpfit tune    DEPTH = MMA && WARPS == 4 && PAIRS <= 4096 ? 8 : 4, 4, MMA ? 8 : 4
#pragma warpfit cpu     WARPS = 32
#pragma warpfit require WARPS * DEPTH <= 64 || !MMA
#pragma warpfit launch  grid(batch ? ceil_div(PAIRS, MMA ? 8 : WARPS) : 0) \
                        block(LANES, SM ? WARPS : 1) dependent

#include "decode/matvec.cuh"
#include "quantized/codes.cuh"

struct Stored {
  const u8* codes;
  const Absmax* absmax;
  const f32 *absmax_table, *absmax_scales, *absmax_offset;
};

struct FourBit {
  static constexpr int kRun = 4;

  // Double quantisation's look-up waits for its code, so it is put off until the run is used.
  struct Scale {
    Absmax absmax;
    float nested;
  };
  struct Run {
    Pack<u32, kRun> codes;
    Scale scale;
  };

  struct Row {
    Stored weight;
    const float* levels;
    unsigned long long start;
    float offset;

    __forceinline__ Scale scale_at(int col) const {
      const auto block = (start + col) / 64;
      return {weight.absmax[block], NESTED ? weight.absmax_scales[block / 256] : 0};
    }
    __forceinline__ float absmax(Scale scale) const {
      if (!NESTED) return scale.absmax;
      return nested_absmax(weight.absmax_table[int(scale.absmax)], scale.nested, offset);
    }

    __forceinline__ Run read(int col) const {
      const auto* words = reinterpret_cast<const u32*>(weight.codes + (start + col) / 2);
      return {stream_pack<kRun>(words), scale_at(col)};
    }
    __forceinline__ Pack<Elem, 8> values(const Run& run, int i) const {
      return narrow<Elem>(Quantized<8>{run.codes.words[i], absmax(run.scale)}.values(levels));
    }
    __forceinline__ Floats<VEC> load(int col) const {
      const u32 codes = Quantized<VEC>::codes_at(weight.codes, start + col);
      return rounded<Elem>(Quantized<VEC>{codes, absmax(scale_at(col))}.values(levels));
    }
  };

  Stored weights[3];
  const float* levels;

  __forceinline__ Row row(int index) const {
    const int place = Operands::place_of(index);
    const Stored weight = one_of(place, weights[0], weights[1], weights[2]);
    const unsigned long long own = index - one_of(place, 0, ROWS, ROWS + ROWS2);
    return {weight, levels, own * COLS, NESTED ? *weight.absmax_offset : 0};
  }
};

__global__ void matvec_4bit(Strided<const Elem, 2> x, const f32* table, const u8* codes,
                            const Absmax* absmax, const f32* absmax_table, const f32* absmax_scales,
                            const f32* absmax_offset, const u8* codes2, const Absmax* absmax2,
                            const f32* absmax_table2, const f32* absmax_scales2,
                            const f32* absmax_offset2, const u8* codes3, const Absmax* absmax3,
                            const f32* absmax_table3, const f32* absmax_scales3,
                            const f32* absmax_offset3, Elem* y, const Elem* residual,
                            const Elem* norm_weight, float eps, float offset, const Elem* bias,
                            const Elem* bias2, const Elem* bias3, const Factor* b, const Factor* b2,
                            const Factor* b3, const f32* s, int batch) {
  admit_next_kernel();
  __shared__ float levels[16];  // Each in a bank of its own, so no look-up waits for another.
#pragma unroll 1
  for (u32 i = threadIdx.y * LANES + threadIdx.x; i < 16; i += LANES) levels[i] = table[i];
  __syncthreads();
  const Operands in{
      x,    {bias, bias2, bias3}, norm_weight, residual, s, {b, b2, b3}, y, nullptr, eps, offset,
      batch};
  const FourBit weights{{{codes, absmax, absmax_table, absmax_scales, absmax_offset},
                         {codes2, absmax2, absmax_table2, absmax_scales2, absmax_offset2},
                         {codes3, absmax3, absmax_table3, absmax_scales3, absmax_offset3}},
                        levels};
  multiply(in, weights, norm_weight);
}

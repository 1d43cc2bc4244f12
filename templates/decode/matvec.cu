// y = x W^T + bias, for up to 8 rows of x. W is `weight` with `weight2` and `weight3` below it.
//
// With NORM, x first goes through RMSNorm. With GATED, y is f(its first half) * its second half,
// for FUNCTION as in activation.cu. `residual` joins the result, and may be `y` itself. `normed`
// gets the norm's result, for a later kernel that needs it too. A weight with a `b` has a
// low-rank adapter: the product gains S b^T, and `s` holds each such weight's S side by side.
//
// The weights, the norm's among them, are read while the previous kernel still runs. That kernel
// must not write them.
#pragma warpfit in      x[batch..., COLS]: Elem strided
#pragma warpfit in      weight[ROWS, COLS]: Elem
#pragma warpfit in      weight2[ROWS2, COLS]: Elem optional
#pragma warpfit in      weight3[ROWS3, COLS]: Elem optional
#include "decode/operands.cuh"
#pragma warpfit out     normed[batch..., COLS]: Elem optional

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), x, weight, weight2, weight3, norm_weight)
#pragma warpfit cpu     VEC = alignment(16, COLS)
#pragma warpfit let     MMA = SM >= 80 && VEC == 8 && COLS % 32 == 0
// The fewer the blocks, the more warps each must have. Small blocks fit beside an adapter's kernel.
#pragma warpfit tune    WARPS = PAIRS > 2048 ? 4 : COLS < 2048 || HAS_S ? 8 : 16, 8, 4, 16
#pragma warpfit let     IS_USUAL = !MMA || HAS_S || COLS < 2048 || PAIRS <= 1024
#pragma warpfit tune    DEPTH = IS_USUAL ? 4 : 32 / WARPS, 4, MMA ? 8 : 4, MMA ? 2 : 4
#pragma warpfit cpu     WARPS = 32
#pragma warpfit require WARPS * DEPTH <= 64 || !MMA
#pragma warpfit launch  grid(batch ? ceil_div(PAIRS, MMA ? 8 : WARPS) : 0) \
                        block(LANES, SM ? WARPS : 1) dependent

#include "decode/matvec.cuh"

struct Dense {
  static constexpr int kRun = 1;
  using Run = Pack<Elem, 8>;

  struct Row {
    const Elem* start;

    __forceinline__ auto read(auto col) const { return stream_pack(start + col); }
    __forceinline__ const Run& values(const Run& run, int) const { return run; }
    __forceinline__ Floats<VEC> load(int col) const { return ::load<VEC>(start + col); }
  };

  const Elem* weights[3];

  __forceinline__ Row row(int index) const {
    if (ROWS3 && index >= ROWS + ROWS2) return {weights[2] + i64{index - ROWS - ROWS2} * COLS};
    if (ROWS2 && index >= ROWS) return {weights[1] + i64{index - ROWS} * COLS};
    return {weights[0] + i64{index} * COLS};
  }
};

__global__ void matvec(Strided<const Elem, 2> x, const Elem* weight, const Elem* weight2,
                       const Elem* weight3, Elem* y, const Elem* residual, const Elem* norm_weight,
                       float eps, float offset, const Elem* bias, const Elem* bias2,
                       const Elem* bias3, Elem* normed, const Factor* b, const Factor* b2,
                       const Factor* b3, const f32* s, int batch) {
  admit_next_kernel();
  const Operands in{
      x,    {bias, bias2, bias3}, norm_weight, residual, s, {b, b2, b3}, y, normed, eps, offset,
      batch};
  multiply(in, Dense{weight, weight2, weight3}, norm_weight);
}

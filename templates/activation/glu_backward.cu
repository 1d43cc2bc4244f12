// The gradients of glu. `dgate` and `dup` may be the halves of one tensor, or `gate` and `up`. `y` is
// the forward pass's result again, for a caller that has not kept it, and may be `dy`.
#pragma warpfit in      dy[rows..., COLS]: Elem strided
#pragma warpfit in      gate[rows..., COLS]: Elem strided
#pragma warpfit in      up[rows..., COLS]: Elem strided
#pragma warpfit out     dgate[rows..., COLS]: Elem strided
#pragma warpfit out     dup[rows..., COLS]: Elem strided
#pragma warpfit option  FUNCTION = 0
#pragma warpfit out     y[rows..., COLS]: Elem strided optional
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require COLS > 0 && FUNCTION >= 0 && FUNCTION <= 2

#pragma warpfit let     WIDEST = alignment(16 / sizeof(Elem), dy, gate, up, dgate, dup, y)
#pragma warpfit tune    VEC = WIDEST, ceil_div(WIDEST, 2)
#pragma warpfit tune    PACKS = 1, 2
#pragma warpfit tune    THREADS = 256, 128, 512
#pragma warpfit cpu     PACKS = 1024
#pragma warpfit cpu     THREADS = 1
#pragma warpfit launch  grid(ceil_div(rows * COLS, THREADS * PACKS * VEC)) block(THREADS)

#include "lib/activation.cuh"
#include "lib/tile.cuh"

__global__ void glu_backward(Strided<const Elem, 2> dy, Strided<const Elem, 2> gate,
                             Strided<const Elem, 2> up, Strided<Elem, 2> dgate,
                             Strided<Elem, 2> dup, Strided<Elem, 2> y, i64 rows) {
  using At = Cell<COLS, VEC>;
  enum { kDy, kGate, kUp };
  for_tile<THREADS, PACKS>(
      blockIdx.x, rows * (COLS / VEC),
      [&](i64 i) { return load_packs<VEC>(At(i).in(dy), At(i).in(gate), At(i).in(up)); },
      [&](i64 i, const auto& operands) {
        const auto activated = activate<FUNCTION, Elem>(operands[kGate]);
        store(At(i).in(dgate), operands[kDy] * operands[kUp] * activated.slope);
        store(At(i).in(dup), operands[kDy] * activated.value);
        if constexpr (HAS_Y) store(At(i).in(y), rounded<Elem>(activated.value) * operands[kUp]);
      });
}

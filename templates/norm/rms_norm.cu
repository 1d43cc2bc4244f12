// y = x / sqrt(mean(x^2) + eps) * (weight + offset), with the residual add on either side of it:
// `addend` joins x first, and their sum is `total`; `residual` joins the result.
#pragma warpfit in      x[rows..., COLS]: Elem strided
#pragma warpfit in      weight[COLS]: Weight optional
#pragma warpfit out     y[rows..., COLS]: Out
#pragma warpfit scalar  eps: f32 = 1e-6
#pragma warpfit scalar  offset: f32 = 0
#pragma warpfit option  ROUND_FIRST = 1
#pragma warpfit in      addend[rows..., COLS]: Addend strided optional
#pragma warpfit out     total[rows..., COLS]: Total optional
#pragma warpfit in      residual[rows..., COLS]: Residual strided optional
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Weight = f32, f16, bf16
#pragma warpfit type    Addend = f32, f16, bf16
#pragma warpfit type    Residual = f32, f16, bf16
#pragma warpfit type    Total = Elem, f32
#pragma warpfit type    Out = Elem, f32
#pragma warpfit require COLS > 0 && HAS_ADDEND == HAS_TOTAL

#pragma warpfit tune    VEC = alignment(16 / sizeof(Total), x, weight, y, addend, total, residual)
#pragma warpfit tune    PACKS = 2, 4, 1, 5, 8
#pragma warpfit tune    THREADS = 128, 256, 512
// A load of the weight after the reduction queues behind other warps' traffic, but to hold many of
// its packs through the reduction costs occupancy.
#pragma warpfit tune    EARLY = 0, PACKS == 2
#pragma warpfit cpu     VEC = 1, alignment(16, COLS)
#pragma warpfit cpu     PACKS = COLS
#pragma warpfit cpu     THREADS = 1
#pragma warpfit cpu     EARLY = 0
#pragma warpfit let     LANES = team(ceil_div(COLS, PACKS * VEC))
#pragma warpfit let     ROWS = max(THREADS / LANES, 1)
#pragma warpfit launch  grid(ceil_div(rows, ROWS)) block(LANES, ROWS)

#include "lib/rms.cuh"

using Row = RowOf<COLS, VEC, LANES, (SM > 0 && COLS <= 16384)>;
using WeightRow = RowOf<COLS, VEC, LANES, (Row::kHeld && (Row::kPacks == 1 || EARLY))>;
using Scale = NormWeight<Total, Weight, HAS_WEIGHT, ROUND_FIRST>;

__global__ void rms_norm(Strided<const Elem, 2> x, const Weight* weight, Out* __restrict__ y,
                         float eps, float offset, Strided<const Addend, 2> addend,
                         Total* __restrict__ total, Strided<const Residual, 2> residual, i64 rows) {
  const TeamRow row = TeamRow::of<ROWS>(blockIdx.x, rows);
  const auto xs = Row::hold([&](Place at) {
    const auto own = load_pack<VEC>(x.row(row.index) + at.col);
    if constexpr (HAS_ADDEND) {
      return narrow<Total>(widen(own) + load<VEC>(addend.row(row.index) + at.col));
    } else {
      return own;
    }
  });
  const auto residuals = Row::read<HAS_RESIDUAL>(residual.row(row.index));
  const auto weights = WeightRow::read<HAS_WEIGHT>(weight);
  const float scale = inverse_rms<Row>(xs, eps);
  // The compiler would move the load of held weights below this exit.
  if (!WeightRow::kHeld && !row.live) return;

  Row::each([&](Place at) {
    const i64 index = row.index * COLS + at.col;
    const auto result = Scale{weight, offset}.apply(weights[at], xs[at] * scale);
    const auto ys =
        narrow<Out>(HAS_RESIDUAL ? rounded<Scale::Result>(result) + residuals[at] : result);
    if (!row.live) return;
    if (HAS_TOTAL) store(total + index, xs[at]);
    store_pack(y + index, ys);
  });
}

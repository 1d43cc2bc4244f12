// Each row's loss, its gradient times `dloss`, or both. `dlogits` may be `logits` itself.
// `label_smoothing` needs SMOOTHED, `scale` SCALED and `softcap` CAPPED, which compile their steps
// in. A number without its option makes the results NaN, as a label outside the row does.
//
// A vocabulary is too wide for one block's registers, and the rows in flight are too many for the
// L2. So a cluster holds the row, and the gradient costs no second reading.
#pragma warpfit in      logits[rows, COLS]: Elem strided values(-8, 8)
#pragma warpfit in      labels[rows]: Label values(0, COLS)
#pragma warpfit out     losses[rows]: f32 optional
#pragma warpfit out     dlogits[rows, COLS]: Elem strided optional
#pragma warpfit in      dloss[rows?, 1]: f32 strided optional
#pragma warpfit scalar  ignore_index: i64 = -100
#pragma warpfit scalar  label_smoothing: f32 = 0
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit scalar  softcap: f32 = 0
#pragma warpfit option  SMOOTHED = 0
#pragma warpfit option  SCALED = 0
#pragma warpfit option  CAPPED = 0
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Label = i64, i32
#pragma warpfit require COLS > 0 && COLS <= 1073741824

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), logits, dlogits)
#pragma warpfit tune    THREADS = COLS / VEC > 20480 || !HAS_DLOGITS ? 256 : 512, 256, 512
#pragma warpfit tune    PACKS = COLS / VEC > 20480 ? 10 : 5, 10, 5
#pragma warpfit tune    AHEAD = HAS_DLOGITS * 16, HAS_DLOGITS * 24, HAS_DLOGITS * 32, 0
#pragma warpfit cpu     AHEAD = 0
#pragma warpfit cpu     VEC = alignment(16, COLS)
#pragma warpfit cpu     THREADS = 1
#pragma warpfit cpu     PACKS = COLS
#pragma warpfit let     WANTED = ceil_div(COLS, PACKS * VEC)
#pragma warpfit let     CLUSTER = SM >= 90 && HAS_DLOGITS ? min(ceil_pow2(ceil_div(WANTED, THREADS)), 16) : 1
#pragma warpfit let     LANES = SM > 0 ? clamp(team(ceil_div(WANTED, CLUSTER)), 32, THREADS) : 1
#pragma warpfit let     HELD = SM > 0 && CLUSTER * LANES >= WANTED && LANES * PACKS <= 10240
#pragma warpfit launch  grid(rows * CLUSTER) block(LANES) cluster(CLUSTER) \
                        occupancy(max((PACKS > 10 ? 512 : PACKS > 5 ? 768 : 1024) / max(LANES, 128), 1))

#include "lib/logsumexp.cuh"
#include "lib/row.cuh"

using Row = RowOf<COLS, VEC, LANES, HELD, CLUSTER>;

// Scales and caps logits, rounding after each step as a model's own ops do.
template <int N>
__forceinline__ Pack<Elem, N> shaped(Pack<Elem, N> logits, float scale, float softcap) {
  if (SCALED) logits = narrow<Elem>(widen(logits) * scale);
  if (!CAPPED) return logits;
  const auto tanh = [](float x) { return tanh_for<Elem>(x); };
  return narrow<Elem>(rounded<Elem>(map(tanh, rounded<Elem>(widen(logits) * (1 / softcap)))) *
                      softcap);
}

__global__ void cross_entropy(Strided<const Elem, 2> logits, const Label* labels, float* losses,
                              Strided<Elem, 2> dlogits, Strided<const float, 2> dloss,
                              i64 ignore_index, float label_smoothing, float scale, float softcap,
                              i64 rows) {
  const i64 row = blockIdx.x / CLUSTER;
  const auto raw = Row::read(logits.row(row));
  const i64 label = labels[row];
  const bool lacks_option =
      (label_smoothing != 0 && !SMOOTHED) || (scale != 1 && !SCALED) || (softcap != 0 && !CAPPED);
  if (label == ignore_index || label < 0 || label >= COLS || lacks_option) {
    const float result = label == ignore_index ? 0 : not_a_number();
    if (HAS_LOSSES && Row::first_col() == 0) losses[row] = result;
    if (HAS_DLOGITS)
      Row::each([&](Place at) { store(dlogits.row(row) + at.col, Floats<VEC>(result)); });
    return;
  }

  // The thread that has the label's column treats it apart, which spares all others a comparison.
  const bool has_label = static_cast<int>(label) % Row::kStep / VEC * VEC == Row::first_col();
  const Floats<1> labelled =
      has_label ? widen(shaped(load_pack<1>(logits.row(row) + label), scale, softcap)) : 0;
  const float upstream = (HAS_DLOSS ? *dloss.row(row) : 1) * (SCALED ? scale : 1);

  const auto zs = Row::hold([&](Place at) { return shaped(raw.pack(at), scale, softcap); });
  ExpSum<Elem> total;
  float plain_total = 0;
  Row::each([&](Place at) {
    total.add(zs[at]);
    if (SMOOTHED) plain_total += sum(zs[at]);
  });
  // Memory would otherwise idle while the cluster reduces.
  if (AHEAD > 0 && row + AHEAD < rows) Row::fetch_ahead(logits.row(row + AHEAD));
  const float mean = total.merge<LANES, CLUSTER>(plain_total) * (1.f / COLS);

  const float on_label = SMOOTHED ? 1 - label_smoothing : 1;
  if (HAS_LOSSES && has_label) {
    const float spread = SMOOTHED ? label_smoothing * (total.peak - mean) : 0;
    losses[row] = on_label * (total.peak - labelled[0]) + spread + logf(total.scaled);
  }
  if (!HAS_DLOGITS) return;

  const float share = upstream / total.scaled;
  const auto gradient = [&](const auto& z, float target) {
    auto result = exp_for<Elem>(z - total.peak) * share;
    if (SMOOTHED) target += label_smoothing * (1.f / COLS);
    if (SMOOTHED || target != 0) result -= upstream * target;
    const auto tanh = z * (1 / softcap);
    return CAPPED ? result * (1 - tanh * tanh) : result;
  };
  Row::each([&](Place at) { store(dlogits.row(row) + at.col, gradient(zs[at], 0)); });
  // To the compiler, a pack and an element of it are unrelated types.
  asm volatile("" ::: "memory");
  if (has_label) store(dlogits.row(row) + label, gradient(labelled, on_label));
}

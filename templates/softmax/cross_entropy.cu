// Each row's loss, its gradient times `dloss`, or both. `dlogits` may be `logits` itself.
// `label_smoothing` needs SMOOTHED, `scale` SCALED and `softcap` CAPPED, which compile their steps
// in. A number without its option makes the results NaN, as a label outside the row does.
//
// The rows in flight are too many for the L2. So a cluster holds its row in shared memory, and the
// gradient costs no second reading. Three blocks fit a multiprocessor, and take turns at the memory.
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
#pragma warpfit tune    STAGED = HAS_DLOGITS, 0
#pragma warpfit tune    THREADS = 256, 512
#pragma warpfit cpu     VEC = alignment(16, COLS)
#pragma warpfit cpu     STAGED = 0
#pragma warpfit cpu     THREADS = 1
// The most of a row that a block can hold if three are to share a multiprocessor's 228 KiB. The
// driver keeps 1 KiB of each block's third, and 512 bytes are left for the reductions.
#pragma warpfit let     SPAN_BYTES = 228 * 1024 / 3 - 1024 - 512
#pragma warpfit let     CLUSTER = SM >= 90 && STAGED ? \
                                  min(ceil_pow2(ceil_div(COLS * sizeof(Elem), SPAN_BYTES)), 8) : 1
#pragma warpfit let     SPAN = ceil_div(COLS, CLUSTER * VEC) * VEC
#pragma warpfit let     LANES = SM > 0 ? clamp(team(ceil_div(SPAN, 4 * VEC)), 32, THREADS) : 1
#pragma warpfit require !STAGED || SPAN * sizeof(Elem) + 1024 <= shared_limit
#pragma warpfit launch  grid(rows * CLUSTER) block(LANES) cluster(CLUSTER) \
                        shared(STAGED * SPAN * sizeof(Elem)) occupancy(1024 / max(LANES, 128))

#include "lib/logsumexp.cuh"
#include "lib/split_row.cuh"

using Row = SplitRow<COLS, SPAN, VEC, LANES, CLUSTER>;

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
  const i64 label = labels[row];
  const bool lacks_option =
      (label_smoothing != 0 && !SMOOTHED) || (scale != 1 && !SCALED) || (softcap != 0 && !CAPPED);
  if (label == ignore_index || label < 0 || label >= COLS || lacks_option) {
    const float result = label == ignore_index ? 0 : not_a_number();
    if (HAS_LOSSES && Row::owns(0)) losses[row] = result;
    if (HAS_DLOGITS)
      Row::each([&](int col) { store(dlogits.row(row) + col, Floats<VEC>(result)); });
    return;
  }

  // The thread that has the label's column treats it apart, which spares all others a comparison.
  const bool has_label = Row::owns(label);
  const Floats<1> labelled =
      has_label ? widen(shaped(load_pack<1>(logits.row(row) + label), scale, softcap)) : 0;
  const float upstream = (HAS_DLOSS ? *dloss.row(row) : 1) * (SCALED ? scale : 1);

  if (STAGED) Row::stage(logits.row(row));
  const auto read = [&](int col) {
    return load_pack<VEC>(STAGED ? Row::staged<Elem>(col) : logits.row(row) + col);
  };
  ExpSum<Elem> total;
  float plain_total = 0;
  Row::each([&](int col) {
    const auto zs = shaped(read(col), scale, softcap);
    if (STAGED && (SCALED || CAPPED)) store_pack(Row::staged<Elem>(col), zs);
    total.add(widen(zs));
    if (SMOOTHED) plain_total += sum(widen(zs));
  });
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
  Row::each([&](int col) {
    const auto zs = STAGED ? read(col) : shaped(read(col), scale, softcap);
    store(dlogits.row(row) + col, gradient(widen(zs), 0));
  });
  // To the compiler, a pack and an element of it are unrelated types.
  asm volatile("" ::: "memory");
  if (has_label) store(dlogits.row(row) + label, gradient(labelled, on_label));
}

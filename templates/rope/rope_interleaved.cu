// Turns each pair of neighbours among the first ROTATED elements of a row, and copies the rest. The
// tables broadcast over any of the leading axes. With TRANSPOSED it is the backward pass.
#pragma warpfit in      x[outer, middle, inner, DIM]: Elem strided
#pragma warpfit in      cos[outer?, middle?, inner?, ROTATED]: Table strided
#pragma warpfit in      sin[outer?, middle?, inner?, ROTATED]: Table strided
#pragma warpfit out     y[outer, middle, inner, DIM]: Out
#pragma warpfit option  TRANSPOSED = 0
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Table = f32, f16, bf16
#pragma warpfit type    Out = Elem, f32, f16, bf16
#pragma warpfit require ROTATED > 0 && ROTATED % 2 == 0 && ROTATED <= DIM \
                        "the tables must be of even width, and no wider than a head"
#pragma warpfit require outer * middle * inner < 4294967296

#pragma warpfit tune    VEC = alignment(16 / max(sizeof(Elem), sizeof(Out)), ROTATED, x, cos, sin, y)
#pragma warpfit tune    THREADS = 256, 128
#pragma warpfit cpu     THREADS = 1
#pragma warpfit let     PACKS = SM > 0 ? 1 : DIM / VEC
#pragma warpfit launch  grid(ceil_div(outer * middle * inner * DIM, THREADS * PACKS * VEC)) block(THREADS)

#include "lib/tile.cuh"

// The pack at `col`, with each element in its neighbour's place.
template <typename T>
__forceinline__ Floats<VEC> load_swapped(const T* row, int col) {
  const Floats<VEC> pack = load<VEC>(row + (VEC > 1 ? col : col ^ 1));
  Floats<VEC> swapped;
  WF_UNROLL
  for (int i = 0; i < VEC; ++i) swapped[i] = pack[(i ^ 1) % VEC];
  return swapped;
}

__global__ void rope_interleaved(Strided<const Elem, 4> x, Strided<const Table, 4> cos,
                                 Strided<const Table, 4> sin, Out* __restrict__ y, i64 outer,
                                 i64 middle, i64 inner) {
  const Cell<DIM, VEC> first((i64{blockIdx.x} * THREADS + threadIdx.x) * PACKS);
  if (first.row >= outer * middle * inner) return;
  // A division of 64 bits is a long subroutine.
  const u32 row = first.row, plane = row / u32(inner), top = plane / u32(middle);
  const auto in = [&](const auto& tensor) {
    return tensor.row(top, plane - top * middle, row - plane * inner);
  };

  for (int col = first.col; col < first.col + PACKS * VEC; col += VEC) {
    Floats<VEC> turned = load<VEC>(in(x) + col);
    if (col < ROTATED) {
      const Floats<VEC> sines = TRANSPOSED ? load_swapped(in(sin), col) : load<VEC>(in(sin) + col);
      const Floats<VEC> across = load_swapped(in(x), col) * sines;
      turned = turned * load<VEC>(in(cos) + col);
      WF_UNROLL
      for (int i = 0; i < VEC; ++i) {
        turned[i] += (VEC > 1 ? i : col) % 2 == TRANSPOSED ? -across[i] : across[i];
      }
    }
    store(y + first.row * DIM + col, turned);
  }
}

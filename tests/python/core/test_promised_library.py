"""The part of lib/ that docs/templates.md promises. These sources must always compile unchanged."""

import pytest
import torch

import warpfit

TILE = """
#pragma warpfit in      x[n]: Elem
#pragma warpfit out     y[n]: Elem
#pragma warpfit require n % 4 == 0 && aligned(4, x, y)
#pragma warpfit let     THREADS = SM > 0 ? 64 : 1
#pragma warpfit launch  grid(ceil_div(n, THREADS * 2 * 4)) block(THREADS)
#include "lib/math.cuh"
#include "lib/tile.cuh"

__global__ void tile(const Elem* x, Elem* y, i64 n) {
  const auto curve = [](float a) { return tanh_for<Elem>(a) + sigmoid_for<Elem>(a); };
  for_tile<THREADS, 2>(
      blockIdx.x, n / 4, [&](i64 i) { return load<4>(x + 4 * i); },
      [&](i64 i, const Floats<4>& a) {
        store(y + 4 * i, rounded<Elem>(map(curve, a)) * 2 - exp_for<Elem>(a));
      });
}
"""

ROW = """
#pragma warpfit in      x[rows, COLS]: Elem strided
#pragma warpfit out     y[rows, COLS]: Elem strided
#pragma warpfit require aligned(4, x, y)
#pragma warpfit let     LANES = SM > 0 ? 64 : 1
#pragma warpfit launch  grid(rows) block(LANES)
#include "lib/reduce.cuh"
#include "lib/row.cuh"

__global__ void row(Strided<const Elem, 2> x, Strided<Elem, 2> y) {
  using Row = RowOf<COLS, 4, LANES, true>;
  const auto xs = Row::read(x.row(blockIdx.x));
  const float mean = Row::mean([&](Place at) { return xs[at]; });
  float squares = 0;
  Row::each([&](Place at) { squares += sum(xs[at] * xs[at]); });
  const Floats<2> totals = team_sums<LANES>(squares, 1.f / LANES);
  const auto add = [](const Floats<1>& a, const Floats<1>& b) { return a + b; };
  const float one = reduce<LANES>(Floats<1>(1.f / LANES), Floats<1>(0), add)[0];
  Row::each([&](Place at) {
    store(y.row(blockIdx.x) + at.col, (xs[at] - mean) * (1 / totals[0]) + totals[1] + one);
  });
}
"""


@pytest.mark.parametrize(
    ("source", "shape", "formula"),
    [
        (TILE, [1000], lambda x: (x.tanh() + x.sigmoid()) * 2 - x.exp()),
        (ROW, [3, 520], lambda x: (x - x.mean(1, True)) / x.square().sum(1, True) + 2),
    ],
    ids=["tile", "row"],
)
def test_a_template_of_the_first_release(source, shape, formula, device, tmp_path):
    (path := tmp_path / "kept.cu").write_text(source)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    torch.testing.assert_close(warpfit.Template(path)(x), formula(x))

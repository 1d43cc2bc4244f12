"""Registered templates in a process of their own, since classes stay patched."""

from manual import shell

PRODUCT = """
#pragma warpfit in      a[n...]: f32
#pragma warpfit in      b[n...]: f32
#pragma warpfit out     y[n...]: f32
#pragma warpfit launch  grid(ceil_div(n, 256)) block(1)
__global__ void product(const float* a, const float* b, float* y, i64 n) {
  for (i64 i = blockIdx.x * 256; i < min(n, (blockIdx.x + 1) * i64{256}); ++i) {
    y[i] = fmaxf(a[i], 0) * b[i];
  }
}
"""

JOB = """
import torch, warpfit.auto
from warpfit._core import ledger
device = "cuda" if torch.cuda.is_available() else "cpu"

class Product(torch.nn.Module):
    def forward(self, a, b):
        return a.relu() * b

a, b = torch.ones(3, 1, device=device), torch.arange(3.0, device=device)
assert torch.equal(Product()(a, b[:, None]), b[:, None])
for module in Product(), torch.compile(Product(), backend="warpfit"):
    assert torch.equal(module(a, b[None]), b.expand(3, 3))
assert torch.equal(torch.nn.Softshrink(0.25)(b[None]), (b[None] - 0.25).relu())
print([(x.subject, x.calls) for x in ledger.entries() if "registered template" in x.detail])
"""
SHRINK = """
#pragma warpfit nvcc
#pragma warpfit in      x[n...]: f32
#pragma warpfit out     y[n...]: f32
#pragma warpfit scalar  amount: f32
#pragma warpfit let     ITEMS = 256
#pragma warpfit launch  shrink grid(ceil_div(n, ITEMS)) block(1)
#include "examples/shrink.cu"
"""


def test_one_serves_pytorchs_own_module_and_none_serves_a_broadcast(tmp_path):
    files = {"product.cu": PRODUCT, "shrink.cu": SHRINK, "job.py": JOB}
    files["product.py"] = "def reference(a, b): return a.relu() * b"
    files["shrink.py"] = "from torch.nn.functional import softshrink\n"
    files["shrink.py"] += "def reference(x, amount=0.5): return softshrink(x, amount)"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    script = """
        warpfit check product.cu --against product.py --register
        warpfit check shrink.cu --against shrink.py --register
        python job.py
    """
    output = shell(script, tmp_path, WARPFIT_CACHE=str(tmp_path / "cache"))
    assert output.splitlines()[-1] == "[('the steps of product', 1), ('the steps of shrink', 1)]"

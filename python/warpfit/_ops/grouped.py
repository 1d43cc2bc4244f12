"""Runs the kernels that work on rows which are sorted by expert: grouped GEMMs, on any card."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._compat import cards
from warpfit._compat.modes import is_graph_retained
from warpfit._ops import contests
from warpfit._ops.gate import Gate
from warpfit._ops.spec import Kernels

_BLOCK_ROWS = 64


class Routing(NamedTuple):
    """Holds the tensors that templates/experts/routing.cuh explains, and each row's score."""

    offsets: Tensor
    places: Tensor
    tokens: Tensor
    scores: Tensor


class Rows(NamedTuple):
    """Is an operand that has the sorted rows, or else the tokens from which they are gathered."""

    matrix: Tensor
    is_gathered: bool = False


class Stack(NamedTuple):
    """Is a matrix for each expert, of [outputs, inputs] unless it is transposed."""

    matrices: Tensor
    is_transposed: bool

    @property
    def outputs(self) -> int:
        return self.matrices.shape[1 + self.is_transposed]

    def turned(self) -> "Stack":
        """Returns the same memory as a backward pass multiplies by it."""
        return Stack(self.matrices, not self.is_transposed)


# An adapter's rows and its second factor, which lies as the weight does. It is one more step.
Step = tuple[Tensor, Tensor] | tuple[None, None]
NO_STEP = None, None


def rows_for(pairs: int, experts: int) -> int:
    """Returns the most rows that so many pairs can take, with their padding."""
    return _BLOCK_ROWS * min(pairs, (pairs + (_BLOCK_ROWS - 1) * experts) // _BLOCK_ROWS)


def sort(kernels: Kernels, choices: Tensor, scores: Tensor, experts: int) -> Routing:
    """Gives each pair of a token and a chosen expert its row, without reading anything back."""
    rows = rows_for(choices.numel(), experts)
    offsets, places, tokens = (
        choices.new_empty(shape, dtype=torch.int32) for shape in (experts + 1, choices.shape, rows)
    )
    row_scores = choices.new_empty(rows, dtype=torch.float32)
    kernels("_sort_by_expert")(offsets, choices, scores, places, tokens, row_scores)
    return Routing(offsets, places, tokens, row_scores)


class Grouped(NamedTuple):
    """Launches the kernels for one routing: on Hopper's GEMM if it `has_wgmma`, or on `mma`."""

    kernels: Kernels
    routing: Routing
    has_wgmma: bool

    @staticmethod
    def of(kernels: Kernels, routing: Routing, weight: Tensor) -> "Grouped":
        """Chooses the route for experts whose last projection has this weight."""
        return Grouped(kernels, routing, contests.has_wgmma(weight) and has_whole_packs(weight))

    @property
    def _name(self) -> str:
        return "_grouped_gemm" if self.has_wgmma else "_grouped_mma"

    def product(self, x: Rows, weight: Stack, bias: Any = None, step: Step = NO_STEP) -> Tensor:
        """Multiplies each row by its expert's matrix."""
        offsets, _, tokens, _ = self.routing
        y = self._new_rows(x.matrix, weight.outputs)
        self.kernels(self._name)(
            *(int(weight.is_transposed), x.matrix, y, weight.matrices, offsets),
            *(tokens if x.is_gathered else None, bias, *step),
        )
        return y

    def weight_gradient(self, dy: Rows, x: Rows, is_transposed: bool = False) -> Tensor:
        """Sums the outer products of each expert's rows. One that has none gets zeros."""
        (left, right), (offsets, _, tokens, _) = (x, dy) if is_transposed else (dy, x), self.routing
        out = dy.matrix.new_empty(len(offsets) - 1, left.matrix.shape[1], right.matrix.shape[1])
        self.kernels(f"{self._name}_weight_gradient")(
            *(left.matrix, right.matrix, out, tokens, offsets),
            *(int(left.is_gathered), int(right.is_gathered)),
        )
        return out

    def gated(
        self, x: Tensor, weight: Stack, bias: Any, step: Step, gate: Gate, keeps: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the activation of the tokens' projections, and with `keeps` those too."""
        offsets, _, tokens, _ = self.routing
        h = self._new_rows(x, weight.outputs // 2)
        if not self._is_an_epilogue(weight, gate) or bias is not None:
            both = self.product(Rows(x, True), weight, bias, step)
            self.kernels("_gate")(h, both, offsets, *gate)
            return h, both
        kept = self._new_rows(x, weight.outputs) if keeps else None
        self.kernels("_grouped_gemm_glu")(
            *(x, *_halves(weight.matrices), h, offsets, tokens),
            *(*_halves(kept), step[0], *_halves(step[1]), *gate[:-1]),
        )
        return h, kept

    def gated_backward(
        self, dy: Tensor, weight: Stack, step: Step, both: Tensor, gate: Gate, makes_h: bool
    ) -> tuple[Tensor, Tensor, Any]:
        """Takes dy back through the last projection and the activation.

        It returns the gradients of `both` and of the scores, and the activation times the scores.
        The first may take the place of `both`, if no other backward pass will read that.
        """
        offsets, places, tokens, scores = self.routing
        is_epilogue = self._is_an_epilogue(weight, gate)
        is_in_place = is_epilogue and not is_graph_retained()
        dboth = both.detach() if is_in_place else torch.empty_like(both)
        dscores = scores.new_empty(places.shape)
        of_scores = scores, places.view(-1), dscores.view(-1)
        if not is_epilogue:
            dh = self.product(Rows(dy, True), weight.turned(), None, step)
            self.kernels("_gate_backward")(dh, both, dboth, offsets, *of_scores, *gate)
            return dboth, dscores, dh
        h = self._new_rows(dy, both.shape[1] // 2) if makes_h else None
        self.kernels("_grouped_gemm_glu_backward")(
            *(dy, weight.matrices, *_halves(both), *_halves(dboth), offsets, tokens),
            *(*of_scores, h, *step, *gate[:-1]),
        )
        return dboth, dscores, h

    def combine(
        self, rows: Tensor, out: Tensor, scores: Any = None, residual: Any = None
    ) -> Tensor:
        """Sums each token's rows into `out`."""
        self.kernels("_combine")(rows, self.routing.places, out, scores, residual)
        return out

    def _is_an_epilogue(self, weight: Stack, gate: Gate) -> bool:
        return self.has_wgmma and not (weight.is_transposed or gate.is_interleaved)

    def _new_rows(self, like: Tensor, width: int) -> Tensor:
        return like.new_empty(len(self.routing.tokens), width)


class WeightGradient(NamedTuple):
    """Is the gradient of a stack of weights, which may be postponed."""

    on: Grouped
    dy: Rows
    x: Rows
    is_transposed: bool

    def added_to(self, total: Tensor | None) -> Tensor:
        """Computes it, or adds it to `total`."""
        found = self.on.weight_gradient(*self[1:])
        return found if total is None else total.add_(found)


def has_whole_packs(stack: Any) -> bool:
    """Tells whether both its widths are multiples of 8, as tensor cores need."""
    return all(size % 8 == 0 for size in stack.shape[1:])


def has_kernels(dtype: torch.dtype, device: torch.device, widths: Any) -> bool:
    """Tells whether the device has fast ones. Without tensor cores they are written for a CPU."""
    if device.type != "cuda":
        return True
    is_taken = dtype is torch.float16 or (
        dtype is torch.bfloat16 and cards.of(device).multiplies_bf16
    )
    return is_taken and all(size % 8 == 0 for size in widths)


def _halves(x: Tensor | None) -> Any:
    return (None, None) if x is None else x.chunk(2, 1)

"""Runs a causal LM that has no weights, to hear which kernels it would call."""

import contextvars
import importlib
import itertools
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from warpfit._core.errors import Error
from warpfit._hf import folders
from warpfit._ops import tensor_lists
from warpfit._ops.matvec import MOST_ROWS
from warpfit._ops.sampling import Rules, best_tokens, sampled_tokens
from warpfit._tools.prewarm.experts import are_experts
from warpfit._tools.prewarm.hopper import lines_on_hopper
from warpfit._tools.prewarm.listener import Line, listening
from warpfit._tools.prewarm.ranges import Shape, of_many_rows, stretched


class HollowModel:
    """Runs a model of any size in about as much memory as its largest matrix takes.

    Its parameters, gradients and moments are all views of one block of zeros.
    """

    def __init__(self, path: Path, device: str, dtype: str | None, autocast: str | None) -> None:
        importlib.import_module("warpfit.auto")
        self._device = torch.device(device)
        self._twin_on_cpu = partial(HollowModel, path, "cpu", dtype, autocast)
        self._autocast = None if autocast is None else getattr(torch, autocast)
        self._model = folders.on_meta(path, dtype)
        largest = max(p.numel() * p.element_size() for p in self._model.parameters())
        self._zeros = torch.zeros(largest, dtype=torch.uint8, device=device)
        self._topics: set[str] = set()
        self._fill()

    def workload(self, uses: Collection[str], least: Shape, most: Shape, for_hopper: bool) -> str:
        """Returns the text of a workload that covers those uses, at all sizes in between."""
        lines = self.lines(uses, least, most)
        if "train" in uses:
            with listening() as heard:
                contextvars.copy_context().run(self._update)
            lines |= heard
        # On a CPU, experts do not call the kernels with which any GPU decodes.
        if for_hopper or (self._device.type == "cpu" and any(map(are_experts, lines))):
            lines |= lines_on_hopper(partial(_lines_of, self._twin_on_cpu, uses, least, most))
        if not lines:
            raise Error(f"no part of {type(self._model).__name__} runs on a kernel")
        programs = (f"warpfit-program.{topic} = {{}}\n" for topic in sorted(self._topics))
        return _as_toml(lines) + "".join(programs)

    def lines(self, uses: Collection[str], least: Shape, most: Shape) -> set[Line]:
        """Returns the lines of the model's own passes, without the optimizer's."""
        lines: set[Line] = set()
        if "train" in uses:
            lines |= stretched(partial(self._heard_in, self._train_and_evaluate), least, most)
        if "generate" in uses:
            lines |= stretched(partial(self._heard_in, self._generate), least, most)
            lines |= self._of_sampling()
            if most.batch > MOST_ROWS:
                shape = Shape(MOST_ROWS + 1, 2)
                lines |= of_many_rows(self._heard_in(self._generate, shape), most.batch)
            if least.tokens == 1:  # A prompt of one token has programs of its own.
                for batch in {min(least.batch, 2), min(most.batch, 2)}:
                    self._heard_in(self._generate, Shape(batch, 1))
        return lines

    def _of_sampling(self) -> set[Line]:
        """The kernel has one form for any batch and any settings."""
        logits = torch.zeros(
            1, len(self._model.get_output_embeddings().weight), device=self._device
        )
        ids = logits.new_zeros(1, 1, dtype=torch.int64)
        with listening() as heard:
            for choose in best_tokens, sampled_tokens:
                choose(logits, Rules(ids, ids[0]))
        return heard

    def _zeros_like(self, tensor: Tensor) -> Tensor:
        block = self._zeros[: tensor.numel() * tensor.element_size()]
        # Through `.data`, each has a version counter of its own.
        return block.view(tensor.dtype).view(tensor.shape).data

    def _fill(self) -> None:
        filled: dict[nn.Parameter, nn.Parameter] = {}
        for empty in self._model.parameters():
            filled[empty] = nn.Parameter(self._zeros_like(empty), empty.requires_grad)
            if empty.requires_grad:
                filled[empty].register_post_accumulate_grad_hook(_drop_gradient)
        for module in self._model.modules():
            for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, filled[empty])
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, torch.zeros_like(buffer, device=self._device))

    def _heard_in(self, use: Callable[[Tensor], None], shape: Shape) -> set[Line]:
        rows = torch.arange(shape.batch, device=self._device)  # Equal ones would share a prefill.
        with listening(self._topics) as heard:
            use(rows[:, None].repeat(1, shape.tokens))
        return heard

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._autocast, self._autocast is not None)

    def _train_and_evaluate(self, ids: Tensor) -> None:
        for use_cache in False, None:  # A layer that is handed a cache has another program.
            with self._precision():
                loss = self._model.train()(input_ids=ids, labels=ids, use_cache=use_cache).loss
            loss.backward()
            with torch.no_grad(), self._precision():
                self._model.eval()(input_ids=ids, labels=ids, use_cache=use_cache)

    def _generate(self, ids: Tensor) -> None:
        with self._precision():
            folders.generate(self._model.eval(), ids)

    def _update(self) -> None:
        """With all parameters in one group, and with the matrices apart, as Trainer has them."""
        tensor_lists.may_overlap.set(True)
        trained = [p for p in self._model.parameters() if p.requires_grad]
        for parameter in trained:
            parameter.grad = self._zeros_like(parameter)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        groups = [trained, [p for p in trained if p.dim() > 1], [p for p in trained if p.dim() < 2]]
        for group, fused in itertools.product(filter(None, groups), (True, None)):
            optimizer = torch.optim.AdamW(group, fused=fused)
            for parameter in group:
                optimizer.state[parameter] = {
                    "step": torch.zeros((), device=self._device if fused else "cpu"),
                    "exp_avg": self._zeros_like(parameter),
                    "exp_avg_sq": self._zeros_like(parameter),
                }
            optimizer.step()
        self._model.zero_grad()


def _lines_of(
    build: Callable[[], HollowModel], uses: Collection[str], least: Shape, most: Shape
) -> set[Line]:
    return build().lines(uses, least, most)


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _as_toml(lines: Collection[Line]) -> str:
    text = ""
    for template, group in itertools.groupby(sorted(lines), key=lambda line: line.template):
        for number, line in enumerate(group, 1):
            values = ", ".join(f"{name} = {value}" for name, value in line.values)
            text += f"{template}.{number} = {{ {values} }}\n"
    return text

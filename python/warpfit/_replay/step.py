"""Decides for each call of a step whether it warms up, is captured, is replayed or just runs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import torch

from warpfit._compat import capture, pytree
from warpfit._compat.tensors import version
from warpfit._core import ledger, switch
from warpfit._core.errors import Declined
from warpfit._replay import values
from warpfit._replay.core import Graph, Policy, Slot, StaticInputs
from warpfit._replay.recorder import Recorder
from warpfit._replay.state import Gradients, StepState

P = ParamSpec("P")
R = TypeVar("R")
_Call = tuple[tuple[Any, ...], dict[str, Any]]

# Of kinds of call that were seen once. An argument such as a step number never repeats.
_MOST_REMEMBERED = 4096


def graphed(step: Callable[P, R], *, max_graphs: int = 16) -> Callable[P, R]:
    """Wraps a training or inference step so that it is replayed as a CUDA Graph.

    Each call has the effect on tensors that one call of `step` has. A new input shape runs as it is
    at first, and is captured when it comes again, up to `max_graphs` of them. A step that cannot be
    captured warns with the reason, and runs as it is.

    Results are detached copies, and the graphs share one memory pool. End the step with
    `zero_grad()`, or its gradients are copied out of that pool.

    - One graph serves any elements of the arguments, and any learning rate of a fused or capturable
      Adam.
    - Each shape, dtype and Python argument gets a graph of its own. So does a change to train or
      eval mode, `requires_grad`, which gradients exist, autocast, TF32, determinism, the choice of
      attention kernels, or whether a mask has padding.
    - All graphs are made again if a parameter or buffer moves, or an optimizer's state is loaded.
    - No other Python state is seen, such as a counter or a rebound global: a replay runs no Python.

    A step is not captured if it waits for the GPU, as `.item()` and dynamic RoPE do; has packed
    rows or computes its own `position_ids`; runs on the CPU, on several devices or under DDP; steps
    a scheduler or an optimizer that counts on the host; takes or returns a KV cache; takes a tensor
    that needs a gradient, or returns one without a backward pass; or draws random numbers or uses
    its own streams while the program has other threads. If a capture itself fails, the step's
    Python has run twice.
    """
    if not callable(step):
        raise TypeError(f"graphed takes a function, but got a {type(step).__qualname__}")
    if max_graphs < 1:
        raise ValueError(f"max_graphs must be at least 1, but is {max_graphs}")
    policy = _WholeStep(step, max_graphs)

    @functools.wraps(step, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or not switch.enabled():
            return step(*args, **kwargs)
        result: R = policy.run((args, kwargs))
        return result

    return call


class _WholeStep(Policy):
    """Captures each kind of call when it comes for the second time."""

    is_explicit = True

    def __init__(self, step: Callable[..., Any], max_graphs: int) -> None:
        super().__init__(f"graphed {getattr(step, '__qualname__', type(step).__qualname__)}")
        self._step, self._max_graphs = step, max_graphs
        self._state = StepState()
        self._placement: list[object] = []
        self._recorders: dict[torch.device, Recorder] = {}
        self._questions: defaultdict[Hashable, set[capture.Question]] = defaultdict(set)
        self._slots: dict[Hashable, Slot[_Graph]] = {}
        self._graphs = 0

    def run_plainly(self, call: _Call) -> Any:
        return self._step(*call[0], **call[1])

    def choose(self, call: _Call) -> Callable[[_Call], Any]:
        arguments = values.Arguments(*call)
        device = self._device(arguments)
        if capture.capturing(device):
            raise Declined("it is called inside another capture")
        self._drop_stale_graphs()
        if device not in self._recorders:
            self._recorders[device] = Recorder(device)
        for question in self._questions.get(arguments.key, ()):
            arguments.answers[question] = capture.answer(question, arguments.tensors)
        answers = frozenset(arguments.answers.items())
        key = arguments.key, answers, self._state.mode(), capture.thread_modes(device)
        slot = self._slots.get(key) or self._slots.setdefault(key, Slot())
        if slot.graph is None and not slot.obstacle:
            if self._graphs >= self._max_graphs:
                raise Declined(f"it has {self._max_graphs} graphs already")
            if not slot.warm_ups:
                return functools.partial(self._warm_up, slot, arguments, device)
            recorder = self._recorders[device]
            self.capture(slot, lambda: _Graph(self._step, self._state, arguments, recorder, device))
            self._graphs += slot.graph is not None
        if (graph := slot.graph) is None:
            raise Declined(slot.obstacle)
        with torch.no_grad():
            self._state.move_gradients_home()
        ledger.replaced(self.subject, "a CUDA Graph").calls += 1
        return lambda _: graph.run(arguments)

    def _device(self, arguments: values.Arguments) -> torch.device:
        devices = {tensor.device for tensor in arguments.tensors or self._state.parameters[:1]}
        if len(devices) > 1:
            raise Declined(f"its arguments are on {' and '.join(sorted(map(str, devices)))}")
        if not devices and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return devices.pop() if devices else torch.device("cpu")

    def _drop_stale_graphs(self) -> None:
        placement = self._state.placement()
        if placement != self._placement:
            self._placement = placement
            if self._graphs:
                self._recorders.clear()
            self._slots, self._graphs = {}, 0
            self._state.forget_gradients()
        elif len(self._slots) > _MOST_REMEMBERED + self._graphs:
            self._slots = {key: each for key, each in self._slots.items() if each.graph}

    def _warm_up(
        self, slot: "Slot[_Graph]", arguments: values.Arguments, device: torch.device, call: _Call
    ) -> Any:
        with (
            self._recorders[device].own_stream(),
            self._state.watching() as seen,
            capture.answering(arguments.tensors, arguments.answers),
        ):
            results = self.run_plainly(call)
        slot.warm_ups += 1
        if arguments.answers:
            self._questions[arguments.key].update(arguments.answers)
        try:
            self._state.check(seen, device)
            values.check_results(results, seen.ran_backward)
        except Declined as error:
            self.give_up(slot, str(error))
            return results
        self._state.reserve_gradients()
        return values.detached(results)


class _Graph:
    """Has the effects of one call of the step on its arguments, its model and their gradients."""

    def __init__(
        self,
        step: Callable[..., Any],
        state: StepState,
        arguments: values.Arguments,
        recorder: Recorder,
        device: torch.device,
    ) -> None:
        self._state = state
        self._inputs = StaticInputs(arguments.tensors, range(len(arguments.tensors)))
        with torch.inference_mode(False), torch.no_grad():
            self._rates = state.new_rates(device)
            state.reserve_gradients()
            state.move_gradients_home()
        inputs = self._inputs.instead_of(arguments.tensors)
        args, kwargs = arguments.with_tensors(inputs)
        versions, gradients = [*map(version, inputs)], state.gradients()

        def work() -> tuple[Any, Gradients]:
            results = values.detached(step(*args, **kwargs))
            with torch.no_grad():
                state.move_gradients_home()
            return results, state.gradients()

        torch.clear_autocast_cache()  # A cast from outside the graph would never be renewed.
        try:
            with self._rates.in_use(), capture.answering(inputs, arguments.answers):
                self._graph = Graph(recorder, work, may_fork=True)
        finally:
            torch.clear_autocast_cache()
            state.set_gradients(gradients)  # No kernel has run.
        self._changed = [(i, x) for i, x in enumerate(inputs) if version(x) != versions[i]]

    def run(self, arguments: values.Arguments) -> Any:
        self._inputs.load(arguments.tensors)
        self._rates.upload()
        results, gradients = self._graph.replay()
        self._state.set_gradients(gradients)
        for index, buffer in self._changed:
            arguments.tensors[index].copy_(buffer)
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, results)

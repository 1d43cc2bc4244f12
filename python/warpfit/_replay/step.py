"""Decides for each call of a step whether it warms up, is captured, is replayed or just runs."""

import functools
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from warpfit._compat import capture
from warpfit._core import ledger, runtime, switch
from warpfit._core.errors import Declined, summary
from warpfit._replay import values
from warpfit._replay.recorder import Recorder
from warpfit._replay.state import Gradients, Rates, StepState

P = ParamSpec("P")
R = TypeVar("R")

# Of kinds of call that were seen once. An argument such as a step number never repeats.
_MOST_REMEMBERED = 4096
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


def graphed(step: Callable[P, R], *, max_graphs: int = 16) -> Callable[P, R]:
    """Wraps a training or inference step so that it is replayed as a CUDA Graph.

    Each call has the effect on tensors that one call of `step` has. A new input shape runs as it is
    at first, and is captured when it comes again, up to `max_graphs` of them. A step that cannot be
    captured warns with the reason, and runs as it is.
    """
    if not callable(step):
        raise TypeError(f"graphed takes a function, but got a {type(step).__qualname__}")
    if max_graphs < 1:
        raise ValueError(f"max_graphs must be at least 1, but is {max_graphs}")
    runner = _Runner(step, max_graphs)

    @functools.wraps(step, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or not switch.enabled():
            return step(*args, **kwargs)
        result: R = runner(args, kwargs)
        return result

    return call


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: list[Tensor]
    changed_inputs: list[int]
    results: Any
    gradients: Gradients
    rates: Rates


class _Runner:
    def __init__(self, step: Callable[..., Any], max_graphs: int) -> None:
        self._step = step
        self._subject = f"graphed {getattr(step, '__qualname__', type(step).__qualname__)}"
        self._max_graphs = max_graphs
        self._state = StepState()
        self._placement: list[object] = []
        self._recorders: dict[torch.device, Recorder] = {}
        self._questions: defaultdict[Hashable, set[capture.Question]] = defaultdict(set)
        self._warm: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}
        self._obstacles: dict[Hashable, str] = {}
        self._lock = threading.Lock()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        obstacle = "another call of it is under way"  # A graph's buffers serve one at a time.
        if self._lock.acquire(blocking=False):
            try:
                run = self._prepare(values.Arguments(args, kwargs))
            except Declined as error:
                obstacle = str(error)
            else:
                return run()
            finally:
                self._lock.release()
        ledger.decline(self._subject, obstacle, warn=True)
        return self._step(*args, **kwargs)

    def _prepare(self, arguments: values.Arguments) -> Callable[[], Any]:
        """How to run this call. Nothing that is done here changes a tensor's value."""
        device = self._device(arguments)
        if capture.capturing(device):
            raise Declined("it is called inside another capture")
        self._drop_stale_graphs()
        if device not in self._recorders:
            self._recorders[device] = Recorder(device)
        questions = self._questions.get(arguments.key, ())
        answers = {question: capture.answer(question, arguments.tensors) for question in questions}
        key = (
            arguments.key,
            frozenset(answers.items()),
            self._state.mode(),
            capture.thread_modes(device),
        )
        if key in self._obstacles:
            raise Declined(self._obstacles[key])
        if key not in self._graphs:
            if len(self._graphs) >= self._max_graphs:
                raise Declined(f"it has {self._max_graphs} graphs already")
            if key not in self._warm:
                return functools.partial(self._warm_up, key, arguments, answers, device)
            try:
                self._graphs[key] = self._captured(arguments, answers, device)
            except Exception as error:  # One that is the step's own comes again when it runs.
                self._obstacles[key] = _reason(error)
                raise Declined(self._obstacles[key]) from None
        with torch.no_grad():
            self._state.move_gradients_home()
        return functools.partial(self._replay, self._graphs[key], arguments.tensors)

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
            self._graphs.clear()
            self._state.forget_gradients()
            self._forget_calls()
        elif len(self._warm) > _MOST_REMEMBERED:
            self._forget_calls()

    def _forget_calls(self) -> None:
        self._warm.clear()
        self._obstacles.clear()

    def _warm_up(
        self,
        key: Hashable,
        arguments: values.Arguments,
        answers: dict[capture.Question, bool],
        device: torch.device,
    ) -> Any:
        args, kwargs = arguments.given
        with (
            self._recorders[device].own_stream(),
            self._state.watching() as seen,
            capture.answering(arguments.tensors, answers),
        ):
            results = self._step(*args, **kwargs)
        self._warm.add(key)
        if answers:
            self._questions[arguments.key].update(answers)
        try:
            if seen.changed_rates:
                raise Declined("it changes a learning rate: step the scheduler outside it")
            self._state.check(device)
            values.check_results(results, seen.ran_backward)
        except Declined as error:
            self._obstacles[key] = str(error)
            return results
        self._state.reserve_gradients()
        return values.detached(results)

    def _captured(
        self,
        arguments: values.Arguments,
        answers: dict[capture.Question, bool],
        device: torch.device,
    ) -> _Graph:
        state = self._state
        with torch.inference_mode(False), torch.no_grad():
            inputs = [tensor.clone() for tensor in arguments.tensors]
            rates = state.new_rates(device)
            state.reserve_gradients()
            state.move_gradients_home()
        args, kwargs = arguments.with_tensors(inputs)
        versions = [tensor._version for tensor in inputs]
        gradients = state.gradients()

        def work() -> tuple[Any, Gradients]:
            results = values.detached(self._step(*args, **kwargs))
            with torch.no_grad():
                state.move_gradients_home()
            return results, state.gradients()

        torch.clear_autocast_cache()  # A cast from outside the graph would never be renewed.
        try:
            with rates.in_use(), capture.answering(inputs, answers):
                recorder = self._recorders[device]
                replay, (results, gradients_after) = recorder.record(work, may_fork=True)
        finally:
            torch.clear_autocast_cache()
            state.set_gradients(gradients)  # No kernel has run.
        changed = [i for i, tensor in enumerate(inputs) if tensor._version != versions[i]]
        return _Graph(replay, inputs, changed, results, gradients_after, rates)

    def _replay(self, graph: _Graph, tensors: list[Tensor]) -> Any:
        for ours, given in zip(graph.inputs, tensors, strict=True):
            ours.copy_(given)
        graph.rates.upload()
        graph.replay()
        self._state.set_gradients(graph.gradients)
        for index in graph.changed_inputs:
            tensors[index].copy_(graph.inputs[index])
        runtime.count_graph_replay()
        ledger.replaced(self._subject, "a CUDA Graph").calls += 1
        return values.copied(graph.results)


def _reason(error: Exception) -> str:
    """Names the last line outside PyTorch and warpfit, which is the one to change."""
    if isinstance(error, Declined):
        return str(error)
    if "RNG op" in str(error) or "CUDA generator" in str(error):
        return "it draws random numbers, and cannot have the default generator to itself"
    message = summary(error) or type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARIES):
            return f"{frame.filename}:{frame.lineno} failed in the capture: {message}"
    return f"the capture failed: {message}"

"""Says what a CUDA Graph fixes, and what host code may know of a tensor during a capture."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from warpfit._core.context import scoped

Predicate = Callable[..., bool]
Question = tuple[Predicate, tuple[int, ...]]  # about the inputs at these indices

_current: ContextVar[tuple[Sequence[Tensor], dict[Question, bool]]] = ContextVar(
    "warpfit_capture", default=((), {})
)


def capturing(device: torch.device) -> bool:
    """Tells whether the device's current stream is being captured, by whomever."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def thread_modes(device: torch.device) -> Hashable:
    """Returns the modes of this thread that a graph fixes."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, kernel_switches()


def kernel_switches() -> Hashable:
    """Returns the switches that choose among PyTorch's kernels, which a graph fixes too."""
    backends = torch.backends.cuda
    try:
        precision = backends.matmul.fp32_precision
    except AttributeError:  # Where there is this name, the older one may refuse to be read.
        precision = backends.matmul.allow_tf32
    return (
        precision,
        torch.are_deterministic_algorithms_enabled(),
        backends.flash_sdp_enabled(),
        backends.mem_efficient_sdp_enabled(),
        backends.cudnn_sdp_enabled(),
    )


def is_step_graphed() -> bool:
    """Tells whether this code runs in a step that warpfit is capturing, or is going to."""
    return bool(_current.get()[0])


def answering(
    inputs: Sequence[Tensor], answers: dict[Question, bool]
) -> contextlib.AbstractContextManager[None]:
    """Lets `holds` answer for `inputs` from `answers`, to which it adds when it can read them.

    The caller promises to replay a graph only on inputs that give the same answers.
    """
    return scoped(_current, (inputs, answers))


def holds(predicate: Predicate, *tensors: Tensor) -> bool:
    """Returns `predicate(*tensors)`, which reads them back. In a capture it is False if unknown."""
    inputs, answers = _current.get()
    indices = {id(given): index for index, given in enumerate(inputs)}
    can_read = not capturing(tensors[0].device)
    if not all(id(tensor) in indices for tensor in tensors):
        return can_read and predicate(*tensors)
    question = predicate, tuple(indices[id(tensor)] for tensor in tensors)
    if question not in answers and can_read:
        answers[question] = predicate(*tensors)
    return answers.get(question, False)


def answer(question: Question, inputs: Sequence[Tensor]) -> bool:
    """Asks a question that `holds` has noted, of another call's inputs."""
    predicate, indices = question
    return predicate(*(inputs[index] for index in indices))

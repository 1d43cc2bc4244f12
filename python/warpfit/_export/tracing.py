"""Traces a function with symbolic lengths into a graph of ATen ops, whose weights are inputs."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from warpfit._compat.fake_tensors import DATA_DEPENDENT, FakeTensorMode
from warpfit._compat.schemas import SET_GRAD_ENABLED
from warpfit._compat.symbolic import Environment
from warpfit._compile.export.module_tracing import attributes_restored
from warpfit._core.errors import ArgumentError, Error, with_type
from warpfit._export import blame
from warpfit._ir.graph import aten, calls

Function = Callable[..., Mapping[str, Tensor]]  # from the inputs, by name, to the outputs

_CHOOSING = (
    *(functional.scaled_dot_product_attention, functional.multi_head_attention_forward),
    *(functional.batch_norm, torch.batch_norm),
)


class Input(NamedTuple):
    """Describes one input. An axis is a size, or the name of a length."""

    dtype: torch.dtype
    device: torch.device
    axes: Sequence[int | str]


class Trace(NamedTuple):
    """Holds a graph whose placeholders are the inputs, and then the weights."""

    graph: fx.Graph
    mode: FakeTensorMode
    lengths: dict[str, torch.SymInt]
    inputs: Mapping[str, Input]
    weights: dict[str, Tensor]
    outputs: list[str]

    def fake(self, given: Input, device: torch.device | None = None) -> Tensor:
        """Returns a dense stand-in for an input."""
        shape = [self.lengths[each] if isinstance(each, str) else each for each in given.axes]
        with self.mode:
            return torch.empty(shape, dtype=given.dtype, device=device or given.device)


@contextlib.contextmanager
def without_convolution_libraries() -> Iterator[None]:
    """PyTorch chooses among them by the sizes, and a trace would keep that as a requirement."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
        for library in libraries:
            stack.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield


class _WithoutLibraryLimits(TorchFunctionMode):
    """Drops what PyTorch assumes of the sizes only to choose among a GPU's libraries."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        chooses = function in _CHOOSING
        with self._environment.suppress_guards() if chooses else contextlib.nullcontext():
            return function(*args, **kwargs or {})


def trace(
    model: nn.Module, function: Function, inputs: Mapping[str, Input], usual: Mapping[str, int]
) -> Trace:
    """Traces a function of the model. Kernels get their defaults for the `usual` lengths."""
    environment = Environment(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    # A trace takes a size of 1 for a constant.
    lengths = {name: environment.new_size(name, max(size, 2)) for name, size in usual.items()}
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True, static_shapes=True)
    found = Trace(fx.Graph(), mode, lengths, inputs, {}, [])

    def flat(*tensors: Tensor) -> list[Tensor]:
        with _WithoutLibraryLimits(environment):
            results = function(**dict(zip(inputs, tensors, strict=True)))
        found.outputs[:] = results
        return list(results.values())

    try:
        with attributes_restored(model), mode, torch.no_grad(), without_convolution_libraries():
            module = make_fx(flat, pre_dispatch=True)(*map(found.fake, inputs.values()))
    except DATA_DEPENDENT as error:
        reason = "what it does depends on the values in a tensor"
        raise blame.refusal(
            getattr(error, "func", "a branch"), blame.line_of(error), reason
        ) from error
    except Error:
        raise
    except Exception as error:
        raise ArgumentError(
            f"tracing raised {with_type(error)}, at {blame.line_of(error)}"
        ) from error
    _tidy(module)
    _lift_weights(module, model, found)
    return found._replace(graph=module.graph)


def _tidy(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in reversed(list(graph.nodes)):
        name = getattr(node.target, "__name__", "")
        if name == "_enter_autocast" and node.args[2]:
            raise ArgumentError(
                "it turns autocast on. Cast the model to the dtype that it should have"
            )
        if calls(node, aten.detach.default, aten.detach_.default):
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif not (calls(node, SET_GRAD_ENABLED) or name in ("_enter_autocast", "_exit_autocast")):
            continue
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        constant = operator.attrgetter(node.args[0].target)(module)
        node.target = aten.clone.default
        if not constant.dim():  # A kernel takes it as a number, even if it is a double.
            node.target, node.args = aten.scalar_tensor.default, (constant.item(),)
            node.kwargs = {"dtype": constant.dtype, "device": constant.device}
    graph.eliminate_dead_code()


def _lift_weights(module: fx.GraphModule, model: nn.Module, found: Trace) -> None:
    graph, lifted = module.graph, dict[int, fx.Node]()
    names = {id(x): name for name, x in (*model.named_buffers(), *model.named_parameters())}
    last = list(graph.find_nodes(op="placeholder"))[-1]
    for node in graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(node.target)(module)
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"it holds a {type(tensor).__name__}, which a plan cannot")
        if id(tensor) not in lifted:
            found.weights[names.get(id(tensor), f"constant.{len(lifted)}")] = tensor
            with graph.inserting_after(last):
                last = lifted[id(tensor)] = graph.placeholder(f"weight{len(lifted)}")
            last.meta["val"] = found.fake(Input(tensor.dtype, tensor.device, tensor.shape))
        node.replace_all_uses_with(lifted[id(tensor)])
        graph.erase_node(node)

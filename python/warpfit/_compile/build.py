"""Takes one call through the pipeline. Importing this imports SymPy and FX, so it is done late."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from warpfit._compile import codegen
from warpfit._compile.capturable import graph_inputs
from warpfit._compile.compile_ahead import compile_ahead
from warpfit._compile.program import Program
from warpfit._compile.rewrite import rewrite
from warpfit._compile.rows import flatten, skip_padding
from warpfit._compile.substitution import substitute
from warpfit._core import ledger
from warpfit._ir.canonical import canonicalise, simplify
from warpfit._trace.tracer import Lessons, Refused, trace

# From a trace to a program's definitions and body, and its row in the report.
Translator = Callable[[fx.Graph], tuple[tuple[list[str], list[str]], str]]


class Builder:
    def __init__(self, function: Callable[..., Any], translate: Translator) -> None:
        self._function, self._translate = function, translate
        self._lessons = Lessons()

    def build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, bool]:
        """The program, and whether another process would come to the same one."""
        guards, graph, detail, is_lasting = trace(self._function, args, kwargs, self._lessons)
        code: tuple[list[str], list[str]] = [], []
        try:
            if graph is not None:
                code, detail = self._translate(graph)
        except Refused as refusal:
            detail = str(refusal)
        except Exception as error:  # A fault of ours must not end the user's job.
            detail, is_lasting = ledger.decline(self._function.__qualname__, error, calls=0), False
        is_layer = code[1] and args and isinstance(args[0], nn.Module)
        inputs = graph_inputs(graph, code[1]) if graph is not None and is_layer else []
        return Program(guards.lines, guards.fingerprints, *code, detail, inputs), is_lasting


def translate(graph: fx.Graph) -> tuple[tuple[list[str], list[str]], str]:
    canonicalise(graph)
    substitute(graph)
    rewrite(graph)
    if not (ops := codegen.ops_in(graph)):
        raise Refused("it holds no op that a kernel would speed up")
    compile_ahead(graph)
    flatten(graph)
    simplify(graph)
    skip_padding(graph)
    return codegen.write(graph), ", ".join(ops)

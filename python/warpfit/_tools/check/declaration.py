"""What it takes to invent a template's arguments, from a declaration known to be valid."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from warpfit._core.errors import ArgumentError

DTYPES = {
    **{"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64},
    **{"i64": torch.int64, "i32": torch.int32, "i16": torch.int16, "i8": torch.int8},
    **{"u8": torch.uint8, "bool": torch.bool},
}
_USUAL_TYPES = ["f32", "f16", "bf16"]

_LINE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+warpfit[ \t]+(\w+)[ \t]+(.*)$", re.MULTILINE)
_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_TENSOR = re.compile(r"(\w+)\s*\[(.*)\]\s*:\s*(\w+)(.*)")
_NUMBER = re.compile(r"(\w+)\s*(?::\s*(\w+))?\s*(?:=\s*(\S+))?")
_DIMENSION = re.compile(r"([A-Za-z_]\w*)\s*(\.\.\.|\?)?")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.floordiv, ast.Mod: operator.mod},
}
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "min": min,
    "max": max,
    "ceil_div": lambda a, b: -(-a // b),
}


@dataclass(frozen=True)
class TensorLine:
    name: str
    role: str
    dimensions: list[str]
    type: str
    flags: set[str]
    values: list[str]  # the expressions of its range, if it declares one

    @property
    def takes_many_axes(self) -> bool:
        return bool(self.dimensions) and self.dimensions[0].endswith("...")


@dataclass(frozen=True)
class NumberLine:
    name: str
    is_float: bool
    default: float | None


class Declaration:
    def __init__(self, source: str) -> None:
        self.order: list[str] = []
        self.tensors: dict[str, TensorLine] = {}
        self.numbers: dict[str, NumberLine] = {}
        self._types: dict[str, list[str]] = {}
        self._definitions: dict[str, str] = {}
        for keyword, rest in _LINE.findall(_COMMENT.sub(" ", source.replace("\\\n", " "))):
            self._read(keyword, rest.strip())

    def _read(self, keyword: str, text: str) -> None:
        if keyword in ("in", "out", "inout") and (found := _TENSOR.fullmatch(text)):
            name, dimensions, kind, flags = found.groups()
            values = re.search(r"values\s*\((.*)\)", flags)
            words = set(re.sub(r"\(.*\)", " ", flags).split())
            limits = _split(values[1]) if values else []
            self.tensors[name] = TensorLine(name, keyword, _split(dimensions), kind, words, limits)
            self.order.append(name)
        elif keyword in ("scalar", "option") and (found := _NUMBER.fullmatch(text)):
            name, kind, default = found.groups()
            is_float = kind in ("f32", "f64")
            value = None if default is None else float(default) if is_float else int(default)
            self.numbers[name] = NumberLine(name, is_float, value)
            self.order.append(name)
        elif keyword in ("type", "let"):
            name, _, definition = (part.strip() for part in text.partition("="))
            if keyword == "type":
                self._types[name] = _split(definition)
            else:
                self._definitions[name] = definition

    def dimensions_of(self, names: list[str]) -> list[str]:
        """Those that a caller is free to choose."""
        written = (each for name in names for each in self.tensors[name].dimensions)
        found = (match[1] for match in map(_DIMENSION.fullmatch, written) if match)
        bound = self.numbers.keys() | self._definitions.keys()
        return [name for name in dict.fromkeys(found) if name not in bound]

    def allowed(self, kind: str) -> list[str]:
        if kind in DTYPES:
            return [kind]
        listed = self._types.get(kind, _USUAL_TYPES)
        return list(dict.fromkeys(each for entry in listed for each in self.allowed(entry)))

    def evaluate(self, expression: str, known: Mapping[str, Any]) -> Any:
        def value(node: ast.expr) -> Any:
            match node:
                case ast.Constant(number) if type(number) in (int, float):
                    return number
                case ast.Name(name) if name in known:
                    return known[name]
                case ast.Name(name) if name in self._definitions:
                    return self.evaluate(self._definitions[name], known)
                case ast.UnaryOp(ast.USub(), operand):
                    return -value(operand)
                case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                    return _OPERATORS[type(op)](value(left), value(right))
                case ast.Call(ast.Name(name), arguments) if name in _FUNCTIONS:
                    return _FUNCTIONS[name](*map(value, arguments))
            raise SyntaxError

        plain = _DIMENSION.fullmatch(expression)
        try:
            return value(ast.parse(plain[1] if plain else expression, mode="eval").body)
        except SyntaxError:
            raise ArgumentError(f"no input can be invented from {expression!r}") from None


def _split(text: str) -> list[str]:
    """At the commas outside parentheses."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter == "(") - (letter == ")")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts if part.strip()]

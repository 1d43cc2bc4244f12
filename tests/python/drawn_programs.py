"""A Hypothesis strategy for small programs, as source text that a failure can print."""

import string
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch.nn import functional as F

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64", "bool")
_PARAMETERS = ("a", "b", "c", "keys", "n")

# x and y are values, d and e axes, i a number that may vary, k a constant, and t a dtype.
_VIEWS = """
    {x}.transpose({d}, {e}) ; {x}[1:] ; {x}[..., ::2] ; {x}[..., {i}:] ; {x}[:{i}] ; {x}[-1]
    {x}.select({d}, {i}) ; {x}.unsqueeze({d}) ; {x}.flatten() ; {x}.reshape(-1, {x}.shape[0])
    {x}.detach() ; {x}.view_as({x}) ; {x}.expand(2, *{x}.shape) ; {x}.diagonal(0, {d}, {e})
    {x}.chunk(2, {d})[-1] ; {x}.contiguous() ; F.dropout({x}, 0.3, False) ; {x}.unfold({d}, 2, 1)
"""
_COPIES = """
    {x}.clone() ; {x}.flip({d}) ; {x}.roll({i}, {d}) ; F.pad({x}, ({i}, 1)) ; {x}.tril({i})
    F.pad({x}, (0, {i}), value={k}) ; torch.cat([{x}, {y}], {d}) ; torch.stack([{x}, {y}], {d})
    {x}.repeat(2, 1, 1, 1) ; torch.full_like({x}, {k}) ; {x}[keys] ; {x}.index_select({d}, keys)
    torch.arange({x}.shape[{d}], device={x}.device).to({t}) ; {x}.to({t}) ; {x}.nan_to_num()
"""
_ARITHMETIC = """
    {x} + {y} ; -{x} ; {x} - {y} ; {x} * {y} ; {x} * {x} ; {x} * {k} ; {k} - {x} ; {x} + {i}
    torch.add({x}, {y}, alpha=2) ; {x}.sum({d}) ; {x}.sum({d}, keepdim=True) ; {x}.cumsum({d})
    torch.addcmul({x}, {y}, {x}) ; {x} @ {y}.mT ; {x}.sum(dtype={t})
"""
_SMOOTH = """
    {x}.tanh() ; {x}.sigmoid() ; F.gelu({x}) ; {x}.softmax({d}) ; {x}.mean({d}) ; {x} / 3
    {x}.lerp({y}, 0.25) ; F.layer_norm({x}, {x}.shape[-1:], eps=1.0)
"""
# Their values or their gradients jump, so they take only values that no op has had to round.
_STEPS = """
    {x} > {y} ; {x} == {k} ; {x} <= {i} ; torch.where({x} > 0, {x}, {y}) ; torch.maximum({x}, {y})
    {x}.clamp(-1, {k}) ; {x}.relu() ; {x}.abs() ; {x}.floor() ; {x} // 3 ; {x} % 3 ; {x} & {y}
    ~{x} ; {x}.amax({d}) ; {x}.argmax({d}) ; {x}.any({d}) ; {x}.masked_fill({y} > 0, {k})
    torch.logical_and({x}, {y}) ; {x}.isinf() ; {x}.sign() ; {x}.bool() ; {x}.clamp_min({y})
"""
_WRITES = """
    {x}.add_({y}) ; {x}.mul_(2) ; {x}.copy_({y}) ; {x}.fill_({k}) ; {x}.zero_() ; {x}[0].sub_(1)
    {x}[..., {i}:].neg_() ; {x}.add_({y}.detach().sum(0)) ; {x}.detach().mul_(-1)
"""
_KINDS = {
    name: [each.strip() for line in text.strip().splitlines() for each in line.split(" ; ")]
    for name, text in {
        "arithmetic": _ARITHMETIC,
        "view": _VIEWS,
        "write": _WRITES,
        "copy": _COPIES,
        "step": _STEPS,
        "smooth": _SMOOTH,
    }.items()
}
_LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "offset": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
}


@dataclass(frozen=True)
class Argument:
    dtype: str
    axes: tuple[int | None, ...]  # which of the call's sizes each has; None for a size of 1
    layout: str
    scale: int
    learns: bool


@dataclass
class Program:
    inputs: list[Argument]
    calls: list[tuple[tuple[int, ...], int, bool]]  # sizes, an integer, and whether b aliases a
    trains: bool
    dynamic: bool | None
    meddles: bool  # Does the caller write to arguments and results before the backward pass?
    lines: list[str]

    def function(self, is_wide=False):
        names = _names(is_wide)
        exec("\n    ".join([f"def program({', '.join(_PARAMETERS)}):", *self.lines]), names)
        return names["program"]

    def arguments(self, call, device, is_wide=False):
        generator = torch.Generator().manual_seed(sum(call[0]))
        made = []
        for each in self.inputs:
            shape = [1 if axis is None else call[0][axis] for axis in each.axes]
            # Halves of small numbers, so that sums and products are exact in any order.
            x = torch.randint(-6, 7, shape, generator=generator) * each.scale
            x = (x / 2 if each.dtype in FLOATS else x).to(device, getattr(torch, each.dtype))
            x = _LAYOUTS[each.layout](x.double() if is_wide and x.is_floating_point() else x)
            made.append(x.requires_grad_(each.learns and self.trains and x.is_floating_point()))
        are_alike = made[0].shape == made[1].shape and self.inputs[0].dtype == self.inputs[1].dtype
        if call[2] and not any(x.requires_grad for x in made[:2]) and are_alike:
            made[1] = made[0].view_as(made[0])
        return [*made, torch.tensor([1, 0, 1], device=device), call[1]]

    def meddle(self, results, arguments):
        for x in (*results, *arguments[:3]) if self.meddles else ():
            if not x.requires_grad and 0 not in x.stride():
                x.zero_()

    @property
    def rounding(self):
        text = str((self.inputs, self.lines))
        return max(torch.finfo(getattr(torch, t)).eps for t in FLOATS if t in text + FLOATS[0])


def _names(is_wide):
    dtypes = {t: getattr(torch, "float64" if is_wide and t in FLOATS else t) for t in FLOATS}
    return {"torch": torch, "F": F, **dtypes, **{t: getattr(torch, t) for t in INTEGERS}}


def _arguments(dtypes):
    return st.builds(
        Argument,
        dtype=st.sampled_from(dtypes),
        axes=st.sampled_from([(0, 1, 2), (0, 1, 2), (1, 2), (2,), (0, None, 2), ()]),
        layout=st.sampled_from(list(_LAYOUTS)),
        scale=st.sampled_from([1, 1, 1, 64]),
        learns=st.booleans(),
    )


def _trial(program, lines, is_wide):
    """Runs these lines in each call. Gives the values of the first, or None if that one raises."""
    found = []
    for call in program.calls:
        names = dict(zip(_PARAMETERS, program.arguments(call, "cpu", is_wide), strict=True))
        try:
            exec("\n".join(lines), _names(is_wide), names)
            if roots := [x.sum() for key, x in names.items() if key[0] == "v" and x.requires_grad]:
                torch.autograd.backward(roots)
        except (RuntimeError, IndexError, TypeError, ValueError):
            if not found:
                return None
        found.append({name: x for name, x in names.items() if name[0] in "abcv"})
    return found


def _are_exact(name, narrow, wide):
    """Tells whether eager has not had to round it. An overflow is no rounding."""
    pairs = [
        (x[name], y[name])
        for x, y in zip(narrow, wide, strict=False)
        if name in x.keys() & y.keys()
    ]
    return all(x.shape == y.shape and ((x == y) | ~x.isfinite()).all() for x, y in pairs)


def _overlaps_itself(x):
    return x.numel() > 0 and len(set(_offsets(x))) < x.numel()


def _offsets(x):
    room = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
    return room.as_strided(x.shape, x.stride(), x.storage_offset()).flatten().tolist()


def _is_defined(kind, template, operands, values):
    """Leaves out what PyTorch leaves open: racing writes, and floats that no integer can hold."""
    x, y = (values[operands[name]] for name in "xy")
    if kind == "write":
        is_shared = "{y}" in template and x.untyped_storage() is y.untyped_storage()
        is_cast = "copy_" in template and y.is_floating_point() and not x.is_floating_point()
        return not (is_shared or is_cast or _overlaps_itself(x))
    return not ("{t}" in template and x.is_floating_point() and operands["t"] in INTEGERS)


@st.composite
def programs(draw):
    dtypes = draw(
        st.lists(st.sampled_from(FLOATS[:3] * 2 + FLOATS + INTEGERS), min_size=1, max_size=3)
    )
    call = st.tuples(
        st.tuples(*[st.sampled_from([4, 3, 2, 5, 8, 1])] * 3), st.integers(-3, 5), st.booleans()
    )
    program = Program(
        inputs=[draw(_arguments(dtypes)) for _ in range(3)],
        calls=draw(st.lists(call, min_size=1, max_size=3)),
        trains=draw(st.booleans()),
        dynamic=draw(st.sampled_from([None, True])),
        meddles=draw(st.booleans()),
        lines=[],
    )
    if draw(st.booleans()):
        program.inputs[1] = program.inputs[0]
    names, rounded = ["a", "b", "c"], set()
    with torch.set_grad_enabled(program.trains):
        values = _trial(program, [], False)
        for _ in range(draw(st.integers(4, 14))):
            kind = draw(st.sampled_from(list(_KINDS)))
            template = draw(st.sampled_from(_KINDS[kind]))
            used = [field for _, field, _, _ in string.Formatter().parse(template) if field]
            choices = {
                **dict.fromkeys("xy", names[::-1]),
                **dict.fromkeys("de", (-1, 0, 1)),
                "i": ("n", "(a.numel() % 5 - 2)", "(4 - b.shape[-1])", 1, -1),
                "k": (2, 0, -1, 0.5, 100, 300),
                "t": (*dtypes, "float32"),
            }
            operands = {key: each[0] for key, each in choices.items()}
            operands |= {key: draw(st.sampled_from(choices[key])) for key in dict.fromkeys(used)}
            is_rounded = any(operands[key] in rounded for key in "xy" if key in used)
            if (kind == "step" and is_rounded) or not all(
                _is_defined(kind, template, operands, each) for each in values if names[-1] in each
            ):
                continue
            name = f"v{len(program.lines)}"
            lines = [*program.lines, f"{name} = {template.format(**operands)}"]
            narrow, wide = (_trial(program, lines, is_wide) for is_wide in (False, True))
            if narrow is None or wide is None or narrow[0][name].numel() > 4096:
                continue
            program.lines, values = lines, narrow
            names.append(name)
            rounded |= {each for each in names if not _are_exact(each, narrow, wide)}
            if kind == "smooth" or is_rounded:
                rounded |= {*names} if kind == "write" else {name}
    source = "\n".join(program.lines)
    results = [x for x in names[3:] if source.count(x) == 1 or draw(st.booleans())]
    program.lines.append(f"return {', '.join(results or names[-1:])}")
    return program

"""A template means what it would mean to nvcc, or is refused with the reason."""

import os

import pytest
import torch

import warpfit
from warpfit import _native
from warpfit._core import runtime

HEAD = """\
#pragma warpfit inout  x[n, COLS]: Elem
#pragma warpfit option MODE = 2
#pragma warpfit in     bias[n]: f32 optional
#pragma warpfit tune   THREADS = 1
"""
LAUNCH = "#pragma warpfit launch grid(n) block(THREADS)\n"
KERNEL = "__global__ void add(Elem* x) { x[blockIdx.x * COLS] += VALUE; }\n"


@pytest.fixture
def added(tmp_path, device):
    """Writes the files, and returns what the first adds to a zero. NVRTC must agree to it."""

    def run(source, headers=(), **arguments):
        path = tmp_path / "kernels" / "add.cu"
        for name, text in {path.name: source, **dict(headers)}.items():
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            (path.parent / name).write_text(text)
        x = torch.zeros(1, 3, device=device)
        warpfit.Template(path)(x, **arguments)
        value = int(x[0, 0])

        path.write_text(f"{source}\nstatic_assert(VALUE == {value});")
        compiler = _native.Runtime(cache_dir="", nvrtc_dirs=runtime.nvrtc_folders())
        values = x, arguments.get("MODE"), arguments.get("bias")
        compiler.open(os.fsencode(path)).compile(values, "sm_80")
        return value

    return run


def choice(condition):
    return f"#if {condition}\n#define VALUE 1\n#else\n#define VALUE 7\n#endif\n"


@pytest.mark.parametrize(
    "condition",
    ["MODE == 2", "COLS == 3", "THREADS", "defined(THREADS)", "!HAS_BIAS", "TWICE == 4"],
)
def test_a_condition_sees_the_constants(condition, added):
    assert added(HEAD + LAUNCH + "#define TWICE (2 * MODE)\n" + choice(condition) + KERNEL) == 1


def test_a_macro_may_use_a_tensors_name_that_no_condition_evaluates(added):
    macros = "#define ODD(x) ((x) % 2)\n#define LANE threadIdx.x\n"
    assert added(HEAD + LAUNCH + macros + choice("defined(LANE) && ODD(COLS)") + KERNEL) == 1


def test_a_condition_in_a_header_follows_the_call(added, device):
    source = HEAD + LAUNCH + '#include "choice.cuh"\n' + KERNEL
    headers = {"choice.cuh": choice("HAS_BIAS && -MODE == 5")}
    assert added(source, headers, MODE=-5) == 7
    assert added(source, headers, MODE=-5, bias=torch.ones(1, device=device)) == 1


def test_the_library_keeps_its_own_use_of_a_tested_name(added):
    includes = '#include "lib/tile.cuh"\n#include "lib/row.cuh"\n'
    assert added(HEAD + LAUNCH + includes + choice("THREADS + COLS == 4") + KERNEL) == 1


def test_a_default_for_nvcc_gives_way_to_the_declaration(added):
    default = "#ifndef MODE\n#define MODE 9\n#endif\n#define VALUE MODE\n"
    assert added(HEAD + LAUNCH + default + KERNEL) == 2


def test_dropped_lines_declare_include_and_define_nothing(added):
    dropped = f"""
#if 0
{LAUNCH}#include <cstdint>
#include "absent.cuh"
#if 1
{LAUNCH}#endif
__global__ void other(float* y) {{}}
#elif 1
{LAUNCH}#else
{LAUNCH}#endif
#ifdef ONLY_FOR_NVCC
#include <cuda_fp16.h>  /* a comment
that goes on */
#include "absent.cuh"
#endif
#define VALUE 1
"""
    assert added(HEAD + dropped + KERNEL) == 1


def test_a_header_may_hold_the_declaration_and_the_kernel(added):
    guarded = f"#ifndef DECLARED_H\n#define DECLARED_H\n{HEAD}{LAUNCH}#endif\n"
    headers = {"declared.cuh": guarded, "../src/add.cu": "#define VALUE MODE\n" + KERNEL}
    assert added('#include "declared.cuh"\n' * 2 + '#include "../src/add.cu"\n', headers) == 2


def test_a_requirement_in_a_header_holds(added):
    source = HEAD + LAUNCH + '#include "even.cuh"\n#define VALUE 1\n' + KERNEL
    with pytest.raises(ValueError, match="requires n % 8 == 0"):
        added(source, {"even.cuh": "#pragma warpfit require n % 8 == 0\n"})


@pytest.mark.parametrize(
    ("name", "headers"),
    [
        ("a/b.cuh", {"a/b.cuh": '#include "c.cuh"', "a/c.cuh": 2, "c.cuh": 7}),
        ("a/b.cuh", {"a/b.cuh": '#include "../c.cuh"', "a/c.cuh": 7, "c.cuh": 2}),
        ("a/b.cuh", {"a/b.cuh": '#include "c.cuh"', "c.cuh": 2}),
        ("lib/math.cuh", {"lib/math.cuh": 2}),
        ("lib/floats.cuh", {"lib/floats.cuh": '#include "lib/pack.cuh"\n#define VALUE 2'}),
        ("b.cuh", {"b.cuh": '#include "c.cuh"\n#include "../kernels/c.cuh"', "c.cuh": 2}),
        (
            "a/b.cuh",
            {
                "a/b.cuh": '#if __has_include("c.cuh") && !__has_include(<a/c.cuh>)\n'
                '#include "c.cuh"\n#endif',
                "a/c.cuh": 2,
            },
        ),
    ],
    ids=["beside", "above", "template's folder", "own lib", "both libs", "two paths", "probed"],
)
def test_an_include_finds_the_file_that_nvcc_would(name, headers, added):
    headers = {
        path: text if isinstance(text, str) else f"#pragma once\nconstexpr int VALUE = {text};"
        for path, text in headers.items()
    }
    assert added(f'{HEAD}{LAUNCH}#include "{name}"\n{KERNEL}', headers) == 2


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("#if n > 4\n#endif", r"add\.cu:6: the preprocessor cannot test 'n'"),
        ("#if Elem == f32\n#endif", "cannot test 'Elem', which is a type"),
        ("#define THREADS 64", "a #define overrides THREADS"),
        (f"#if MODE == 1\n{LAUNCH}#endif", r"add\.cu[:(]7.* an #if drops this line"),
        (f"#ifdef A\n{LAUNCH}#else\n{LAUNCH}#endif", r"add\.cu:9: .* #if cannot choose its lines"),
        ("#if MODE\n#include <vector>\n#endif", r"add\.cu[:(]7.* cannot find <vector>"),
        ('#if MODE\n#include "absent.cuh"\n#endif', r'add\.cu[:(]7.* cannot read "absent\.cuh"'),
        ('#include "a/wrong.cuh"', r"a/wrong\.cuh[:(]2.*nonsense"),
        ("#ifdef A\n__global__ void add(float* bias) {}\n#endif", "has other parameters at"),
        ('#define NAME "a.cuh"\n#include NAME', "must give a name in angle brackets"),
        ("#endif", r"add\.cu:6: this #endif has no #if"),
    ],
)
def test_what_cannot_have_its_meaning_is_refused(lines, reason, added):
    with pytest.raises(warpfit.Error, match=reason):
        added(f"{HEAD}{LAUNCH}{lines}\n#define VALUE 1\n{KERNEL}", {"a/wrong.cuh": "\nnonsense x;"})

"""What C and C++ programs rely on, and every later release must keep."""

import re
import subprocess
from pathlib import Path

import pytest
from manual import ROOT

import warpfit
from tools import builtins
from warpfit import _native

INCLUDE = ROOT / "runtime" / "include"
HEADER = (INCLUDE / "warpfit" / "warpfit.h").read_text()
PINS = ROOT / "tests" / "cpp" / "abi" / "pins.c"
LIBRARY = Path(_native.__file__).with_name("libwarpfit.so.0")
PREWARM = ROOT / "build" / "bin" / "warpfit-prewarm"
SCALE = ROOT / "tests" / "cpp" / "deploy" / "version-1"
STRICT = "-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Wshadow", "-Werror", "-fsyntax-only"

needs_prewarm = pytest.mark.skipif(not PREWARM.exists(), reason="needs ./run build")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def pinned(kinds):
    return set(re.findall(rf"^(?:{kinds})\((\w+)", PINS.read_text(), re.MULTILINE))


def unpinned(header):
    """The functions, constants, types and fields of a header that pins.c does not name."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    opaque = re.findall(r"typedef struct (\w+) \1;", code)
    names = set(re.findall(r"\b(?:wf|WF)_\w+", code)) - {"WF_API", *opaque}
    for body, struct in re.findall(r"typedef struct \w+ \{(.*?)\n\} (\w+);", code, re.DOTALL):
        fields = re.findall(r"(\w+)(?:\[\w+\]|\)\(.*\))?;", body)
        names |= {f"{struct}.{field}" for field in fields}

    known = pinned("VALUE|ENUM|FUNCTION|CALLBACK|FIXED|GROWS")
    known |= {f"{struct}.size" for struct in pinned("GROWS")}
    for struct, path in re.findall(r"^FIELD\((\w+), \d+, ([\w.]+)", PINS.read_text(), re.MULTILINE):
        known |= {f"{struct}.{field}" for field in path.split(".")}
    return names - known


def breaches(header, folder):
    (folder / "warpfit").mkdir()
    (folder / "warpfit" / "warpfit.h").write_text(header)
    complaints = run("cc", "-std=c11", "-fsyntax-only", "-I", folder, PINS).stderr
    return complaints + " ".join(unpinned(header))


def test_the_header_is_as_pinned(tmp_path):
    assert breaches(HEADER, tmp_path) == ""


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("WF_ERROR_FROZEN = 7", "WF_ERROR_FROZEN = 9", "WF_ERROR_FROZEN"),
        ("WF_LOG_DEBUG = 3", "WF_LOG_DEBUG = 3, WF_LOG_TRACE", "WF_LOG_TRACE"),
        ("uint32_t count;", "float count;", "wf_arg"),
        ("int32_t type;\n  int32_t index;", "int32_t index;\n  int32_t type;", "wf_device"),
        ("uint64_t byte_offset;", "uint64_t byte_offset;\n  void* more;", "sizeof(wf_tensor)"),
        ("int32_t is_winner;", "int32_t is_winner;\n  int32_t more;", "wf_cache_record.more"),
        ("uint64_t max_bytes", "uint32_t max_bytes", "wf_cache_prune"),
        ("(void* context, void* stream)", "(void* context)", "wf_region_body"),
        ("wf_version(void);", "wf_version(void), *wf_build(void);", "wf_build"),
        ("wf_synchronize(", "wf_wait(", "wf_synchronize"),
    ],
)
def test_the_pins_notice_a_change(tmp_path, old, new, culprit):
    assert culprit in breaches(HEADER.replace(old, new), tmp_path)


def test_the_header_is_c99_and_the_wrapper_cpp17():
    header, wrapper = INCLUDE / "warpfit" / "warpfit.h", PINS.with_name("wrapper.cpp")
    for command in ("cc", "-std=c99", "-xc", header), ("c++", "-std=c++17", wrapper):
        done = run(*command, *STRICT, "-I", INCLUDE)
        assert done.returncode == 0, done.stderr


def exports_of(library):
    listing = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library, check=True)
    return set(listing.stdout.split())


def test_the_library_exports_the_pinned_functions_and_nothing_else():
    assert exports_of(LIBRARY) == pinned("FUNCTION")
    assert re.search(r"SONAME +libwarpfit\.so\.0\n", run("objdump", "-p", LIBRARY).stdout)


def test_the_host_plugin_exports_only_its_table():
    plugin = LIBRARY.with_name("libwarpfit-host.so")
    if not plugin.exists():
        pytest.skip("was built without the host back end")
    assert exports_of(plugin) == {"wf_host_plugin_1"}


@needs_prewarm
def test_the_flags_of_warpfit_prewarm(tmp_path):
    shown = set(re.findall(r"(?<![\w-])--?[a-z]+", run(PREWARM, "--help").stdout))
    assert shown == {
        *("-o", "--output", "--template", "--device", "--arch", "--lengths"),
        *("--version", "-h", "--help"),
    }
    assert run(PREWARM, "-h").stdout == run(PREWARM, "--help").stdout
    assert run(PREWARM, "--version").stdout == f"warpfit {warpfit.__version__}\n"

    command = PREWARM, SCALE / "work.toml", "--template", SCALE / "scale.cu"
    assert "'sm_1' is not an architecture" in run(*command, "-o", "a", "--arch", "sm_1").stderr
    assert run(*command, "-o", "a", "--device", "cuda:99").returncode == 1
    done = run(*command, "--output=a=b.wfb", "--device", "cpu", cwd=tmp_path)
    assert (tmp_path / "a=b.wfb").exists(), done.stderr
    assert re.search(r"with 1 kernel and 0 winners", done.stderr)


@needs_prewarm
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o a", "it needs a workload file"),
        ("work.toml", "it needs -o BUNDLE"),
        ("work.toml -o", "-o needs a value"),
        ("work.toml more.toml -o a", "'more.toml' is a second"),
        ("work.toml -o a --dev cpu", "there is no option --dev"),
        ("work.toml -o a --device gpu", "'gpu', not cpu, cuda or cuda:N"),
        ("work.toml -o a --device cpu --arch sm_90", "cannot go with --device"),
    ],
)
def test_warpfit_prewarm_names_a_wrong_use(arguments, cause):
    done = run(PREWARM, *arguments.split())
    assert done.returncode == 2
    assert cause in done.stderr


def test_the_built_ins_take_what_the_manual_promises():
    """A row may only grow at its end, by arguments that can be left out."""
    assert builtins.page() == builtins.PAGE.read_text()

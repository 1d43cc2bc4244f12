"""Measures warpfit beside its peers on the first GPU, and shows the tables and the targets.

With no RUN it does all that have not been finished on this commit, card and libraries, so it
can be interrupted.
"""

import argparse
import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks import machine, rows, tables
from benchmarks.harness import Harness, processes

# What each run calls, and its seconds for one process.
_RUNS = {
    "host": ("host:run", 120),
    "ops": ("ops:run", 300),
    "training": ("training:run_families", 300),
    "short": ("training:run_short", 300),
    "checkpointed": ("training:run_checkpointed", 300),
    "packed": ("training:run_packed", 300),
    "varying": ("training:run_varying", 300),
    "adapters": ("adapters:run", 300),
    "adapter-routes": ("adapters:run_routes", 300),
    "tensor-cores": ("tensor_cores:run", 300),
    "outside": ("outside:run", 300),
    "decoding": ("decoding:run", 600),
    "generation": ("generation:run", 240),
    "grpo": ("grpo:run", 240),
    "encoders": ("encoders:run", 240),
    "experts": ("experts:run", 300),
    "expert-decoding": ("expert_decoding:run", 420),
    "deployment": ("deployment:run", 180),
    "exported": ("exported:run", 420),
    "hybrid": ("hybrid:run", 300),
    "packing": ("packing:run", 150),
    "fill": ("packing:run_fill", 60),
    "fusion": ("fusion:run_examples", 240),
    "fusion-models": ("fusion:run_models", 240),
    "fusion-programs": ("fusion:run_programs", 240),
    "fusion-bf16": ("fusion:run_in_bf16", 420),
    "fusion-tf32": ("fusion:run_in_tf32", 420),
}
_GPU_ONLY = ("liger", "fla", "unsloth", "unsloth-offloaded")
_PEERS: tuple[str, ...] = ("stock", "eager-experts", *_GPU_ONLY, "compile", "reduce-overhead")
_PEERS += ("continuous", "aotinductor", "max-autotune")
_STACKS = (*_PEERS, "warpfit", "libraries", "optimized", "exported")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help=", ".join(_RUNS))
    add("--stacks", nargs="+", choices=_STACKS, default=_STACKS)
    add("--only", nargs="+", metavar="WORD", default=[""], help="of the models' and cases' names")
    add("--tiny", action="store_true", help="rehearse at small sizes, on the CPU if need be")
    add("--kernels", type=int, default=0, metavar="N", help="also list the N costliest kernels")
    add("--timeout", type=float, metavar="SECONDS", help="for each process")
    add("--out", type=Path, metavar="DIR", help="default: build/measured, or build/rehearsed")
    add("--build", type=Path, default=Path("build"), metavar="DIR", help="the CMake build")
    add("--commit", help="what the rows say was measured; default: the checkout's, from git")
    options = parser.parse_args()
    if unknown := [run for run in options.runs if run not in _RUNS]:
        parser.error(f"there is no run {unknown[0]!r}. They are: {', '.join(_RUNS)}")
    if not (machine.HAS_GPU or options.tiny or options.runs == ["fill"]):
        parser.error("there is no GPU. --tiny rehearses on the CPU.")
    options.commit = options.commit or machine.checked_out_commit()
    if not options.commit:
        parser.error("git cannot say which commit this is. Name it with --commit.")
    options.out = options.out or Path("build", "rehearsed" if options.tiny else "measured")
    return options


def _measure(name: str, origin: rows.Row, options: argparse.Namespace) -> bool:
    """A narrowed run adds to the rows that are there, and a whole one replaces them."""
    file, (function, timeout) = options.out / f"{name}.jsonl", _RUNS[name]
    is_whole = options.only == [""] and options.stacks == _STACKS
    kept = 0 if is_whole or not file.exists() else len(rows.read(file))
    if not kept:
        file.write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        harness = Harness(
            results=file,
            origin=origin,
            scratch=Path(scratch),
            timeout=options.timeout or timeout,
            build=options.build,
            stacks=[each for each in options.stacks if machine.HAS_GPU or each not in _GPU_ONLY],
            words=options.only,
            is_tiny=options.tiny,
            kernels=options.kernels if machine.HAS_GPU else 0,
        )
        # Its imports and settings must not reach the next run.
        child = processes.Process(
            target=lambda: pkgutil.resolve_name(f"benchmarks.{function}")(harness)
        )
        child.start()
        child.join()
    has_passed = child.exitcode == 0 and not rows.of("failure", rows.read(file)[kept:])
    if has_passed and is_whole:
        harness.save({"part": "end"})
    return has_passed


def main() -> int:
    options = _parse()
    options.out.mkdir(parents=True, exist_ok=True)
    with processes.Pool(1) as child:  # No process could be forked from one that has the driver.
        origin = child.apply(machine.origin, [options.commit])
    ends = rows.of("end", rows.read(options.out))
    finished = {row["file"] for row in ends if row["origin"] == origin}
    runs = options.runs or [run for run in _RUNS if run not in finished]
    failed = [run for run in runs if not _measure(run, origin, options)]
    tables.show(rows.current(rows.read(options.out)))
    if failed:
        print(f"These runs failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

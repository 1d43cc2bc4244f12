"""Writes a candidate's source, PTX, cubin and SASS to files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from warpfit._core.errors import Error
from warpfit._tools.inspect.findings import Candidate


def write(candidate: Candidate, folder: Path, name: str) -> list[Path]:
    """Returns the files. On the CPU there is only the source."""
    folder.mkdir(parents=True, exist_ok=True)
    # With these suffixes, the template's own folder is a safe place for them.
    contents = {"specialized.cu": candidate.source.encode()}
    if candidate.ptx is not None:
        contents |= {"ptx": candidate.ptx.encode(), "cubin": candidate.cubin}
    paths = {suffix: folder / f"{name}.{suffix}" for suffix in contents}
    for suffix, content in contents.items():
        paths[suffix].write_bytes(content)
    if "cubin" in paths:
        paths["sass"] = folder / f"{name}.sass"
        paths["sass"].write_bytes(_disassembled(paths["cubin"]))
    return list(paths.values())


def _disassembled(cubin: Path) -> bytes:
    wheels = (os.path.join(entry, "nvidia", "cu13", "bin") for entry in sys.path)
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which(
        "nvdisasm", path=os.pathsep.join([*wheels, toolkit, *os.get_exec_path()])
    )
    if program is None:
        raise Error(f"{cubin} is written, but its SASS needs `pip install nvidia-cuda-nvdisasm`")
    command = program, "--print-code", "--print-line-info", cubin.absolute()
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise Error(f"nvdisasm cannot read {cubin}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout

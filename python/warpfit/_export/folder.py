"""Writes a plan as a folder, which appears only once it is whole and has been checked."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file

from warpfit._core.errors import ArgumentError
from warpfit._export.plan import Plan

PLAN_FILE, _WEIGHTS_FILE, _TEMPLATES = "plan.json", "weights.safetensors", "templates"


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files then replace those of any export in `folder`."""
    if folder.exists() and not (folder / PLAN_FILE).exists() and any(folder.iterdir()):
        raise ArgumentError(f"{folder} holds other files than an export's. Name a new folder")
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.resolve().parent, prefix=".warpfit-") as scratch:
        yield (draft := Path(scratch))
        folder.mkdir(exist_ok=True)
        # The plan is empty in between, so that no reader pairs it with another export's weights.
        (folder / PLAN_FILE).write_bytes(b"")
        shutil.rmtree(folder / _TEMPLATES, ignore_errors=True)
        for path in sorted(draft.iterdir(), key=lambda each: each.name == PLAN_FILE):
            shutil.move(path, folder / path.name)


def write(plan: Plan, folder: Path) -> None:
    """Writes the plan, its templates and its weights."""
    shutil.rmtree(folder / _TEMPLATES, ignore_errors=True)
    for name, text in plan.files.items():
        (path := folder / _TEMPLATES / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    (folder / PLAN_FILE).write_text(_as_json(plan), encoding="ascii")
    tensors, storages = {}, set()
    for name, weight in plan.weights.items():
        tensor = weight.detach().cpu().contiguous()
        is_shared = (address := tensor.untyped_storage().data_ptr()) in storages
        tensors[name] = tensor.clone() if is_shared else tensor  # The format has no views.
        storages.add(address)
    save_file(tensors, folder / _WEIGHTS_FILE)
    shutil.copymode(folder / PLAN_FILE, folder / _WEIGHTS_FILE)  # It is made for its owner alone.


def _as_json(plan: Plan) -> str:
    """Gives each buffer and each step a line."""

    def field(key: str, value: object) -> str:
        if not isinstance(value, list) or not value or not isinstance(value[0], dict):
            return f"{json.dumps(key)}: {json.dumps(value)}"
        return (
            f"{json.dumps(key)}: [\n  "
            + ",\n  ".join(json.dumps(x, allow_nan=False) for x in value)
            + "\n]"
        )

    return "{\n" + ",\n".join(field(*pair) for pair in plan.document().items()) + "\n}\n"

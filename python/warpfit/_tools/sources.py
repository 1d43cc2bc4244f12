"""Checks the path of a model that a command is given, before any slow import."""

from pathlib import Path

from warpfit._core.errors import ArgumentError

_WEIGHTS = (".safetensors", ".bin", ".gguf")


def require_model(path: Path) -> None:
    """Raises ArgumentError if nothing is there, or only a file of weights."""
    if path.suffix in _WEIGHTS and path.is_file():
        raise ArgumentError(f"{path} has only weights: give the folder that has its config.json")
    if not path.exists():
        is_file = path.suffix in (".toml", ".json", ".py", *_WEIGHTS)
        hint = ". A model is not downloaded: run `hf download NAME --local-dir FOLDER` first"
        raise ArgumentError(f"there is no file or folder {str(path)!r}{'' if is_file else hint}")

"""Keeps the rounds in the output folder, so that an interrupted run can go on."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from warpfit._core.errors import ArgumentError
from warpfit._tools.write.task import Task

_FILE, _VERSION = "journal.json", 1


@dataclass
class Round:
    """Is one reply, and what became of it."""

    reply: str
    tokens: int
    outcome: str = ""  # empty until it has been examined
    seconds: float = 0  # of a right template
    gain: float = 0  # over the fastest of what would run otherwise
    profile: str = ""
    is_delivered: bool = False


class Journal:
    """Holds the rounds of one task on one device."""

    def __init__(self, folder: Path, task: Task, device: str) -> None:
        """Reads the folder's, and refuses a folder that holds anything else."""
        self._path, self.rounds = folder / _FILE, list[Round]()
        self._head = {"version": _VERSION, "task": task.digest, "device": device}
        if not self._path.exists():
            if folder.exists() and any(not x.name.startswith(".") for x in folder.iterdir()):
                raise ArgumentError(f"{folder} holds other files. Name a new folder")
            return
        try:
            saved = json.loads(self._path.read_bytes())
            self.rounds = [Round(**fields) for fields in saved.pop("rounds")]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ArgumentError(f"{self._path} is damaged. Name a new folder") from error
        if saved != self._head:
            raise ArgumentError(f"{folder} is of another function or device. Name a new folder")

    @property
    def tokens(self) -> int:
        """Returns those of all requests and replies."""
        return sum(each.tokens for each in self.rounds)

    @property
    def best(self) -> Round | None:
        """Returns the fastest right round."""
        right = (each for each in self.rounds if each.seconds)
        return min(right, key=lambda each: each.seconds, default=None)

    def save(self) -> None:
        """Replaces the file in one step."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        rounds = [*map(dataclasses.asdict, self.rounds)]
        draft = self._path.with_name(f".{_FILE}")
        draft.write_text(json.dumps(self._head | {"rounds": rounds}, indent=2))
        draft.replace(self._path)

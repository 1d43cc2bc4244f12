"""Runs the rounds of asking and examining within their limits, and delivers the best template."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from warpfit._core.report import counted
from warpfit._tools.check.child import outcome_of
from warpfit._tools.timing import LEAST_GAIN
from warpfit._tools.units import as_text
from warpfit._tools.write import examination, prompt, reply
from warpfit._tools.write.chat import Chat, estimated_tokens
from warpfit._tools.write.journal import Journal, Round
from warpfit._tools.write.task import Task

# With fewer left, no reply could hold a template.
_FEWEST_TOKENS = 256
_TEST = '''"""Holds {name}.cu to reference.py, on many sizes and values."""

import subprocess
import sys
from pathlib import Path


def test_{name}():
    check = [sys.executable, "-m", "warpfit", "check", "./{name}.cu", "--against", "reference.py"]
    subprocess.run([*check, *{settings}], cwd=Path(__file__).parent, check=True)
'''


class Writer:
    """Works on one task, in one folder. `limits` has the flags that `warpfit write` shares."""

    def __init__(self, task: Task, folder: Path, device: str, limits: argparse.Namespace) -> None:
        self._task, self._folder, self._device, self._limits = task, folder, device, limits
        self.journal = Journal(folder, task, device)

    def messages(self) -> list[prompt.Message]:
        """Returns the next request."""
        last = next(reversed(self.journal.rounds), None)
        return prompt.messages(self._task, self._device, self.journal.best, last)

    def run(self, chat: Chat, deadline: float) -> None:
        """Goes on from the journal until a limit is met. `deadline` is of `time.monotonic`."""
        rounds = self.journal.rounds
        _say(
            f"sending to {chat.url}, for {chat.model}: the ATen ops of {self._task.name} with "
            "their constants, its tensors' shapes, dtypes and ranges of integers, the device's "
            "name, and each round's errors and times. No weights, inputs or source files are sent"
        )
        try:
            while True:
                if rounds and not rounds[-1].outcome:
                    self._examine(rounds[-1], deadline)
                    self.journal.save()
                    _say(f"round {len(rounds)}: {' '.join(rounds[-1].outcome.splitlines()[:2])}")
                elif (limit := self._ask(chat, deadline)) is not None:
                    _say(f"stopping at the limit of {limit}")
                    return
        except TimeoutError:
            _say("stopping at the limit of --minutes")

    def _ask(self, chat: Chat, deadline: float) -> str | None:
        """Adds a round, or returns the flag whose limit leaves no room for one."""
        messages, limits, rounds = self.messages(), self._limits, self.journal.rounds
        tokens = limits.total_tokens - self.journal.tokens - estimated_tokens(messages)
        seconds = deadline - time.monotonic()
        if len(rounds) >= limits.rounds:
            return "--rounds"
        if tokens < _FEWEST_TOKENS or seconds <= 0:
            return "--total-tokens" if seconds > 0 else "--minutes"
        answer = chat.ask(messages, min(tokens, limits.reply_tokens), min(seconds, limits.patience))
        rounds.append(
            Round(answer.text[-2 * reply.MOST_CHARACTERS :], answer.tokens, answer.problem)
        )
        self.journal.save()  # A reply has been paid for, whatever happens to its examination.
        if answer.problem:
            _say(f"round {len(rounds)}: {answer.problem}")
        return None

    def _examine(self, this: Round, deadline: float) -> None:
        try:
            template = reply.template_in(this.reply, self._task)
        except reply.Refused as error:
            this.outcome = f"The reply is refused: {error}."
            return
        with tempfile.TemporaryDirectory() as scratch:
            paths = self._write_files(Path(scratch), template)
            job: dict[str, Any] = {"settings": self._task.sizes, "device": self._limits.device}
            job |= zip(("template", "reference"), map(str, paths), strict=True)
            found = outcome_of(
                job, self._limits.timeout, deadline=deadline, module=examination.__name__
            )
        if (failure := found["failure"]) is not None:
            where = f" ({failure['case']})" if failure["case"] else ""
            cause = _quoting(failure["cause"].replace(f"{scratch}/", ""))
            this.outcome = f"It fails at the stage {failure['stage']!r}{where}:\n{cause}"
            return
        speed = found["speed"]
        rival, seconds = min(speed["rivals"].items(), key=lambda pair: pair[1])
        this.seconds, this.gain, this.profile = (
            speed["seconds"],
            seconds / speed["seconds"],
            speed["profile"],
        )
        this.outcome = (
            f"It is right, and takes {as_text(this.seconds)}: {this.gain:.2f}x as fast as {rival}."
        )

    def _write_files(self, folder: Path, template: str) -> tuple[Path, Path]:
        paths = folder / f"{self._task.name}.cu", folder / "reference.py"
        for path, text in zip(paths, (template, self._task.reference), strict=True):
            path.write_text(text, encoding="utf-8")
        return paths

    def deliver(self) -> tuple[bool, str]:
        """Writes the best template if it is worth having. Returns whether it was, and a verdict."""
        journal, best, name = self.journal, self.journal.best, self._task.name
        spent = f"{counted(len(journal.rounds), 'round')} and {counted(journal.tokens, 'token')}"
        if best is None:
            return False, f"Nothing is kept: no template was right, after {spent}."
        if best.gain < LEAST_GAIN:
            return (
                False,
                f"Nothing is kept, after {spent}. The best gains too little. {best.outcome}",
            )
        path = self._folder / f"{name}.cu"
        if not best.is_delivered or not path.exists():  # The user may have edited it since.
            self._write_files(self._folder, reply.template_in(best.reply, self._task))
            settings = [f"--set={key}={size}" for key, size in self._task.sizes.items()]
            (self._folder / f"test_{name}.py").write_text(
                _TEST.format(name=name, settings=settings)
            )
            best.is_delivered = True
            journal.save()
        return True, f"Kept {path} with its reference and its test, after {spent}. {best.outcome}"


def _quoting(cause: str) -> str:
    """A compiler quotes the reply, whose text must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in cause)


def _say(text: str) -> None:
    print(f"warpfit: {text}", file=sys.stderr, flush=True)

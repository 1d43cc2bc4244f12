"""Measurements that set up side by side must still be timed alone."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks import machine, rows
from benchmarks.harness import Harness, Task


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*tasks, timeout=120):
        results = tmp_path / "rows.jsonl"
        Harness(results, {}, tmp_path, timeout, tmp_path, [], [], True, 0).run_in_turns(tasks)
        return rows.read(results)

    monkeypatch.setattr(machine, "memory_gib", lambda: 10)
    return run


def await_file(file):
    while not file.exists():
        time.sleep(0.01)


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def bystander(folder, _):
    (folder / "pid").symlink_to(str(os.getpid()))
    (folder / "started").touch()
    await_file(folder / "timed")
    yield {"part": "went on"}


def timed(folder, turn):
    await_file(folder / "started")
    with turn.alone():
        other, deadline = (folder / "pid").readlink(), time.time() + 30
        # A signal takes effect only when its process next gets a core.
        while (state := state_of(other)) != "T" and time.time() < deadline:
            time.sleep(0.01)
    (folder / "timed").touch()
    yield {"part": "timed", "other": state}


def test_the_others_are_stopped_while_one_is_timed(run, tmp_path):
    saved = run(*(Task("", partial(job, tmp_path), {}) for job in (bystander, timed)))
    assert rows.of("timed", saved)[0]["other"] == "T"
    assert rows.of("went on", saved)


def holder(turn):
    turn.reserve(6)
    start = time.time()
    time.sleep(0.5)
    yield {"part": "held", "span": [start, time.time()]}


def test_two_that_do_not_fit_in_memory_follow_each_other(run):
    first, second = (row["span"] for row in run(Task("", holder, {}), Task("", holder, {})))
    assert first[1] <= second[0]


def grower(folder, name, turn):
    turn.reserve(4)
    (folder / name).touch()
    for each in "ab":
        await_file(folder / each)
    turn.reserve(10)
    yield from holder(turn)


def test_two_that_both_want_more_memory_follow_each_other(run, tmp_path):
    saved = run(*(Task("", partial(grower, tmp_path, name), {}) for name in "ab"), timeout=20)
    first, second = (row["span"] for row in saved)
    assert first[1] <= second[0]


def crash(turn):
    with turn.alone():
        os._exit(3)


def hang(_):
    time.sleep(1000)


def test_a_crash_or_a_hang_is_a_row_and_stops_no_other(run):
    saved = run(Task("a", crash, {}), Task("b", hang, {}), Task("c", holder, {}), timeout=5)
    failures = {row["job"]: row["cause"] for row in rows.of("failure", saved)}
    assert failures == {"a": "exit code 3", "b": "timed out"}
    assert rows.of("held", saved)


def imports(_):
    yield {"part": "imports", "order": [x for x in sys.modules if x in ("wave", "pytest")]}


def test_a_first_import_comes_before_the_jobs_own(run):
    assert run(Task("", imports, {}, "wave"))[0]["order"] == ["wave", "pytest"]

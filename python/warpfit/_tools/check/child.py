"""Runs the gate in a child process, and gathers what it reports."""

import math
from collections.abc import Callable
from typing import Any

from warpfit._tools import children


def outcome_of(
    job: dict[str, Any],
    timeout: float,
    on_stage: Callable[[dict[str, Any]], None] = lambda _: None,
    deadline: float = math.inf,
    module: str = "warpfit._tools.check.gate",
) -> dict[str, Any]:
    """Gathers what the gate reports. There is a `contract` only if every stage was passed.

    `timeout` is for each case, and `deadline` is a time of `time.monotonic`, at which it raises
    TimeoutError.
    """
    outcome: dict[str, Any] = {"stages": [], "notes": [], "failure": None, "speed": None}
    outcome["places"] = []
    now = {"stage": "loading", "case": ""}
    for event in children.events(module, job, timeout, deadline):
        if "case" in event:
            now |= event
        elif "passed" in event:
            outcome["stages"].append({"name": now["stage"], **event})
            on_stage(outcome["stages"][-1])
        elif "note" in event:
            outcome["notes"] = list(dict.fromkeys([*outcome["notes"], event["note"]]))
        elif "failure" not in event:
            outcome |= event
        elif outcome["failure"] is None and "contract" not in outcome:
            outcome["failure"] = now | {"cause": event["failure"]}
    return outcome

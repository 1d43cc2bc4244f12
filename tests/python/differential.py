"""Runs a differential test: on a fixed seed, or in the long mode on new ones.

DIFFERENTIAL_MINUTES=N runs on new seeds for that long, and prints each. DIFFERENTIAL_SEED=N runs
one of those again.
"""

import os
import secrets
import time

import hypothesis


def is_long():
    return bool(os.environ.get("DIFFERENTIAL_SEED") or os.environ.get("DIFFERENTIAL_MINUTES"))


def deadline():
    return time.monotonic() + 60 * float(os.environ.get("DIFFERENTIAL_MINUTES") or "inf")


def seeds():
    if not os.environ.get("DIFFERENTIAL_MINUTES"):
        yield int(os.environ.get("DIFFERENTIAL_SEED", 0))
        return
    end = deadline()
    while time.monotonic() < end:
        seed = secrets.randbits(32)
        print(f"DIFFERENTIAL_SEED={seed}", flush=True)
        yield seed


def explore(strategy, check, seed, examples):
    """Returns what `check` returned for each example."""
    outcomes = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],  # To shrink an example would take minutes.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def agrees(example):
        outcomes.append(check(example))

    agrees()
    return outcomes

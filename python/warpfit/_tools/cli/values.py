"""Parses the kinds of value that several commands take."""

import argparse
import contextlib
import re


def device(text: str) -> str:
    """Checks the name of a device."""
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text


def seconds(text: str) -> float:
    """Reads a time limit."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")

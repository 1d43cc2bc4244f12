"""Implements `warpfit write`, in which a language model proposes templates for a function.

The file defines get_inputs(), and `reference` or a Model as for `warpfit optimize`. The template's
inputs are x0, x1 and so on: the tensors among the arguments, then parameters and buffers. Sizes
that are equal in the examples share a dimension. A function is refused if it draws random numbers,
changes an input, or branches on a tensor's values.

The key goes only to the given address. It is not printed, stored or passed to a child process.
Redirects are not followed, and OPENAI_* variables are not read.

Of a reply, only the last code block with a kernel is read. It may declare tunables, workspace and
launches, define macros, and include the lasting headers of lib/. Other includes, #if, host code,
assembly and attributes are refused. It must pass `warpfit check`, and then calls with new sizes and
values. It is kept if it is 3% faster than both PyTorch and warpfit's generated kernels.

journal.json has every reply, so the same command goes on from there. --rounds and --total-tokens
count over all runs in the folder, and a late or malformed reply costs a round. If a template is
kept, the folder has NAME.cu, reference.py and test_NAME.py, and the exit status is 0.
"""

import argparse
import time

import torch

from warpfit._core import runtime, switch
from warpfit._core.errors import ArgumentError
from warpfit._tools import timing
from warpfit._tools.optimize.problem import Problem
from warpfit._tools.write import task
from warpfit._tools.write.chat import Chat
from warpfit._tools.write.rounds import Writer


def execute(arguments: argparse.Namespace) -> int:
    """Runs the rounds, and returns 0 if a template is kept."""
    deadline = time.monotonic() + 60 * arguments.minutes
    if not arguments.source.is_file():
        raise ArgumentError(f"there is no file {str(arguments.source)!r}")
    chat = None if arguments.dry_run else Chat.of(arguments)
    device, name = timing.open_device(arguments.device, runtime.shared())
    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    problem = Problem(arguments.source, device, dtype, (1, 1))
    if arguments.eval:
        problem.model.eval()
    with switch.disabled():  # The file may import warpfit.auto.
        traced = task.of_call(arguments.source.stem, problem.model, *problem.inputs(0))
    writer = Writer(traced, arguments.output, name, arguments)
    if chat is None:
        for message in writer.messages():
            print(f"==== {message['role']} ====\n{message['content']}\n")
        return 0
    try:
        writer.run(chat, deadline)
    finally:  # What has been found is kept, even if the server has gone.
        is_kept, verdict = writer.deliver()
        print(verdict)
    return int(not is_kept)

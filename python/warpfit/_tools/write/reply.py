"""Takes device code from a language model's reply, which is not trusted.

What passes is what is compiled, so each rule has only to be strict, and not to parse C++.
"""

import re

from warpfit._tools.write.task import Task

MOST_CHARACTERS = 1 << 16
HEADERS = ("pack", "tile", "row", "reduce", "math")

_STANDARD = "".join(f"#include <{name}>\n" for name in ("cfloat", "cmath", "cstdint"))
_BLOCK = re.compile(r"^[ \t]*```[^\n]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_COMMENT_BLOCK = re.compile(r"(//[^\n]*)|/\*.*?\*/", re.DOTALL)
_KEPT = re.compile(
    r"#\s*(?:pragma\s+warpfit\s+(?:tune|cpu|let|require|workspace|launch)\s.*"
    r"|pragma\s+unroll\b.*|define\s+\w.*"
    rf'|include\s*"lib/(?:{"|".join(HEADERS)})\.cuh")'
)
# The template has these already, in warpfit's own words.
_DROPPED = re.compile(
    r"#\s*(?:pragma\s+(?:warpfit\s+(?:in|out)\s.*|once)|include\s*"
    r'[<"](?:c?(?:math|float|stdint|stdio|stdlib|assert)(?:\.h)?|cuda(?:_runtime)?\.h)[>"])'
)
_FORBIDDEN = {
    r"<<<|\bmain\s*\(|\bcuda[A-Z]\w*\s*\(": "host code. Give only kernels and device functions",
    r"#|%:|\?\?|\\|/\*|\bR\"|\b_+[Pp]ragma|\b__has_": "a forbidden use of the preprocessor",
    r"\b_*asm_*\b|\b__builtin": "assembly or a compiler's builtin",
    r"\b__attribute|\b__declspec|\[\s*\[|<:": "an attribute",
    r"\b(?:WF|wf)_": "a name of warpfit's own",
    r"[^\t -~]": "a character outside ASCII",
}


class Refused(Exception):
    """Says why a reply holds no template. The language model is told."""


def template_in(reply: str, task: Task) -> str:
    """Returns the task's declaration, followed by the reply's last block that has a kernel."""
    blocks = [
        each for each in _BLOCK.findall("\n".join(reply.splitlines())) if "__global__" in each
    ]
    if not blocks:
        raise Refused("there is no finished ``` block with a __global__ function")
    if len(code := blocks[-1]) > MOST_CHARACTERS:
        raise Refused(f"the code has more than {MOST_CHARACTERS} characters")
    code = _COMMENT_BLOCK.sub(lambda found: found[1] or " ", re.sub(r"\\[ \t]*\n", "", code))
    lines = filter(None, map(_vetted, code.splitlines()))
    return f"{task.declaration}{_STANDARD}\n{''.join(lines).strip()}\n"


def _vetted(line: str) -> str:
    code, comment = line, ""
    if found := re.fullmatch(r"([^\"']*?)(//.*)", line):  # After a quote it may be no comment.
        code, comment = found[1], re.sub(r"[^ -\[\]-~]|\?\?|/\*", " ", found[2])
    if _DROPPED.fullmatch(rest := code.strip()):
        return ""
    if rest.startswith("#"):
        if not _KEPT.fullmatch(rest):
            raise Refused(f"this line is not allowed: {rest[:200]!a}")
        rest = rest[1:]
    for pattern, meaning in _FORBIDDEN.items():
        if re.search(pattern, rest):
            raise Refused(f"the line {code.strip()[:200]!a} has {meaning}")
    return f"{code}{comment}".rstrip() + "\n"

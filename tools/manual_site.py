"""Gives MkDocs the pages that are made from the source, and those that lie outside docs/."""

import argparse
import ast
import inspect
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

import warpfit
from warpfit._tools.cli import parser

ROOT = Path(__file__).resolve().parents[1]

_OUTER_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
_HEADERS = "runtime/include/warpfit/warpfit.h", "runtime/include/warpfit/warpfit.hpp"
_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")
_LANGUAGES = {".py": "python", ".txt": "text"}


def on_files(files: Files, config: Any) -> Files:
    """Adds a page for each file that a link leads to, so that a broken link fails the build."""
    written = {f"docs/{each.src_uri}" for each in files.documentation_pages()}
    sources = set(_HEADERS)
    pages = {path: _relinked(path, sources) for path in (*written, *_OUTER_PAGES)}
    pages |= {path: _listing(path) for path in sources if (ROOT / path).exists()}
    pages |= {"docs/reference/command.md": "\n".join(["# The command\n", *_help(parser.build())])}
    pages |= {"docs/reference/python.md": "\n".join(["# Python\n", *_members(warpfit, "warpfit")])}
    pages |= {"docs/reference/declarations.md": "\n".join(_declarations())}
    for path, text in pages.items():
        if (plain := files.get_file_from_path(_place_of(path))) is not None:
            files.remove(plain)
        files.append(File.generated(config, _place_of(path), content=text))
    return files


def _place_of(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _OUTER_PAGES.get(path, f"source/{path}.md")


def _relinked(path: str, sources: set[str]) -> str:
    """Links are written for the checkout. Adds to `sources` the files that they leave docs/ for."""

    def on_the_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        if _place_of(target).startswith("source/"):
            sources.add(target)
        return posixpath.relpath(_place_of(target), posixpath.dirname(_place_of(path)) or ".")

    return _LINK.sub(on_the_site, (ROOT / path).read_text(encoding="utf-8"))


def _block(language: str, text: str) -> str:
    return f"````{language}\n{text.rstrip()}\n````\n"


def _listing(path: str) -> str:
    """Shows a file, or those of a folder. A module's docstring comes first, as prose."""
    parts = []
    for file in sorted((ROOT / path).glob("*.*")) or [ROOT / path]:
        text = file.read_text(encoding="utf-8")
        parts.append(f"# `{file.relative_to(ROOT)}`\n")
        if file.suffix == ".py" and (prose := ast.get_docstring(module := ast.parse(text))):
            parts.append(f"{prose}\n")
            text = "\n".join(text.split("\n")[module.body[0].end_lineno :]).strip()
        if text:
            parts.append(_block(_LANGUAGES.get(file.suffix, "cpp"), text))
    return "\n".join(parts)


def _help(command: argparse.ArgumentParser) -> Iterator[str]:
    yield f"## `{command.prog}`\n\n{_block('text', command.format_help())}"
    for action in command._actions:
        if isinstance(action.choices, dict):
            for each in action.choices.values():
                if isinstance(each, argparse.ArgumentParser):
                    yield from _help(each)


def _members(module: Any, prefix: str) -> Iterator[str]:
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield f"## `{prefix}.{name}`\n\n{inspect.getdoc(member)}\n"
            yield from _members(member, f"{prefix}.{name}")
            continue
        signature = "" if member is warpfit.Error else inspect.signature(member)
        call = _block("python", f"{name}{signature}")
        yield f"### `{prefix}.{name}`\n\n{call}\n{inspect.getdoc(member)}\n"


def _declarations() -> Iterator[str]:
    yield "# The built-ins' declarations\n"
    yield "[templates.md](../templates.md#declarations) says how to read them.\n"
    for file in sorted(ROOT.glob("templates/*/[!_]*.cu"), key=lambda each: each.stem):
        head = re.split(
            r"(?m)^#(?:include|pragma warpfit (?:tune|launch))", file.read_text(encoding="utf-8")
        )[0]
        yield f"## `{file.stem}`\n\n{_block('cpp', head)}"

"""What the linters cannot hold the package's layout to."""

import ast
from pathlib import Path

import warpfit

PACKAGE = Path(warpfit.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names)


def test_only_compat_imports_pytorchs_private_names():
    users = {
        path.parts[0]
        for path, tree in SOURCES.items()
        if any(name.startswith("torch.") and "._" in name for name in imported_by(tree))
    }
    assert users == {"_compat"}

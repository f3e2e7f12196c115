"""Imports run one way: from `cli` to `heads` to the core."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENTRANCES = {ROOT / "featcache" / "__init__.py", ROOT / "featcache" / "__main__.py"}


@pytest.mark.parametrize(
    ("folder", "above"), [("featcache", ("featcache.heads", "featcache.cli")), ("heads", ("featcache.cli",))]
)
def test_no_package_imports_one_above_it(folder, above):
    for file in set((ROOT / folder).rglob("*.py")) - ENTRANCES:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                assert not any((prefix + alias.name).startswith(above) for alias in node.names), file

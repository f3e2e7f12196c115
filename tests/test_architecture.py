"""The folders show the layers: no import goes round in a circle, between modules or between folders."""

import ast
import os
import subprocess
import sys
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = {
    (*["featcache"] * (folder != "featcache"), *file.relative_to(ROOT).with_suffix("").parts): file
    for folder in ("featcache", "heads", "cli")
    for file in (ROOT / folder).rglob("*.py")
}
ENTRANCES = {("featcache", "__init__"), ("featcache", "__main__"), ("featcache", "heads", "__init__")}


def statements():
    """Each module's imports, at its top or inside a function, as (module, statement, full names)."""
    for module, file in FILES.items():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                home = resolve_name("." * node.level + (node.module or ""), ".".join(module[:-1]))
                yield module, node, [f"{home}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                yield module, node, [alias.name for alias in node.names]


def module_of(name):
    parts = tuple(name.split("."))
    candidates = (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
    return next((candidate for candidate in candidates if candidate in FILES), None)


IMPORTS = {(user, used) for user, _, names in statements() for used in map(module_of, names) if used and used != user}


def test_no_import_makes_a_cycle_between_modules_or_folders():
    graph = defaultdict(set)
    for user, used in IMPORTS:
        if user not in ENTRANCES:
            depth = next(depth for depth, pair in enumerate(zip(user, used, strict=False), 1) if len(set(pair)) > 1)
            graph[user[:depth]].add(used[:depth])
    assert len(IMPORTS) > 700
    TopologicalSorter(graph).prepare()  # raises, naming the cycle


def test_the_core_imports_neither_heads_nor_cli():
    upper = ("heads", "cli")
    assert {user for user, used in IMPORTS if user[1] not in upper and used[1] in upper} <= ENTRANCES


def test_imports_within_heads_and_cli_are_relative_so_that_an_editor_can_follow_them():
    within = [(m, node) for m, node, names in statements() if names[0].startswith(f"featcache.{m[1]}.")]
    assert [module for module, node in within if module[1] in ("heads", "cli") and not node.level] == []


def test_no_two_files_have_one_name():
    assert [name for name, count in Counter(module[-1] for module in FILES).items() if count > 1] == ["__init__"]


@pytest.mark.parametrize("arguments", [["-m", "featcache", "list"], ["-c", "from featcache import train_heads"]])
def test_the_clone_works_as_the_current_folder_whatever_is_installed(arguments):
    """Without the site module, no installed featcache can be found, but its libraries are given."""
    libraries = {"PYTHONPATH": os.pathsep.join(path for path in sys.path if path.endswith("site-packages"))}
    done = subprocess.run([sys.executable, "-S", *arguments], cwd=ROOT, env=os.environ | libraries, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")

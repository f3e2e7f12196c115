"""Imports run one way: from `cli` to `heads` to the core, and within each from the larger jobs to the smaller."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = {"featcache": "", "heads": "heads.", "cli": "cli."}
ENTRANCES = {"__init__", "__main__", "heads.__init__"}

# A part may import itself, and whatever is on an earlier line. Parts joined by + may import each other.
LAYERS = """
    errors progress turns
    tasks
    archives publishing pictures devices ranks copies
    accel
    tables encoders
    store emoji
    extraction
    heads.cores heads.digest heads.layers heads.logistic heads.metrics heads.config heads.outliers heads.group_blocks
    heads.intervals heads.listed_images heads.user_files
    heads.data heads.thresholds heads.optimizer heads.runs+heads.reports
    heads.losses heads.augmenting heads.pair_inputs heads.encoding heads.stage_store heads.run_rows
    heads.head heads.inputs
    heads.classifiers heads.matchers heads.evaluating heads.weights heads.run_encoders
    heads.registry heads.training
    heads.fitting heads.model
    heads.sweep heads.estimators heads.explaining heads.reports.reporting+heads.reports.spaces
    heads.finetuning
    cli
"""
PLACES = {
    part: (level, group)
    for level, line in enumerate(LAYERS.splitlines())
    for group in line.split()
    for part in group.split("+")
}


def place_of(module):
    parts = [part for part in PLACES if f"{module}.".startswith(f"{part}.")]
    assert parts, f"featcache.{module} is in no layer"
    return PLACES[max(parts, key=len)]


def imports():
    """Each module of ours with each name of ours that it imports, at its top or inside a function."""
    for folder, prefix in PACKAGES.items():
        for file in (ROOT / folder).rglob("*.py"):
            module = prefix + ".".join(file.relative_to(ROOT / folder).with_suffix("").parts)
            for node in ast.walk(ast.parse(file.read_bytes())) if module not in ENTRANCES else ():
                if isinstance(node, ast.Import | ast.ImportFrom):
                    assert not getattr(node, "level", 0), f"{file} has a relative import"
                    home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    names = (home + alias.name for alias in node.names)
                    yield from ((module, name.partition(".")[2]) for name in names if name.startswith("featcache"))


def test_imports_only_go_down():
    places = {pair: tuple(map(place_of, pair)) for pair in imports()}
    assert len(places) > 500
    assert [pair for pair, (user, used) in places.items() if user != used and user[0] <= used[0]] == []

"""Times every feature through the command and through Python, on a small and a large input, beside its yardstick.

    python benchmarks/everything.py
    python benchmarks/everything.py "train-heads|predict" --size large --folder /tmp/inputs

It prints a Markdown table for each size. A command is timed from start to exit, and so is its yardstick. A call is
timed in a new process that has imported its libraries, and so is its yardstick. Each is run once, with the inputs in
the system's file cache and no finished stages. Ratios are featcache's time over the yardstick's: less is better.
"""

import argparse
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

from cases import AREAS, Case, inputs
from processes import call, python

HEADER = """\
| Feature | Command | Python | Peak | Yardstick | Script | Call | Its peak | Command ÷ script | Python ÷ call |
|---|---:|---:|---:|---|---:|---:|---:|---:|---:|"""


def scripts_in(expression: str) -> list[str]:
    """The modules that an expression names: featcache, or those beside this one."""
    return re.findall(r"\b(featcache|ablation|arithmetic|inputs|plain|stock)\.", expression)


def prepare(text: str, recipes: dict[str, str], folder: Path) -> None:
    """Make the inputs that `text` names, unless they are there."""
    for name in re.findall(r"(?<=[' /=])[\w-]+(?=[' /])", text):
        if name in recipes and not (done := folder / f"{name}.done").exists():
            shutil.rmtree(folder / name, ignore_errors=True)
            prepare(recipes[name].replace(repr(name), ""), recipes, folder)
            call(recipes[name], scripts_in(recipes[name]), folder)
            done.touch()


def clear(folder: Path) -> Path:
    for path in (*folder.glob("out*"), *folder.glob("*/stages")):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    os.sync()  # or the next timing pays for writing this one's files
    return folder


def measure(case: Case, folder: Path) -> str:
    """A row of the table."""
    libraries = [case.libraries] if case.libraries else []
    command = case.command and python("-m", "featcache", *case.command.split(), folder=clear(folder))
    ours = call(case.call, [*libraries, f"featcache.{case.ours}", *scripts_in(case.call)], clear(folder))
    limit = case.yardstick == "arithmetic"
    modules = [*libraries, *scripts_in(case.baseline), *[f"featcache.{case.ours}"] * limit]
    theirs = call(case.baseline, modules, clear(folder))
    cells = [
        case.name,
        _seconds(command.seconds) if command else "",
        _seconds(ours.seconds),
        f"{(command or ours).megabytes:,.0f} MB",
        case.yardstick,
        _seconds(theirs.process_seconds) if command and not limit else "",
        _seconds(theirs.seconds),
        "" if limit else f"{theirs.megabytes:,.0f} MB",
        _ratio(command.seconds, theirs.process_seconds) if command and not limit else "",
        _ratio(ours.seconds, theirs.seconds),
    ]
    return f"| {' | '.join(cells)} |"


def _seconds(value: float) -> str:
    return f"{value:,.{2 if value < 1 else 1 if value < 100 else 0}f} s"


def _ratio(ours: float, theirs: float) -> str:
    """Nothing beside a yardstick that prints as no time."""
    return "" if theirs < 0.005 else f"{ours / theirs:.{2 if ours < theirs else 1}f}"


def main(pattern: str, sizes: list[str], home: Path) -> None:
    print(f"{platform.platform()}, {os.cpu_count()} cores")
    for size in sizes:
        (folder := home / size).mkdir(parents=True, exist_ok=True)
        print(f"\n{size.capitalize()} inputs\n\n{HEADER}")
        for case in (case for area in AREAS for case in area(size) if re.search(pattern, case.name)):
            prepare(f"{case.call} {case.baseline}", inputs(size), folder)
            print(measure(case, folder), flush=True)
        clear(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="time only the features whose names match this")
    parser.add_argument("--size", choices=["small", "large"], help="by default both")
    parser.add_argument("--folder", type=Path, help="keep the generated inputs here for the next call")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = options.folder / "featcache-benchmarks" if options.folder else Path(scratch)
        main(options.pattern, [options.size] if options.size else ["small", "large"], home.resolve())

"""How extraction scales, as whole processes: memory at two sizes, an unchanged re-run, and a few more images.

    python benchmarks/cache.py images --count 100000

Images are tiny and so is the model, which has random weights: what is measured is everything but the model.
"""

import argparse
import re
import tempfile
from pathlib import Path

from processes import call, python


def main(folder: Path, count: int) -> None:
    more = count // 100
    call(f"inputs.pictures('.', {count + more}, 32), inputs.tiny_model('tiny')", ["inputs"], folder)
    lines = (folder / "labelled.csv").read_text().splitlines(keepends=True)
    for what, rows, cache in (
        (f"extract {count // 10:,}", count // 10, "small"),
        (f"extract {count:,}", count, "large"),
        ("again, unchanged", count, "large"),
        (f"with {more:,} more", count + more, "large"),
    ):
        (folder / "part.csv").write_text("".join(lines[: rows + 1]))
        options = "--cache", cache, "--backbone", "./tiny", "--text", "none"
        run = python("-m", "featcache", "extract", "part.csv", *options, folder=folder)
        encoded = "".join(re.findall(r"Encoded [\d,]+ images", run.printed))
        print(f"{what:<32}{run.seconds:7.1f} s{run.megabytes:8,.0f} MB   {encoded}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["images"])
    parser.add_argument("--count", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().count)

"""The cache at scale, as whole processes: memory, re-runs, additions, and importing and reading large arrays.

    python benchmarks/cache.py pictures --count 100000
    python benchmarks/cache.py arrays --count 1200000 --width 512

Pictures are tiny and so is the model, which has random weights: what is measured is everything but the model.
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from processes import Run, python

TINY_MODEL = """
import json, pathlib, sys, timm, safetensors.torch
folder, arguments = pathlib.Path(sys.argv[1]), {"layers": [1, 1, 1, 1], "channels": [8, 16, 32, 512]}
folder.mkdir()
safetensors.torch.save_file(timm.create_model("resnet18", **arguments).state_dict(), folder / "model.safetensors")
config = {"architecture": "resnet18", "model_args": arguments, "pretrained_cfg": {"input_size": [3, 32, 32]}}
(folder / "config.json").write_text(json.dumps(config))
"""
STAT_EVERY_FILE = "import os, sys, pandas; [os.stat(path) for path in pandas.read_csv(sys.argv[1]).image]"
COPY_AS_FLOAT16 = "import numpy, sys; numpy.save(sys.argv[2], numpy.load(sys.argv[1]).astype('f2'))"
LOAD_AS_FLOAT32 = "import numpy, sys; numpy.load(sys.argv[1]).astype('f4')"
READ_FEATURES = "import featcache, sys; featcache.open_cache(sys.argv[1]).features()"


def show(what: str, run: Run, yardstick: str = "", beside: Run | None = None) -> None:
    encoded = re.search(r"Encoded [\d,]+ pictures", run.printed)
    remark = encoded[0] if encoded else ""
    if beside:
        remark = f"{run.seconds / beside.seconds:.1f}x {yardstick} ({beside.seconds:.1f} s, {beside.megabytes:,.0f} MB)"
    print(f"{what:<32}{run.seconds:7.1f} s{run.megabytes:8,.0f} MB   {remark}", flush=True)


def write_table(path: Path, images: list[Path]) -> Path:
    path.write_text("image,label\n" + "".join(f"{image},class {i % 100}\n" for i, image in enumerate(images)))
    return path


def pictures(folder: Path, count: int) -> None:
    random, images = np.random.default_rng(0), [folder / f"{i}.jpg" for i in range(count + count // 100)]
    for image in images:
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(image)
    python("-c", TINY_MODEL, folder / "tiny")

    def extract(rows: int, cache: str) -> Run:
        table = write_table(folder / "table.csv", images[:rows])
        return python("-m", "featcache", "extract", table, "--cache", folder / cache, "--backbone", folder / "tiny")

    show(f"extract {count // 10:,}", extract(count // 10, "small"))
    show(f"extract {count:,}", extract(count, "large"))
    again = extract(count, "large")
    show("again, unchanged", again, "a stat of each file", python("-c", STAT_EVERY_FILE, folder / "table.csv"))
    show(f"with {count // 100:,} more", extract(len(images), "large"))


def arrays(folder: Path, count: int, width: int) -> None:
    random, array, half = np.random.default_rng(0), folder / "x.npy", folder / "half.npy"
    with array.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, width)})
        for start in range(0, count, 4096):
            random.random((min(4096, count - start), width), np.float32).tofile(file)
    table = write_table(folder / "table.csv", [f"{i}.jpg" for i in range(count)])
    imported = python("-m", "featcache", "import", table, "--features", f"x={array}", "--cache", folder / "cache")
    show(f"import {count:,} x {width}", imported, "numpy's cast and save", python("-c", COPY_AS_FLOAT16, array, half))
    read = python("-c", READ_FEATURES, folder / "cache")
    show("verify and read as float32", read, "numpy's load and cast", python("-c", LOAD_AS_FLOAT32, half))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["pictures", "arrays"])
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=512)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.case == "pictures":
            pictures(Path(scratch), options.count)
        else:
            arrays(Path(scratch), options.count, options.width)

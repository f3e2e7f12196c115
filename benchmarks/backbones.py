"""Images a second for each backbone, with its middle layers and without, and the cache's size for each image.

    python benchmarks/backbones.py clip-b32 dinov2-s --folder photos/

Both ways run in turn on the same images, and the best of each is kept. Loading the model is left out.
"""

import argparse
import time
from pathlib import Path

from featcache.devices import choose_device
from featcache.encoders import load_backbone
from featcache.encoders.runtime.image_engine import ImageEngine, ImageSource
from featcache.kinds.middle_layers import as_setting, preferred


def seconds(engine, wants, paths):
    start = time.perf_counter()
    for _ in engine.encode((ImageSource(path.name, path.read_bytes) for path in paths), wants):
        pass
    return time.perf_counter() - start


def main(names, paths, rounds):
    print("| Backbone | Images a second | Without layers | KB an image |\n|---|---:|---:|---:|")
    for name in names:
        backbone = load_backbone(name)
        layers = {"layers": as_setting(preferred(backbone.sample_blocks))}
        ways = [{backbone.name: {"vectors": True} | more} for more in (layers, {})]
        engines = [(ImageEngine([backbone], choose_device("auto")[0], expected=wants), wants) for wants in ways]
        times = [[seconds(engine, wants, paths) for engine, wants in engines] for _ in range(rounds)]
        rates = " | ".join(f"{len(paths) / min(each):.1f}" for each in zip(*times, strict=True))
        size = sum(2 * rows * width for rows, width in engines[0][0].shapes(ways[0]))
        print(f"| {name} | {rates} | {size / 1000:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--folder", type=Path, required=True, help="a folder of images")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    main(options.names, sorted(options.folder.iterdir())[: options.count], options.rounds)

"""One encoder's extraction in detail, beside the stock loop: with and without autocast, and how the features agree.

    python benchmarks/extraction.py images clip-b32 --count 1000 --side 500
    python benchmarks/extraction.py images resnet18 --count 400 --side 2400
    python benchmarks/extraction.py images resnet50 --random-weights --count 20000    # on a GPU, offline
    python benchmarks/extraction.py texts clip-b32 --count 1000

Loops are timed with their model loaded; whole processes from start to exit. Images are generated JPEGs
unless `--folder` gives some.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import inputs
import numpy as np
import stock
import torch
from PIL import Image
from processes import python
from stock import BATCH

from featcache.accel.capabilities import has_fast_bf16
from featcache.data.archives import read_file
from featcache.devices import choose_device
from featcache.encoders import load_backbone, load_text_encoder
from featcache.encoders.runtime.image_engine import ImageEngine, ImageSource
from featcache.encoders.runtime.text_engine import TextEngine


def autocast_pays(device):
    return device.type != "cpu" or has_fast_bf16(device)


def stock_loop(model, transform, paths, device, workers, autocast):
    batches = stock.loader(paths, transform, device, workers)
    return np.concatenate(stock.loop(model.to(device), batches, device, autocast)[0])


class Rows:
    """Times each way of encoding `count` items, and prints it beside the first."""

    def __init__(self, title, count):
        self.count, self.baseline, self.reference = count, None, None
        print(f"\n{title:44} seconds  per second  speed-up  mean cosine")

    def time(self, label, work):
        start = time.perf_counter()
        features = work()
        seconds, cosine = time.perf_counter() - start, ""
        if self.baseline is None:
            self.baseline, self.reference = seconds, features
        elif isinstance(features, np.ndarray) and self.reference is not None:
            both = (torch.from_numpy(array) for array in (features, self.reference))
            cosine = f"{torch.cosine_similarity(*both).mean():.5f}"
        rate, ratio = self.count / seconds, self.baseline / seconds
        print(f"{label:44} {seconds:7.2f} {rate:11.0f} {ratio:8.2f}x {cosine:>12}", flush=True)
        return seconds


def time_loops(name, paths, device, workers):
    """Returns the stock loop's best worker count."""
    model, transform = stock.backbone(name)
    autocast = autocast_pays(device)
    stock_loop(model, transform, paths[: 2 if device.type == "cpu" else BATCH], device, 0, autocast)  # warm up
    engine = ImageEngine([load_backbone(name)], device)
    [(label, runner)] = engine.runners.items()
    rows, seconds = Rows("loop", len(paths)), {}
    for count in workers:
        loop = partial(stock_loop, model, transform, paths, device, count)
        if device.type == "cpu":
            seconds[count] = rows.time(f"stock, fp32, {count} workers", partial(loop, autocast=False))
        if autocast:
            seconds[count] = rows.time(f"stock, autocast, {count} workers", partial(loop, autocast=True))
    batches = engine.encode(ImageSource(path.name, partial(read_file, path)) for path in paths)
    vectors = (batch.features[label, "vectors"][:, 0] for batch in batches)
    rows.time(f"featcache, {runner.precision}", lambda: np.concatenate(list(vectors)))
    if device.type == "cuda":
        pixels = torch.zeros(4 * BATCH, *transform(Image.open(paths[0]).convert("RGB")).shape, device=device)
        with torch.no_grad(), torch.autocast("cuda"):
            model(pixels).cpu()
            rounds = range(len(paths) // len(pixels))
            rows.time("the model alone, autocast, batch 256", lambda: [model(pixels) for _ in rounds][-1].cpu())
    return min(seconds, key=seconds.get)


def time_processes(name, paths, device, workers, scratch):
    table = scratch / "table.csv"
    table.write_text("\n".join(["image", *(f'"{path}"' for path in paths)]), encoding="utf-8")
    script = ["import sys", f"sys.path.append({str(Path(__file__).parent)!r})", "import stock, torch"]
    script += [f"device = torch.device({str(device)!r})", f"model, transform = stock.backbone({name!r})"]
    script += [f"batches = stock.loader(stock.paths_in({str(table)!r}), transform, device, {workers})"]
    script += ["stock.loop(model.to(device), batches, device, autocast=len(sys.argv) > 1)"]
    ours = ("-m", "featcache", "extract", table, "--cache", scratch / "cache", "--backbone", name, "--text", "none")
    rows = Rows("whole process", len(paths))
    rows.time(f"stock, fp32, {workers} workers", partial(python, "-c", "\n".join(script)))
    if autocast_pays(device):
        rows.time(f"stock, autocast, {workers} workers", partial(python, "-c", "\n".join(script), "autocast"))
    rows.time("featcache extract", partial(python, *ours, "--device", device))
    rows.time("featcache extract, unchanged", partial(python, *ours, "--device", device))


def time_texts(name, count, device):
    texts, encode = inputs.captions(count), stock.text_encoder(name, device)

    def loop(texts, autocast):
        outputs = stock.loop(encode, stock.in_batches(texts), device, autocast)[0]
        return np.concatenate(outputs) if outputs[0].ndim == 2 else None  # BERT's padded states are not compared

    loop(texts[:2], autocast=False)  # warm up
    engine, rows = TextEngine(load_text_encoder(name), device), Rows("captions of 6 to 20 words", count)
    rows.time("stock, fp32", lambda: loop(texts, autocast=False))
    if autocast_pays(device):
        rows.time("stock, autocast", lambda: loop(texts, autocast=True))
    rows.time(f"featcache, {engine.precision}", lambda: engine.vectors(texts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["images", "texts"])
    parser.add_argument("encoder")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--side", type=int, default=500, help="the longer side of generated images")
    parser.add_argument("--folder", type=Path, help="take JPEGs from here instead")
    parser.add_argument("--random-weights", action="store_true", help="the encoder is a timm architecture")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, nargs="+", help="for the stock loop; by default one for each core")
    parser.add_argument("--only", choices=["loops", "processes"])
    options = parser.parse_args()
    device, name = choose_device(options.device)[0], options.encoder
    workers = options.workers or [os.cpu_count()]
    print(f"{name} on {torch.cuda.get_device_name() if device.type == 'cuda' else device}, {os.cpu_count()} cores")
    if options.what == "texts":
        return time_texts(name, options.count, device)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        name = inputs.random_weights(scratch / "model", name) if options.random_weights else name
        if options.folder:
            paths = sorted(options.folder.resolve().rglob("*.jpg"))[: options.count]
        else:
            inputs.pictures(scratch, options.count, options.side)
            paths = stock.paths_in(scratch / "table.csv")
        print(f"{len(paths):,} JPEGs of {np.mean([path.stat().st_size for path in paths]) / 1000:.0f} kB")
        best = workers[0] if options.only == "processes" else time_loops(name, paths, device, workers)
        if options.only != "loops":
            time_processes(name, paths, device, best, scratch)


if __name__ == "__main__":
    main()

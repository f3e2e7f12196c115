"""Extraction beside the loop that people write today: a DataLoader, the model's own transform, batch 64.

    python benchmarks/extraction.py pictures clip-b32 --count 1000 --side 500
    python benchmarks/extraction.py pictures resnet18 --count 400 --side 2400
    python benchmarks/extraction.py pictures resnet50 --random-weights --count 20000    # on a GPU, offline
    python benchmarks/extraction.py texts clip-b32 --count 1000

Loops are timed with their model loaded; whole processes from start to exit. Pictures are generated JPEGs
unless `--folder` gives some.
"""

import argparse
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from featcache.devices import choose_device, has_fast_bf16
from featcache.encoders import load_backbone, load_text_encoder, parse_name

BATCH = 64
WORDS = "a the two small brown dog cat child woman man red ball street beach runs sits holds on in with near"


class Pictures(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def stock_open_clip(name):
    import open_clip

    location = parse_name(name).location
    architecture, tag = (f"local-dir:{location}", None) if isinstance(location, Path) else location.split("/")
    quick_gelu = open_clip.get_pretrained_cfg(architecture, tag or "").get("quick_gelu", False)
    model, _, transform = open_clip.create_model_and_transforms(architecture, tag, force_quick_gelu=quick_gelu)
    return model.eval(), transform, open_clip.get_tokenizer(architecture)


def stock_backbone(name):
    source = parse_name(name)
    if source.family == "open_clip":
        model, transform, _ = stock_open_clip(name)
        return model.visual, transform
    if source.family != "timm":
        sys.exit("The stock loop is written for timm and open_clip models.")
    import timm

    prefix = "local-dir:" if isinstance(source.location, Path) else ""
    model = timm.create_model(f"{prefix}{source.location}", pretrained=True, num_classes=0).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def stock_loop(model, transform, paths, device, workers, autocast):
    loader = torch.utils.data.DataLoader(
        Pictures(paths, transform), BATCH, num_workers=workers, pin_memory=device.type == "cuda"
    )
    model.to(device)
    with torch.no_grad(), torch.autocast(device.type, enabled=autocast):
        return torch.cat([model(batch.to(device)).float().cpu() for batch in loader]).numpy()


def autocast_pays(device):
    return device.type != "cpu" or has_fast_bf16(device)


def random_weights(architecture, folder):
    """A timm folder, for machines that cannot download. Timings do not depend on the values."""
    import timm
    from safetensors.torch import save_file

    model = timm.create_model(architecture)
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture.partition(".")[0], "pretrained_cfg": model.pretrained_cfg}
    config["pretrained_cfg"]["custom_load"] = False
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def generate_pictures(folder, count, side):
    """A few pictures with grain enough to compress like photos, repeated with a trailer that makes each file new."""
    from featcache.encoders.preprocessing import sample_picture

    files = []
    for seed in range(16):
        smooth = np.asarray(sample_picture(seed, side, side * 3 // 4))
        grain = np.random.default_rng(seed).normal(0, 5, (*smooth.shape[:2], 1))
        Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    paths = [folder / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        path.write_bytes(files[index % len(files)] + str(index).encode())
    return paths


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
        elif isinstance(features, np.ndarray):
            both = (torch.from_numpy(array) for array in (features, self.reference))
            cosine = f"{torch.cosine_similarity(*both).mean():.5f}"
        rate, ratio = self.count / seconds, self.baseline / seconds
        print(f"{label:44} {seconds:7.2f} {rate:11.0f} {ratio:8.2f}x {cosine:>12}", flush=True)
        return seconds


def time_loops(name, paths, device, workers):
    """Returns the stock loop's best worker count."""
    from featcache.encoders.decoding import read_file
    from featcache.encoders.picture_engine import Picture, PictureEngine

    model, transform = stock_backbone(name)
    autocast = autocast_pays(device)
    stock_loop(model, transform, paths[: 2 if device.type == "cpu" else BATCH], device, 0, autocast)  # warm up
    engine = PictureEngine([load_backbone(name)], device)
    [(label, outputs)] = engine.outputs.items()
    rows, seconds = Rows("loop", len(paths)), {}
    for count in workers:
        stock = partial(stock_loop, model, transform, paths, device, count)
        if device.type == "cpu":
            seconds[count] = rows.time(f"stock, fp32, {count} workers", partial(stock, autocast=False))
        if autocast:
            seconds[count] = rows.time(f"stock, autocast, {count} workers", partial(stock, autocast=True))
    batches = engine.encode(Picture(path.name, partial(read_file, path)) for path in paths)
    rows.time(f"featcache, {outputs.precision}", lambda: np.concatenate([batch.vectors[label] for batch in batches]))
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

    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    stock = (__file__, "stock", name, "--table", table, "--device", device, "--workers", workers)
    ours = ("-m", "featcache", "extract", table, "--cache", scratch / "cache", "--backbone", name, "--text", "none")
    rows = Rows("whole process", len(paths))
    rows.time(f"stock, fp32, {workers} workers", python(*stock))
    if autocast_pays(device):
        rows.time(f"stock, autocast, {workers} workers", python(*stock, "--autocast"))
    rows.time("featcache extract", python(*ours, "--device", device))
    rows.time("featcache extract, unchanged", python(*ours, "--device", device))


def time_texts(name, count, device):
    from featcache.encoders.text_engine import TextEngine

    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS.split(), k=draw.randint(6, 20))) for _ in range(count)]
    model, _, tokenizer = stock_open_clip(name)
    model.to(device)

    def stock(texts, autocast):
        with torch.no_grad(), torch.autocast(device.type, enabled=autocast):
            batches = tokenizer(texts).split(BATCH)
            return torch.cat([model.encode_text(ids.to(device)).float().cpu() for ids in batches]).numpy()

    stock(texts[:2], autocast=False)  # warm up
    engine, rows = TextEngine(load_text_encoder(name), device), Rows("captions of 6 to 20 words", count)
    rows.time("stock, fp32", lambda: stock(texts, autocast=False))
    if autocast_pays(device):
        rows.time("stock, autocast", lambda: stock(texts, autocast=True))
    rows.time(f"featcache, {engine.precision}", lambda: engine.vectors(texts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["pictures", "texts", "stock"], help="'stock' is the process that is timed")
    parser.add_argument("encoder")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--side", type=int, default=500, help="the longer side of generated pictures")
    parser.add_argument("--folder", type=Path, help="take JPEGs from here instead")
    parser.add_argument("--random-weights", action="store_true", help="the encoder is a timm architecture")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, nargs="+", help="for the stock loop; by default one for each core")
    parser.add_argument("--only", choices=["loops", "processes"])
    parser.add_argument("--table", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--autocast", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    device, name = choose_device(options.device)[0], options.encoder
    workers = options.workers or [os.cpu_count()]
    if options.what == "stock":
        paths = [line.strip('"') for line in options.table.read_text(encoding="utf-8").splitlines()[1:]]
        features = stock_loop(*stock_backbone(name), paths, device, workers[0], options.autocast)
        return np.save(options.table.with_suffix(".npy"), features)
    print(f"{name} on {torch.cuda.get_device_name() if device.type == 'cuda' else device}, {os.cpu_count()} cores")
    if options.what == "texts":
        return time_texts(name, options.count, device)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        name = random_weights(name, scratch / "model") if options.random_weights else name
        if options.folder:
            paths = sorted(options.folder.resolve().rglob("*.jpg"))[: options.count]
        else:
            paths = generate_pictures(scratch, options.count, options.side)
        print(f"{len(paths):,} JPEGs of {np.mean([path.stat().st_size for path in paths]) / 1000:.0f} kB")
        best = workers[0] if options.only == "processes" else time_loops(name, paths, device, workers)
        if options.only != "loops":
            time_processes(name, paths, device, best, scratch)


if __name__ == "__main__":
    main()

"""Sweeps at NUS-WIDE's shape, as whole processes, beside the ablation as a plain PyTorch script would train it.

    python benchmarks/ablation.py ablation
    python benchmarks/ablation.py defaults
    python benchmarks/ablation.py defaults --rows 1219620 --width 512

Features are generated, with labels and words that can be learned from them. `--rows` counts training rows; a tenth
as many validate, and two thirds as many are scored. `--folder` keeps the cache for the next call.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

from processes import call, python

LABELS, WORDS, WORDS_PER_ROW, LATENT = 81, 1000, 7, 300


def plain_seconds(rows, width, steps=100):
    """Nine variants, each from scratch with the paper's recipe on tensors in the device's memory.

    Each kind of stage is timed on `steps` batches, and scaled to 13 epochs. Loading and scoring are not counted.
    """
    import torch
    import torch.nn.functional as F
    from torch import nn

    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    x = torch.randn(64 * steps, width)
    y, s = (torch.rand(len(x), LABELS) < 0.03).float(), (torch.rand(len(x), WORDS) < WORDS_PER_ROW / WORDS).float()
    bce = F.binary_cross_entropy_with_logits

    def layer(inputs):
        return nn.Sequential(nn.Linear(inputs, LATENT), nn.LeakyReLU())

    def stage(modules, loss):
        modules = nn.ModuleList(modules).requires_grad_(True)
        optimizer = torch.optim.Adam(modules.parameters(), 1e-3, weight_decay=1e-4)
        for batches in (10, steps):  # the first round warms up
            start = time.perf_counter()
            for batch in torch.randperm(64 * batches).split(64):
                optimizer.zero_grad()
                (value := loss(batch)).backward()
                optimizer.step()
            value.item()
        modules.requires_grad_(False)
        return (time.perf_counter() - start) / steps * 13 * rows / 64

    probe, encode = nn.Linear(width, LABELS), nn.Sequential(layer(WORDS), nn.Linear(LATENT, LATENT))
    visual, semantic, phi_v, phi_s = layer(width), layer(LATENT), layer(LATENT), layer(LATENT)
    transfer, to_words = nn.Sequential(layer(width), layer(LATENT)), nn.Linear(LATENT, WORDS)
    table, project = nn.Embedding(WORDS, LATENT), nn.Linear(WORDS_PER_ROW * LATENT, LATENT)
    classify = nn.Linear(LATENT, LABELS)

    def align(i):
        image, words = visual(x[i]), semantic(encode(s[i]))
        divergence = F.kl_div(image.log_softmax(1), words.detach().softmax(1), reduction="batchmean")
        return bce(classify(image), y[i]) + bce(classify(words), y[i]) + divergence

    seconds = stage([probe], lambda i: bce(probe(x[i]), y[i])) + 8 * stage([encode, visual, semantic, classify], align)
    for merge, inferences, fusions in ((lambda e: e.mean(1), 2, 1), (lambda e: project(e.flatten(1)), 5, 4)):

        def embed(logits, merge=merge):
            return merge(table(logits.topk(WORDS_PER_ROW).indices))

        def infer(i, embed=embed):
            logits = to_words(hidden := transfer(x[i]))
            return bce(logits, s[i]) + F.mse_loss(hidden, encode(s[i])) + bce(classify(embed(logits)), y[i])

        def fuse(i, embed=embed):
            return bce(classify(phi_v(visual(x[i])).maximum(phi_s(embed(to_words(transfer(x[i])))))), y[i])

        seconds += inferences * stage([transfer, to_words, table, project, classify], infer)
        seconds += fusions * stage([phi_v, phi_s, classify], fuse)
    return seconds


def train(folder, title, *options, cold=True):
    if cold:
        shutil.rmtree(folder / "cache" / "stages", ignore_errors=True)
    shutil.rmtree(folder / "run", ignore_errors=True)
    run = python("-m", "featcache", "train-heads", folder / "cache", "--out", folder / "run", *options)
    scores = json.loads((folder / "run" / "results.json").read_text())
    listed = ", ".join(f"{name} {row['all']:.1f}" for name, row in scores.items())
    print(f"{title:<28}{run.seconds:7.1f} s{run.megabytes:8,.0f} MB   mAP: {listed}", flush=True)
    return run.seconds


def main(folder, options):
    if not (folder / "cache").exists():
        call(f"inputs.arrays({str(folder)!r}, {options.rows}, {options.width})", ["inputs"])
        features = f"x={folder / 'x.npy'}"
        python("-m", "featcache", "import", folder / "table.csv", "--features", features, "--cache", folder / "cache")
        (folder / "x.npy").unlink()
    if options.case == "defaults":
        train(folder, "default heads", "--seeds", options.seeds)
        return
    first = train(folder, "ablation", "--preset", "cmltnet-ablation", "--seeds", 1)
    other = ("--head", "cmltnet", "--set", "merge=mean", "--set", "fusion=add", "--seeds", 1)
    again = train(folder, "then one more fusion", *other, cold=False)
    plain = plain_seconds(options.rows, options.width)
    print(
        f"plain script {plain:,.0f} s: {plain / first:.1f}x the ablation; one more fusion is {again / first:.0%} of it"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["ablation", "defaults"])
    parser.add_argument("--rows", type=int, default=121_962)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--seeds", type=int, default=3, help="for the default heads")
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.folder or Path(scratch), arguments)

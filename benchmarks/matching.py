"""Matchers at MUSTI's shape: 2,400 pairs, 600 images and passages of 130 tokens on average.

    python benchmarks/matching.py

An epoch of default `igfe` on cached tensors stands beside an epoch with the paper's encoders running live: ViT-B/16,
ResNet-34 and multilingual BERT, as timm and transformers build them, under autocast where it is fast. The live epoch is
timed on a few pairs and scaled up, and leaves out decoding and the optimiser. Weights and features are random, which
does not change the time.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import inputs
import timm
import torch
import transformers

from featcache import train_heads
from featcache.accel.capabilities import has_fast_bf16
from featcache.devices import choose_device

PAIRS, IMAGES, TOKENS = 2400, 600, 130


def fit_seconds(folder, head, device, **settings):
    run = train_heads(folder / "cache", head, settings=settings, seeds=1, device=str(device), out=folder / head)
    return run.variant().kept.seconds


def live_epochs(pairs, device):
    """Seconds for an epoch with the encoders frozen, and with them training."""
    names = ("vit_base_patch16_224", "resnet34")
    backbones = [timm.create_model(name, num_classes=0).to(device) for name in names]
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=1000), add_pooling_layer=False).to(device)
    pixels, ids = torch.randn(pairs, 3, 224, 224, device=device), torch.randint(1000, (pairs, TOKENS), device=device)

    def step(training, count):
        started = time.perf_counter()
        for model in (*backbones, bert):
            model.train(training)
        with torch.set_grad_enabled(training), torch.autocast(device.type, torch.bfloat16, has_fast_bf16(device)):
            outputs = [*(model(pixels[:count]) for model in backbones), bert(ids[:count]).last_hidden_state]
            loss = sum(output.float().square().mean() for output in outputs)
        if training:
            loss.backward()
        loss.item()
        return time.perf_counter() - started

    step(True, 1)  # warm up
    return [min(step(training, pairs) for _ in range(2)) * PAIRS / pairs for training in (False, True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--live-pairs", type=int, default=8, help="the batch on which the live encoders are timed")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = choose_device(options.device)[0]
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else device}, {os.cpu_count()} cores")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs.pair_cache(folder / "cache", PAIRS, IMAGES, PAIRS, TOKENS, backbones=(512, 768, 512))
        auto, cached = fit_seconds(folder, "auto", device), fit_seconds(folder, "igfe", device, epochs=2) / 2
    print(f"auto, whole fit, three backbones and two text encoders   {auto:8.1f} s")
    print(f"igfe on cached tensors, an epoch with its validation     {cached:8.1f} s")
    for name, seconds in zip(("frozen", "training"), live_epochs(options.live_pairs, device), strict=True):
        print(f"{f'live encoders, {name}, an epoch':56} {seconds:8.1f} s {seconds / cached:6.0f} times as long")


if __name__ == "__main__":
    main()

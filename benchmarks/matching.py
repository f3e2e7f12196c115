"""Matchers at MUSTI's shape: 2,400 pairs, 600 pictures and passages of 130 tokens on average.

    python benchmarks/matching.py

An epoch of default `igfe` on cached tensors stands beside an epoch with the paper's encoders running live: ViT-B/16,
ResNet-34 and multilingual BERT, as timm and transformers build them, under autocast where it is fast. The live epoch is
timed on a few pairs and scaled up, and leaves out decoding and the optimiser. Weights and features are random, which
does not change the time.
"""

import argparse
import os
import time

import numpy as np
import timm
import torch
import transformers

from featcache.devices import choose_device, has_fast_bf16
from featcache.heads.data import Data, Problem, Rows
from featcache.heads.fitting import fit_head
from featcache.heads.pair_inputs import Packed, Padded
from featcache.heads.registry import MATCHERS

PAIRS, VALIDATION, PICTURES, TOKENS = 2400, 240, 600, 130
TEXT_ENCODERS = {"clip-b32": (512, 77), "mbert": (768, 512), "minilm-multilingual": (384, 128)}  # width, window


def generated(backbones, encoders, tokens, device):
    """Training data as a study reads it from a cache. `backbones` gives each one's width."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    def rows(count):
        lengths = random.gamma(4, TOKENS / 4, count).clip(8, 512).astype(int)
        index, pictures, extra = torch.arange(count, device=device), torch.arange(count) % PICTURES, {}
        for name in encoders:
            width, window = TEXT_ENCODERS[name]
            offsets = np.r_[0, np.cumsum(-(-lengths // window))]
            extra[f"text:{name}"] = Padded.of(normal(offsets[-1], width), offsets, index)
        if tokens:
            extra["tokens"] = Packed.of(normal(lengths.sum(), 768).astype("f2"), np.r_[0, lengths.cumsum()], index)
            extra["spans"] = Padded.of(lengths, np.arange(count + 1), index)
        image = torch.from_numpy(normal(PICTURES, sum(backbones.values()))).half()[pictures]
        labels = torch.from_numpy(random.random((count, 1)) < 0.25)
        return Rows(image.to(device), pictures.to(device), labels.to(device), extra=extra, texts=index)

    train = rows(PAIRS)
    sizes = {f"text:{name}": TEXT_ENCODERS[name][0] for name in encoders} | ({"tokens:mbert": 768} if tokens else {})
    shape = {
        "backbones": tuple(backbones),
        "widths": tuple(backbones.values()),
        "sizes": sizes,
        "towers": ("clip-b32",),
    }
    problem = Problem("pairs", "macro-f1", ("YES",), (int(train.labels.sum()),), PAIRS, **shape)
    return Data(problem, train, rows(VALIDATION), english=train.texts % 4 == 0)


def fit_seconds(name, data, **settings):
    return fit_head(MATCHERS[name], MATCHERS[name].Config(**settings), data, seed=0).seconds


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

    backbones = {"clip-b32": 512, "vit-b16": 768, "resnet34": 512}
    auto = fit_seconds("auto", generated(backbones, TEXT_ENCODERS, False, device))
    print(f"auto, whole fit, three backbones and three text encoders {auto:8.1f} s")
    cached = fit_seconds("igfe", generated(backbones, ["clip-b32"], True, device), epochs=2) / 2
    print(f"igfe on cached tensors, an epoch with its validation     {cached:8.1f} s")
    for name, seconds in zip(("frozen", "training"), live_epochs(options.live_pairs, device), strict=True):
        print(f"{f'live encoders, {name}, an epoch':56} {seconds:8.1f} s {seconds / cached:6.0f} times as long")


if __name__ == "__main__":
    main()

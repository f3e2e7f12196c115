"""A trained encoder as a folder that its own library opens, and that loads here like any other."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from featcache.encoders import wiser
from featcache.encoders.backends.checkpoints import packed
from featcache.encoders.encoder import Backbone, TextEncoder
from featcache.encoders.loading import family_of, load_backbone
from featcache.encoders.preprocessing import sample_image
from featcache.encoders.runtime.precision import LEAST_COSINE, lowest_cosine
from featcache.errors import FeatcacheError


def save_backbone(backbone: Backbone, folder: Path) -> None:
    """`backbone.module` must be on the CPU, in eval mode."""
    module = backbone.module
    if isinstance(module, nn.ModuleDict):
        _save(backbone.source, module["trunk"], folder)
        save_file(packed(module["slices"]), folder / wiser.FILE)
    else:
        _save(backbone.source, module, folder)
    with torch.no_grad():  # each architecture loads by code of its own, so check that this one loads correctly
        ours, again = (
            each.forward(each.module, each.preprocessing(sample_image(0))[None], False)[0].numpy()
            for each in (backbone, load_backbone(str(folder)))
        )
    if ours.shape != again.shape or lowest_cosine(ours, again) < LEAST_COSINE:
        raise FeatcacheError(f"The backbone {backbone.name!r} gives other features once it is saved; choose another.")


def save_text_encoder(encoder: TextEncoder, folder: Path) -> None:
    _save(encoder.source, encoder.module, folder)


def _save(origin: str, module: nn.Module, folder: Path) -> None:
    folder.mkdir(parents=True)
    with family_of(origin) as (family, source):
        family.save(source, module, folder)

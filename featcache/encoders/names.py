"""What an encoder's name stands for. Needs neither torch nor the network."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from featcache.errors import FeatcacheError, unknown

Family = Literal["open_clip", "timm", "hf"]
FAMILIES: tuple[Family, ...] = ("open_clip", "timm", "hf")

BACKBONES, TEXT_ENCODERS = "backbones", "text-encoders"  # where a run keeps those that it fine-tuned
LEARNED = "training-pictures.keys"  # in a fine-tuned encoder's folder: the keys of those that it learned from
INT8 = "int8:"  # before a backbone's source, so that whoever loads it again gets the same arithmetic
DEFAULT_BACKBONE = "clip-b32"
SHORT_NAMES = {
    "clip-b32": "open_clip:ViT-B-32/openai",
    "resnet18": "timm:resnet18.a1_in1k",
    "resnet34": "timm:resnet34.a1_in1k",
    "resnet50": "timm:resnet50.a1_in1k",
    "wrn50": "timm:wide_resnet50_2.tv_in1k",
    "vgg16": "timm:vgg16.tv_in1k",
    "vit-b16": "timm:vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "swin-t": "timm:swin_tiny_patch4_window7_224.ms_in1k",
    "dinov2-s": "hf:facebook/dinov2-small",
    "mbert": "hf:google-bert/bert-base-multilingual-cased",
    "minilm": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "minilm-multilingual": "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}


@dataclass(frozen=True)
class Source:
    """Where an encoder comes from."""

    name: str  # what a cache calls it: the name as written, or a folder's own name
    source: str  # gives the same encoder when parsed again, from any working directory
    family: Family
    location: str | Path  # the family's own name for the model, or a local folder

    @property
    def int8(self) -> bool:
        return is_int8(self.source)

    def with_int8(self, int8: bool) -> "Source":
        return replace(self, source=INT8 * int8 + in_float(self.source))


def is_int8(source: str | None) -> bool:
    return source is not None and source.startswith(INT8)


def in_float(source: str) -> str:
    """The source of the weights alone."""
    return source.removeprefix(INT8)


def parse_name(name: str) -> Source:
    """Read a short name, `open_clip:ARCH/TAG`, `timm:NAME`, `hf:REPO`, or the path of a folder of weights."""
    if is_int8(name):
        return parse_name(in_float(name)).with_int8(True)
    prefix, _, location = SHORT_NAMES.get(name, name).partition(":")
    for family in FAMILIES:
        if prefix == family and location:
            return Source(name, name, family, location)
    folder = Path(name).expanduser().resolve()
    if name and folder.is_dir():
        return Source(_folder_name(folder), str(folder), folder_family(folder), folder)
    if folder.is_file():
        raise FeatcacheError(
            f"The encoder {name!r} is a file; give the folder that holds the weights and their config."
        )
    if any(mark in name for mark in ":/\\"):
        raise FeatcacheError(
            f"The encoder {name!r} is not a folder here; name a model on a hub as hf:REPO, timm:NAME "
            "or open_clip:ARCH/TAG."
        )
    raise unknown("encoder", name, SHORT_NAMES)


def in_run(name: str, home: str) -> list[str]:
    """If `name` is a run's folder, the folders of the encoders in its `home`; else `name` alone."""
    if name in SHORT_NAMES or not _is_run(run := Path(name).expanduser()):
        return [name]
    if folders := sorted(str(folder) for folder in (run / home).glob("*") if folder.is_dir()):
        return folders
    raise FeatcacheError(
        f"The run {name} holds no fine-tuned {home.replace('-', ' ')}; give a run of `featcache finetune`."
    )


def learned_pictures(source: str | None) -> set[str]:
    """The keys of the pictures on which the encoder in this folder was fine-tuned, if it was."""
    if source is None or not os.path.isfile(listing := Path(in_float(source), LEARNED)):  # noqa: PTH113
        return set()
    return set(listing.read_text("ascii", "replace").split())


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "run.json")  # noqa: PTH113  (pathlib raises for a name that no file can have)


def _folder_name(folder: Path) -> str:
    """An encoder in a run is called after the run, so that it can share a cache with the one that it came from."""
    home, run = folder.parent, folder.parent.parent
    if home.name not in (BACKBONES, TEXT_ENCODERS) or not _is_run(run):
        return folder.name
    return run.name if home.name == BACKBONES and len(in_run(str(run), BACKBONES)) == 1 else f"{run.name}-{folder.name}"


def folder_family(folder: Path) -> Family:
    """The library that saved the model in `folder`."""
    if (folder / "open_clip_config.json").is_file():
        return "open_clip"
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        raise FeatcacheError(
            f"The folder {folder} has no readable config.json or open_clip_config.json; give a folder in which "
            "timm, transformers or open_clip saved a model."
        ) from None
    return "timm" if "architecture" in config else "hf"

"""What an encoder's name stands for. This module needs neither torch nor the network."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from featcache.encoders.custom import CustomBackbone
from featcache.errors import FeatcacheError, unknown

Family = Literal["open_clip", "timm", "hf", "torchvision", "custom", "adapters", "detr"]
HUB_FAMILIES: tuple[Family, ...] = ("open_clip", "timm", "hf")
CUSTOM = "custom:"  # before the name of a user's own module, which cannot be loaded from its source alone
TORCHVISION_CONFIG = "torchvision_config.json"

BACKBONES, TEXT_ENCODERS = "backbones", "text-encoders"  # the folders of a run's fine-tuned encoders
LEARNED = "training-pictures.keys"  # lists the keys of a fine-tuned encoder's training images, in its folder
UNTUNED = "untuned.identity"  # in that folder too: the identity of the encoder before any fine-tuning
ADAPTERS = "adapters.safetensors"
BASE = "base.json"  # in a folder that holds only adapters: the model that they belong to
INT8 = "int8:"  # before a backbone's source, so that whoever loads it again gets the same arithmetic
REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
QUICK_BACKBONE, DEFAULT_DETECTOR = "clip-b32", "detr"
DEFAULT_BACKBONES = ("siglip2-b16", "dinov2-s", QUICK_BACKBONE)
SHORT_NAMES = {
    "clip-b32": "open_clip:ViT-B-32/openai",
    "clip-b16": "open_clip:ViT-B-16/openai",
    "siglip2-b16": "hf:google/siglip2-base-patch16-224",
    "resnet18": "timm:resnet18.a1_in1k",
    "resnet34": "timm:resnet34.a1_in1k",
    "resnet50": "timm:resnet50.a1_in1k",
    "wrn50": "timm:wide_resnet50_2.tv_in1k",
    "vgg16": "timm:vgg16.tv_in1k",
    "vit-b16": "timm:vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "swin-t": "timm:swin_tiny_patch4_window7_224.ms_in1k",
    "dinov2-s": "hf:facebook/dinov2-small",
    "dinov2-b": "hf:facebook/dinov2-base",
    "detr": "hf:facebook/detr-resnet-50",
    "mbert": "hf:google-bert/bert-base-multilingual-cased",
    "minilm": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "minilm-multilingual": "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}


class NotDownloaded(FeatcacheError):
    """A model, or a part of it, is not on this machine and could not be fetched."""


@dataclass(frozen=True)
class Source:
    """Where an encoder comes from."""

    name: str  # what a cache calls it: the name as written, or a folder's own name
    source: str  # gives the same encoder when parsed again, from any working directory
    family: Family
    location: str | Path  # the family's own name for the model, or a local folder
    revision: str | None = None  # a commit, tag or branch on the Hub
    custom: CustomBackbone | None = None
    download: bool = field(default=True, compare=False)  # whether missing files may be fetched

    @property
    def int8(self) -> bool:
        return is_int8(self.source)

    def with_int8(self, int8: bool) -> "Source":
        return replace(self, source=INT8 * int8 + in_float(self.source))

    def at(self, commit: str) -> "Source":
        """This source, pinned to `commit`. A tag or a branch can move, so a cache records its commit instead."""
        return replace(self, source=f"{self.source.partition('@')[0]}@{commit}", revision=commit)

    def may_stand_for(self, recorded: str) -> bool:
        """Whether `recorded` is this source after loading.

        Loading adds the commit of a revision, or the name of torchvision's default weights.
        """
        if self.revision:
            return recorded.startswith(self.at("").source)
        return self.family == "torchvision" and recorded.startswith(f"{self.source}/")


Name = str | Source | CustomBackbone


def is_int8(source: str | None) -> bool:
    return source is not None and source.startswith(INT8)


def in_float(source: str) -> str:
    """The source without its int8 prefix, so that it names only the weights."""
    return source.removeprefix(INT8)


def is_custom(source: str | None) -> bool:
    return source is not None and in_float(source).startswith(CUSTOM)


def is_built_in(source: str | None) -> bool:
    """Whether one of the short names stands for exactly these weights.

    A revision does not count, because anyone can add one to a repository on the Hub by opening a pull request.
    """
    return source is not None and in_float(source) in (*SHORT_NAMES, *SHORT_NAMES.values())


def parse_name(name: Name) -> Source:
    """Read a short name, `FAMILY:MODEL`, or the path of a folder of weights. A name on the Hub may end in @REVISION."""
    if isinstance(name, Source):
        return name
    if isinstance(name, CustomBackbone):
        return replace(parse_name(CUSTOM + name.name), custom=name)
    if is_int8(name):
        return parse_name(in_float(name)).with_int8(True)
    if is_custom(name):
        return Source(name.removeprefix(CUSTOM), name, "custom", name.removeprefix(CUSTOM))
    model, pinned, revision = name.partition("@")
    prefix, _, location = SHORT_NAMES.get(model, model).partition(":")
    if prefix == "torchvision" and location:
        if pinned:
            raise FeatcacheError(f"The encoder {name!r} is not on the Hub; pin it as torchvision:NAME/WEIGHTS.")
        return Source(name, name, "torchvision", location)
    for family in HUB_FAMILIES:
        if prefix == family and location and not (pinned and os.path.isdir(name)):  # noqa: PTH112
            if pinned and not REVISION.fullmatch(revision):
                raise FeatcacheError(f"The encoder {name!r} has no usable revision; put a commit or a tag after the @.")
            return Source(name, name, family, location, revision or None)
    folder = Path(name).expanduser().resolve()
    if name and folder.is_dir():
        return Source(_folder_name(folder), str(folder), folder_family(folder), folder)
    if folder.is_file():
        raise FeatcacheError(
            f"The encoder {name!r} is a file; give the folder that holds the weights and their config."
        )
    if any(mark in name for mark in ":/\\"):
        raise FeatcacheError(
            f"The encoder {name!r} is not a folder here; name a model on a hub as hf:REPO, timm:NAME, "
            "open_clip:ARCH/TAG or torchvision:NAME."
        )
    raise unknown("encoder", name, SHORT_NAMES)


def in_run(name: str, home: str) -> list[str]:
    """The folders of the encoders below `home` if `name` is the folder of a run, and otherwise just `name`."""
    if name in SHORT_NAMES or not _is_run(run := Path(name).expanduser()):
        return [name]
    if folders := sorted(str(folder) for folder in (run / home).glob("*") if folder.is_dir()):
        return folders
    raise FeatcacheError(
        f"The run {name} holds no fine-tuned {home.replace('-', ' ')}; give a run of `featcache finetune`."
    )


def learned_images(source: str | None) -> set[str]:
    """The keys of the images on which the encoder in this folder was fine-tuned, if it was."""
    return set(_text_in(source, LEARNED).split())


def untuned_identity(source: str | None) -> str:
    """The identity that the encoder in this folder had before it was fine-tuned, or "" if that is not known."""
    return _text_in(source, UNTUNED).strip()


def _text_in(source: str | None, name: str) -> str:
    if source is None or not os.path.isfile(file := Path(in_float(source), name)):  # noqa: PTH113
        return ""
    return file.read_text("ascii", "replace")


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "run.json")  # noqa: PTH113  (pathlib raises for a name that no file can have)


def _folder_name(folder: Path) -> str:
    """The name of the encoder in `folder`.

    A fine-tuned encoder is named after its run, so that it can share a cache with the encoder that it started from.
    """
    home, run = folder.parent, folder.parent.parent
    if home.name not in (BACKBONES, TEXT_ENCODERS) or not _is_run(run):
        return folder.name
    return run.name if home.name == BACKBONES and len(in_run(str(run), BACKBONES)) == 1 else f"{run.name}-{folder.name}"


def folder_family(folder: Path) -> Family:
    """The library that saved the model in `folder`."""
    if (folder / BASE).is_file() and (folder / ADAPTERS).is_file():
        return "adapters"
    if (folder / "open_clip_config.json").is_file():
        return "open_clip"
    if (folder / TORCHVISION_CONFIG).is_file():
        return "torchvision"
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        raise FeatcacheError(
            f"The folder {folder} has no readable config.json or open_clip_config.json; give a folder in which "
            "timm, transformers or open_clip saved a model."
        ) from None
    if "architecture" in config:
        return "timm"
    return "detr" if isinstance(config, dict) and config.get("model_type") == "detr" else "hf"


def no_tower(source: Source) -> FeatcacheError:
    return FeatcacheError(f"The encoder {source.name!r} reads images only; for text use mbert, minilm or clip-b32.")

"""The options of one `extract`, checked before a file is read or torch is imported."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, Literal, Self

from featcache.data.images.ranges import Range, parse_range
from featcache.encoders.custom import CustomBackbone
from featcache.encoders.names import BACKBONES, DEFAULT_DETECTOR, TEXT_ENCODERS, Name, Source, in_run, parse_name
from featcache.errors import FeatcacheError, unknown
from featcache.extraction.class_wording import asked_prompts
from featcache.kinds import FEATURE_KINDS, Setting
from featcache.kinds.middle_layers import parse_layers

PRECISIONS = ("auto", "fp32", "int8")

Names = Name | Sequence[Name] | None
Asked = Range | Literal["auto"] | None
"""The pixel range that is asked for. None reads images as format 1 did, which older runs need to predict."""


@dataclass(frozen=True)
class Request:
    """What one `extract` asks for. None leaves the choice to the cache, or to the defaults."""

    backbones: list[Source] | None
    text: list[Source] | None
    precision: str
    extras: dict[str, Setting]
    layers: str | Mapping[str, str] | None
    """A result of `parse_layers`, or one for each of some backbones."""
    text_layer: int | None
    pixel_range: Asked
    detector: Source | None
    prompts: tuple[str, ...] | None

    @classmethod
    def parse(
        cls,
        backbones: Names,
        text: Names,
        precision: str,
        extras: Mapping,
        layers: Any,
        text_layer: int | None,
        pixel_range: Any,
        detector: Any,
        prompts: str | Sequence[str] | None,
    ) -> Self:
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        for kind in extras.keys() - FEATURE_KINDS.keys():
            raise unknown("feature kind", kind, FEATURE_KINDS)
        parsed = {kind: setting for kind, given in extras.items() if (setting := FEATURE_KINDS[kind].parse(given))}
        no_text = text is not None and listed_encoders(text) in ([], ["none"])
        texts = [] if no_text else _sources(text, TEXT_ENCODERS)
        if any(source.int8 for source in texts or ()):
            raise FeatcacheError("Only backbones run in int8; drop `int8:` from --text.")
        if any(source.family == "custom" for source in texts or ()):
            raise FeatcacheError("A module of your own can only be a backbone; give `text` a name or a folder.")
        if isinstance(layers, Mapping):
            layers = {name: parse_layers(choice) for name, choice in layers.items()}
        elif layers is not None:
            layers = parse_layers(layers)
        asked: Asked = None
        if pixel_range is not None:
            asked = "auto" if str(pixel_range) == "auto" else parse_range(pixel_range)
        named = _sources(backbones, BACKBONES)
        return cls(
            named, texts, precision, parsed, layers, text_layer, asked, _detector(detector), asked_prompts(prompts)
        )

    @property
    def exact(self) -> bool:
        return self.precision == "fp32"


def listed_encoders(names: Any) -> list[Name]:
    """One encoder or several, as a list in which paths are strings."""
    is_one = isinstance(names, str | Mapping) or not isinstance(names, Iterable) or hasattr(names, "forward")
    listed = [names] if is_one else list(names)
    for name in listed:
        if not isinstance(name, str | PathLike | Source | CustomBackbone):
            raise FeatcacheError(
                f"A {type(name).__name__} is not the name of an encoder; "
                "give a module of your own as featcache.CustomBackbone(module, transform)."
            )
    return [fspath(name) if isinstance(name, PathLike) else name for name in listed]


def _detector(asked: Any) -> Source | None:
    if asked is None or asked is False:
        return None
    if asked is not True and not isinstance(asked, str | PathLike):
        raise FeatcacheError(f"A {type(asked).__name__} is not a detector; give True, or the name of a DETR model.")
    source = parse_name(DEFAULT_DETECTOR if asked is True else fspath(asked))
    if source.int8:
        raise FeatcacheError("Only backbones run in int8; drop `int8:` from --detector-model.")
    return source


def _sources(names: Names, home: str) -> list[Source] | None:
    if names is None:
        return None
    sources: dict[str, Source] = {}
    found = (in_run(given, home) if isinstance(given, str) else [given] for given in listed_encoders(names))
    for name in (each for several in found for each in several):
        if name == "none":
            raise FeatcacheError("`none` stands alone, and only for --text; drop it, or the other names.")
        source = parse_name(name)
        if sources.setdefault(source.name, source) != source:
            fix = "give each CustomBackbone a name of its own" if source.custom else "rename one of their folders"
            raise FeatcacheError(f"Two encoders would both be called {source.name!r}; {fix}.")
    return list(sources.values())

"""The options of one `extract`, checked before a file is read or torch is imported."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from featcache.encoders.names import BACKBONES, TEXT_ENCODERS, Source, in_run, parse_name
from featcache.errors import FeatcacheError, unknown

PRECISIONS = ("auto", "fp32", "int8")

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Request:
    """What one `extract` asks for. None leaves the choice to the cache, or to the defaults."""

    backbones: list[Source] | None
    text: list[Source] | None
    precision: str
    grid: bool
    views: int
    text_layer: int | None

    @classmethod
    def parse(
        cls, backbones: Names, text: Names, precision: str, grid: bool, views: int, text_layer: int | None
    ) -> Self:
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if views < 0:
            raise FeatcacheError(f"Cannot make {views} views; give --views 0 or more.")
        no_text = text is not None and _listed(text) in ([], ["none"])
        texts = [] if no_text else _sources(text, TEXT_ENCODERS)
        if any(source.int8 for source in texts or ()):
            raise FeatcacheError("Only backbones run in int8; drop `int8:` from --text.")
        return cls(_sources(backbones, BACKBONES), texts, precision, grid, views, text_layer)

    @property
    def exact(self) -> bool:
        return self.precision == "fp32"


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str | Path) else list(names)


def _sources(names: Names, home: str) -> list[Source] | None:
    if names is None:
        return None
    sources: dict[str, Source] = {}
    for name in (each for given in _listed(names) for each in in_run(str(given), home)):
        if name == "none":
            raise FeatcacheError("`none` stands alone, and only for --text; drop it, or the other names.")
        source = parse_name(name)
        if sources.setdefault(source.name, source) != source:
            raise FeatcacheError(f"Two encoders would both be called {source.name!r}; rename one of their folders.")
    return list(sources.values())

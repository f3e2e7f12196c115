"""From a name to a loaded encoder. Each family's library is imported only when one of its models is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from featcache.encoders.names import Source, folder_family, parse_name
from featcache.errors import FeatcacheError

if TYPE_CHECKING:
    from featcache.encoders.encoder import Backbone, TextEncoder


def load_backbone(name: str) -> "Backbone":
    """The picture encoder called `name`, downloaded if need be, in float32 and eval mode on the CPU."""
    with family_of(name) as (family, source):
        from featcache.encoders import int8, slices

        backbone, folder = family.load_backbone(source), source.location
        if isinstance(folder, Path) and (folder / slices.FILE).is_file():
            backbone = slices.with_saved_slices(backbone, folder)
        return int8.marked(backbone) if source.int8 else backbone


def load_text_encoder(name: str) -> "TextEncoder":
    """The text model called `name`, or the text tower of the backbone called so."""
    with family_of(name) as (family, source):
        return family.load_text_encoder(source)


@contextmanager
def family_of(name: str) -> Iterator[tuple[ModuleType, Source]]:
    source = parse_name(name)
    try:
        if source.family == "hf" and isinstance(source.location, str):
            from featcache.encoders.hub import hub_folder

            folder = hub_folder(source.location)  # timm and open_clip keep their models on the Hub too
            source = replace(source, family=folder_family(folder), location=folder)
        yield import_module(f"featcache.encoders.from_{source.family}"), source
    except FeatcacheError:
        raise
    except Exception as error:  # three libraries, each with its own errors for cut, foreign or mismatched files
        cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise FeatcacheError(
            f"The encoder {name!r} cannot be loaded ({cause}); check that its files are whole and belong together."
        ) from error

"""A cache's own backbone and its text tower, made ready to encode queries."""

from dataclasses import replace
from functools import cache as remembered
from typing import Any

from featcache import encoders
from featcache.encoders.names import in_float, is_custom
from featcache.errors import FeatcacheError
from featcache.extraction.encoder_set import is_here, may_load
from featcache.extraction.known_encoders import KnownEncoders
from featcache.store import Cache, EncoderRecord


def query_encoders(cache: Cache, name: str, device: str, *, tower: bool) -> KnownEncoders:
    """The backbone of this name, for its final vectors alone, or else its text `tower`."""
    backbone = replace(cache.encoder(name), extras={})
    if tower and not backbone.has_tower:
        raise FeatcacheError(
            f"The backbone {name!r} has no text tower, so it cannot read a text; extract with one that has, such as "
            "--backbone clip-b32, or train for retrieval and give --run."
        )

    if (source := backbone.source) is None:
        raise _cannot_encode(name, "has imported features")

    @remembered
    def model(text: bool) -> Any:
        if is_custom(source):
            raise _cannot_encode(name, "is a module of your own")
        if not may_load(backbone):
            raise _changed(cache, backbone)
        if text:
            return encoders.load_text_encoder(in_float(source))
        return encoders.load_backbone(source)

    def load(record: EncoderRecord, text: bool) -> Any:
        if model(text).identity != record.identity:
            raise _changed(cache, backbone)
        return model(text)

    if not tower:
        return KnownEncoders([backbone], [], load, device)
    if name in cache.text_encoders and cache.text_encoder(name).is_tower:
        return KnownEncoders([], [cache.text_encoder(name)], load, device)
    if not is_here(backbone):  # a cache without texts has no record of the tower, so the backbone vouches for it
        load(backbone, False)
    return KnownEncoders([], [EncoderRecord(name, backbone.source, model(True).identity, backbone.width)], load, device)


def _cannot_encode(name: str, why: str) -> FeatcacheError:
    return FeatcacheError(f"The backbone {name!r} {why}, so it cannot encode a query; name one of the cache's images.")


def _changed(cache: Cache, backbone: EncoderRecord) -> FeatcacheError:
    return FeatcacheError(
        f"The weights of {backbone.name!r} have moved or changed since {cache.path} was made; "
        f"run `featcache extract` on it again with --backbone (it was {backbone.source!r})."
    )

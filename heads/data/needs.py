"""What a head asks for beyond image vectors and labels, and whether a cache and its training rows can provide it."""

from collections.abc import Collection, Sequence

from featcache.data.tables.name_lists import count_names
from featcache.errors import unknown
from featcache.kinds import feature_kind
from featcache.store import Cache

from ..batch import TEXT_NEEDS, Need
from ..config import Config, TokensConfig
from .partition import Partition


def unmet(need: Need, rows: Partition, backbones: Sequence[str]) -> str | None:
    """What is lacking and how to get it, in words that follow "needs". It is None if the need is met."""
    cache = rows.cache
    if need not in TEXT_NEEDS and need not in cache.encoder(backbones[0]).extras:
        return absent_kind(need, backbones[0])
    if need == "words":
        if (rows.training["words"] == "").all():
            return "words, which no training row has; add a `words` or `text` column to the table"
        if len(folds := set(rows.fold_of[rows.development["words"] != ""])) == 1 and folds != {-1}:
            return "words, which all lie in rows that are held out together; give more rows words"
    if need == "texts" and not cache.text_encoders:
        return "text vectors, which the cache lacks; extract with a backbone that has a text tower, such as clip-b32"
    if need == "tower" and not towers(cache, backbones):
        return "a backbone with its own text tower; extract and train with one, such as --backbone clip-b32"
    if need == "tower" and not rows.task.paired:
        names = count_names(rows.training["label"]).index
        for tower in towers(cache, backbones):
            if len(missing := names[~cache.class_vectors(tower, names.tolist())[1]]):
                return f"the name of the class {missing[0]!r}, which was never encoded; extract the table with it"
    if need == "objects" and not cache.detector:
        return "detected objects, which the cache lacks; extract again with --detector"
    if need == "tokens" and not _token_encoders(cache):
        return "token states, which the cache lacks; extract again with --text mbert"
    return None


def absent_kind(kind: str, backbone: str) -> str:
    """The words that follow "needs" when a cache lacks a feature kind. A head always reads its first backbone's."""
    option = feature_kind(kind).option.format(name=kind)
    return f"the {kind} of {backbone!r}, which the cache lacks; extract again with {option}"


def text_inputs(cache: Cache, backbones: Sequence[str], needs: Collection[Need], config: Config) -> list[str]:
    """The keys of `Problem.sizes` that meet a matcher's needs.

    The token states are those of the text encoder that `config` names, or else of the first that has any.
    """
    names = cache.text_encoders if "texts" in needs else towers(cache, backbones) if "tower" in needs else []
    if "objects" in needs:  # the paper's baseline has BERT, and nothing that has learned from images
        names = [name for name in names if not cache.text_encoder(name).is_tower] or names
    inputs = [f"text:{name}" for name in names]
    if "tokens" in needs:
        encoder, stored = config.text if isinstance(config, TokensConfig) else None, _token_encoders(cache)
        if encoder not in (None, *stored):
            raise unknown("text encoder with cached token states", str(encoder), stored)
        inputs.append(f"tokens:{encoder or stored[0]}")
    return inputs


def towers(cache: Cache, backbones: Sequence[str]) -> list[str]:
    """The backbones whose own text tower is cached."""
    cached = [name for name in backbones if name in cache.text_encoders]
    return [name for name in cached if cache.encoder(name).has_tower and cache.text_encoder(name).is_tower]


def _token_encoders(cache: Cache) -> list[str]:
    return [name for name in cache.text_encoders if cache.text_encoder(name).text_layer is not None]

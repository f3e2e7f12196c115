"""Deciding which summaries of its middle layers a cache keeps for a backbone."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from featcache.errors import FeatcacheError
from featcache.kinds import Setting, middle_layers
from featcache.kinds.middle_layers import MOST_BYTES, MOST_VALUES, Summary, named, offered, preferred, summaries
from featcache.store import EncoderRecord

if TYPE_CHECKING:
    from featcache.encoders.encoder import Backbone


def layer_fields(
    record: EncoderRecord, choice: str, load: Callable[[], "Backbone"], images: int, note: Callable[[str], None]
) -> dict[str, Any]:
    """The new fields of `record` for a result of `parse_layers`. The backbone is loaded only if need be."""
    held = summaries(record.extras.get("layers", ""))
    if choice == "none":
        chosen = []
    elif choice == "+".join(summary.name for summary in held):
        chosen = held
    else:
        chosen = _chosen(load(), choice, images, note)
    return {"extras": _extras(record, chosen), "layers_chosen": True}


def fitting_extras(record: EncoderRecord, changed: "Backbone") -> dict[str, Setting]:
    """The extras of a backbone whose weights have changed. Its layers are chosen again if its shape has changed too."""
    held = set(summaries(record.extras.get("layers", "")))
    fits = not held or held <= set(offered(changed.sample_blocks))
    return record.extras if fits else _extras(record, preferred(changed.sample_blocks))


def _extras(record: EncoderRecord, chosen: list[Summary]) -> dict[str, Setting]:
    others = {kind: setting for kind, setting in record.extras.items() if kind != "layers"}
    return others | ({"layers": middle_layers.as_setting(chosen)} if chosen else {})


def _chosen(backbone: "Backbone", choice: str, images: int, note: Callable[[str], None]) -> list[Summary]:
    blocks = backbone.sample_blocks
    if choice != "auto":
        if not blocks:
            raise FeatcacheError(f"No blocks were found in the backbone {backbone.name!r}; leave out --layers.")
        middle_layers.refuse_absent(choice, offered(blocks), f"the backbone {backbone.name!r}")
        return named(choice, offered(blocks))
    usual, chosen = preferred(blocks), preferred(blocks, min(MOST_VALUES, MOST_BYTES // (2 * images)))
    if chosen != usual:
        note(
            f"Keeping {len(chosen)} summaries of the middle layers of {backbone.name} and not {len(usual)}, so that "
            f"{images:,} images take under {MOST_BYTES / 1e9:g} GB; --layers chooses others."
        )
    return chosen

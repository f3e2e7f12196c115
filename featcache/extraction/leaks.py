"""A fine-tuned encoder knows its training pictures' labels, so they must not be scored as if they were new."""

from featcache.encoders.names import learned_pictures
from featcache.errors import FeatcacheError
from featcache.store.index import EncoderRecord, Index


def learned_by(record: EncoderRecord) -> set[str]:
    """The pictures' keys. A cache from 0.1 lacks them, and then only the encoder's folder can tell."""
    if record.is_tower:  # it shares a tuned backbone's folder, but never trains
        return set()
    return set(record.learned) or learned_pictures(record.source)


def refuse_learned_pictures(index: Index) -> None:
    keys, table = index.rows["picture"], index.table
    for record in (*index.manifest.backbones, *index.manifest.text_encoders):
        if learned := learned_by(record):
            learned -= set(keys[table["split"] == "train"])  # a run reports those apart, as seen
            if len(leaked := table["image"][(table["label"] != "") & keys.isin(learned)]):
                raise FeatcacheError(
                    f"{record.name} was fine-tuned on {len(leaked):,} of this table's val and test rows, such as "
                    f"{leaked.iloc[0]}; extract into the cache that it was fine-tuned on, or give those splits."
                )

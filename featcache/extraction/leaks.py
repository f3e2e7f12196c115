"""A fine-tuned encoder knows its training images' labels, so they must not be scored as if they were new."""

from collections.abc import Iterable

import pandas as pd

from featcache.encoders.names import learned_images
from featcache.errors import FeatcacheError
from featcache.store.index import EncoderRecord


def learned_by(record: EncoderRecord) -> set[str]:
    """The images' keys. A cache from 0.1 lacks them, and then only the encoder's folder can tell."""
    if record.is_tower:  # it shares a tuned backbone's folder, but never trains
        return set()
    return set(record.learned) or learned_images(record.source)


def refuse_learned_images(
    records: Iterable[EncoderRecord], keys: pd.Series, trains: pd.Series, scored: pd.Series
) -> None:
    """For rows with these image `keys`. An image that also `trains` is let through: a run scores it apart, as seen."""
    for record in records:
        if (learned := learned_by(record)) and (leaked := (scored & keys.isin(learned - set(keys[trains]))).sum()):
            raise FeatcacheError(
                f"{record.name} was fine-tuned on {leaked:,} of the rows that would be scored here; keep the split "
                "that it was fine-tuned with, and do not ask for --folds."
            )

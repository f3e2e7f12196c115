"""A fine-tuned encoder has seen the labels of its training images, so they must not be scored as new images."""

from collections.abc import Iterable

import pandas as pd

from featcache.encoders.names import learned_images
from featcache.errors import FeatcacheError
from featcache.store.index import EncoderRecord


def learned_by(record: EncoderRecord) -> set[str]:
    """The keys of the images on which an encoder was fine-tuned.

    A cache from featcache 0.1 does not record them, so they are then read from the encoder's folder.
    """
    if record.is_tower:  # it shares a tuned backbone's folder, but never trains
        return set()
    return set(record.learned) or learned_images(record.source)


def refuse_learned_images(
    records: Iterable[EncoderRecord], keys: pd.Series, trains: pd.Series, scored: pd.Series
) -> None:
    """Refuse to score rows whose images an encoder was fine-tuned on.

    `keys` has each row's image key, and `trains` and `scored` mark rows. An image that is also in a training row is
    allowed, because a run reports such rows separately.
    """
    for record in records:
        if (learned := learned_by(record)) and (leaked := (scored & keys.isin(learned - set(keys[trains]))).sum()):
            raise FeatcacheError(
                f"{record.name} was fine-tuned on {leaked:,} of the rows that would be scored here; keep the split "
                "that it was fine-tuned with, and do not ask for --folds."
            )

"""How well "none of these" rejects held-out classes and junk, and whether `--max-error` holds on fresh rows.

    python benchmarks/abstention.py CACHE [--table LABELS.csv] [--junk OTHER_CACHE] [--draws 5]

CACHE is single-label and has train, val and test rows. Each draw holds out a fifth of the classes for "none of these".
For `--max-error`, each draw hides the labels of half of the test groups, which are then the fresh rows.
"""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import featcache
from featcache.errors import FeatcacheError
from featcache.heads.runs import Run
from featcache.store import Cache

RATES = (0.05, 0.1, 0.2)


@contextmanager
def trained(cache: Cache, table: pd.DataFrame, head: str, final: bool = False) -> Iterator[Run]:
    with TemporaryDirectory() as folder:
        yield featcache.train_heads(cache, head, table=table, seeds=1, final=final, out=f"{folder}/run")


def rejection(cache: Cache, table: pd.DataFrame, junk: Cache | None, head: str, draw: int) -> dict[str, float]:
    classes = np.random.default_rng(draw).permutation(sorted(set(table["label"])))
    unknown, test = table["label"].isin(classes[: len(classes) // 5]), table["split"] == "test"
    with trained(cache, table[~unknown], head) as run:
        model = featcache.load_model(run)
        found = model.predict(cache=cache, none_of_these=True, scores=True)
        rejected = found["status"] == "none of these"
        figures = {
            "AUROC": roc_auc_score(unknown[test], found["novelty"][test]),
            "AUROC of the top probability": roc_auc_score(
                unknown[test], -found.filter(like="score:")[test].max(axis=1)
            ),
            "known kept": 1 - rejected[test & ~unknown].mean(),
            "held-out classes rejected": rejected[test & unknown].mean(),
        }
        if junk:
            statuses = model.predict(cache=junk, split="test", none_of_these=True)["status"]
            figures["junk rejected"] = (statuses == "none of these").mean()
    return figures


def errors(cache: Cache, table: pd.DataFrame, head: str, draw: int) -> Iterator[dict[str, Any]]:
    groups = pd.factorize(cache.groups)[0]
    fresh = (table["split"] == "test") & (np.random.default_rng(draw).random(len(table)) < 0.5)[groups]
    with trained(cache, table[~fresh], head, final=True) as run:
        for final in (False, True):
            model = featcache.load_model(run, final=final)
            found = model.predict(cache=cache, none_of_these=True)[fresh]
            right = found["guess"] == table["label"][fresh]
            yield {
                "final": final,
                "rate": 1,
                "wrong": 1 - right.mean(),
                "answered": (found["status"] == "answered").mean(),
            }
            for rate in RATES:
                with suppress(FeatcacheError):
                    answered = model.predict(cache=cache, max_error=rate)["status"][fresh] == "answered"
                    yield {
                        "final": final,
                        "rate": rate,
                        "wrong": 1 - right[answered].mean(),
                        "answered": answered.mean(),
                    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", type=featcache.open_cache)
    parser.add_argument("--table", help="the true labels, if the cache lacks those of its test rows")
    parser.add_argument(
        "--junk", type=featcache.open_cache, help="a cache of unrelated images, with the same backbones"
    )
    parser.add_argument("--head", default="auto")
    parser.add_argument("--draws", type=int, default=5)
    given = parser.parse_args()
    logging.getLogger("featcache").setLevel(logging.ERROR)
    cache, draws = given.cache, range(given.draws)
    table = cache.table[["image", "label", "split"]]
    if given.table:
        labels = pd.read_csv(given.table, dtype=str).drop_duplicates("image").set_index("image")["label"]
        table = table.assign(label=table["image"].map(labels))
    rejections = pd.DataFrame([rejection(cache, table, given.junk, given.head, draw) for draw in draws])
    print(rejections.agg(["mean", "min", "max"]).T.round(3))
    rates = pd.DataFrame([row for draw in draws for row in errors(cache, table, given.head, draw)])
    print('At a rate of 1, "wrong" is over all fresh rows, and "answered" is what "none of these" keeps.')
    print(rates.groupby(["final", "rate"]).agg({"wrong": ["count", "mean", "max"], "answered": "mean"}).round(3))


if __name__ == "__main__":
    main()

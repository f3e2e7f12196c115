"""Some queries of a retrieval run, each with the winner's top results."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from featcache.tasks.retrieval import CUTOFFS

from ..runs import rankings
from .evidence import Contender

SHOWN = 3
"""Of each direction, this many queries whose first result is right, and this many whose first is wrong."""


@dataclass(frozen=True)
class Query:
    item: str
    """The text, or the image's name."""
    results: list[tuple[str, bool]]
    """The top results, and whether each matches."""
    match: str
    """Its best-ranked match."""
    rank: str


def example_queries(contender: Contender) -> dict[str, list[Query]]:
    """By the column that the queries come from. They are spread evenly over the table, and not picked for effect."""
    rows, ranked = contender.evidence.rows, contender.rankings
    items = pd.DataFrame({"image": ranked[:, rankings.IMAGE], "text": ranked[:, rankings.TEXT]})
    ways = ("text", "image", 0, rankings.TOP_IMAGES), ("image", "text", 1, rankings.TOP_TEXTS)
    found: dict[str, list[Query]] = {}
    for side, other, column, tops in ways if len(rows) else ():
        best = items.assign(rank=ranked[:, column]).sort_values("rank", kind="stable").drop_duplicates(side)
        found[side] = []
        for part in (best[best["rank"] == 1].sort_index(), best[best["rank"] > 1].sort_index()):
            for row in part.index[np.linspace(0, len(part) - 1, min(SHOWN, len(part))).astype(int)]:
                matches, rank = set(items[other][items[side] == items[side][row]]), ranked[row, column]
                results = [(rows[other][top], top in matches) for top in ranked[row, tops] if top >= 0]
                place = str(rank) if rank <= max(CUTOFFS) else f"over {max(CUTOFFS)}"
                found[side].append(Query(rows[side][row], results, rows[other][row], place))
    return found


def images_of(queries: dict[str, list[Query]]) -> set[str]:
    found = (image for query in queries.get("text", ()) for image in (query.match, *dict(query.results)))
    return {*found, *(query.item for query in queries.get("image", ()))}

"""Fitting one backbone's base learners. A single ridge regression predicts the labels, words and captions at once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import group_blocks
from .base_learners import base_scores, name_cosines, name_shares
from .discriminant import fit_discriminant
from .examples import Examples
from .ridge import LeftOut, Ridge, add_products
from .space import embed, embed_directions, fit_space
from .targets import Descriptions, directions

EXACT_UP_TO = 2000
"""The ridge is exact up to this many examples more than the features' width.

Beyond that, Nyström's method is cheaper.
"""
LANDMARKS = 1536
PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
SMOOTH_PENALTY = 1.0
"""The discriminant's least penalty: it inverts the residuals' scatter, and an interpolating fit leaves none."""
INFORMATIVE = 0.4
"""Class names become examples if their own images are this many standard deviations closer to them than the average."""
RARE = 20
"""A class with this many examples counts as half rare. The rarer a class, the more its name may be trusted."""
VIEWED = 8192
"""How many augmented views are used to estimate the directions in which augmentation moves an image."""
REFIT_FROM = 0.6
"""For a group with more examples than this share of the ridge's coordinates, a refit is cheaper than `inflation`."""
HELD = 12_288
"""The ridge's coordinates of this many examples stay in memory between choosing the penalty and scoring."""


@dataclass
class Block:
    """A batch of whole groups of equal size, with each group's examples next to each other."""

    index: Tensor
    size: int
    places: Tensor
    """Each example's place among those whose scores are wanted, which are usually the sample, or -1."""
    refit: bool
    """Whether this is one group so large that the ridge is refitted without it."""
    coordinates: Tensor | None = None


@dataclass(frozen=True)
class Solution:
    """A fit on all examples, from which any group can be left out."""

    ridge: Ridge
    sums: dict[str, Tensor]
    penalty: float
    state: dict[str, Tensor]


class Learner:
    def __init__(
        self, examples: Examples, descriptions: Descriptions | None, columns: slice, backbone: int | None
    ) -> None:
        """It learns from these `columns` of the image vectors, which are those of `backbone`, or the middle layers."""
        self.examples, self.descriptions = examples, descriptions
        data = examples.data
        self.image = data.train.image[:, columns]
        self.single = data.problem.task.exclusive

        viewed, views = examples.reference, None
        if data.train.views is not None and backbone is not None:
            viewed = viewed[: max(VIEWED // data.train.views.shape[1], 1)]
            views = examples.first(data.train.views, viewed)[..., columns]
        self.state = fit_space(examples.first(self.image, viewed), views)
        anchors = examples.counts.new_zeros(0, self.image.shape[1] + 1)
        for encoder, text in data.texts.items():
            vectors = text.classes.float().to(examples.device)
            aligned = backbone is not None and text.backbone == backbone
            informative = aligned and vectors.any() and self._align(vectors) > INFORMATIVE
            if (names := directions(vectors)).any():  # a lone name has no direction
                self.state[f"names/{encoder}"] = names
                if informative:
                    anchors = embed_directions(self.state, names)
        self.anchors = anchors
        """Class names in the images' own space, each taken as one more example of its class."""
        if self.single:
            self.state |= {"tightness": self._tightness(), "group-counts": examples.group_counts + bool(len(anchors))}
            self.state |= {"anchors": anchors} if len(anchors) else {}
        widths = {kind: values.shape[1] for kind, values in self._read(examples.sample[:1])[1].items()}
        ends = list(accumulate(widths.values()))
        self.spans = {kind: slice(end - widths[kind], end) for kind, end in zip(widths, ends, strict=True)}
        """For each kind of target, such as "labels" or "words", its columns among the ridge's outputs."""
        self.outputs = ends[-1]

    def fit(self, penalty: float | None = None) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the state that `base_scores` needs for new rows, and the left-out scores, [sample, scored classes].

        Unless a `penalty` is given, it is the one with the least left-out error.
        """
        solution, scores = self.solve(penalty)
        return solution.state, scores

    def solve(self, penalty: float | None = None) -> tuple[Solution, dict[str, Tensor]]:
        """As `fit`, but it returns all that `left_out` needs."""
        examples, sums = self.examples, {"counts": self.examples.counts}
        chunks = chain(self._chunks(examples.chunks, sums), self._anchor_chunks())
        if len(examples) + len(self.anchors) <= EXACT_UP_TO + self.image.shape[1]:
            ridge = Ridge.exact(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))
        else:
            ridge = Ridge.streamed(self._points(examples.reference[:LANDMARKS]), chunks, self.outputs)
        blocks = self._blocks(ridge)
        if penalty is None:
            errors = sum((self._errors(ridge, block) for block in blocks), examples.counts.new_zeros(len(PENALTIES)))
            penalty = PENALTIES[int(errors.nan_to_num(torch.inf).argmin())]
        state = self._state(ridge, sums, penalty) | {"penalty": torch.tensor(penalty)}

        solution, scores = Solution(ridge, sums, penalty, state), dict[str, Tensor]()
        for block in blocks:
            for places, part in self._scores(solution, block):
                self._keep(scores, places, part)
        return solution, scores

    def left_out(self, solution: Solution) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Yield the numbers of all examples, a few at a time, with their left-out scores for all classes."""
        for block in self._blocks(solution.ridge, torch.arange(len(self.examples))):
            yield from self._scores(solution, block)

    def _keep(self, scores: dict[str, Tensor], places: Tensor, part: dict[str, Tensor]) -> None:
        """Copy some examples' scores to their `places` in the sample. A place of -1 is outside it."""
        examples = self.examples
        for learner, values in part.items():
            if learner not in scores:
                scores[learner] = values.new_empty(len(examples.sample), len(examples.scored))
            scores[learner][places[places >= 0]] = values[places >= 0][:, examples.scored]

    def _floor(self) -> dict[str, Tensor]:
        return {} if self.single else {"floor": (self.examples.counts + 1) / (2 * len(self.examples))}

    def _state(self, ridge: Ridge, sums: dict[str, Tensor], penalty: float) -> dict[str, Tensor]:
        state = self.state | sums | {"landmarks": ridge.landmarks, "counts": sums["counts"] + bool(len(self.anchors))}
        state |= {f"ridge/{kind}": ridge.coefficients(penalty, span) for kind, span in self.spans.items()}
        if not self.single:
            return state | self._floor()
        smooth, span = max(penalty, SMOOTH_PENALTY), self.spans["labels"]
        state["ridge/smooth-labels"] = ridge.coefficients(smooth, span)
        return state | fit_discriminant(state["counts"], ridge.explained(smooth, span))

    def _blocks(self, ridge: Ridge, wanted: Tensor | None = None) -> list[Block]:
        """Every group that has one of the `wanted` examples, which by default are the sample, in blocks."""
        examples, blocks, held = self.examples, [], 0
        places, wanted = torch.full((len(examples),), -1), examples.sample if wanted is None else wanted
        places[wanted] = torch.arange(len(wanted))
        for groups in examples.groups.blocks(min(examples.chunk, len(ridge.spectrum)), wanted):
            index, size = groups.flatten(), groups.shape[1]
            block = Block(index, size, places[index], refit=size > REFIT_FROM * len(ridge.spectrum))
            if not block.refit and (held := held + len(index)) <= HELD:
                block.coordinates = self._coordinates(ridge, block)
            blocks.append(block)
        return blocks

    def _errors(self, ridge: Ridge, block: Block) -> Tensor:
        """[penalties] the squared error of the left-out labels, over the block's part of the sample."""
        examples = self.examples
        # Single-label errors use the class-balanced sample as it is. Multi-label ones are reweighted to all rows.
        weights = torch.ones_like(examples.inclusion) if self.single else 1 / examples.inclusion
        errors = weights.new_zeros(len(PENALTIES))
        for n, places, residuals in self._residuals(ridge, block):
            errors[n] += weights[places[places >= 0]] @ residuals.square().sum(1)[places >= 0]
        return errors

    def _residuals(self, ridge: Ridge, block: Block) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield a penalty's position in `PENALTIES`, places in the sample, and those examples' left-out residuals."""
        examples, span = self.examples, self.spans["labels"]
        if block.refit:
            rest = ridge.without(self._chunks(block.index.split(examples.chunk), {}))
            for places in block.places[block.places >= 0].split(examples.chunk):
                index = examples.sample[places]
                coordinates, labels = rest.coordinates(self._points(index)), examples.labels(index)
                for n, penalty in enumerate(PENALTIES):
                    yield n, places, rest.fitted(coordinates, penalty, span) - labels
            return
        coordinates, labels = self._coordinates(ridge, block), examples.labels(block.index)
        for n, penalty in enumerate(PENALTIES):
            inflation = ridge.inflation(coordinates, block.size, penalty)
            yield n, block.places, ridge.left_out(coordinates, labels, inflation, penalty, span) - labels

    def _scores(self, solution: Solution, block: Block) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Yield some of the block's places, and the base learners' scores for them with their group left out."""
        examples, ridge, penalty, state = self.examples, solution.ridge, solution.penalty, solution.state
        if block.refit:
            chunks = block.index.split(examples.chunk)
            own = {"counts": reduce(torch.add, (examples.labels(index).sum(0) for index in chunks))}
            rest = ridge.without(self._chunks(chunks, own))
            state = self._state(rest, {key: total - own[key] for key, total in solution.sums.items()}, penalty)
            for part in (block.places >= 0).nonzero()[:, 0].split(examples.chunk):
                yield block.places[part], base_scores(state, examples.first(self.image, block.index[part]))
            return
        coordinates, (image, targets) = self._coordinates(ridge, block), self._read(block.index)
        inflation = ridge.inflation(coordinates, block.size, penalty)
        predicted = {
            kind: ridge.left_out(coordinates, targets[kind], inflation, penalty, span)
            for kind, span in self.spans.items()
        }
        predicted["smooth-labels"] = predicted["labels"]
        if self.single and penalty < SMOOTH_PENALTY:
            inflation, span = ridge.inflation(coordinates, block.size, SMOOTH_PENALTY), self.spans["labels"]
            predicted["smooth-labels"] = ridge.left_out(coordinates, targets["labels"], inflation, SMOOTH_PENALTY, span)
        yield block.places, base_scores(state, image, LeftOut(targets, predicted, inflation))

    def _align(self, names: Tensor) -> float:
        """Set up the zero-shot learners. Returns the mean z-score of an image's cosine to its own class's name."""
        prompts, known = F.normalize(names), names.any(1)
        self.state["prompts"] = prompts.where(known[:, None], prompts[known].mean(0))  # unknown: an average cosine
        cosines = name_cosines(self.state, self.examples.first(self.image, self.examples.sample))
        balance = self.examples.balance()
        mean = self.state["prompt-mean"] = balance @ cosines
        spread = self.state["prompt-spread"] = (balance @ (cosines - mean).square()).sqrt().clamp(min=1e-4)
        if self.single:
            self.state["rarity"] = RARE / (RARE + self.examples.counts)
        labels = F.normalize(self.examples.labels(self.examples.sample), p=1)
        labelled = F.normalize(balance * labels.any(1), p=1, dim=0)
        return float(labelled @ (labels * (cosines - mean) / spread).sum(1))

    def _tightness(self) -> Tensor:
        """The mean cosine between two examples of one class and different groups, kept between 0.01 and 0.99."""
        examples, index = self.examples, self.examples.reference
        classes = torch.cat([examples.labels(part).argmax(1) for part in index.split(examples.chunk)]).cpu()
        cells = (classes * len(examples) + examples.groups.of[index]).unique(return_inverse=True)[1]
        points = F.normalize(self._points(index)[:, :-1]).cpu()  # where the order of additions is fixed
        in_class, in_group = (torch.linalg.vecdot(points, group_blocks.sums(points, k)[k]) for k in (classes, cells))
        others = classes.bincount()[classes] - cells.bincount()[cells]
        cosines = ((in_class - in_group) / others)[others > 0]
        return (cosines.sum() / max(len(cosines), 1)).clamp(0.01, 0.99).to(examples.device)

    def _points(self, index: Tensor) -> Tensor:
        return embed(self.state, self.examples.first(self.image, index))

    def _coordinates(self, ridge: Ridge, block: Block) -> Tensor:
        return ridge.coordinates(self._points(block.index)) if block.coordinates is None else block.coordinates

    def _read(self, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The examples' raw features, and their targets by kind. The labels come first."""
        image = self.examples.first(self.image, index)
        targets = {"labels": self.examples.labels(index)} | (self.descriptions.of(index) if self.descriptions else {})
        return image, targets | ({"name-shares": name_shares(self.state, image)} if "prompts" in self.state else {})

    def _chunks(self, chunks: Iterable[Tensor], sums: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield embedded points with their targets.

        Meanwhile, add each class's totals to `sums`, under their state keys.
        """
        for index in chunks:
            image, targets = self._read(index)
            points, labels = embed(self.state, image), targets["labels"]
            summed = {f"sums/{kind}": targets[kind] for kind in (self.descriptions.kinds if self.descriptions else ())}
            for key, values in (summed | ({"class-sums": points} if self.single else {})).items():
                if key not in sums:
                    sums[key] = values.new_zeros(labels.shape[1], values.shape[1])
                add_products(sums[key], labels, values.T)
            yield points, torch.cat(list(targets.values()), 1)

    def _anchor_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self.anchors), self.examples.chunk):
            points = self.anchors[start : start + self.examples.chunk]
            targets = points.new_zeros(len(points), self.outputs)
            targets.diagonal(start).fill_(1)
            yield points, targets

"""Fitting one backbone's members: a single ridge predicts the labels and every description at once."""

from collections.abc import Iterator
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.heads.classifiers.auto.examples import Examples
from featcache.heads.classifiers.auto.members import LeftOut, members, name_cosines, name_shares
from featcache.heads.classifiers.auto.ridge import Ridge
from featcache.heads.classifiers.auto.space import embed, embed_directions, fit_space
from featcache.heads.classifiers.auto.targets import Descriptions, directions
from featcache.products import dots

EXACT_UP_TO = 2000
"""Examples beyond the features' width. About there, the exact factorisation becomes the dearer one."""
LANDMARKS = 1536
PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
SMOOTH_PENALTY = 1.0
"""The discriminant's least penalty: it inverts the residuals' scatter, and an interpolating fit leaves none."""
TELLING = 0.4
"""Class names become examples if their own pictures match them this many standard deviations better than most."""
VIEWED = 8192
"""How many views are enough to see how augmentation moves a picture."""


class Learner:
    def __init__(self, examples: Examples, descriptions: Descriptions, backbone: int) -> None:
        self.examples, self.descriptions = examples, descriptions
        data = examples.data
        columns = slice(sum(data.problem.widths[:backbone]), sum(data.problem.widths[: backbone + 1]))
        self.image = data.train.image[:, columns]
        self.single = data.problem.task == "single"

        viewed, views = examples.sample, None
        if data.train.views is not None:
            viewed = viewed[: max(VIEWED // data.train.views.shape[1], 1)]
            views = examples.first(data.train.views[..., columns], viewed)
        self.state = fit_space(examples.first(self.image, viewed), views)
        self.anchors = examples.counts.new_zeros(0, self.image.shape[1] + 1)
        """Class names in the pictures' own space, each taken as one more example of its class."""
        for encoder, text in data.texts.items():
            names = directions(text.classes).to(examples.device)
            if names.any():
                self.state[f"names/{encoder}"] = names
                if text.backbone == backbone and self._align(text.classes.float().to(examples.device)) > TELLING:
                    self.anchors = embed_directions(self.state, names)

    def fit(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What `members` needs for new rows, and its leave-one-out scores on the sample."""
        examples, state = self.examples, self.state
        image = examples.first(self.image, examples.sample)
        points, targets = embed(state, image), self._targets(examples.sample, image)
        ends = list(accumulate(values.shape[1] for values in targets.values()))
        spans = {kind: slice(end - targets[kind].shape[1], end) for kind, end in zip(targets, ends, strict=True)}

        sums = points.new_zeros(len(examples.counts), points.shape[1] + ends[-1])
        chunks = self._chunks(sums)
        if len(examples) + len(self.anchors) <= EXACT_UP_TO + image.shape[1]:
            ridge = Ridge.exact(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))
        else:
            ridge = Ridge.streamed(points[:LANDMARKS], chunks)
        class_sums, target_sums = sums.split([points.shape[1], ends[-1]], 1)
        state |= {f"sums/{kind}": target_sums[:, spans[kind]] for kind in self.descriptions.kinds}
        state |= {"landmarks": ridge.landmarks, "counts": examples.counts + bool(len(self.anchors))}

        coordinates, labels, span = ridge.coordinates(points), targets["labels"], spans["labels"]
        errors = {p: (ridge.left_out(coordinates, labels, p, span)[0] - labels).square().sum() for p in PENALTIES}
        penalty = min(errors, key=lambda p: float(errors[p]))
        predicted = {kind: ridge.left_out(coordinates, targets[kind], penalty, spans[kind])[0] for kind in targets}
        state |= {f"ridge/{kind}": ridge.coefficients(penalty, spans[kind]) for kind in targets}

        smooth = max(penalty, SMOOTH_PENALTY)
        predicted["smooth-labels"], slack = ridge.left_out(coordinates, labels, smooth, span)
        if self.single:
            identity = torch.eye(labels.shape[1], device=labels.device)
            scatter = target_sums[:, span] + identity * bool(len(self.anchors)) - ridge.explained(smooth, span)
            state["precision"] = torch.linalg.inv(scatter + identity)
            state |= {"ridge/smooth-labels": ridge.coefficients(smooth, span), "class-sums": class_sums}
        else:
            state["floor"] = (examples.counts + 1) / (2 * len(examples))
        return state, members(state, image, LeftOut(targets, predicted, slack))

    def _align(self, names: Tensor) -> float:
        """Set up the zero-shot members. Returns how far pictures stand out for their own class's name, in spreads."""
        prompts, known = F.normalize(names), names.any(1)
        self.state["prompts"] = prompts.where(known[:, None], prompts[known].mean(0))  # unknown: an average cosine
        cosines = name_cosines(self.state, self.examples.first(self.image, self.examples.sample))
        balance = self.examples.balance()
        mean = self.state["prompt-mean"] = balance @ cosines
        spread = self.state["prompt-spread"] = (balance @ (cosines - mean).square()).sqrt().clamp(min=1e-4)
        labels = F.normalize(self.examples.labels(self.examples.sample), p=1)
        return float(balance @ (labels * (cosines - mean) / spread).sum(1))

    def _targets(self, index: Tensor, image: Tensor) -> dict[str, Tensor]:
        """The labels come first."""
        targets = {"labels": self.examples.labels(index)} | self.descriptions.of(index)
        return targets | ({"name-shares": name_shares(self.state, image)} if "prompts" in self.state else {})

    def _chunks(self, sums: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Points and their targets side by side, the anchors last. Adds the examples' to each class's `sums`."""
        for index in self.examples.chunks:
            image = self.examples.first(self.image, index)
            points, targets = embed(self.state, image), self._targets(index, image)
            joined = torch.cat(list(targets.values()), 1)
            sums += dots(targets["labels"].T, torch.cat([points.T, joined.T]))
            yield points, joined
        if len(self.anchors):
            yield self.anchors, torch.eye(len(self.anchors), joined.shape[1], device=joined.device)

"""How `auto` gets adapters: in which backbone, and through which head. No gradient passes through `auto` itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress

from ..base import Head
from ..data.study import Study
from ..losses import configured
from ..models.classifiers.class_cosine import ClassCosine
from ..models.classifiers.linear import Linear
from ..models.matchers.contrastive import Contrastive
from ..sweep.fitter import fit_variant
from ..sweep.variants import Variant
from ..training.stage_store import StageStore
from ..training.validation import validation_score
from ..user_files import Entry
from .tuned_encoders import Sources


def adapted_backbone(study: Study, auto: Variant, asked: str | None, sources: Sources, progress: Progress) -> str:
    """The transformer whose own `auto` is best on validation, unless one is `asked` for."""
    if asked is not None:
        if asked not in auto.backbones:
            raise unknown("backbone of this head called", asked, auto.backbones)
        return asked
    if not (names := list(filter(sources.takes_adapters, auto.backbones))):
        for name in auto.backbones:
            sources.of(study.cache.encoder(name))  # says why imported features or a user's module cannot be tuned
        raise FeatcacheError(
            f"auto is closed-form, so it learns through adapters, and those go into a transformer, which "
            f"{auto.backbones[0]} is not; fine-tune another head, such as linear, and auto is fitted afterwards."
        )
    if len(auto.backbones) == 1:
        return names[0]
    reason = "the only transformer" if len(names) == 1 else "the first transformer"
    if len(names) > 1 and study.folds:
        store = StageStore.beside(study.cache.path, Progress())
        scores = {name: _validated(study, replace(auto, backbones=(name,)), store) for name in names}
        names.sort(key=lambda name: -scores[name])
        listed = ", ".join(f"{name} {100 * scores[name]:.1f}" for name in names)
        reason = f"the transformer that is best on validation on its own ({listed})"
    progress.note(f"Tuning {names[0]}, {reason}. The other backbones stay frozen; --set adapt=NAME picks another.")
    return names[0]


def _validated(study: Study, variant: Variant, store: StageStore) -> float:
    fit = fit_variant(study, variant, study.folds[0], 0, store, {})
    assert fit.val is not None
    return validation_score(fit.head, fit.val)


def training_head(study: Study, backbone: str, settings: Mapping[str, Any]) -> Variant:
    """The head whose loss trains the adapters, and which is then dropped."""
    kind = training_kind(study)
    config = configured(kind.Config, dict(settings), study.task)
    return Variant("adapters", Entry(kind.__name__, kind), config, (backbone,), "adapters", {})


def training_kind(study: Study) -> type[Head]:
    return Contrastive if study.task.paired else ClassCosine if study.task.exclusive else Linear

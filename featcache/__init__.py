"""Extract image and text features once, then train heads on them in seconds.

The public names load on first use, so that importing the package costs neither torch nor pandas.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featcache.errors import FeatcacheError

# In a clone, `heads` and `cli` lie beside this package and not inside it. From the clone's own folder, Python finds
# this package before any installed one, so it must find those two as well.
if not (Path(__file__).parent / "heads").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

if TYPE_CHECKING:
    from featcache.encoders import CustomBackbone as CustomBackbone
    from featcache.extraction import extract as extract
    from featcache.extraction import import_features as import_features
    from featcache.heads.estimators import HeadClassifier as HeadClassifier
    from featcache.heads.explaining import explain as explain
    from featcache.heads.finetuning import finetune as finetune
    from featcache.heads.inference.model import load_model as load_model
    from featcache.heads.inference.searcher import Searcher as Searcher
    from featcache.heads.inference.searcher import search as search
    from featcache.heads.reports.notebook import Run as Run
    from featcache.heads.reports.notebook import open_run as open_run
    from featcache.heads.reports.reporting import report as report
    from featcache.heads.sweep import train_heads as train_heads
    from featcache.store import Cache as Cache
    from featcache.store import open_cache as open_cache


_HOMES = {
    "Cache": "featcache.store",
    "CustomBackbone": "featcache.encoders",
    "HeadClassifier": "featcache.heads.estimators",
    "Run": "featcache.heads.reports.notebook",
    "Searcher": "featcache.heads.inference.searcher",
    "explain": "featcache.heads.explaining",
    "extract": "featcache.extraction",
    "finetune": "featcache.heads.finetuning",
    "import_features": "featcache.extraction",
    "load_model": "featcache.heads.inference.model",
    "open_cache": "featcache.store",
    "open_run": "featcache.heads.reports.notebook",
    "report": "featcache.heads.reports.reporting",
    "search": "featcache.heads.inference.searcher",
    "train_heads": "featcache.heads.sweep",
}


__all__ = ["FeatcacheError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'featcache' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

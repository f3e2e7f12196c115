"""Files from the Hugging Face Hub. Whatever was downloaded before is used without a word to the network."""

import json
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants  # not an attribute of the lazy package until something imports it

from featcache.encoders.files import read_config
from featcache.errors import FeatcacheError

# A repository often holds the same weights several times; only the first kind present is fetched.
WEIGHTS = ("open_clip_model.safetensors", "model*.safetensors", "open_clip_pytorch_model.bin", "pytorch_model*.bin")
SMALL_FILES = ("*.json", "*.txt", "*.model", "*_Dense/model.safetensors")


def hub_file(repo: str, choices: Sequence[str]) -> Path:
    """The first of the file names `choices` that is downloaded, or else that `repo` has."""
    for choice in choices:
        if isinstance(path := hub.try_to_load_from_cache(repo, choice), str):
            return Path(path)
    for choice in choices:
        with suppress(Exception):  # the client's errors share no base class across its versions
            return Path(hub.hf_hub_download(repo, choice))
    raise _unavailable(repo)


def hub_folder(repo: str) -> Path:
    """A folder with the configs, tokenizer and weights of `repo`, and none of its code."""
    # Another program may have fetched only some files, and a missing pooling config would go unnoticed.
    # So a folder counts as complete once we have listed what belongs in it.
    listing = Path(constants.HF_ASSETS_CACHE, "featcache", repo.replace("/", "--") + ".json")
    folder = _downloaded(repo)
    with suppress(ValueError):
        if folder and (wanted := read_config(listing)) and all((folder / name).is_file() for name in wanted):
            return folder
    try:
        names = hub.list_repo_files(repo)
        weights = next(([kind] for kind in WEIGHTS if any(fnmatch(name, kind) for name in names)), [])
        wanted = [name for name in names if any(fnmatch(name, pattern) for pattern in (*SMALL_FILES, *weights))]
        folder = Path(hub.snapshot_download(repo, allow_patterns=wanted))
    except Exception as error:
        if folder:  # offline: what is there must do
            return folder
        raise _unavailable(repo) from error
    with suppress(OSError):
        listing.parent.mkdir(parents=True, exist_ok=True)
        listing.write_text(json.dumps(wanted), encoding="utf-8")
    return folder


def _downloaded(repo: str) -> Path | None:
    for config in ("config.json", "open_clip_config.json"):
        if isinstance(path := hub.try_to_load_from_cache(repo, config), str):
            return Path(path).parent
    return None


def _unavailable(repo: str) -> FeatcacheError:
    return FeatcacheError(
        f"The model {repo!r} is not downloaded and the Hugging Face Hub did not supply it; check the name, "
        "the connection and, for a gated model, your login."
    )

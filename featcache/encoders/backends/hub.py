"""Files from the Hugging Face Hub. Anything that was downloaded before is used without contacting the network."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors  # not attributes of the lazy package until something imports them

from featcache.encoders.names import NotDownloaded
from featcache.encoders.weight_files import read_config

# A repository often holds the same weights several times; only the first kind present is fetched.
WEIGHTS = ("open_clip_model.safetensors", "model*.safetensors", "open_clip_pytorch_model.bin", "pytorch_model*.bin")
SMALL_FILES = ("*.json", "*.txt", "*.model", "*_Dense/model.safetensors", "*_Dense/pytorch_model.bin", "*_LayerNorm/*")
# A text model loads without these, and then gives other vectors.
OPTIONAL = ("modules.json", "tokenizer_config.json")
OPTIONAL_OF_SENTENCE_MODELS = ("sentence_bert_config.json", "config_sentence_transformers.json")


def hub_file(repo: str, choices: Sequence[str], revision: str | None = None) -> Path:
    """The first of the file names in `choices` that is already downloaded, or else the first that `repo` has."""
    if path := _downloaded(repo, choices, revision):
        return path
    for choice in choices:
        with suppress(Exception):  # the client's errors share no base class across its versions
            return Path(hub.hf_hub_download(repo, choice, revision=revision))
    raise _unavailable(repo, revision)


def hub_folder(repo: str, revision: str | None = None) -> Path:
    """A folder with the configs, tokenizer and weights of `repo`, and none of its code."""
    # Another program may have fetched only some files, and a missing pooling config would go unnoticed.
    # So a folder counts as complete once we have listed what belongs in it.
    config = _downloaded(repo, ("config.json", "open_clip_config.json"), revision)
    folder = config.parent if config else None
    listed: list[str] = []
    with suppress(ValueError):
        listed = read_config(_listing(repo, revision and folder.name)) if folder else []
    if folder and listed and not _lacking(folder, listed):
        return folder
    try:
        wanted = _wanted(hub.list_repo_files(repo, revision=revision))
        folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=wanted))
    except Exception as error:
        if folder is None:
            raise _unavailable(repo, revision) from error
        _refuse_partial(repo, folder, _lacking(folder, listed) if listed else _perhaps_lacking(repo, folder))
        return folder
    _refuse_partial(repo, folder, _lacking(folder, wanted))  # if the connection drops, the client returns what it has
    with suppress(OSError):
        (listing := _listing(repo, revision and folder.name)).parent.mkdir(parents=True, exist_ok=True)
        listing.write_text(json.dumps(wanted), encoding="utf-8")
    return folder


@contextmanager
def offline() -> Iterator[None]:
    """No library reaches the Hub from within this context, not even for a tokenizer that a config names."""
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def is_for_lack_of_download(error: BaseException | None) -> bool:
    while error and not isinstance(error, NotDownloaded | errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
        error = error.__cause__ or error.__context__
    return error is not None


def _wanted(names: Sequence[str]) -> list[str]:
    weights = next(([kind] for kind in WEIGHTS if any(fnmatch(name, kind) for name in names)), [])
    return [name for name in names if any(fnmatch(name, pattern) for pattern in (*SMALL_FILES, *weights))]


def _lacking(folder: Path, names: Sequence[str]) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]


def _perhaps_lacking(repo: str, folder: Path) -> list[str]:
    """The optional files that may be missing from a model that another program downloaded.

    They are neither in `folder` nor known to be absent from the repository.
    """
    if "vocab_size" not in read_config(folder / "config.json"):  # any other model fails to load without a file
        return []
    names = [*OPTIONAL, *(OPTIONAL_OF_SENTENCE_MODELS if (folder / "modules.json").is_file() else ())]
    with suppress(Exception):  # some downloads leave the repository's listing
        names = [file.path for file in hub.get_cached_repo_tree(repo, revision=folder.name) if file.path in names]
    return [name for name in names if hub.try_to_load_from_cache(repo, name, revision=folder.name) is None]


def _refuse_partial(repo: str, folder: Path, lacking: Sequence[str]) -> None:
    if lacking:
        raise NotDownloaded(
            f"The model {repo!r} may be only partly downloaded, as {lacking[0]} is not in {folder} and the Hugging "
            "Face Hub cannot be asked for it; load the model once with a connection."
        )


def _listing(repo: str, commit: str | None) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "featcache", _at(repo.replace("/", "--"), commit) + ".json")


def _downloaded(repo: str, choices: Sequence[str], revision: str | None) -> Path | None:
    found = (hub.try_to_load_from_cache(repo, choice, revision=revision) for choice in choices)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def _at(repo: str, revision: str | None) -> str:
    return f"{repo}@{revision}" if revision else repo


def _unavailable(repo: str, revision: str | None) -> NotDownloaded:
    return NotDownloaded(
        f"The model {_at(repo, revision)!r} is not downloaded and the Hugging Face Hub did not supply it; check the "
        "name, the connection and, for a gated model, your login."
    )

"""The steps that a sentence-transformers folder adds to its transformer. Each setting is followed or refused."""

from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from featcache.encoders.backends.pooling import MODES, Dense, Normalize, Pooling
from featcache.encoders.weight_files import read_config, weight_files
from featcache.errors import FeatcacheError

MODULES, MODEL, TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
# Older pooling configs have a flag for each of MODES.
FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
POOLING_FLAGS = {f"pooling_mode_{flag}": mode for flag, mode in zip(FLAGS, MODES, strict=True)}

# For each kind of module, the settings that may have any value: they are honoured, or cannot change a vector.
FREE = {
    "Transformer": {"max_seq_length", "do_lower_case", "unpad_inputs"},
    "Pooling": {"embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *POOLING_FLAGS},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual"},
    "LayerNorm": {"dimension"},
    "Normalize": set(),
    "Dropout": {"dropout"},
}
# Any other setting must be empty, or have its usual value.
USUAL = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
USUAL_OF_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


@dataclass
class SentenceModel:
    """The defaults are those of a plain transformers folder."""

    pooling: Pooling = field(default_factory=Pooling)
    length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    pools_prompt: bool = True
    truncate_dim: int | None = None
    files: list[Path] = field(default_factory=list)  # hashed whole
    watched: list[Path] = field(default_factory=list)  # count only through `settings`
    settings: dict[str, Any] = field(default_factory=dict)  # for the identity; empty for the usual kind of model


def read_sentence_model(folder: Path) -> SentenceModel:
    if not (folder / MODULES).is_file():
        if traces := [*folder.glob("*_Pooling"), *folder.glob("*sentence_*.json")]:
            raise FeatcacheError(
                f"The sentence-transformers model in {folder} has {traces[0].name} but no {MODULES}, so its pooling is "
                "unknown; download or copy the whole model again."
            )
        return SentenceModel()
    steps = [(_kind(folder, step["type"]), folder / step["path"]) for step in read_config(folder / MODULES)]
    kinds, overall = [kind for kind, _ in steps], read_config(folder / MODEL)
    if (model_type := overall.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise _unsupported(folder, f"is a {model_type}")
    if kinds[:2] != ["Transformer", "Pooling"] or steps[0][1] != folder or {*kinds[:2]} & {*kinds[2:]}:
        raise _unsupported(folder, "is not one transformer at the top of the folder, followed by one pooling")

    # Early versions named this file after the architecture.
    named = [folder / TRANSFORMER, *sorted(folder.glob("sentence_*_config.json"))]
    transformer_file = next((file for file in named if file.is_file()), named[0])
    transformer = _config(folder, "Transformer", transformer_file)
    pooling = _config(folder, "Pooling", steps[1][1] / "config.json")
    files, residual = [folder / MODULES, folder / TRANSFORMER, steps[1][1] / "config.json"], False
    layers: list[nn.Module] = []
    for kind, home in steps[2:]:
        config = _config(folder, kind, home / "config.json")
        residual |= bool(config.get("use_residual"))
        if kind == "Normalize":
            layers.append(Normalize())
        elif kind != "Dropout":
            weights = weight_files(home, ("model.safetensors", "pytorch_model.bin"))[0]
            layers.append(_layer(folder, kind, config, weights))
            files += [home / "config.json", weights]

    prompt_name, lower_case = overall.get("default_prompt_name"), bool(transformer.get("do_lower_case"))
    if prompt_name is not None and prompt_name not in overall.get("prompts", {}):
        raise _unsupported(folder, f"names the default prompt {prompt_name!r} but does not define it")
    prompt = "" if prompt_name is None else overall["prompts"][prompt_name] or ""
    settings = {
        "prompt": prompt,
        "normalised_early": any(isinstance(layer, Normalize) for layer in layers[:-1]),
        "residual": residual,
        "lower_case": lower_case and transformer_file not in files,
    }
    watched = [folder / MODEL, transformer_file, *(home / "config.json" for _, home in steps[2:])]
    return SentenceModel(
        Pooling(_modes(folder, pooling), layers).eval(),
        transformer.get("max_seq_length"),
        lower_case,
        prompt,
        pooling.get("include_prompt", True),
        overall.get("truncate_dim"),
        [file for file in files if file.is_file()],
        [file for file in watched if file.is_file()],
        {name: value for name, value in settings.items() if value},
    )


def refuse_additions_to_towers(folder: Path) -> None:
    """Refuse a two-tower model whose folder adds a step that changes a vector's direction.

    Such a model is run exactly as transformers runs it, so the step would be skipped.
    """
    kinds = {step["type"].rpartition(".")[2] for step in read_config(folder / MODULES)}
    asked = {key for key in ("default_prompt_name", "truncate_dim") if read_config(folder / MODEL).get(key)}
    if added := sorted(kinds - {"Transformer", "CLIPModel", "Normalize"} | asked):
        raise _unsupported(folder, f"adds {added[0]} to an image and text model")


def _kind(folder: Path, class_name: str) -> str:
    kind = class_name.rpartition(".")[2]
    if kind not in FREE or not class_name.startswith("sentence_transformers."):
        raise _unsupported(folder, f"has the module {class_name}")
    return kind


def _config(folder: Path, kind: str, file: Path) -> dict[str, Any]:
    config = read_config(file)
    if not config and kind in ("Pooling", "Dense", "LayerNorm"):
        raise FeatcacheError(
            f"The sentence-transformers model in {folder} lacks {file.relative_to(folder)}; "
            "download or copy the whole model again."
        )
    usual = USUAL_OF_TRANSFORMER if kind == "Transformer" else USUAL
    for key, value in config.items():
        if value and key not in FREE[kind] and value != usual.get(key):
            raise _unsupported(folder, f"sets {key} in {file.relative_to(folder)}")
    return config


def _modes(folder: Path, config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if others := [mode for mode in modes if mode not in MODES]:
        raise _unsupported(folder, f"pools by {others[0]!r}")
    return modes


def _layer(folder: Path, kind: str, config: dict[str, Any], weights: Path) -> nn.Module:
    layer: nn.Module
    if kind == "LayerNorm":
        layer = nn.Sequential(OrderedDict(norm=nn.LayerNorm(config["dimension"])))
    else:
        name = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None)
        if not name.startswith("torch.") or not isinstance(activation, type):
            raise _unsupported(folder, f"has the activation {name}")
        sizes = config["in_features"], config["out_features"]
        layer = Dense(*sizes, config.get("bias", True), activation(), config.get("use_residual", False))
    is_pickle = weights.suffix == ".bin"
    layer.load_state_dict(torch.load(weights, "cpu", weights_only=True) if is_pickle else load_file(weights))
    return layer


def _unsupported(folder: Path, cause: str) -> FeatcacheError:
    return FeatcacheError(
        f"The sentence-transformers model in {folder} {cause}, which featcache cannot follow; "
        "choose another text encoder, such as minilm."
    )

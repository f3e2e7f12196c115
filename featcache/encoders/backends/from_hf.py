"""transformers' image, text and two-tower models, from a folder written by `save_pretrained`."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from featcache.encoders.backends.checkpoints import packed
from featcache.encoders.backends.hub import SMALL_FILES
from featcache.encoders.backends.sentence_folder import SentenceModel, read_sentence_model, refuse_additions_to_towers
from featcache.encoders.encoder import Backbone, TextEncoder, tokens_to_map
from featcache.encoders.names import Source, no_tower
from featcache.encoders.preprocessing import Fit, Preprocessing, sample_image
from featcache.encoders.weight_files import read_config, weight_files
from featcache.encoders.windows import Windows
from featcache.errors import FeatcacheError

WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.*", "merges.txt", "*.model")


def load_backbone(source: Source) -> Backbone:
    folder = Path(source.location)
    model, files = _load(folder)
    has_tower = _has_towers(model)
    if not has_tower and model.main_input_name != "pixel_values":
        raise FeatcacheError(f"The encoder {source.name!r} does not read images; if it reads text, give it to --text.")
    if has_tower:
        del model.text_model
    if model.config.model_type == "vit_mae":  # as saved, it hides three quarters of each image at random
        model.config.mask_ratio = 0.0
    files += sorted(folder.glob("*processor_config.json"))
    steps = _preprocessing(folder)
    return Backbone.of(source, files, {}, module=model, forward=_encode_image, preprocessing=steps, has_tower=has_tower)


def load_text_encoder(source: Source) -> TextEncoder:
    folder = Path(source.location)
    model, files = _load(folder)
    is_tower = _has_towers(model)
    if not is_tower and model.main_input_name != "input_ids":
        raise no_tower(source)
    vocabulary = [path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern))]
    if all(path.name == "tokenizer_config.json" for path in vocabulary):  # transformers would make up an empty one
        raise FeatcacheError(f"The folder {folder} holds no tokenizer; save it there with save_pretrained.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, padding_side="right")
    forward: Callable[..., tuple[Tensor, Tensor | None]]
    if is_tower:
        del model.vision_model
        forward = partial(_read_aligned, masked="attention_mask" in tokenizer.model_input_names)
        lower_case, layers = _needs_lower_case(model, tokenizer), 0
        around = SentenceModel(lower_case=lower_case, settings={"lower_case": True} if lower_case else {})
    else:
        around, forward, layers = read_sentence_model(folder), _read, model.config.get_text_config().num_hidden_layers
        model.sentence_pooling = around.pooling
    windows = _windows(tokenizer, model, around, pad_fully=is_tower and model.config.model_type != "clip")
    if around.prompt and not around.pools_prompt:
        [[framed]] = windows.split([""])
        around.pooling.skipped = len(framed) - (framed[-1] in tokenizer.all_special_ids)
    ids = torch.tensor(windows.split(["a"])[0])
    with torch.no_grad():
        width = forward(model, ids, torch.ones_like(ids), None)[0].shape[1]
    if around.truncate_dim and around.truncate_dim < width:
        width = around.pooling.width = around.settings["truncate_dim"] = around.truncate_dim
    fields = {"forward": forward, "windows": windows, "width": width, "layers": layers, "spell": tokenizer.decode}
    return TextEncoder.of(
        source, files + around.files + vocabulary, around.settings, around.watched, module=model, **fields
    )


def save(source: Source, module: torch.nn.Module, folder: Path) -> None:
    """Write the model of `source` with the weights of `module`, which may lack a tower, as transformers does."""
    origin = Path(source.location)
    for pattern in (*SMALL_FILES, "[0-9]*/config.json"):
        for file in origin.glob(pattern):
            if not file.name.endswith(".index.json"):  # it would list the old weights' files
                (copy := folder / file.relative_to(origin)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
    model = _load(origin)[0]
    model.load_state_dict(packed(module), strict=False)
    with _quietly():
        model.save_pretrained(folder)


def _load(folder: Path) -> tuple[Any, list[Path]]:
    model, files = load_weights(folder, transformers.AutoModel)
    if model.config.is_encoder_decoder:
        raise FeatcacheError(f"The model in {folder} has a decoder; choose one that is an encoder only.")
    if _has_towers(model):
        refuse_additions_to_towers(folder)
    return model, files


def load_weights(folder: Path, kind: Any) -> tuple[Any, list[Path]]:
    """The model in `folder` as this class of transformers, and the files that it came from."""
    files = [*weight_files(folder, WEIGHTS), folder / "config.json"]
    config = read_config(files[-1])
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise FeatcacheError(
            f"The model in {folder} is not one that transformers knows, and code that comes with a model is "
            "never run; upgrade transformers or choose another."
        )
    with _quietly():
        model, report = kind.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    # transformers fills what a checkpoint lacks with random numbers. Classifiers are saved without the pooler.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"it has no weights for {missing[0]}")
    if report["missing_keys"]:
        model.pooler = None
    return model.eval(), files


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back transformers' progress bar and its report on unused weights."""
    log = transformers.utils.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def _has_towers(model: Any) -> bool:
    return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")


def _preprocessing(folder: Path) -> Preprocessing:
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, backend="pil")
    edge, crop = processor.size.get("shortest_edge"), getattr(processor, "crop_size", None)
    fit: Fit = "shortest" if edge else "squash"
    size = resize = (edge, edge) if edge else (processor.size["height"], processor.size["width"])
    if crop and processor.do_center_crop:
        size = crop["height"], crop["width"]
    elif edge and getattr(processor, "crop_pct", None):  # ConvNeXt's rule, which the ResNets share
        fit, resize = ("shortest", (int(edge / processor.crop_pct),) * 2) if edge < 384 else ("squash", size)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0.0,) * 3, (1.0,) * 3)
    interpolation = Image.Resampling(processor.resample).name.lower()
    ours = Preprocessing(size, resize, fit, interpolation, tuple(mean), tuple(std), round_crop=False)
    # Each processor is code of its own, so check that these settings reproduce it.
    image = sample_image(0)
    theirs = processor(image, return_tensors="pt")["pixel_values"][0]
    if theirs.shape[1:] != size or not torch.allclose(ours(image), theirs.float(), atol=1e-4):
        raise FeatcacheError(
            f"The model in {folder} prepares images in another way than by resizing, cropping and normalising; "
            "choose another, or its timm version."
        )
    return ours


def _needs_lower_case(model: Any, tokenizer: Any) -> bool:
    """SigLIP learned from lower-case text, but the tokenizer that comes with SigLIP 2 keeps capitals."""
    if model.config.model_type not in ("siglip", "siglip2") or not tokenizer.init_kwargs.get("do_lower_case", True):
        return False
    return tokenizer("A").input_ids != tokenizer("a").input_ids


def _windows(tokenizer: Any, model: Any, around: SentenceModel, pad_fully: bool) -> Windows:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", 512)
    embeddings = getattr(model, "embeddings", None)
    if getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None) is not None:
        positions -= model.embeddings.position_embeddings.padding_idx + 1  # RoBERTa numbers tokens from after this
    length = min(around.length or tokenizer.model_max_length, positions, 8192)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def tokenize(texts: Sequence[str]) -> list[list[int]]:
        texts = [text.lower() if around.lower_case else text for text in texts]
        return tokenizer(texts, add_special_tokens=False, verbose=False).input_ids

    def upstream(text: str) -> list[int]:
        return tokenizer(text, padding="max_length", truncation=True, max_length=length).input_ids

    windows = replace(Windows.like(upstream, tokenize, pad_fully), prompt=around.prompt)
    if len(windows.prefix + tokenize([around.prompt])[0] + windows.suffix) >= length:
        raise ValueError(f"its length of {length} tokens leaves no room for a text")
    return windows


def _encode_image(model: Any, pixels: Tensor, with_map: bool) -> tuple[Tensor, Tensor | None]:
    if _has_towers(model):
        output = model.get_image_features(pixel_values=pixels)
    elif model.config.model_type == "vit_mae":  # it sorts the patches by this noise
        order = torch.arange(model.embeddings.patch_embeddings.num_patches, device=pixels.device)
        output = model(pixel_values=pixels, noise=order.expand(len(pixels), -1))
    else:
        output = model(pixel_values=pixels)
    states, vectors = output.last_hidden_state, output.get("pooler_output")
    maps = states if states.ndim == 4 or not (with_map or vectors is None) else tokens_to_map(states, pixels)
    if vectors is None:  # take the class token if the model has one, and otherwise the mean of the map
        has_class_token = states.ndim == 3 and states.shape[1] > maps.shape[2] * maps.shape[3]
        vectors = states[:, 0] if has_class_token else maps.mean((2, 3))
    return vectors.flatten(1), maps if with_map else None


def _read(model: Any, ids: Tensor, mask: Tensor, layer: int | None) -> tuple[Tensor, Tensor | None]:
    inner = layer is not None and layer < model.config.num_hidden_layers
    output = model(input_ids=ids, attention_mask=mask, output_hidden_states=inner)
    vectors = model.sentence_pooling(output.last_hidden_state, mask)
    if layer is None:
        return vectors, None
    return vectors, output.hidden_states[layer] if inner else output.last_hidden_state


def _read_aligned(model: Any, ids: Tensor, mask: Tensor, layer: int | None, masked: bool) -> tuple[Tensor, None]:
    return model.get_text_features(input_ids=ids, attention_mask=mask if masked else None).pooler_output, None

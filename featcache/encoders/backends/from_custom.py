"""Loading a user's own module and transform, after checking that an image's features depend only on that image."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from featcache.accel.module_internals import uncompiled
from featcache.devices import CPU
from featcache.encoders.backends.fingerprint import Opaque, changes, describe, digest
from featcache.encoders.encoder import Backbone
from featcache.encoders.names import Source
from featcache.encoders.preprocessing import CustomTransform, sample_image
from featcache.encoders.runtime.precision import converted, not_finite
from featcache.errors import FeatcacheError, cause_of

SAMPLE_SIZES = ((333, 250), (280, 415), (640, 480))
REPEATS = 16  # calls of the transform, because it may be random only now and then
TOLERANCE = 1e-3  # of the features' largest value; rounding stays far below it
DIRECTIONS, STEP = 8, 0.05  # of the outputs' summary


def load_backbone(source: Source) -> Backbone:
    name, given = source.name, source.custom
    if given is None:
        raise FeatcacheError(
            f"The backbone {name!r} is a module of your own, and no cache or run holds its code; pass it again from "
            f"Python, as backbones=featcache.CustomBackbone(module, transform, {name!r})."
        )
    module = _copy(name, given.module)
    transform = partial(_transform, name, given.transform, nullcontext(), None)
    images = [sample_image(seed, *size) for seed, size in enumerate(SAMPLE_SIZES)]
    shape = _steady_shape(name, transform, images[0])
    transform = partial(_transform, name, given.transform, nullcontext(), shape)

    @torch.no_grad()
    def run(*batch: Image.Image) -> Tensor:
        return _forward(name, nullcontext(), module, torch.stack(list(map(transform, batch))), False)[0].clone()

    try:
        alone, before = run(images[0]), describe(module=module, transform=given.transform)
        together, after = run(*images), describe(module=module, transform=given.transform)
    except Opaque as error:
        raise FeatcacheError(
            f"The backbone {name!r} uses {error}, in which a change could not be noticed; "
            "build the module and the transform without it."
        ) from None
    _refuse_unsteady(name, alone, together)

    # What a pass changes, such as a hook's last output, is no part of the identity, and threads must not share it.
    scratch = changes(before, after)
    turn = Lock() if scratch else nullcontext()
    settings = {"contents": digest(after, scratch), "outputs": _summary(together)}
    preprocessing = CustomTransform.of(partial(_transform, name, given.transform, turn, shape), shape)
    return Backbone.of(
        source, [], settings, module=module, forward=partial(_forward, name, turn), preprocessing=preprocessing
    )


def _copy(name: str, module: Any) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise FeatcacheError(
            f"The module of {name!r} is a {type(module).__name__}; give an instance of torch.nn.Module, "
            "and then the transform."
        )
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _copy(name, module.module)
    if uncompiled(module) is not module:
        return _copy(name, uncompiled(module))
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise FeatcacheError(f"The backbone {name!r} is TorchScript; give the module that it was made from.")
    try:
        with _Detaching():
            return converted(module, CPU, torch.float32)
    except Exception as error:
        raise FeatcacheError(
            f"The module of {name!r} cannot be copied ({cause_of(error)}); give one that copy.deepcopy takes."
        ) from error


class _Detaching(TorchFunctionMode):
    """Lets a module be copied even if it still holds an output from training, which torch would refuse to copy."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().cpu()
        return func(*args, **kwargs or {})


def _steady_shape(name: str, transform: Callable[[Image.Image], Tensor], image: Image.Image) -> tuple[int, ...]:
    generator = torch.get_rng_state()
    first, *others = (transform(image) for _ in range(REPEATS))
    if not torch.equal(generator, torch.get_rng_state()) or not all(torch.equal(first, other) for other in others):
        raise FeatcacheError(
            f"The transform of {name!r} is random, and features are computed only once; "
            "give the transform that you use for evaluation."
        )
    return tuple(first.shape)


def _refuse_unsteady(name: str, alone: Tensor, together: Tensor) -> None:
    if not together.isfinite().all():
        raise not_finite(name)
    if alone.shape[1:] != together.shape[1:] or (alone - together[:1]).abs().max() > TOLERANCE * together.abs().max():
        raise FeatcacheError(
            f"The features of {name!r} are random, or depend on the other images in a batch; "
            "give a module that in eval mode treats each image by itself, and always alike."
        )


def _summary(vectors: Tensor) -> list[int]:
    """A few coarsely rounded projections of the outputs, for the backbone's identity.

    They are too coarse for rounding errors to change, but they reveal a change that no Python object shows, such as one
    in a file that the module reads.
    """
    values = vectors.double().numpy().ravel()
    length = float(np.linalg.norm(values)) or 1.0
    directions = np.sin(np.arange(1, DIRECTIONS + 1)[:, None] * np.arange(1.0, len(values) + 1) ** 2)
    return [round(value / STEP) for value in (np.log(length), *(directions @ values / length))]


def _transform(
    name: str, transform: Callable, turn: AbstractContextManager, shape: tuple[int, ...] | None, image: Image.Image
) -> Tensor:
    try:
        with turn:
            pixels = transform(image.copy())
    except Exception as error:
        raise FeatcacheError(
            f"The transform of {name!r} fails on an image of {image.width} x {image.height} ({cause_of(error)}); "
            "give a function that takes any RGB Pillow image."
        ) from error
    if not isinstance(pixels, Tensor) or not pixels.is_floating_point() or pixels.ndim != 3:
        raise FeatcacheError(
            f"The transform of {name!r} gives {_kind(pixels)}; "
            "make it return a float tensor [channels, height, width], as torchvision's ToTensor does."
        )
    if shape not in (None, tuple(pixels.shape)):
        raise FeatcacheError(
            f"The transform of {name!r} gives {list(shape or ())} for one image and {list(pixels.shape)} for another; "
            "make it resize or crop all to one size."
        )
    return pixels.detach().as_subclass(Tensor).to(CPU, torch.float32)


def _forward(
    name: str, turn: AbstractContextManager, module: Any, pixels: Tensor, with_map: bool
) -> tuple[Tensor, None]:
    try:
        with turn:
            vectors = module(pixels)
    except Exception as error:
        raise FeatcacheError(
            f"A copy of the module of {name!r} fails on a batch {list(pixels.shape)} ({cause_of(error)}); make it "
            "take its transform's output, keep its tensors in parameters or buffers, and use methods for any hooks."
        ) from error
    is_batch = isinstance(vectors, Tensor) and vectors.ndim >= 2 and len(vectors) == len(pixels)
    if not is_batch or not 0 < vectors.shape[1:].numel() == max(vectors.shape[1:]):
        raise FeatcacheError(
            f"The module of {name!r} gives {_kind(vectors)} for a batch of {len(pixels)}; "
            "make it return one tensor [batch, width], by pooling any feature map or tokens."
        )
    return vectors.flatten(1), None


def _kind(value: Any) -> str:
    return f"a {value.dtype} tensor {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"

"""One backbone made ready for one device: uint8 pixels in, float32 features out.

Every batch is padded to one size. So the model can be recorded, and an image meets the same kernels, and gets
the same features, whatever its neighbours.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from threading import Lock

import numpy as np
import torch
from torch import Tensor, nn

from featcache.accel import quantization
from featcache.accel.capabilities import has_onednn
from featcache.accel.graph_rewrites import simplify
from featcache.accel.onednn_fusion import FUSION, fuse_for_cpu
from featcache.accel.tracing import TRACING, Program, record, replay
from featcache.devices import CPU
from featcache.encoders.encoder import Backbone
from featcache.encoders.preprocessing import sample_image
from featcache.encoders.runtime import precision
from featcache.encoders.runtime.threads import batched
from featcache.errors import FeatcacheError, cause_of
from featcache.kinds import Setting, compute_extras, reads_map

GPU_LOCK = Lock()  # a CUDA graph has one input buffer, and MPS is not safe for threads


def _batch_size(backbone: Backbone, device: torch.device) -> int:
    """The number of images in a forward pass.

    On a CPU, a small batch keeps the feature maps in the processor's cache, but a model with small inputs or few
    patches needs a larger one to keep its layers busy.
    """
    if device.type != "cpu":
        return 32
    stride = next((layer.stride[0] for layer in backbone.module.modules() if isinstance(layer, nn.Conv2d)), 1)
    side = max(backbone.preprocessing.size)
    return 64 if side <= 56 else 16 if side <= max(112, 8 * stride) else 4


class Runner:
    """Gives the vectors [n, 1, width], and then the features [n, k, width] of each of `extras`. It is thread-safe."""

    def __init__(self, backbone: Backbone, device: torch.device, exact: bool, extras: Mapping[str, Setting]) -> None:
        self.backbone, self.device, self.extras = backbone, CPU if backbone.int8 else device, extras
        self.batch_size = _batch_size(backbone, self.device)
        samples = [np.array(backbone.preprocessing.centre(sample_image(i))) for i in range(2)]
        self._like = torch.from_numpy(samples[0])  # bytes, or the floats of a user's own transform
        self._samples = self._batch(samples)
        self.program, self.precision, self.reason = self._upstream(self.device), "fp32", "as asked"
        self.expected = self._run(self.program, self._samples[:2])
        if not all(np.isfinite(output).all() for output in self.expected):
            raise precision.not_finite(backbone.name)
        if backbone.int8:
            self._use_int8()
        elif not exact:
            self.program, dtype, self.reason = precision.choose_fastest(
                self.device, self.program, self._accelerated, self._cosine_of, rewrites=not TRACING.fault
            )
            # "fp32" promises the upstream transform as well, which a drafted JPEG does not get.
            self.precision = "fp32-fast" if dtype == torch.float32 else precision.LABELS[dtype]

    def __call__(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`images` are uint8 [height, width, 3], of the input's size."""
        parts = [self._encode(part) for part in batched(images, self.batch_size)]
        empty = [output[:0] for output in self.expected]
        return [np.concatenate(outputs) for outputs in zip(empty, *parts, strict=True)]

    def _batch(self, images: Sequence[np.ndarray]) -> Tensor:
        """The images as a full batch, padded with black.

        On CUDA the memory is pinned, so that the device can copy it while it computes.
        """
        shape = (self.batch_size, *self._like.shape)
        batch = torch.empty(shape, dtype=self._like.dtype, pin_memory=self.device.type == "cuda")
        pixels = batch.numpy()
        pixels[len(images) :] = 0
        for row, image in zip(pixels, images, strict=False):
            row[:] = image
        return batch

    def _encode(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        pixels = self._batch(images)
        outputs = [output[: len(images)] for output in self._run(self.program, pixels)]
        finite = np.all([np.isfinite(output).reshape(len(images), -1).all(1) for output in outputs], axis=0)
        for row in np.flatnonzero(~finite):  # float16 can overflow on an image unlike the samples
            with torch.inference_mode():
                for output, redone in zip(outputs, self._upstream(CPU)(pixels[row : row + 1]), strict=True):
                    if not redone.isfinite().all():
                        raise precision.not_finite(self.backbone.name)
                    output[row] = redone[0].numpy()
        return outputs

    @torch.inference_mode()
    def _run(self, program: Program, pixels: Tensor) -> list[np.ndarray]:
        if self.device.type != "cuda":  # on MPS a non-blocking copy can deliver wrong values
            with GPU_LOCK if self.device.type == "mps" else nullcontext():
                return [output.cpu().numpy() for output in program(pixels.to(self.device))]
        with torch.cuda.device(self.device):
            with torch.cuda.stream(torch.cuda.Stream()):  # beside another thread's arithmetic
                pixels = pixels.to(self.device, non_blocking=True)
                arrived = torch.cuda.current_stream().record_event()
            done = torch.cuda.Event(blocking=True)  # sleep, not spin: the cores are needed for decoding
            with GPU_LOCK:
                arrived.wait()
                outputs = [output.to(CPU, non_blocking=True) for output in program(pixels)]
                done.record()
            done.synchronize()
        return [output.numpy() for output in outputs]

    def _features(self, module: nn.Module, inputs: Tensor) -> list[Tensor]:
        activations = self.backbone.activations(module, inputs, reads_map(self.extras))
        return [activations.vectors.float()[:, None], *compute_extras(self.extras, activations).values()]

    def _upstream(self, device: torch.device) -> Program:
        module = precision.converted(self.backbone.module, device, torch.float32)

        def program(pixels: Tensor) -> Sequence[Tensor]:
            # cuDNN would round float32 convolutions to 10 bits.
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if device.type == "cuda" else nullcontext():
                return self._features(module, self.backbone.preprocessing.normalise(pixels).contiguous())

        return program

    def _cosine_of(self, program: Program) -> float:
        """The lowest cosine between the features of `program` and of the float32 model, on the samples."""
        found = zip(["vectors", *self.extras], self._run(program, self._samples), self.expected, strict=True)
        # The middle layers come unasked, so they must not get a backbone refused that suits int8 otherwise.
        pairs = [
            (output[:2], expected) for kind, output, expected in found if not (kind == "layers" and self.backbone.int8)
        ]
        return float(np.min([precision.lowest_cosine(*pair) for pair in pairs]))

    def _unsuited(self, cause: str) -> FeatcacheError:
        fix = "extract it without --precision int8"
        return FeatcacheError(f"The backbone {self.backbone.name!r} does not suit int8, as {cause}; {fix}.")

    def _use_int8(self) -> None:
        if fault := TRACING.fault:
            raise FeatcacheError(f"int8 needs tracing, but {fault}; use --precision fp32, or another release of torch.")
        try:
            self.program = self._accelerated(torch.float32, rewrite=True)
            cosine = self._cosine_of(self.program)
        except (KeyError, RuntimeError) as error:
            raise self._unsuited(f"its calls cannot be recorded and rewritten ({cause_of(error)})") from error
        if not cosine >= quantization.LEAST_COSINE:
            raise self._unsuited(f"its features have a cosine of only {cosine:.3f} to fp32 on samples")
        where = "on the CPU" if quantization.has_int8_kernels() else "emulated, so no faster than fp32"
        self.precision = "int8"
        self.reason = f"as chosen for this cache; {where}, cosine {cosine:.4f} to fp32 on samples"

    def _accelerated(self, dtype: torch.dtype, rewrite: bool) -> Program:
        model: Program = partial(self._features, precision.converted(self.backbone.module, self.device, dtype))
        blank = self._batch([]).to(self.device)

        def prepare(pixels: Tensor) -> Tensor:
            return self.backbone.preprocessing.normalise(pixels).to(dtype)

        if rewrite:
            graph = record(model, prepare(blank))
            simplify(graph)
            if self.backbone.int8 and quantization.quantise(graph) < quantization.LEAST_SHARE:
                raise self._unsuited("most of its work is not in a transformer's linear layers")
            if has_onednn(self.device) and not FUSION.fault:
                fuse_for_cpu(graph)
            model = replay(graph)

        def program(pixels: Tensor) -> Sequence[Tensor]:
            return model(prepare(pixels))

        return _cuda_graph(program, blank) if rewrite and self.device.type == "cuda" else program


@torch.inference_mode()
def _cuda_graph(program: Program, held: Tensor) -> Program:
    """Capture `program` as one CUDA graph, which leaves the GIL free for the decoding threads.

    Each call overwrites the outputs of the call before it.
    """
    with torch.cuda.device(held.device):
        program(held)  # libraries set themselves up on first use, which must not be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            outputs = program(held)

    def launch(pixels: Tensor, keep_weights_alive: Program = program) -> Sequence[Tensor]:
        held.copy_(pixels)
        graph.replay()
        return outputs

    return launch

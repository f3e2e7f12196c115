"""Which device to compute on."""

import os
import re

import torch

from featcache.errors import FeatcacheError

CPU = torch.device("cpu")
OLD_GPU_BUILD = "install the builds of torch and torchvision for CUDA 12.6 (cu126), as PyTorch's site describes"
"""Torch's builds for CUDA 12.6 are the last that have kernels for all of Maxwell, Pascal and Volta."""


def choose_device(requested: str = "auto") -> tuple[torch.device, str]:
    """The device for `requested` ("auto", "cpu", "mps", "cuda" or "cuda:N"), and the reason for it."""
    device, reason = _named(requested)
    if device.type == "cuda" and (fault := _missing_kernels(device)):
        if requested != "auto":
            raise FeatcacheError(f"Cannot use the device {requested!r}, as {fault}, or use --device cpu.")
        return CPU, fault
    return device, reason


def solving_device(device: torch.device) -> torch.device:
    """Where to solve eigenproblems for data on `device`. Apple's MPS has no eigensolver in older releases of torch."""
    return device if device.type == "cuda" else CPU


def _named(requested: str) -> tuple[torch.device, str]:
    if requested in ("auto", "cuda") and torch.cuda.is_available():
        rank = os.environ.get("LOCAL_RANK")  # torchrun starts a process for each GPU
        device = torch.device("cuda", int(rank) % torch.cuda.device_count() if rank else torch.cuda.current_device())
        return device, f"found {torch.cuda.get_device_name(device)}"
    if requested == "auto":
        if torch.backends.mps.is_available():
            return torch.device("mps"), "found an Apple GPU"
        return torch.device("cpu"), "found no GPU"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
    if requested not in present:
        raise FeatcacheError(f"There is no device {requested!r} here; choose from auto, {', '.join(present)}.")
    return torch.device(requested), "as asked"


def _missing_kernels(gpu: torch.device) -> str | None:
    """The cause and the fix, if this build of torch cannot run on `gpu`. A build for AMD's GPUs is taken on trust.

    Machine code (`sm_80`) also runs on the later GPUs of its generation, and PTX (`compute_80`) on all later ones.
    """
    major, minor = torch.cuda.get_device_capability(gpu)
    own = 10 * major + minor
    built = [(kind, int(n)) for kind, n in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if not built or any(n <= own and (kind == "compute" or n // 10 == major) for kind, n in built):
        return None
    fix = OLD_GPU_BUILD if own < 75 else "install a build of torch for a newer CUDA"
    return f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(gpu)}; {fix}"

"""Which device to compute on, and what it is fast at."""

import os

import torch

from featcache.errors import FeatcacheError

CPU = torch.device("cpu")


def choose_device(requested: str = "auto") -> tuple[torch.device, str]:
    """The device for `requested` ("auto", "cpu", "mps", "cuda" or "cuda:N"), and the reason for it."""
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


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` multiplies bfloat16 in hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # torch's own test of oneDNN passes on any AVX-512 processor, where bf16 is only emulated.
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    allowed = limit in ("", "ALL", "DEFAULT") or any(part in limit for part in ("BF16", "FP16", "AMX", "AVX10"))
    return native and allowed and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_onednn(device: torch.device) -> bool:
    """Whether oneDNN's x86 kernels serve `device`. In float32 too they match MKL, and on AMD they double it."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()

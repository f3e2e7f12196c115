"""Detects which fast arithmetic a device supports."""

import os

import torch

from featcache.accel.probe import Probe


def _cpu_has_bf16() -> bool:
    """The test in `torch.backends.mkldnn` will not do: it passes on AVX-512 processors that only emulate bf16."""
    if hasattr(torch.cpu, "get_capabilities"):  # older releases have only the private tests
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


BF16_TEST = Probe("the processor's bf16 test", "it computes in float32", lambda: isinstance(_cpu_has_bf16(), bool))


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` multiplies bfloat16 in hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    allowed = limit in ("", "ALL", "DEFAULT") or any(part in limit for part in ("BF16", "FP16", "AMX", "AVX10"))
    return allowed and has_onednn(device, ("AVX512",)) and not BF16_TEST.fault and _cpu_has_bf16()


def has_onednn(device: torch.device, levels: tuple[str, ...] = ("AVX2", "AVX512")) -> bool:
    """Whether `device` is an x86 CPU that has oneDNN and one of these `levels` of the instruction set."""
    x86 = torch.backends.cpu.get_cpu_capability() in levels
    return device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()

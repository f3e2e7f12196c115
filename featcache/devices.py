"""Which device to compute on."""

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

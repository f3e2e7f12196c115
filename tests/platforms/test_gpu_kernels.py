"""A GPU that the installed torch was not built for. Torch's answers about it are imitated."""

import pytest
import torch

from featcache import FeatcacheError, train_heads
from featcache.devices import choose_device

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


@pytest.fixture
def install(monkeypatch):
    def answer(build, capability):
        answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_arch_list": build.split()}
        for name, value in (answers | {"get_device_name": "Tesla", "get_device_capability": capability}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *device, value=value: value)

    return answer


@pytest.mark.parametrize(
    ("build", "capability"),
    [
        (CUDA_13, (8, 9)),
        (CUDA_13, (13, 0)),
        (CUDA_12_6, (6, 1)),
        (CUDA_12_6, (7, 0)),
        ("sm_90a", (9, 0)),
        ("gfx90a gfx942", (9, 4)),
    ],
)
def test_a_gpu_that_has_kernels_is_used(install, build, capability):
    install(build, capability)
    assert choose_device() == (torch.device("cuda:0"), "found Tesla")


@pytest.mark.parametrize(
    ("build", "capability", "fix"),
    [(CUDA_13, (7, 0), "cu126"), (CUDA_13, (6, 0), "cu126"), (CUDA_12_6, (12, 0), "a newer CUDA")],
    ids=["V100", "P100", "RTX 5090"],
)
def test_a_gpu_without_kernels_is_passed_over_by_auto_and_refused_by_name(install, build, capability, fix):
    install(build, capability)
    device, reason = choose_device()
    assert (device.type, fix in reason) == ("cpu", True)
    for name in ("cuda", "cuda:0"):
        with pytest.raises(FeatcacheError, match=f"'{name}', as torch .* no kernels for the Tesla; .*{fix}"):
            choose_device(name)


def test_training_goes_on_and_says_what_to_install(install, imported, caplog):
    imported(40)
    install(CUDA_13, (7, 0))
    with caplog.at_level("INFO", "featcache"):
        assert list(train_heads("cache", "auto").results.index) == ["auto"]
    assert "no kernels for the Tesla; install the builds" in caplog.text

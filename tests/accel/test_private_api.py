"""Whatever a release of torch does to a private name, the results stay the same and a warning says what happened."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from featcache import extract, train_heads
from featcache.accel import capabilities, matmul, module_internals, onednn_fusion, quantization, simd_resize, tracing
from featcache.devices import CPU
from featcache.encoders import load_backbone
from featcache.encoders.backends import fingerprint
from featcache.encoders.preprocessing import sample_image
from featcache.encoders.runtime import precision, runner
from featcache.errors import FeatcacheError

ROOT = Path(__file__).parents[2]
MODULES = capabilities, matmul, module_internals, onednn_fusion, quantization, simd_resize, tracing
PROBES = [value for module in MODULES for value in vars(module).values() if isinstance(value, matmul.Probe)]
PRIVATE_NAMES = {
    "_C._nn._upsample_bilinear2d_aa": [simd_resize.RESIZE],
    "_C._nn._upsample_bicubic2d_aa": [simd_resize.RESIZE],
    "ops.mkldnn._linear_pointwise": [matmul.ONEDNN_LINEAR, onednn_fusion.FUSION],
    "ops.mkldnn._reorder_linear_weight": [onednn_fusion.FUSION],
    "ops.mkldnn._reorder_convolution_weight": [onednn_fusion.FUSION],
    "ops.mkldnn._convolution_pointwise": [onednn_fusion.FUSION],
    "ops.onednn.qlinear_prepack": [quantization.INT8_KERNELS],
    "ops.onednn.qlinear_pointwise": [quantization.INT8_KERNELS],
}
CAUSES = {"missing": "has no attribute", "signature": "takes 0 positional arguments", "result": "wrong result"}
needs_onednn = pytest.mark.skipif(not capabilities.has_onednn(CPU), reason="needs oneDNN on x86")


class Changed:
    """torch with one name changed. Only featcache sees it, since a real release keeps its public calls working."""

    def __init__(self, real, path, change):
        self.real, self.path, self.change = real, path, change

    def __getattr__(self, name):
        if name in ("default", "binary"):  # an overload of the changed operator
            return Changed(getattr(self.real, name), [], self.change)
        if [name] != self.path[:1]:
            return getattr(self.real, name)
        if self.path == [name] and self.change == "missing":
            raise AttributeError(f"torch has no attribute {name!r}")
        return Changed(getattr(self.real, name), self.path[1:], self.change)

    def __call__(self, first=None, *others):
        if self.change == "signature":
            raise TypeError("it takes 0 positional arguments")
        return self.real(first + 1, *others) if first is not None else "yes"


@pytest.fixture(autouse=True)
def fresh_probes():
    def forget():
        for probe in PROBES:
            vars(probe).pop("fault", None)

    forget()
    yield
    forget()


@pytest.fixture
def change_torch(monkeypatch):
    def change(name, how):
        for module in MODULES:
            if hasattr(module, "torch"):
                monkeypatch.setattr(module, "torch", Changed(module.torch, name.split("."), how))

    return change


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_timm, tiny_clip):
    """Extracts with a CNN, a ViT and the ViT in int8, and trains a head. Returns the features and the scores."""
    folder = tmp_path_factory.mktemp("images")
    for i in range(80):
        sample_image(i, 40, 30).save(folder / f"{i}.jpg")
    table = pd.DataFrame({"image": [str(folder / f"{i}.jpg") for i in range(80)], "label": ["a", "b"] * 40})

    def run(int8=True):
        home = tmp_path_factory.mktemp("study")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(precision, "half_precision", lambda device: None)  # bf16 would hide small differences
            patch.setattr(matmul, "LEAST_SIDE", 1)
            cache = extract(table, backbones=[tiny_timm, tiny_clip], cache=home / "float", device="cpu")
            results = {name: cache.features(name) for name in cache.backbones}
            if int8:
                small = extract(table[:8], backbones=[tiny_clip], cache=home / "int8", precision="int8")
                results["int8"] = small.features()
            train_heads(cache, heads=["auto"], seeds=1, out=home / "run", device="cpu")
        return results | {"predictions": pd.read_csv(home / "run/predictions.csv")}

    return run


@pytest.fixture(scope="module")
def usual(study):
    return study()


def assert_same(results, usual):
    pd.testing.assert_frame_equal(results.pop("predictions"), usual["predictions"], atol=0.01)
    for name, features in results.items():  # the cache rounds to float16
        np.testing.assert_allclose(features, usual[name], rtol=2e-3, atol=0.03 if name == "int8" else 1e-3)


def warnings_in(caplog):
    return [message for message in caplog.messages if message.startswith("featcache cannot use")]


@needs_onednn
def test_this_torch_passes_every_probe_and_no_random_number_is_drawn():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert [probe.fault for probe in PROBES if probe.fault] == []
    assert torch.equal(torch.get_rng_state(), before)


@needs_onednn
@pytest.mark.parametrize("how", CAUSES)
@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_a_changed_name_changes_no_result(usual, study, change_torch, caplog, name, how):
    change_torch(name, how)
    assert_same(study(), usual)
    warnings = warnings_in(caplog)
    assert len(warnings) == len(PRIVATE_NAMES[name])
    for probe in PRIVATE_NAMES[name]:
        assert any(probe.feature in warning and CAUSES[how] in warning for warning in warnings)


@pytest.mark.parametrize("version", [lambda tensor: tensor.renamed, lambda tensor: 0])
def test_without_tracing_models_run_as_they_are_and_int8_is_refused(usual, study, monkeypatch, caplog, version):
    monkeypatch.setattr(torch.Tensor, "_version", property(version), raising=False)
    assert_same(study(int8=False), usual)
    with pytest.raises(FeatcacheError, match=r"int8 needs tracing, but .* in torch .*; use --precision fp32"):
        study()
    assert ["cannot use tracing" in warning for warning in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("how", CAUSES)
def test_without_a_test_for_bf16_it_is_not_used(change_torch, monkeypatch, caplog, how):
    monkeypatch.setattr(capabilities, "has_onednn", lambda device, levels: True)
    change_torch("cpu.get_capabilities", "missing")
    change_torch("cpu._is_avx512_bf16_supported", how)
    assert not capabilities.has_fast_bf16(CPU)
    assert CAUSES[how] in warnings_in(caplog)[0]


def test_hooks_count_in_a_fingerprint_wherever_a_module_keeps_them(monkeypatch, caplog):
    def register(module, hook):
        vars(module).setdefault("_renamed_hooks", {})[0] = hook

    monkeypatch.setattr(torch.nn.Module, "register_forward_hook", register)
    first, second = torch.nn.Identity(), torch.nn.Identity()
    first.register_forward_hook(min)
    second.register_forward_hook(max)
    assert fingerprint.describe(module=first) != fingerprint.describe(module=second)
    assert "hooks" in warnings_in(caplog)[0]


def test_a_crash_in_a_rewrite_is_reported_as_one(tiny_timm, monkeypatch):
    monkeypatch.setattr(precision, "half_precision", lambda device: torch.bfloat16)
    monkeypatch.setattr(runner, "simplify", lambda graph: 1 / 0)
    made = runner.Runner(load_backbone(tiny_timm), CPU, exact=False, extras={})
    assert made.precision == "bf16"
    assert made.reason.endswith("on samples; bf16 with rewrites failed: division by zero")


def test_importing_needs_no_private_name_and_no_model_library():
    code = """
import sys, torch
del torch._C._nn._upsample_bilinear2d_aa, torch._C._nn._upsample_bicubic2d_aa
torch.ops.mkldnn = torch.ops.onednn = None
import featcache.encoders.runtime.runner, featcache.accel.matmul
assert featcache.accel.matmul.ONEDNN_LINEAR.fault and not featcache.accel.tracing.TRACING.fault
assert not {"open_clip", "timm", "transformers", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def private_names(source):
    """Private paths below torch, raw operators, and the private attributes of tensors and modules."""
    attributes = {*dir(torch.Tensor), *dir(torch.nn.Identity()), "_orig_mod"}
    attributes = {name for name in attributes if re.match("_[^_]", name)}
    nodes, roots, paths = list(ast.walk(ast.parse(source))), {"torch"}, []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            paths.append(f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name)
            if paths[-1].partition(".")[0] == "torch":
                roots.add(alias.asname or alias.name)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            own = ast.unparse(node.value) in ("self", "super()")
            paths += [ast.unparse(node), *[f"torch.{node.attr}"] * (node.attr in attributes and not own)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.append(f"torch.{node.value}" if node.value in attributes else node.value)
    return {path for path in paths if path.partition(".")[0] in roots and re.match(r"[\w.]*\.(_[^_]|ops\.)", path)}


@pytest.mark.parametrize(
    "source",
    [
        "torch.ops.onednn.qlinear_prepack",
        "from torch import nn; nn.modules.batchnorm._BatchNorm",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "tensor._version",
        "hasattr(module, '_orig_mod')",
        "name.startswith('torch._ops')",
    ],
)
def test_private_names_are_recognised(source):
    assert private_names(source)


def test_no_private_name_occurs_outside_accel():
    files = [file for folder in ("featcache", "heads", "cli", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    found = {file: private_names(file.read_bytes()) for file in files if file.parent != ROOT / "featcache/accel"}
    assert {file: names for file, names in found.items() if names} == {}

"""A user's own module and transform: the same features as their own loop gives, and never stale ones."""

import copy
import functools
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.transforms import v2

import featcache
from featcache import CustomBackbone, FeatcacheError
from featcache.encoders import load_backbone
from featcache.encoders.runtime.precision import lowest_cosine

SQUASH = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])
# Each limit is beyond what any sample reaches, so only the code and the data can show that it changed.
SCRIPT = """
import functools
import torch
from torch import nn
from torchvision.transforms import functional
import my_helpers

LIMIT, UNUSED = 101.0, 1

def capped(x, most=102.0):
    return x.clamp(max=most).clamp(max=LIMIT)

@functools.cache
def remembered():
    return 103.0

class Settings:
    most = 104.0

class Base(nn.Module):
    def finish(self, x):
        return x.clamp(max=105.0)

class Net(Base):
    def __init__(self):
        super().__init__()
        self.conv, self.settings, self.limits = nn.Conv2d(3, 4, 3), Settings(), {"a": [106.0]}
        self.register_buffer("top", torch.tensor(107.0), persistent=False)
        self.act = nn.Hardtanh(-108.0, 109.0)
        self.conv.register_forward_hook(lambda module, inputs, output: output.clamp(max=110.0))

    @torch.no_grad()
    def forward(self, x):  # a comment
        from my_helpers import late
        x = late(my_helpers.early(capped(self.act(self.conv(x))))).clamp(max=111.0)
        return self.finish(x.clamp(max=min(self.settings.most, self.limits["a"][0], remembered()))).mean((2, 3))

def making(most):
    return lambda image: functional.to_tensor(image.resize((8, 8))).clamp(max=most).clamp(max=112.0)

torch.manual_seed(0)
module, transform = Net(), making(113.0)
---
def early(x):
    return x.clamp(max=114.0)

def late(x):
    return x.clamp(max=115.0)
"""


def net(channels=3):
    torch.manual_seed(0)
    layers = nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pixels):
        return self.function(pixels)


def identity(module, transform=SQUASH):
    return load_backbone(CustomBackbone(module, transform)).identity


@pytest.fixture
def identity_of_script(monkeypatch):
    def run(script, name="__main__"):
        main, helpers = script.split("---")
        monkeypatch.setitem(sys.modules, "my_helpers", types.ModuleType("my_helpers"))
        exec(helpers, vars(sys.modules["my_helpers"]))
        exec(main, scope := {"__name__": name})
        return identity(scope["module"], scope["transform"])

    return run


@torch.no_grad()
def own_loop(module, transform, table):
    pixels = torch.stack([transform(Image.open(file).convert("RGB")) for file in table["image"]])
    return copy.deepcopy(module).eval()(pixels).flatten(1).numpy()


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize(
    ("channels", "transform"),
    [
        (3, SQUASH),
        (1, v2.Compose([v2.Grayscale(), v2.CenterCrop((10, 14)), v2.ToImage(), v2.ToDtype(torch.float32, True)])),
    ],
)
def test_features_equal_those_of_the_users_own_loop(table, tmp_path, precision, channels, transform):
    module = net(channels)
    cache = featcache.extract(table, tmp_path, backbones=CustomBackbone(module, transform, "mine"), precision=precision)
    expected = own_loop(module, transform, table)
    np.testing.assert_allclose(cache.features("mine"), expected, atol=1e-3 if precision == "fp32" else 1e-2)
    assert lowest_cosine(cache.features("mine"), expected) > 0.999
    assert module.training
    assert module[1].num_batches_tracked == 0


def test_a_cache_computes_again_exactly_when_the_weights_change(table, tmp_path):
    module = net()
    extract = functools.partial(featcache.extract, table, tmp_path, precision="fp32")
    shards = extract(backbones=CustomBackbone(module, SQUASH)).index.manifest.shards
    assert extract(backbones=CustomBackbone(net().eval(), SQUASH)).index.manifest.shards == shards
    module[0].weight.data[0] += 1
    cache = extract(backbones=CustomBackbone(module, SQUASH))
    np.testing.assert_allclose(cache.features("custom"), own_loop(module, SQUASH, table), rtol=2e-3, atol=1e-3)


def test_any_change_to_what_the_code_reaches_is_another_identity(identity_of_script):
    changed = [identity_of_script(SCRIPT.replace(f"{limit}.0", "200.0")) for limit in range(101, 116)]
    assert len({identity_of_script(SCRIPT), *changed}) == 16


def test_comments_places_and_unused_variables_are_no_part_of_the_identity(identity_of_script):
    edited = "\n\n" + SCRIPT.replace("a comment", "another").replace("101.0, 1", "101.0, 2")
    assert identity_of_script(edited, "my_project.models") == identity_of_script(SCRIPT)


def test_a_change_that_no_object_shows_is_noticed_in_the_outputs(tmp_path):
    file, found = tmp_path / "power", set()
    module = Calling(lambda pixels: pixels.mean((2, 3)) ** int(file.read_text()))
    for power in "121":
        file.write_text(power)
        found.add(identity(module))
    assert len(found) == 2


def test_a_method_patched_into_a_librarys_class_is_part_of_the_identity(monkeypatch):
    plain = identity(net())
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, values: values.clamp(0, 100))
    assert identity(net()) != plain


def test_wrappers_and_traced_modules_are_taken():
    assert identity(nn.DataParallel(net()).cpu()) == identity(net())

    def traced(layer):
        extractor = create_feature_extractor(net().eval(), {layer: "out"})
        return Calling(lambda pixels: extractor(pixels)["out"].mean((2, 3)))

    assert identity(traced("2")) == identity(traced("2")) != identity(traced("1"))


def test_a_module_that_keeps_its_last_output_is_not_shared_by_threads(images, pictures, collect, monkeypatch):
    from featcache.encoders.runtime import image_engine

    class Keeping(nn.Module):
        def forward(self, pixels):
            self.last = pixels.mean((2, 3))
            time.sleep(0.01)
            return self.last

    used = Keeping()
    used(torch.ones(1, 3, 2, 2, requires_grad=True))
    backbone = load_backbone(CustomBackbone(used, SQUASH))
    assert backbone.identity == identity(Keeping())
    monkeypatch.setattr(image_engine, "worker_count", lambda device: 3)
    engine = image_engine.ImageEngine([backbone], torch.device("cpu"), exact=True)
    engine.runners["custom"].batch_size = 2
    expected = [SQUASH(image).mean((1, 2)).numpy() for image in images]
    np.testing.assert_allclose(collect(engine, pictures, "custom"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("module", "transform", "message"),
    [
        (SQUASH, net(), "give an instance of torch.nn.Module"),
        (net(), None, "give a function"),
        (net(), transforms.Resize((16, 16)), "return a float tensor"),
        (net(), transforms.ToTensor(), "resize or crop all to one size"),
        (net(), transforms.Compose([transforms.RandomHorizontalFlip(0.001), SQUASH]), "is random"),
        (net(), lambda image: SQUASH(image) + np.random.default_rng().random(), "is random"),
        (net(1), SQUASH, "fails on a batch"),
        (net()[:1], SQUASH, "pooling any feature map"),
        (Calling(lambda x: {"out": x}), SQUASH, "gives a dict"),
        (Calling(lambda x: nn.functional.dropout(x.flatten(1))), SQUASH, "are random"),
        (Calling(lambda x: (x - x.mean(0)).flatten(1)), SQUASH, "other images in a batch"),
        (Calling(lambda x: x.flatten(1) / 0), SQUASH, "NaN or infinity"),
        (Calling(threading.Lock()), SQUASH, "cannot be copied"),
        (net(), lambda image, steps=(i for i in "ab"): SQUASH(image), "uses a generator"),
    ],
)
def test_what_cannot_be_a_backbone_is_one_sentence(module, transform, message):
    with pytest.raises(FeatcacheError, match=message):
        identity(module, transform)


def test_a_wrong_request_is_one_sentence(table, tmp_path):
    mine = CustomBackbone(net(), SQUASH)
    for options, message in [
        ({"backbones": net()}, "CustomBackbone"),
        ({"backbones": (net(), SQUASH)}, "CustomBackbone"),
        ({"backbones": [mine, CustomBackbone(net(), SQUASH)]}, "a name of its own"),
        ({"backbones": mine, "grid": True}, "vectors only"),
        ({"backbones": mine, "views": 2}, "vectors only"),
        ({"text": mine}, "only be a backbone"),
    ]:
        with pytest.raises(FeatcacheError, match=message):
            featcache.extract(table, tmp_path, **options)
    featcache.extract(table[:20], tmp_path, backbones=mine)
    with pytest.raises(FeatcacheError, match="pass it again"):
        featcache.extract(table, tmp_path)


def test_a_run_predicts_for_new_images_when_it_is_given_the_module_again(table, tmp_path):
    cache = featcache.extract(table[:20], tmp_path / "cache", backbones=CustomBackbone(net(), SQUASH, "mine"))
    run, new = featcache.train_heads(cache, heads="linear", seeds=1, out=tmp_path / "run"), table[20:]
    model = featcache.load_model(run, backbones=CustomBackbone(net(), SQUASH, "mine"))
    assert model.predict(new[["image"]])["prediction"].tolist() == new["label"].tolist()
    assert len(featcache.load_model(run).predict(cache=cache)) == 20
    for backbones, message in [
        ((), "pass it again"),
        (CustomBackbone(net(), SQUASH, "min"), "did you mean 'mine'"),
        (CustomBackbone(net(), lambda image: SQUASH(image).flip(2), "mine"), "other weights, code or transform"),
    ]:
        with pytest.raises(FeatcacheError, match=message):
            featcache.load_model(run, backbones=backbones).predict(new)
    with pytest.raises(FeatcacheError, match="module of your own"):
        featcache.explain(run, new["image"].iloc[0])
    with pytest.raises(FeatcacheError, match="module of your own"):
        featcache.finetune(cache, out=tmp_path / "tuned")

"""Generated inputs: images, captions, and features whose labels and words can be learned from them."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from featcache.progress import Progress
from featcache.store import EncoderRecord, open_cache
from featcache.store.index import Index, Manifest, strings_of
from featcache.store.shards import text_keys
from featcache.store.writer import writing
from featcache.tasks import TASKS

WORDS, WORDS_PER_ROW, CELLS = 1000, 7, 49
CAPTION_WORDS = "a the two small brown dog cat child woman man red ball street beach runs sits holds on in with near"


def pictures(folder, count, side, classes=8):
    """JPEGs and their `table.csv`. A few have grain enough to compress like photos; a trailer makes each file new."""
    folder, random, files = Path(folder), np.random.default_rng(0), []
    folder.mkdir(exist_ok=True)
    for _ in range(2 * classes):
        patches = Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8))
        smooth = np.asarray(patches.resize((side, side * 3 // 4), Image.Resampling.BICUBIC))
        grain = random.normal(0, 5, (*smooth.shape[:2], 1))
        Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    for row in range(count):
        (folder / f"{row}.jpg").write_bytes(files[row % len(files)] + str(row).encode())
    rows = pd.RangeIndex(count).to_series()
    images = rows.astype(str) + ".jpg"
    pd.DataFrame({"image": images}).to_csv(folder / "table.csv", index=False)
    label, split = "c" + (rows % classes).astype(str), np.where(rows < count * 3 // 4, "train", "val")
    words = "w" + (rows % len(files)).astype(str) + "|" + label
    frame = pd.DataFrame({"image": images, "label": label, "words": words, "split": split})
    frame.to_csv(folder / "labelled.csv", index=False)


def captions(count):
    """Distinct, of 6 to 20 words."""
    random, words = np.random.default_rng(0), CAPTION_WORDS.split()
    return [" ".join(random.choice(words, random.integers(6, 21))) for _ in range(count)]


def captioned(folder, count):
    """One image with `count` captions: as classes without words in `table.csv`, and as pairs in `pairs.csv`."""
    pictures(folder, 1, 64)
    frame = pd.DataFrame({"image": "0.jpg", "text": captions(count), "words": "", "split": "test"})
    frame.to_csv(Path(folder, "table.csv"), index=False)
    frame.assign(label="NO").to_csv(Path(folder, "pairs.csv"), index=False)


def random_weights(folder, architecture, side=None, **arguments):
    """A timm model's folder, made without a download. Timings do not depend on the values."""
    import timm
    from safetensors.torch import save_file

    model, folder = timm.create_model(architecture, **arguments), Path(folder)
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    data = model.pretrained_cfg | {"custom_load": False} | ({"input_size": [3, side, side]} if side else {})
    config = {"architecture": architecture.partition(".")[0], "model_args": arguments, "pretrained_cfg": data}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def tiny_model(folder):
    """For 32-pixel images, and so quick that everything but the model is what gets measured."""
    return random_weights(folder, "resnet18", 32, layers=[1, 1, 1, 1], channels=[8, 16, 32, 512])


class Labelled:
    """Long-tailed classes. `rows` train, a tenth as many validate, and two thirds as many are scored."""

    def __init__(self, rows, width, classes, several):
        self.rows, self.total, self.several = rows, rows + rows // 10 + 2 * rows // 3, several
        self.random = np.random.default_rng(0)
        self.prior = 0.4 * np.arange(1, classes + 1) ** -0.9
        self.centres = self.random.standard_normal((classes, width), np.float32) * np.float32(2.5 / width**0.5)
        self.topics = self.random.integers(WORDS, size=(classes, 20))

    def blocks(self):
        """Rows of the table, with their features as float16."""
        random, (classes, width) = self.random, self.centres.shape
        for start in range(0, self.total, 4096):
            rows = np.arange(start, min(start + 4096, self.total))
            labels = random.random((len(rows), classes)) < self.prior * self.several
            main = random.choice(classes, len(rows), p=self.prior / self.prior.sum())
            labels[np.arange(len(rows)), main] = True
            features = labels.astype(np.float32) @ self.centres + random.standard_normal((len(rows), width), np.float32)
            words = self.topics[main[:, None], random.integers(20, size=(len(rows), WORDS_PER_ROW))]
            words[:, -2:] = random.integers(WORDS, size=(len(rows), 2))
            table = {
                "image": [f"{row}.jpg" for row in rows],
                "label": ["|".join(f"c{c}" for c in flags.nonzero()[0].tolist()) for flags in labels],
                "words": ["|".join(f"w{w}" for w in dict.fromkeys(bag)) for bag in words.tolist()],
                "split": np.where(rows < self.rows, "train", np.where(rows < self.rows * 11 // 10, "val", "test")),
            }
            yield pd.DataFrame(table), features.astype(np.float16)


def arrays(folder, rows, width, classes=81):
    """`table.csv` and `x.npy` for `featcache import`, with several labels a row. They may be larger than memory."""
    folder, data = Path(folder), Labelled(rows, width, classes, several=True)
    folder.mkdir(exist_ok=True)
    with (folder / "table.csv").open("w") as table, (folder / "x.npy").open("wb") as array:
        header = {"descr": "<f2", "fortran_order": False, "shape": (data.total, width)}
        np.lib.format.write_array_header_1_0(array, header)
        for frame, features in data.blocks():
            frame.to_csv(table, index=False, header=not table.tell())
            features.tofile(array)


def training_rows(folder, rows, width, classes):
    """`x.npy` and `y.npy` for scikit-learn, with one label a row."""
    frames, features = zip(*Labelled(rows, width, classes, several=False).blocks(), strict=True)
    Path(folder).mkdir()
    np.save(Path(folder, "x.npy"), np.concatenate(features)[:rows].astype(np.float32))
    np.save(Path(folder, "y.npy"), pd.concat(frames)["label"].tolist()[:rows])


def class_cache(folder, rows, width, classes, several=False, channels=0, layers=0):
    """As from a backbone with a text tower, with a grid if it has `channels`, and with this many middle `layers`."""
    data = Labelled(rows, width, classes, several)
    frames, features = zip(*data.blocks(), strict=True)
    table, task = pd.concat(frames, ignore_index=True).assign(text=""), TASKS["multi" if several else "single"]
    strings, cache = strings_of(table, task), _Cache(table, task)
    cache.add_backbone("x", np.concatenate(features), channels, layers, has_tower=True)
    names = data.centres[[int(name[1:]) for name in strings["classes"]]]
    items = {"classes": names[:, None], "words": _normal(len(strings["words"]), 1, width)}
    cache.add_text_encoder("x", width, {kind: (strings[kind], items[kind]) for kind in items}, is_tower=True)
    cache.write(folder)


def pair_cache(folder, pairs, pictures, texts, tokens, backbones=(512,), channels=0):
    """`pairs` train, with texts of `tokens` on average; a tenth as many validate, and as many again are scored.

    The first of the `backbones`, given by width, has a tower. The other text encoder has BERT's token states.
    """
    random, total = np.random.default_rng(0), pairs * 12 // 10
    text, yes = random.integers(texts, size=total), random.random(total) < 0.25
    picture = np.where(yes, text % pictures, random.integers(pictures, size=total))
    split = np.repeat(["train", "val", "test"], [pairs, pairs // 10, total - pairs - pairs // 10])
    table = pd.DataFrame({"image": picture, "label": np.where(yes, "YES", "NO"), "text": text, "split": split})
    cache, strings = (
        _Cache(table.astype(str).assign(words=""), TASKS["pairs"]),
        [str(number) for number in range(texts)],
    )
    vectors = [_normal(pictures, width) for width in backbones]
    for number, own in enumerate(vectors):
        cache.add_backbone(f"x{number}", own[picture], 0 if number else channels, has_tower=not number)
    tower = vectors[0][np.arange(texts) % pictures] / 10 + _normal(texts, backbones[0])
    cache.add_text_encoder("x0", backbones[0], {"texts": (strings, tower[:, None])}, is_tower=True)
    lengths = random.gamma(4, tokens / 4, texts).clip(4, 512).astype(int)
    states = np.split(_normal(lengths.sum(), 768), lengths.cumsum()[:-1])
    items = {"texts": (strings, _normal(texts, 1, 768)), "tokens": (strings, states)}
    cache.add_text_encoder("bert", 768, items, layers=12, text_layer=12)
    cache.write(folder)


def caption_cache(folder, images, tested, like):
    """Five captions an image, with `tested` more images to score, as from the real encoders of the cache `like`."""
    manifest, image = open_cache(like).index.manifest, np.arange(images + tested + images // 10).repeat(5)
    split = np.select([image < images, image < images + tested], ["train", "test"], "val")
    table = pd.DataFrame({"image": image, "label": "YES", "words": "", "text": np.arange(len(image)), "split": split})
    cache, vectors = _Cache(table.astype(str), TASKS["retrieval"]), _normal(image[-1] + 1, 512)
    _like(cache, manifest, vectors, vectors[image] / 6 + _normal(len(image), 512))
    cache.write(folder)


def gallery_cache(folder, images, like):
    """Unlabelled images to search, also as `x.npy`."""
    table = pd.DataFrame({"image": np.arange(images), "label": "", "words": "", "text": "", "split": "test"})
    cache, vectors = _Cache(table.astype(str), TASKS["single"]), _normal(images, 512)
    _like(cache, open_cache(like).index.manifest, vectors, vectors[:0])
    cache.write(folder)
    np.save(Path(folder, "x.npy"), vectors)


def _like(cache, manifest, vectors, texts):
    (backbone,), (tower,), images = manifest.backbones, manifest.text_encoders, cache.table["image"].unique()
    cache.backbones, cache.text_encoders = [backbone], [tower]
    layers = np.tile(vectors.astype(np.float16), 15)[:, None]
    cache.shelves = {backbone.shelf("vectors"): (images, vectors[:, None]), backbone.shelf("layers"): (images, layers)}
    if len(texts):
        cache.shelves[tower.shelf("texts")] = cache.table["text"], texts[:, None]


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


class _Cache:
    """What `extract` would store, without the hours that its models would take."""

    def __init__(self, table, task):
        self.table, self.task = table[["image", "label", "words", "text", "split"]], task
        self.backbones, self.text_encoders, self.shelves = [], [], {}

    def add_backbone(self, name, vectors, channels, layers=0, **facts):
        """`vectors` has a row for each of the table's."""
        extras = {"grid": True} if channels else {}
        extras |= {"layers": ",".join(f"mean{block + 1}:768" for block in range(layers))} if layers else {}
        self.backbones.append(record := EncoderRecord(name, name, name, vectors.shape[1], extras=extras, **facts))
        images = self.table["image"].drop_duplicates()
        self.shelves[record.shelf("vectors")] = images, vectors[images.index, None]
        if channels:
            self.shelves[record.shelf("grid")] = images, _normal(len(images), CELLS, channels)
        if layers:  # noisy copies of the vectors' columns
            columns = np.arange(768 * layers) % vectors.shape[1]
            self.shelves[record.shelf("layers")] = (
                images,
                vectors[images.index][:, None, columns] + _normal(len(images), 1, len(columns)),
            )

    def add_text_encoder(self, name, width, items, **facts):
        self.text_encoders.append(record := EncoderRecord(name, name, f"text {name}", width, **facts))
        self.shelves |= {record.shelf(kind): item for kind, item in items.items()}

    def write(self, folder):
        images = self.table["image"]
        rows = pd.DataFrame({"file": images, "picture": text_keys(images), "stamp": "", "reason": ""})
        manifest = Manifest(self.task, str(folder), None, tuple(self.backbones), tuple(self.text_encoders))
        with writing(Path(folder), Progress()) as writer:
            for shelf, (strings, items) in self.shelves.items():
                writer.add(shelf, "fp32", text_keys(strings), items)
            writer.commit(Index(manifest, self.table, rows), self.shelves)

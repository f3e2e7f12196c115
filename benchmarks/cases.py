"""What `everything.py` times. Paths are within its folder, and whatever a case writes has a name that starts "out"."""

from collections.abc import Iterator
from dataclasses import dataclass

BACKBONES = {
    "clip-b32": "open_clip",
    "resnet50": "timm",
    "vgg16": "timm",
    "vit-b16": "timm",
    "swin-t": "timm",
    "dinov2-s": "transformers.models.dinov2.modeling_dinov2, transformers.models.auto.image_processing_auto",
}
"""Each with the modules that loading it imports."""
BERT = "timm, transformers.models.bert.modeling_bert, transformers.models.auto.tokenization_auto"
CLASSIFIERS = ("linear", "mlp", "cmltnet", "arch-d", "atnet", "cmfl", "cmrr", "zero-shot", "auto")
MATCHERS = ("cosine", "igfe", "cross-encoder", "auto", "text-only", "image-only", "always-no")


def sized(size, small, large):
    return small if size == "small" else large


def inputs(size):
    """By folder, the expression that makes it. One that names others is made after them."""

    def by(small, large):
        return sized(size, small, large)

    return {
        "photos": f"inputs.pictures('photos', {by(32, 512)}, 640)",
        "unseen": f"inputs.pictures('unseen', {by(32, 512)}, 636)",
        "camera": f"inputs.pictures('camera', {by(8, 256)}, 2400)",
        "thumbnails": f"inputs.pictures('thumbnails', {by(1000, 100_000)}, 32)",
        "captions": f"inputs.captioned('captions', {by(64, 3000)})",
        "tiny": "inputs.tiny_model('tiny')",
        "arrays": f"inputs.arrays('arrays', *{by((2000, 512), (121_962, 2048))})",
        "xy": f"inputs.training_rows('xy', *{by((1500, 384, 40), (20_000, 768, 100))})",
        "classes": f"inputs.class_cache('classes', *{by((1500, 384, 40, True), (40_000, 1024, 300))})",
        "single": f"inputs.class_cache('single', *{by((1500, 384, 40), (20_000, 768, 100))})",
        "layered": f"inputs.class_cache('layered', *{by((1500, 384, 40, True), (40_000, 1024, 300))}, layers=10)",
        "grids": f"inputs.class_cache('grids', *{by((600, 384, 40), (6000, 512, 100))}, channels=512)",
        "pairs": f"inputs.pair_cache('pairs', *{by((600, 150, 300, 20), (20_000, 4000, 8000, 40))}, channels=256)",
        "imported": "featcache.import_features('arrays/table.csv', {'x': 'arrays/x.npy'}, 'imported')",
        "seen": "featcache.extract('thumbnails/table.csv', 'seen', backbones='./tiny')",
        "extracted": "featcache.extract('photos/labelled.csv', 'extracted', backbones='resnet18', text='none')",
        "with-clip": "featcache.extract('photos/labelled.csv', 'with-clip', backbones='clip-b32', text='none')",
        "with-tower": "featcache.extract('photos/labelled.csv', 'with-tower', backbones='clip-b32')",
        "captioned": f"inputs.caption_cache('captioned', *{by((600, 250), (10_000, 5000))}, 'with-tower')",
        "gallery": f"inputs.gallery_cache('gallery', {by(1000, 100_000)}, 'with-tower')",
        "caption-run": "featcache.train_heads('captioned', out='caption-run')",
        "photo-run": "featcache.train_heads('extracted', seeds=1, out='photo-run')",
        "class-run": "featcache.train_heads('classes', seeds=1, out='class-run')",
        "linear-run": "featcache.train_heads('imported', 'linear', seeds=1, out='linear-run')",
    }


@dataclass(frozen=True)
class Case:
    name: str
    command: str | None
    """The arguments of `featcache`."""
    call: str
    """The same in Python."""
    yardstick: str
    baseline: str
    """The yardstick, in Python."""
    ours: str
    """Modules of featcache that are imported before `call` is timed."""
    libraries: str = ""
    """Others that are imported before either is."""


def extraction(size: str) -> Iterator[Case]:
    def case(name, table, backbone, libraries, baseline, yardstick="stock loop", cache="out", **options):
        options = {"text": "none"} | options
        flags = " ".join(f"--{key}" if v is True else f"--{key} {v}" for key, v in options.items() if v is not None)
        call = f"featcache.extract({table!r}, {cache!r}, backbones={backbone!r}, **{options})"
        command = f"extract {table} --cache {cache} --backbone {backbone} {flags}"
        return Case(f"extract {name}", command, call, yardstick, baseline, "extraction", libraries)

    photos, camera, thumbnails = "photos/table.csv", "camera/table.csv", "thumbnails/table.csv"
    for name, libraries in BACKBONES.items():
        yield case(name, photos, name, libraries, f"stock.extract({name!r}, {photos!r})")
    yield case("4-megapixel JPEGs", camera, "resnet18", "timm", f"stock.extract('resnet18', {camera!r}, whole=True)")
    yield case("--grid", photos, "resnet18", "timm", f"stock.extract('resnet18', {photos!r}, grid=True)", grid=True)
    # Three quarters of the rows train, so four views make four passes in all.
    yield case(
        "--views 4", "photos/labelled.csv", "resnet18", "timm", f"stock.extract('resnet18', {photos!r}, 4)", views=4
    )
    yield case(
        "with a tiny model", thumbnails, "./tiny", "timm", f"stock.extract('./tiny', {thumbnails!r}, whole=True)"
    )
    stat = f"plain.stat_images({thumbnails!r})"
    yield case("again, unchanged", thumbnails, "./tiny", "pandas", stat, "a stat of each file", "seen")

    texts, pairs = "captions/table.csv", "captions/pairs.csv"
    yield case("CLIP's texts", texts, "clip-b32", "open_clip", f"stock.extract_texts('clip-b32', {texts!r})", text=None)
    for name, table, encoder in (("minilm's texts", texts, "minilm"), ("mbert's tokens", pairs, "mbert")):
        yield case(name, table, "./tiny", BERT, f"stock.extract_texts({encoder!r}, {table!r}, './tiny')", text=encoder)


def training(size: str) -> Iterator[Case]:
    def case(name, cache, option, value, yardstick="arithmetic", baseline=None, seeds=1):
        keyword = "heads" if option == "head" else option
        call = f"featcache.train_heads({cache!r}, {keyword}={value!r}, seeds={seeds}, out='out')"
        command = f"train-heads {cache} --{option} {value} --seeds {seeds} --out out"
        baseline = baseline or f"arithmetic.seconds(lambda: {call})"
        return Case(f"train-heads {name}", command, call, yardstick, baseline, "heads.sweep", "torch")

    for head in CLASSIFIERS:
        yield case(head, "grids" if head == "cmrr" else "classes", "head", head)
    yield case("auto with middle layers", "layered", "head", "auto")
    if size == "small":  # where seeds train side by side
        yield case("cmltnet, three seeds", "classes", "head", "cmltnet", seeds=3)
    for head in MATCHERS:
        yield case(f"{head}, pairs", "pairs", "head", head)
    for head in ("cosine", "auto"):
        yield case(f"{head}, retrieval", "captioned", "head", head)
    plain = f"ablation.plain_seconds(*{sized(size, (2000, 512), (121_962, 2048))})"
    yield case("cmltnet-ablation", "imported", "preset", "cmltnet-ablation", "plain script", plain)

    rows = "numpy.load('xy/x.npy'), numpy.load('xy/y.npy')"
    fit = f"featcache.HeadClassifier().fit({rows})"
    yield Case(
        "HeadClassifier.fit",
        None,
        fit,
        "scikit-learn",
        f"plain.probe({rows})",
        "heads.estimators",
        "numpy, sklearn.linear_model",
    )

    yield Case(
        "finetune resnet18",
        "finetune extracted --head linear --set epochs=2 --out out",
        "featcache.finetune('extracted', 'linear', settings={'epochs': 2}, out='out')",
        "stock loop",
        "stock.finetune('resnet18', 'photos/labelled.csv', 2)",
        "heads.finetuning",
        "timm",
    )
    yield Case(
        "finetune clip-b32, adapters",
        "finetune with-clip --out out",
        "featcache.finetune('with-clip', out='out')",
        "stock loop, autocast",
        "stock.adapters('clip-b32', 'photos/labelled.csv', 6)",
        "heads.finetuning",
        "open_clip",
    )


def results(size: str) -> Iterator[Case]:
    yield Case(
        "predict, cached rows",
        "predict linear-run --cache imported --out out.csv",
        "featcache.load_model('linear-run').predict(cache='imported').to_csv('out.csv')",
        "numpy",
        "plain.predict('arrays')",
        "heads.inference.model",
        "pandas",
    )
    yield Case(
        "predict, new images",
        "predict photo-run unseen/table.csv --out out.csv",
        "featcache.load_model('photo-run').predict('unseen/table.csv').to_csv('out.csv')",
        "stock loop",
        "stock.extract('resnet18', 'unseen/table.csv')",
        "heads.inference.model",
        "timm",
    )
    for name, run in (("search", None), ("search with a run", "caption-run")):
        yield Case(
            name,
            "search gallery dog" + f" --run {run}" * bool(run),
            f"featcache.search('gallery', 'dog', run={run!r})",
            "open_clip, numpy",
            "stock.search('gallery/x.npy', 'dog')",
            "heads.inference.searcher",
            "open_clip",
        )
    yield Case(
        "predict, declining rows",
        "predict class-run --cache classes --none-of-these --out out.csv",
        "featcache.load_model('class-run').predict(cache='classes', none_of_these=True)",
        "plain predict",
        "featcache.load_model('class-run').predict(cache='classes')",
        "heads.inference.model",
        "featcache.heads.inference.model",
    )
    yield Case(
        "audit",
        "audit single --out out.csv",
        "featcache.audit('single', out='out.csv')",
        "scikit-learn, five folds",
        "plain.out_of_fold(featcache.open_cache('single'))",
        "heads.auditing",
        "sklearn.linear_model, sklearn.model_selection",
    )
    files = [f"photos/{number}.jpg" for number in range(sized(size, 1, 64))]
    yield Case(
        "explain",
        f"explain photo-run {' '.join(files)} --out out.html",
        f"featcache.explain('photo-run', {files}).save('out.html')",
        "stock Grad-CAM",
        f"stock.grad_cam('resnet18', 'photos/table.csv', {len(files)})",
        "heads.explaining",
        "timm",
    )
    yield Case(
        "report",
        "report class-run --out out.html",
        "featcache.report('class-run', out='out.html')",
        "scikit-learn, matplotlib",
        f"plain.figures({sized(size, 40, 300)}, rows=210)",
        "heads.reports.reporting, featcache.heads.reports.spaces",
        "sklearn.manifold, matplotlib.figure",
    )
    yield Case(
        "report, no t-SNE",
        "report linear-run --out out.html",
        "featcache.report('linear-run', out='out.html')",
        "matplotlib",
        "plain.figures(81)",
        "heads.reports.reporting",
        "matplotlib.figure",
    )
    yield Case(
        "report, two runs",
        "report class-run class-run --out out.html",
        "featcache.report('class-run', 'class-run', out='out.html')",
        "pandas' read",
        "[plain.read_table('class-run/predictions.csv') for _ in range(2)]",
        "heads.reports.reporting",
        "pandas",
    )


def storage(size: str) -> Iterator[Case]:
    yield Case(
        "import",
        "import arrays/table.csv --features x=arrays/x.npy --cache out",
        "featcache.import_features('arrays/table.csv', {'x': 'arrays/x.npy'}, 'out')",
        "pandas' read, a copy",
        "plain.read_table('arrays/table.csv'), plain.copy_files('arrays', '*.npy')",
        "extraction",
        "pandas",
    )
    opened, read = "featcache.open_cache('imported')", "plain.read_files('imported')"
    export, copy = f"featcache.store.exporting.export({opened}, 'out.h5')", "plain.copy_files('imported', '*.h5')"
    yield Case("export", "export imported out.h5", export, "a copy", copy, "store.exporting", "pandas")
    summary = f"featcache.store.summary.summary({opened})"
    yield Case("inspect", "inspect imported", summary, "reading it", read, "store.summary", "pandas")
    reclaim = "featcache.store.reclaiming.reclaim('imported')"
    yield Case("gc", "gc imported", reclaim, "reading it", read, "store.reclaiming", "pandas")
    cast = "numpy.load('arrays/x.npy').astype('f4')"
    yield Case("Cache.features", None, f"{opened}.features()", "numpy", cast, "store", "numpy")


AREAS = (extraction, training, results, storage)

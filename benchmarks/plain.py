"""Yardsticks that need no torch: scikit-learn, matplotlib, and the disk. Each imports what its script would."""

import os
import shutil
from pathlib import Path


def read_files(folder):
    for path in Path(folder).rglob("*.h5"):
        path.read_bytes()


def copy_files(folder, pattern):
    """Into one file, which is then on the disk."""
    with Path("out.bin").open("wb") as out:
        for path in Path(folder).rglob(pattern):
            with path.open("rb") as file:
                shutil.copyfileobj(file, out, 1 << 20)
        out.flush()
        os.fsync(out.fileno())


def read_table(table):
    import pandas as pd

    return pd.read_csv(table)


def stat_images(table):
    for image in read_table(table)["image"]:
        os.stat(os.path.join(os.path.dirname(table), image))  # noqa: PTH116, PTH118, PTH120  (pathlib is slower)


def probe(features, labels):
    """Logistic regression with three values of C, chosen on a sixth of the rows."""
    from sklearn.linear_model import LogisticRegression

    held = len(labels) // 6
    fits = [LogisticRegression(C=c, max_iter=300).fit(features[held:], labels[held:]) for c in (0.001, 0.01, 0.1)]
    return max(fits, key=lambda fit: fit.score(features[:held], labels[:held]))


def out_of_fold(cache):
    """Each row's probabilities from a logistic regression on the other folds, which is what cleanlab is given."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    model = LogisticRegression(C=0.01, max_iter=300)
    return cross_val_predict(model, cache.features(), cache.table["label"].to_numpy(str), method="predict_proba")


def predict(folder):
    """A linear head on the arrays, with the labels written as CSV."""
    import numpy as np

    table, features = read_table(f"{folder}/table.csv"), np.load(f"{folder}/x.npy").astype(np.float32)
    weights, names = np.random.default_rng(0).normal(size=(features.shape[1], 81)), np.arange(81).astype(str)
    chosen = features @ weights.astype(np.float32) > 2 * features.shape[1] ** 0.5
    table[["image"]].assign(prediction=["|".join(names[row]) for row in chosen]).to_csv("out.csv", index=False)


def figures(classes, rows=0):
    """What a report draws, as SVG and PDF: two bar charts of `classes`, two of curves, and five t-SNEs of `rows`."""
    import numpy as np
    from matplotlib.figure import Figure

    random, drawn = np.random.default_rng(0), [Figure(layout="constrained") for _ in range(3 if rows else 2)]
    for axes in drawn[0].subplots(2):
        axes.bar(range(classes), random.random(classes))
    for axes in drawn[1].subplots(1, 2):
        axes.plot(random.random((30, 3)))
    if rows:
        from sklearn.manifold import TSNE

        for axes in drawn[2].subplots(1, 5):
            axes.scatter(*TSNE(max_iter=500, random_state=0).fit_transform(random.normal(size=(rows, 300))).T)
    for figure in drawn:
        figure.savefig("out.svg")
        figure.savefig("out.pdf")

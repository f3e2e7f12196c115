from dataclasses import replace

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import average_precision_score

from featcache.heads.classifiers.auto import Auto, examples, learning
from featcache.heads.classifiers.auto.examples import Examples
from featcache.heads.classifiers.auto.members import members
from featcache.heads.classifiers.auto.ridge import Ridge, design
from featcache.heads.classifiers.auto.targets import Descriptions
from featcache.heads.classifiers.zero_shot import ZeroShot
from featcache.heads.config import Config, WordsConfig
from featcache.heads.data import Batch, Data, Problem, Rows, TextSpace

WIDTH = 24
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available()]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def draw(centres, counts, noise):
    """Gaussian classes, for which the best possible answer is known: the nearest centre."""
    classes = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return centres[classes] + noise * torch.randn(len(classes), centres.shape[1]), classes


def dataset(image, labels, *, metric="balanced-accuracy", widths=None, texts=None, **columns):
    task = "single" if labels.ndim == 1 else "multi"
    labels = F.one_hot(labels).bool() if task == "single" else labels
    widths, counts = widths or (image.shape[1],), tuple(labels.sum(0).tolist())
    names, backbones = tuple(f"c{n}" for n in range(len(counts))), tuple(f"b{n}" for n in range(len(widths)))
    problem = Problem(task, metric if task == "single" else "map", names, counts, len(image), backbones, widths)
    rows = Rows(image, torch.arange(len(image), device=image.device), labels, **columns)
    return Data(problem, rows, None, texts or {})  # no validation rows: these heads must not read any


def tower(classes, backbone=0):
    return {"tower": TextSpace(backbone, classes, classes[:0], None)}


def everything(counts=(30, 12, 6, 3, 2), device="cpu"):
    """Data with words, word vectors, captions and aligned class names."""
    centres = torch.randn(len(counts), WIDTH)
    image, classes = draw(centres, counts, 1.5)
    words = (torch.randn(len(counts), 15)[classes] + torch.randn(len(image), 15) > 1).to(device)
    vectors = centres + torch.randn_like(centres), torch.randn(15, WIDTH), image + torch.randn_like(image)
    text = TextSpace(0, *(part.to(device) for part in vectors))
    return dataset(image.to(device), classes.to(device), words=words, texts={"tower": text})


def fit(data, kind=Auto):
    head = kind(WordsConfig() if kind is Auto else Config(), data.problem)
    head.fitted = head.fit(data)
    return head


def accuracy(head, image, classes):
    return float((head(Batch(image)).argmax(1) == classes).float().mean())


@pytest.mark.parametrize("streamed", [False, True])
def test_ridge_equals_scikit_learns_and_its_refits_without_each_row(streamed):
    points, new, targets = F.normalize(torch.randn(70, WIDTH)), F.normalize(torch.randn(9, WIDTH)), torch.randn(70, 3)
    chunks = zip(points.split(32), targets.split(32), strict=True)
    ridge = Ridge.streamed(points, chunks) if streamed else Ridge.exact(points, targets)

    def expected(rows, queries):  # exp(cos - 1) is the Gaussian kernel on unit vectors
        return torch.tensor(KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(points[rows], targets[rows]).predict(queries))

    predicted = design(new, ridge.landmarks) @ ridge.coefficients(0.1, slice(3)).T
    assert torch.allclose(predicted, expected(slice(None), new).float(), atol=1e-3)
    left_out, _ = ridge.left_out(ridge.coordinates(points), targets, 0.1, slice(3))
    refitted = torch.cat([expected(torch.arange(70) != row, points[row : row + 1]) for row in range(10)])
    assert torch.allclose(left_out[:10], refitted.float(), atol=2e-3)


def test_every_members_left_out_score_equals_a_refit_without_the_example(monkeypatch):
    monkeypatch.setattr(learning, "PENALTIES", (0.1,))
    data = everything()
    known = Examples(data, torch.device("cpu"))
    learner = learning.Learner(known, Descriptions(known), 0)
    _, left_out = learner.fit()
    assert len(left_out) == 11
    assert len(learner.anchors) == 5

    numbers, counts = torch.arange(len(known)), known.counts
    for position in (0, 1, 7, 30):  # the same centres and scales, but one example fewer to learn from
        example = known.sample[position : position + 1]
        known.chunks, known.counts = (numbers[numbers != example],), counts - known.labels(example)[0]
        refitted = members(learner.fit()[0], known.first(data.train.image, example))
        for member, scores in left_out.items():
            expected, got = refitted[member][0], scores[position]
            assert torch.allclose(got - got.mean(), expected - expected.mean(), atol=2e-3), member


def test_it_comes_near_the_best_possible_accuracy_and_is_calibrated():
    centres = torch.randn(6, WIDTH)
    head = fit(dataset(*draw(centres, [200, 100, 60, 40, 30, 20], 2.2)))
    image, classes = draw(centres, [500] * 6, 2.2)
    best = float((torch.cdist(image, centres).argmin(1) == classes).float().mean())
    assert accuracy(head, image, classes) > best - 0.06
    confidence = float(head(Batch(image)).softmax(1).amax(1).mean())
    assert confidence == pytest.approx(accuracy(head, image, classes), abs=0.05)


@pytest.mark.parametrize(("metric", "share"), [("accuracy", 0.9), ("balanced-accuracy", 0.5)])
def test_the_prior_is_kept_or_removed_as_the_metric_asks(metric, share):
    head = fit(dataset(*draw(torch.zeros(2, WIDTH), [360, 40], 1), metric=metric))
    assert float(head(Batch(torch.randn(500, WIDTH))).softmax(1)[:, 0].mean()) == pytest.approx(share, abs=0.04)


def test_a_useless_backbone_and_meaningless_names_get_next_to_no_weight():
    centres = torch.randn(10, WIDTH)
    image, classes = draw(centres, [60] * 10, 1.8)
    beside_noise = torch.cat([image, torch.randn_like(image)], 1)
    head = fit(dataset(beside_noise, classes, widths=(WIDTH, WIDTH), texts=tower(torch.randn(10, WIDTH), backbone=1)))
    new, truth = draw(centres, [100] * 10, 1.8)
    one, other = (head(Batch(torch.cat([new, torch.randn_like(new)], 1))).log_softmax(1) for _ in range(2))
    assert (one - other).std() < 0.12 * one.std()
    assert (one.argmax(1) == truth).float().mean() > accuracy(fit(dataset(image, classes)), new, truth) - 0.02


def test_telling_names_help_when_rows_are_few():
    centres = torch.randn(20, WIDTH)
    training, test = draw(centres, [3] * 10 + [1] * 10, 1.5), draw(centres, [50] * 20, 1.5)
    named = dataset(*training, texts=tower(centres + 0.5 * torch.randn_like(centres)))
    assert accuracy(fit(named), *test) > accuracy(fit(dataset(*training)), *test) + 0.2


def test_words_help_when_they_tell_what_the_labels_cannot():
    looks = torch.randn(12, 96)
    attributes = torch.rand(40, 12) < 0.5
    training, test = (draw(attributes.float() @ looks, [count] * 40, 3.5) for count in (3, 30))
    worded = dataset(*training, words=attributes[training[1]])
    assert accuracy(fit(worded), *test) > accuracy(fit(dataset(*training)), *test) + 0.05


def test_views_teach_which_directions_to_ignore():
    centres, nuisance = torch.randn(10, 96), 2 * torch.randn(6, 96)

    def moved(image):
        return image + torch.randn(*image.shape[:-1], 6) @ nuisance

    (clean, classes), (new, truth) = draw(centres, [2] * 10, 0.5), draw(centres, [50] * 10, 0.5)
    image, views, new = moved(clean), moved(clean[:, None].expand(-1, 4, -1)), moved(new)
    plain = accuracy(fit(dataset(image, classes)), new, truth)
    assert accuracy(fit(dataset(image, classes, views=views)), new, truth) > plain + 0.05


def test_copies_and_the_order_of_rows_change_nothing():
    image, classes = draw(torch.randn(4, WIDTH), [20, 10, 5, 1], 2)
    repeated = torch.cat([torch.randperm(36), torch.randint(36, (60,))])
    new = Batch(torch.randn(20, WIDTH))
    assert torch.equal(fit(dataset(image, classes))(new), fit(dataset(image[repeated], classes[repeated]))(new))


def test_copies_that_disagree_become_one_example_with_their_mean_labels():
    image = torch.eye(3)[[0, 1, 0, 2, 0, 1, 0]].half()
    known = Examples(dataset(image, torch.tensor([0, 1, 0, 1, 1, 1, 0])), torch.device("cpu"))
    by_picture = known.first(image, known.sample).T @ known.labels(known.sample)
    assert by_picture.tolist() == [[0.75, 0.25], [0, 1], [0, 1]]


def labelled(directions, rows):
    """Labels from common to rare, and the logits that they were drawn from."""
    image = torch.randn(rows, WIDTH)
    logits = image @ directions - torch.linspace(0, 6, directions.shape[1])
    return image, torch.rand_like(logits) < logits.sigmoid(), logits


def test_multi_label_logits_rank_and_are_calibrated_even_from_a_sample(monkeypatch):
    monkeypatch.setattr(examples, "SAMPLE_SCORES", 0)
    monkeypatch.setattr(learning, "EXACT_UP_TO", 0)
    monkeypatch.setattr(learning, "LANDMARKS", 100)
    directions = 0.6 * torch.randn(WIDTH, 5)
    head = fit(dataset(*labelled(directions, 3000)[:2]))
    image, labels, best = labelled(directions, 4000)
    logits = head(Batch(image))
    assert average_precision_score(labels, logits) > average_precision_score(labels, best) - 0.06
    assert torch.allclose(logits.sigmoid().mean(0), labels.float().mean(0), rtol=0.25)


def test_the_path_for_large_data_agrees_with_the_exact_one(monkeypatch):
    data = everything((400, 200, 80, 30, 10))
    new = Batch(data.train.image + torch.randn_like(data.train.image))
    exact = fit(data)(new).softmax(1)
    monkeypatch.setattr(learning, "EXACT_UP_TO", 0)
    monkeypatch.setattr(learning, "LANDMARKS", 300)
    monkeypatch.setattr(examples, "CHUNK", 100)
    monkeypatch.setattr(examples, "SAMPLE_SCORES", 0)
    head = fit(data)
    assert len(head.fitted["0/landmarks"]) == 300
    assert (head(new).softmax(1).argmax(1) == exact.argmax(1)).float().mean() > 0.95
    assert (head(new).softmax(1) - exact).abs().mean() < 0.02


@pytest.mark.parametrize("counts", [[5, 5], [1, 1], [9, 1], [1] * 7, [2] * 5])
@pytest.mark.parametrize("width", [2, WIDTH])
@pytest.mark.parametrize("task", ["single", "multi"])
def test_a_handful_of_rows_is_enough_for_classes_that_lie_apart(counts, width, task):
    angles = torch.arange(len(counts)) * 2 * torch.pi / len(counts)
    centres = 1000 * F.pad(torch.stack([angles.cos(), angles.sin()], 1), (0, width - 2))
    image, classes = draw(centres, counts, 5)
    logits = fit(dataset(image, classes if task == "single" else F.one_hot(classes).bool()))(Batch(centres))
    assert logits.argmax(1 if task == "single" else 0).tolist() == list(range(len(counts)))


def test_identical_rows_and_text_that_was_never_encoded_give_finite_scores():
    blank = {"tower": TextSpace(0, torch.zeros(2, 4), torch.zeros(3, 4), torch.zeros(6, 4))}
    data = dataset(torch.ones(6, 4), torch.arange(6) % 2, words=torch.zeros(6, 3, dtype=torch.bool), texts=blank)
    assert fit(data)(Batch(torch.randn(3, 4))).isfinite().all()

    data = everything()
    text = data.texts["tower"]
    partly = replace(text, classes=text.classes * (torch.arange(5) != 0)[:, None])
    head = fit(replace(data, texts={"tower": partly}))
    assert accuracy(head, data.train.image[:30], torch.zeros(30)) > 0.8


@pytest.mark.parametrize("device", DEVICES)
def test_a_saved_head_gives_the_cpus_scores_and_has_gradients(device):
    image = torch.randn(80, WIDTH)
    heads = []
    for place in ("cpu", device):
        torch.manual_seed(1)
        heads.append(fit(everything(device=place)))
    saved = safetensors.torch.load(safetensors.torch.save(heads[1].fitted))
    heads[1].fitted = {key: value.to(device) for key, value in saved.items()}
    live = image.to(device, copy=True).requires_grad_()
    logits = heads[1](Batch(live))
    assert torch.allclose(logits.softmax(1).cpu(), heads[0](Batch(image)).softmax(1), atol=0.01)
    logits[:, 0].sum().backward()
    assert live.grad.isfinite().all()
    assert live.grad.any(1).all()


def test_zero_shot_is_the_scaled_cosine_in_the_aligned_backbone():
    image, names = torch.randn(6, 4 + WIDTH), torch.randn(3, WIDTH)
    head = fit(dataset(image, torch.arange(6) % 3, widths=(4, WIDTH), texts=tower(names, backbone=1)), ZeroShot)
    assert torch.allclose(head(Batch(image)), 100 * F.cosine_similarity(image[:, None, 4:], names, dim=2), atol=1e-4)

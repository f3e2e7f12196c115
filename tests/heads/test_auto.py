from dataclasses import replace

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import average_precision_score

from featcache.heads.batch import Batch, Data, Problem, Rows, TextSpace
from featcache.heads.config import Config, WordsConfig
from featcache.heads.models.classifiers.auto import Auto, examples, learning, targets
from featcache.heads.models.classifiers.auto.base_learners import base_scores, within
from featcache.heads.models.classifiers.auto.discriminant import discriminant, fit_discriminant
from featcache.heads.models.classifiers.auto.examples import Examples
from featcache.heads.models.classifiers.auto.ridge import Ridge, design
from featcache.heads.models.classifiers.auto.targets import Descriptions
from featcache.heads.models.classifiers.zero_shot import ZeroShot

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


def everything(counts=(30, 12, 6, 3, 2), device="cpu", task="single"):
    """Data with words, word vectors, captions and aligned class names."""
    centres = torch.randn(len(counts), WIDTH)
    image, classes = draw(centres, counts, 1.5)
    words = (torch.randn(len(counts), 15)[classes] + torch.randn(len(image), 15) > 1).to(device)
    vectors = centres + torch.randn_like(centres), torch.randn(15, WIDTH), image + torch.randn_like(image)
    text = TextSpace(0, *(part.to(device) for part in vectors))
    labels = classes if task == "single" else F.one_hot(classes).bool() & (torch.arange(len(image)) % 7 > 0)[:, None]
    return dataset(image.to(device), labels.to(device), words=words, texts={"tower": text})


def fit(data, kind=Auto):
    head = kind(WordsConfig() if kind is Auto else Config(), data.problem)
    head.fitted = head.fit(data)
    return head


def accuracy(head, image, classes):
    return float((head(Batch(image)).argmax(1) == classes).float().mean())


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("size", [1, 2, 35])
def test_ridge_equals_scikit_learns_and_its_refits_without_each_group(streamed, size):
    points, new, targets = F.normalize(torch.randn(70, WIDTH)), F.normalize(torch.randn(9, WIDTH)), torch.randn(70, 3)
    chunks = zip(points.split(32), targets.split(32), strict=True)
    ridge = Ridge.streamed(points, chunks, 3) if streamed else Ridge.exact(points, targets)

    def expected(rows, queries):  # exp(cos - 1) is the Gaussian kernel on unit vectors
        model = KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(points[rows], targets[rows])
        return torch.tensor(model.predict(queries)).float()

    def predicted(ridge):
        return design(new, ridge.landmarks) @ ridge.coefficients(0.1, slice(3)).T

    assert torch.allclose(predicted(ridge), expected(slice(None), new), atol=1e-3)
    without = ridge.without([(points[:size], targets[:size])])
    assert torch.allclose(predicted(without), expected(slice(size, None), new), atol=2e-3)
    coordinates, group = ridge.coordinates(points), torch.arange(70) // size
    left_out = ridge.left_out(coordinates, targets, ridge.inflation(coordinates, size, 0.1), 0.1, slice(3))
    refitted = torch.cat([expected(group != number, points[group == number]) for number in group.unique()])
    assert torch.allclose(left_out, refitted, atol=2e-3)


def mixed_groups(rows):
    """A third of the rows in a group that spans classes, the last class in one of its own, and groups of 1 to 5."""
    groups = torch.arange(1, 6).repeat(rows)[:rows]
    groups = torch.repeat_interleave(groups)[:rows][torch.randperm(rows)] + 2
    groups[::3], groups[-2:] = 0, 1
    return groups.unique(return_inverse=True)[1]


def use_landmarks(monkeypatch, count, sample=None):
    monkeypatch.setattr(learning, "EXACT_UP_TO", -WIDTH)
    monkeypatch.setattr(learning, "LANDMARKS", count)
    if sample:
        monkeypatch.setattr(examples, "SAMPLE_SCORES", 0)
        monkeypatch.setattr(examples, "LEAST_SAMPLE", sample)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("task", ["single", "multi"])
@pytest.mark.parametrize("path", ["exact", "landmarks", "landmarks, more classes than coordinates"])
def test_left_out_scores_and_the_penalty_are_those_of_refits_without_the_group(monkeypatch, grouped, task, path):
    data = everything((30, 12, 6, 3, 2) if path == "exact" else (70, 30, 12, 6, 2), task=task)
    if "classes" in path:
        data = everything((3,) * 39 + (2,), task=task)
    if path != "exact":  # the largest group then has more rows than the ridge has coordinates, and is sampled in part
        use_landmarks(monkeypatch, 8, sample=45)
        monkeypatch.setattr(learning, "HELD", 20)
    if grouped:
        data = replace(data, train=replace(data.train, groups=mixed_groups(len(data.train))))
    known = Examples(data, torch.device("cpu"))
    learner = learning.Learner(known, Descriptions(known), slice(None), 0)
    assert len(learner.anchors) == len(known.counts)
    numbers, counts, sample, groups = torch.arange(len(known)), known.counts, known.sample, known.groups.of

    def fitted(*penalties):
        monkeypatch.setattr(learning, "PENALTIES", penalties)
        return learner.fit()

    penalties = (0.1, 0.3, 3.0)
    chosen, left_out = fitted(*penalties)[0], {penalty: fitted(penalty) for penalty in penalties}
    assert len(left_out[0.1][1]) == (13 if task == "single" else 9)

    errors = dict.fromkeys(penalties, 0)
    monkeypatch.setattr(learner, "_blocks", lambda ridge: [])
    for group in groups[sample].unique():  # the same centres and scales, but one group fewer to learn from
        places, rest = groups[sample] == group, numbers[groups != group]
        for penalty in penalties:
            known.chunks, known.counts = (rest,), known.labels(rest).sum(0)
            state = fitted(penalty)[0] | {key: chosen[key] for key in {"floor"} & set(chosen)}
            refitted = base_scores(state, known.first(data.train.image, sample[places]))
            misses = (refitted["ridge"] - known.labels(sample[places])).square().sum(1)
            errors[penalty] += (misses if task == "single" else misses / known.inclusion[places]).sum()
            for member, scores in left_out[penalty][1].items():
                difference = (scores[places] - refitted[member][:, known.scored])[:, known.counts[known.scored] > 0]
                if member == "discriminant":  # it is defined up to a term that all classes share
                    difference -= difference.mean(1, keepdim=True)
                assert difference.abs().max() < 3e-3, member
        known.counts = counts
    assert chosen["ridge/labels"].equal(left_out[min(errors, key=errors.get)][0]["ridge/labels"])


def test_the_discriminant_of_many_classes_equals_that_from_the_whole_inverse():
    counts, explained, shares = torch.arange(1.0, 41), 0.2 * torch.randn(40, 6), torch.randn(5, 40)
    precision = torch.linalg.inv((counts + 1).diag() - explained @ explained.T)
    state = fit_discriminant(counts, explained) | {"counts": counts}
    assert state["precision-factor"].shape == (40, 6)
    expected = 2 * shares @ precision - precision.diag() + 1 / (counts + 1)
    assert torch.allclose(discriminant(state, shares, None), expected, atol=1e-4)


@pytest.mark.parametrize("task", ["single", "multi"])
@pytest.mark.parametrize("landmarks", [False, True])
def test_bursts_of_near_copies_leave_the_scores_calibrated(monkeypatch, task, landmarks):
    if landmarks:
        use_landmarks(monkeypatch, 300)
    centres = torch.randn(4, WIDTH)
    (image, classes), (new, truth) = draw(centres, [50] * 4, 3.5), draw(centres, [500] * 4, 3.5)
    burst = torch.arange(200).repeat(4)
    image, labels = image[burst] + 0.2 * torch.randn(800, WIDTH), classes[burst]

    labels = labels if task == "single" else F.one_hot(labels).bool()
    criterion = F.cross_entropy if task == "single" else F.binary_cross_entropy_with_logits

    def loss(rows, groups):
        logits = fit(dataset(image[:rows], labels[:rows], groups=groups))(Batch(new))
        return criterion(logits, F.one_hot(truth).float())

    without_copies = loss(200, None)
    assert loss(800, burst) < 1.08 * without_copies < 1.2 * without_copies < loss(800, None)


def test_the_order_of_rows_and_the_numbers_of_groups_change_nothing():
    image, classes = draw(torch.randn(4, WIDTH), [30, 20, 8, 2], 2)
    image[1] = image[2]  # a copy joins two groups
    groups, order, new = mixed_groups(60), torch.randperm(60), Batch(torch.randn(20, WIDTH))
    moved = dataset(image[order], classes[order], groups=torch.randperm(int(groups.max()) + 1)[groups[order]])
    assert torch.equal(fit(dataset(image, classes, groups=groups))(new), fit(moved)(new))


@pytest.mark.parametrize("groups", ["one", "one a class", "two"])
@pytest.mark.parametrize("task", ["single", "multi"])
@pytest.mark.parametrize("count", [2, 5])
def test_groups_that_leave_little_to_test_on_still_give_a_good_head(groups, task, count):
    centres = torch.randn(count, WIDTH)
    (image, classes), (new, truth) = draw(centres, [12] * count, 1), draw(centres, [100] * count, 1)
    groups = {"one": 0 * classes, "one a class": classes, "two": torch.arange(len(classes)) % 2}[groups]
    head = fit(dataset(image, classes if task == "single" else F.one_hot(classes).bool(), groups=groups))
    assert accuracy(head, new, truth) > 0.93


def nearest_mean_accuracy(image, classes, new, truth):
    means = torch.zeros(int(classes.max()) + 1, image.shape[1]).index_add_(0, classes, image)
    return float(((new @ F.normalize(means).T).argmax(1) == truth).float().mean())


@pytest.mark.parametrize("shots", [1, 2])
@pytest.mark.parametrize(("count", "width", "noise"), [(2, 64, 2.5), (20, 64, 1.7), (5, 512, 3.3), (10, 2048, 5)])
def test_a_row_or_two_a_class_do_as_well_as_the_nearest_mean(shots, count, width, noise):
    gaps = []
    for _ in range(8):
        centres = torch.randn(count, width)
        training, test = draw(centres, [shots] * count, noise), draw(centres, [200 // count] * count, noise)
        gaps.append(accuracy(fit(dataset(*training)), *test) - nearest_mean_accuracy(*training, *test))
    assert sum(gaps) / len(gaps) > -0.015


def test_more_classes_than_the_sample_holds_do_as_well_as_the_nearest_mean(monkeypatch):
    use_landmarks(monkeypatch, 100, sample=200)
    centres = torch.randn(400, 64)
    training = draw(centres, [1] * 200 + [2] * 100 + [4] * 80 + [30] * 20, 1.5)
    test = draw(centres, [10] * 400, 1.5)
    head = fit(dataset(*training))
    assert accuracy(head, *test) > nearest_mean_accuracy(*training, *test) - 0.01
    assert max(value.numel() for value in head.fitted.values()) < 400 * 400 / 2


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
    by_image_key = known.first(image, known.sample).T @ known.labels(known.sample)
    assert by_image_key.tolist() == [[0.75, 0.25], [0, 1], [0, 1]]


def labelled(directions, rows):
    """Labels from common to rare, and the logits that they were drawn from."""
    image = torch.randn(rows, WIDTH)
    logits = image @ directions - torch.linspace(0, 6, directions.shape[1])
    return image, torch.rand_like(logits) < logits.sigmoid(), logits


def test_multi_label_logits_rank_and_are_calibrated_even_from_a_sample(monkeypatch):
    use_landmarks(monkeypatch, 100, sample=512)
    directions = 0.6 * torch.randn(WIDTH, 5)
    head = fit(dataset(*labelled(directions, 3000)[:2]))
    image, labels, best = labelled(directions, 4000)
    logits = head(Batch(image))
    assert average_precision_score(labels, logits) > average_precision_score(labels, best) - 0.06
    assert torch.allclose(logits.sigmoid().mean(0), labels.float().mean(0), rtol=0.25)


@pytest.mark.parametrize("count", [1, 3, 300])
def test_rows_without_a_label_count_as_negatives_even_from_a_sample(monkeypatch, count):
    use_landmarks(monkeypatch, 100, sample=256)
    directions = torch.randn(count, WIDTH) * 0.5

    def rows():
        labels = torch.rand(6000, count) < 0.1 / count
        return labels.float() @ directions + torch.randn(6000, WIDTH), labels

    head, (image, labels) = fit(dataset(*rows())), rows()
    logits = head(Batch(image))
    assert float(logits.sigmoid().mean()) == pytest.approx(0.1 / count, rel=0.3)
    assert (logits[~labels.any(1)] > 0).any(1).float().mean() < 0.05
    if count < 300:
        assert average_precision_score(labels, logits) > average_precision_score(labels, image @ directions.T) - 0.1


def test_the_name_of_a_lone_label_helps_to_find_it_among_negatives():
    centres = torch.randn(2, 96) * torch.tensor([[0.0], [1.0]])
    (image, classes), (new, truth) = draw(centres, [200, 4], 3.5), draw(centres, [2000, 200], 3.5)
    plain, named = (fit(dataset(image, classes[:, None] > 0, texts=texts)) for texts in (None, tower(centres[1:])))
    assert average_precision_score(truth, named(Batch(new))) > average_precision_score(truth, plain(Batch(new))) + 0.2


def test_a_large_vocabulary_is_hashed_and_scores_nearly_the_same(monkeypatch):
    attributes = torch.rand(40, 600) < 0.1
    centres = attributes.float() @ torch.randn(600, 96) / 8
    training, new = draw(centres, [3] * 40, 1.5), Batch(draw(centres, [5] * 40, 1.5)[0])
    data = dataset(*training, words=attributes[training[1]])
    whole = base_scores(within(fit(data).fitted, "0/"), new.image)["words"]
    monkeypatch.setattr(targets, "WORD_COLUMNS", 128)
    head = fit(data)
    assert len(head.fitted["0/ridge/words"]) == 256
    hashed = base_scores(within(head.fitted, "0/"), new.image)["words"]
    assert torch.stack([whole.flatten(), hashed.flatten()]).corrcoef()[0, 1] > 0.9


def test_the_path_for_large_data_agrees_with_the_exact_one(monkeypatch):
    data = everything((400, 200, 80, 30, 10))
    new = Batch(data.train.image + torch.randn_like(data.train.image))
    exact = fit(data)(new).softmax(1)
    use_landmarks(monkeypatch, 300, sample=512)
    monkeypatch.setattr(examples, "CHUNK", 100)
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

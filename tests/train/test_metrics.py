"""The metrics alone, against scikit-learn and SciPy."""

import math

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics as sk

from ruda import Tensor
from ruda.train import Accuracy, Auroc, FBeta, Perplexity, Precision, Recall
from tests.train.helpers import on_ranks

CUTS = [1, 8, 8, 9, 30]  # with a batch of one, and one without rows
AVERAGES = ["macro", "micro", "weighted"]
ALL = [Accuracy, lambda **x: Accuracy(2, **x), Precision, Recall, FBeta, Auroc, Perplexity]


def exactly(value):
    return pytest.approx(value, rel=1e-12)


def in_batches(metric, predictions, targets):
    for batch in zip(np.split(predictions, CUTS), np.split(targets, CUTS)):
        metric.update(*batch)
    value = metric.compute()
    assert metric(predictions, targets) == exactly(value)
    return value


def scores(*shape, seed=0):
    """Rounded, so that there are ties."""
    return np.random.RandomState(seed).randn(*shape).round(1)


def classes(count, *shape):
    return np.random.RandomState(1).randint(count, size=shape)


def assert_shares(predictions, targets, decisions, truth, average, **options):
    oracle = {"y_true": truth, "y_pred": decisions, "average": average, "zero_division": 0}
    for metric, expected in [
        (Accuracy(**options), sk.accuracy_score(truth, decisions)),
        (Precision(average, **options), sk.precision_score(**oracle)),
        (Recall(average, **options), sk.recall_score(**oracle)),
        (FBeta(average=average, **options), sk.f1_score(**oracle)),
        (FBeta(0.5, average, **options), sk.fbeta_score(**oracle, beta=0.5)),
    ]:
        assert in_batches(metric, predictions, targets) == exactly(expected)


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("are_chosen", [False, True])
def test_classes_of_which_some_are_absent(average, are_chosen):
    """Class 1 is nowhere, 4 is never a target, and 5 is never predicted."""
    logits, targets = scores(50, 7), np.array([0, 2, 3, 5, 6])[classes(5, 50)]
    logits[:, [1, 5]] = -9
    chosen = logits.argmax(-1)
    assert_shares(chosen if are_chosen else logits, targets, chosen, targets, average)


@pytest.mark.parametrize("average", [*AVERAGES, "binary"])
@pytest.mark.parametrize("shapes", [((50,), (50,)), ((50, 1), (50,)), ((50, 4, 1), (50, 4))])
def test_one_logit(average, shapes):
    logits, targets = scores(*shapes[0]), classes(2, *shapes[1]).astype(np.float32)
    assert_shares(logits, targets, logits.ravel() > 0, targets.ravel(), average)
    expected = sk.roc_auc_score(targets.ravel(), logits.ravel())
    assert in_batches(Auroc(), logits, targets) == exactly(expected)


@pytest.mark.parametrize("average", AVERAGES)
def test_several_labels(average):
    logits, targets = scores(50, 3), classes(2, 50, 3)
    expected = sk.roc_auc_score(targets, logits, average=average)
    assert in_batches(Auroc(average), logits, targets) == exactly(expected)
    logits[:, 1], targets[:, 1] = -1, 0
    assert_shares(logits, targets, logits > 0.3, targets, average, threshold=0.3)
    assert_shares(logits > 0, targets == 1, logits > 0, targets, average)


def test_labels_are_ignored_one_by_one():
    logits, targets = scores(50, 3), classes(3, 50, 3) - 1
    columns = [(truth[truth >= 0], x[truth >= 0]) for truth, x in zip(targets.T, logits.T)]
    f1 = np.mean([sk.f1_score(truth, x > 0) for truth, x in columns])
    area = np.mean([sk.roc_auc_score(*column) for column in columns])
    assert in_batches(FBeta(ignore_index=-1), logits, targets) == exactly(f1)
    assert in_batches(Auroc(ignore_index=-1), logits, targets) == exactly(area)
    assert Accuracy(ignore_index=-1)([[1.0, 1], [1, 1], [1, 1]], [[1, -1], [-1, -1], [1, 0]]) == 0.5


@pytest.mark.parametrize("ignored", [-100, 0])
def test_tokens_with_padding_whose_logits_are_nan(ignored):
    logits, targets = scores(50, 6, 5), classes(5, 50, 6)
    targets[::2, 3:], targets[0] = ignored, ignored
    kept, options = targets != ignored, {"ignore_index": ignored}
    logits[~kept] = np.nan
    rows, truth = logits[kept], targets[kept]
    assert_shares(logits, targets, rows.argmax(-1), truth, "macro", **options)
    top = sk.top_k_accuracy_score(truth, rows, k=3, labels=range(5))
    assert in_batches(Accuracy(3, **options), logits, targets) == exactly(top)
    perplexity = math.exp(sk.log_loss(truth, softmax(rows, -1), labels=range(5)))
    assert in_batches(Perplexity(**options), logits, targets) == exactly(perplexity)


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("are_logits", [True, False])
def test_auroc_of_classes(average, are_logits):
    logits, targets = np.tile(np.random.RandomState(0).randn(25, 4), (2, 1)), classes(4, 50)
    shares = softmax(logits, -1)
    expected = sk.roc_auc_score(targets, shares, average=average, multi_class="ovr")
    assert in_batches(Auroc(average), logits if are_logits else shares, targets) == exactly(
        expected
    )


def test_auroc_leaves_out_a_class_without_a_curve():
    shares, targets = softmax(scores(50, 4), -1), classes(3, 50)
    expected = np.mean([sk.roc_auc_score(targets == at, shares[:, at]) for at in range(3)])
    assert in_batches(Auroc(), shares, targets) == exactly(expected)
    assert math.isnan(Auroc()([0.1, 0.2], [1, 1]))


def test_auroc_of_two_logits_tells_confident_ones_apart():
    assert Auroc()([[0.0, 50], [0, 60], [0, 70]], [0, 1, 1]) == 1
    assert Auroc()([[0.2, 0.8], [0.3, 0.7], [0.1, 0.9]], [0, 1, 1]) == 0.5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_tracked_tensors_that_are_large_enough_for_kernels(backend, dtype):
    logits = Tensor(scores(40, 30, 64) * 4, backend, dtype).require_grad()
    targets, truth = Tensor(classes(64, 40, 30), backend), classes(64, 1200)
    rows = logits.detach().numpy().astype(np.float64).reshape(-1, 64)
    assert Accuracy()(logits, targets) == exactly(sk.accuracy_score(truth, rows.argmax(-1)))
    assert Accuracy(5)(logits, targets) == exactly(sk.top_k_accuracy_score(truth, rows, k=5))
    assert Auroc()(logits, targets) == exactly(
        sk.roc_auc_score(truth, softmax(rows, -1), multi_class="ovr")
    )
    expected = math.exp(-log_softmax(rows, -1)[np.arange(1200), truth].mean())
    assert Perplexity()(logits, targets) == pytest.approx(expected, rel=1e-6)
    assert math.isnan(FBeta()(logits.at[17, 3, 40].set(math.nan), targets))


@pytest.mark.parametrize("make", ALL)
def test_nan_or_nothing_gives_nan(make):
    metric, logits, targets = make(ignore_index=9), scores(6, 3), np.arange(6) % 3
    assert math.isnan(metric.compute())
    assert math.isnan(metric(logits, np.full(6, 9)))
    metric.update(logits, targets)
    metric.update([[0, math.nan, 1]], [0])
    assert math.isnan(metric.compute())
    metric.reset()
    metric.update(logits, targets)
    assert metric.compute() == metric(logits, targets) > 0


def test_a_perplexity_beyond_floats_is_infinite():
    assert Perplexity()([[0.0, 2000.0]], [0]) == math.inf


@pytest.mark.parametrize("make", ALL)
def test_three_ranks_of_which_one_has_no_batch(make):
    logits, targets = scores(50, 4), classes(4, 50)

    def run(collective):
        metric = make()
        for rows in [[slice(0, 3)], [], [slice(3, 20), slice(20, 50)]][collective.rank]:
            metric.update(logits[rows], targets[rows])
        return metric.compute(collective), metric.compute(collective)

    assert on_ranks(3, run) == [exactly((make()(logits, targets),) * 2)] * 3


@pytest.mark.parametrize("make", [Accuracy, FBeta])
def test_probabilities_are_not_taken_for_logits_in_silence(make):
    shares, targets = np.linspace(0, 1, 50), np.arange(50) >= 25
    with pytest.warns(UserWarning, match="give threshold=0.5"):
        make()(shares, targets)
    assert make(threshold=0.5)(shares, targets) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FBeta(0), "FBeta: beta must be"),
        (lambda: Recall("mean"), "Recall: average must be one of"),
        (lambda: Accuracy(0), "Accuracy: top_k must be"),
        (lambda: Auroc(ignore_index=0.5), "ignore_index must be an integer"),
        (lambda: Precision(threshold=math.nan), "threshold must be finite"),
        (lambda: FBeta()(scores(2, 3), [0, -100]), "from 0 to 2, got -100; .* ignore_index"),
        (lambda: FBeta()(scores(2, 3), [0, 3]), "from 0 to 2, got 3"),
        (lambda: FBeta()(scores(2), [0.1, 1]), "from 0 to 1, got 0.1"),
        (lambda: FBeta()([0, 1], [0, math.nan]), "of at least 0, got nan"),
        (lambda: FBeta()([0, -1], [0, 1]), "cannot be below 0"),
        (lambda: FBeta()(scores(2, 3), ["a", "b"]), "targets must be a tensor or an array"),
        (lambda: FBeta()(scores(2, 3, 4), classes(3, 2, 4)), r"got float64 of shape \(2, 3, 4\)"),
        (lambda: FBeta(average="binary")(scores(3, 3), [0, 1, 2]), "needs the classes 0 and 1"),
        (lambda: Accuracy(2)([0, 1], [0, 1]), "top_k=2 needs scores"),
        (lambda: Auroc()([0, 1], [0, 1]), "needs logits or probabilities"),
        (lambda: Perplexity()(scores(2), [0, 1]), "needs logits of shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_tokens_that_look_like_labels_are_refused_once_their_number_changes():
    metric = FBeta()
    metric.update([[1.0, -1]], [[1, 0]])
    with pytest.raises(ValueError, match=r"2 labels, and another 3 labels.*\[batch, seq, 1\]"):
        metric.update([[1.0, 1, 1]], [[0, 0, 0]])
    assert metric.compute() == 0.5


@pytest.mark.parametrize("kind", [Accuracy, FBeta])
def test_one_hot_targets_are_not_read_as_labels_in_silence(kind):
    targets = np.eye(3)[np.arange(30) % 3]
    metric = kind()
    for rows in np.split(targets, 3):
        metric.update(rows + 2, rows)
    with pytest.warns(UserWarning, match=r"targets\.argmax\(-1\)"):
        metric.compute()
    assert kind()(targets + 2, targets.argmax(-1)) == 1
    assert kind(threshold=2.5)(targets + 2, targets) == 1
    targets[0] = 1
    assert kind()(targets * 4 - 2, targets) == 1

"""The Learner's metrics, `predict` and `monitor`."""

import math
import tracemalloc

import numpy as np
import pytest
from sklearn import metrics as sk

from ruda import Tensor, nn
from ruda.data import DataLoader, LengthSampler, pad_collate
from ruda.optim import Sgd
from ruda.train import Accuracy, Checkpoints, FBeta, Learner, Perplexity, accuracy
from tests.train.classifier import CPU, TRAIN, VALID, classify, expected, learner, loader, logits_of
from tests.train.helpers import bits, noisy_run, on_ranks, regression


def close(values):
    return pytest.approx(values, rel=1e-12)


def fit(run, epochs=2, collective=None, **options):
    run.fit(loader(TRAIN, collective), loader(VALID, collective), epochs=epochs, **options)
    return run


def test_a_row_has_the_metrics_of_all_that_the_epoch_saw(backend64):
    seen = []

    def loss(model, batch):
        seen.append((values := classify(model, batch))["predictions"].detach().numpy())
        return values

    run = fit(learner(loss=loss, backend=backend64, accumulate=2, monitor="valid_f1"))
    for row, logits in zip(run.history, np.split(np.concatenate(seen), 2), strict=True):
        values = expected(logits[:25], TRAIN[1], "train_") | expected(
            logits[25:], VALID[1], "valid_"
        )
        assert {name: row[name] for name in values} == close(values)
    assert run.evaluate(loader(VALID)) == close(expected(logits_of(run.model, VALID[0]), VALID[1]))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_compiled_steps_give_the_same(backend64, accumulate):
    options = {"backend": backend64, "accumulate": accumulate}
    eager, compiled = (fit(learner(compile=x, **options)) for x in (False, True))
    assert compiled.history == [close(row) for row in eager.history]
    np.testing.assert_allclose(compiled.predict(loader(VALID)), eager.predict(loader(VALID)), 1e-12)


def test_three_ranks_give_what_one_gives():
    def run(collective):
        done = fit(learner(collective=collective), collective=collective)
        return done.history, done.predict(loader(VALID, collective, shuffle=True))

    history, logits = run(None)
    for rows, predicted in on_ranks(3, run):
        assert rows == [close(row) for row in history]
        np.testing.assert_allclose(predicted, logits, 1e-12)


def crash_at(step):
    return {"log_every": 1, "callbacks": [lambda _, row: 1 / (row["step"] - step)]}


def test_a_resume_inside_an_epoch_gives_the_same_values(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(learner(folder=tmp_path, checkpoint_every=2, **crash_at(9)))
    assert fit(learner(folder=tmp_path)).history == fit(learner()).history


def test_a_metric_that_missed_batches_has_no_value_for_that_epoch(tmp_path):
    options = {"folder": tmp_path, "checkpoint_every": 1}
    with pytest.raises(ZeroDivisionError):
        fit(learner(metrics={"f1": FBeta()}, **options, **crash_at(2)))
    with pytest.raises(ZeroDivisionError):
        fit(learner(**options, **crash_at(3)))
    rows, straight = fit(learner(**options)).history, fit(learner()).history
    unknown = {name for name, value in rows[0].items() if value != straight[0][name]}
    assert unknown == {f"train_{x}" for x in ("accuracy", "top2", "auroc", "perplexity", "drift")}
    assert all(math.isnan(rows[0][name]) for name in unknown) and rows[1] == straight[1]


def test_a_metric_that_fails_does_not_cost_the_epoch(tmp_path):
    with pytest.raises(ZeroDivisionError, match="the metric 'f1' raised this"):
        fit(learner(folder=tmp_path, metrics={"f1": lambda *_: 1 / 0}))

    def f1(logits, targets):
        return sk.f1_score(targets, logits.argmax(-1), average="macro")

    def loss(model, batch):
        assert not model.training
        return classify(model, batch)

    (row,) = fit(learner(loss=loss, folder=tmp_path, metrics={"f1": f1}), 1).history
    assert row == close(fit(learner(metrics={"f1": FBeta()}), 1).history[0])


def test_a_bad_validation_batch_does_not_cost_the_epoch(tmp_path):
    def loss(model, batch):
        return classify(model, batch) | ({} if model.training else {"targets": batch[1] - 1})

    with pytest.raises(ValueError, match="got -1"):
        fit(learner(loss=loss, folder=tmp_path))
    assert Checkpoints(tmp_path).latest().data["step"] == 5


def test_outputs_may_be_left_out_in_training():
    def loss(model, batch):
        values = classify(model, batch)
        return values["loss"] if model.training else values

    (row,) = fit(learner(loss=loss, metrics={"accuracy": accuracy}, monitor="accuracy"), 1).history
    full = fit(learner(), 1).history[0]
    names = ["epoch", "step", "lr", "train_loss", "valid_loss", "valid_accuracy"]
    assert row == {name: full[name] for name in names}


def test_without_metrics_only_numbers_under_the_outputs_names_are_means():
    def loss(model, batch):
        return classify(model, batch) | {"targets": (batch[1] * 0 + 7).sum() / len(batch[1])}

    values = learner(loss=loss, metrics=None).evaluate(loader(VALID))
    assert values.keys() == {"loss", "targets"} and values["targets"] == 7


def test_a_squeezed_batch_of_one_counts():
    def loss(model, batch):
        logits = model(batch[0])[:, :1].squeeze()
        return {"loss": logits.mean(), "predictions": logits, "targets": batch[1] == 0}

    run = learner(loss=loss, metrics={"accuracy": Accuracy()})
    logits = logits_of(run.model, VALID[0])[:, 0]
    assert run.evaluate(loader(VALID))["accuracy"] == sk.accuracy_score(VALID[1] == 0, logits > 0)
    np.testing.assert_allclose(run.predict(loader(VALID)), logits, 1e-12)


def tagger(vocabulary, **options):
    """It predicts each token from itself, and 0 is padding."""

    def loss(model, tokens):
        logits = model(tokens)
        value = nn.cross_entropy(logits, tokens, ignore_index=0)
        return {
            "loss": value,
            "count": (tokens != 0).sum(),
            "predictions": logits,
            "targets": tokens,
        }

    model = nn.Embedding(vocabulary, vocabulary, backend=CPU)
    return Learner(model, Sgd().init(), 0.1, loss, quiet=True, **options)


def test_batches_of_different_lengths():
    def right(logits, targets):
        logits, targets = np.concatenate(logits), np.concatenate(targets)
        return (logits.argmax(-1) == targets)[targets != 0].mean()

    texts = [[1 + (at + i) % 3 for i in range(length)] for at, length in enumerate([5, 1, 3, 2, 4])]
    metrics = {"right": right, "accuracy": Accuracy(ignore_index=0)}
    run = tagger(4, metrics=metrics | {"perplexity": Perplexity(ignore_index=0)})
    table, tokens = run.model.weight.value.detach().numpy(), np.concatenate(texts)
    sampler = LengthSampler(list(map(len, texts)))
    for options in ({}, {"sampler": sampler}):
        batches = DataLoader(texts, 2, collate=pad_collate(), **options)
        values = run.evaluate(batches)
        assert values["right"] == values["accuracy"] == (table[tokens].argmax(-1) == tokens).mean()
        assert values["perplexity"] == close(math.exp(values["loss"]))
        for text, logits in zip(texts, run.predict(batches), strict=True):
            assert np.array_equal(logits[: len(text)], table[text])


def test_logits_are_not_kept_for_accuracy_or_perplexity():
    metrics = {"top": Accuracy(5), "f1": FBeta(), "perplexity": Perplexity()}
    run, peaks = tagger(64, metrics=metrics), []
    for batches in (2, 2, 40):  # the first compiles the kernels
        tokens = DataLoader(np.ones((batches, 256), np.int64), 1)
        tracemalloc.start()
        run.evaluate(tokens)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 256 * 64 * 8  # the logits of one batch


def test_predict_with_a_function_and_another_model():
    def outputs(model, x):
        logits = model(x)
        names = [f"class {at}" for at in logits.argmax(-1).tolist()]
        return {"pair": (logits, logits.astype("bfloat16")), "names": names}

    run, other = learner(), fit(learner()).model
    unlabelled, logits = loader(VALID[0], shuffle=True), logits_of(other, VALID[0])
    next(iter(unlabelled))
    position, result = unlabelled.to_record(), run.predict(unlabelled, other, function=outputs)
    assert unlabelled.to_record() == position
    np.testing.assert_allclose(result["pair"][0], logits, 1e-12)
    rounded = Tensor(result["pair"][0], CPU, "bfloat16").astype("float32").numpy()
    np.testing.assert_array_equal(result["pair"][1], rounded, strict=True)
    assert result["names"] == [f"class {at}" for at in logits.argmax(-1)]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"drop_last": True}, {}, "cannot with drop_last=True"),
        ({"sampler": [0, 0]}, {}, "repeats samples"),
        ({"is_stream": True, "shuffle": True}, {}, "a shuffled stream"),
        ({"shuffle": True}, {"function": lambda _, batch: batch[0].sum()}, "3 predictions cannot"),
        ({}, {"function": lambda _, batch: None}, "must be a tensor or an array"),
        ({}, {"function": lambda _, batch: {str(len(batch[0])): batch[0]}}, "different fields"),
        ({}, {"model": classify}, "as function="),
        ({}, {}, "(?s)a dict with 'predictions'.*give function="),
    ],
)
def test_bad_predictions(data, options, message):
    run = learner(loss=lambda *args: classify(*args)["loss"], metrics=None)
    with pytest.raises((TypeError, ValueError), match=message):
        run.predict(loader(VALID, **data), **options)


@pytest.mark.parametrize(
    ("monitor", "key", "pick"),
    [
        ("f1", "valid_f1", max),
        ("train_auroc", "train_auroc", max),
        ("valid_perplexity", "valid_perplexity", min),
        ("train_loss", "train_loss", min),
    ],
)
def test_the_monitor_takes_the_logs_names_and_knows_their_direction(monitor, key, pick):
    models = []
    keep = [lambda run, _: models.append(bits(run.model))]
    run = fit(learner(3.0, monitor=monitor, callbacks=keep), 4)
    scores = [row[key] for row in run.history]
    assert len(set(scores)) > 1 and bits(run.best_model()) == models[scores.index(pick(scores))]


@pytest.mark.parametrize("monitor", ["los", "valid_loss", "valid_f1", "lr"])
def test_a_misspelt_monitor_is_refused_before_training(tmp_path, monitor):
    run = learner(folder=tmp_path, monitor=monitor, mode="min", metrics={"f1": FBeta()})
    before, message = (
        bits(run.model),
        rf"monitor is '{monitor}', but the metrics are \['loss', 'f1'",
    )
    with pytest.raises(ValueError, match=message):
        run.fit(loader(TRAIN), epochs=1)
    assert bits(run.model) == before and Checkpoints(tmp_path).latest() is None


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("is_in_training", [False, True])
def test_the_search_for_the_monitor_leaves_no_trace(is_in_training, compile):
    def loss(model, batch):
        value = regression(model, batch)
        is_due = model.training if is_in_training else len(batch[0]) == 2  # the last valid batch
        return {"loss": value} | ({"valid_error": value} if is_due else {})

    results = []
    for monitor in ("loss", "valid_error"):
        run, *loaders = noisy_run(CPU, loss=loss, monitor=monitor, mode="min", compile=compile)
        results.append((bits(run.fit(*loaders, epochs=1)), run.history))
    assert results[0] == results[1] and bits(run.best_model()) == results[1][0]


def without(*names):
    return lambda *args: {k: x for k, x in classify(*args).items() if k not in names}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": [FBeta()]}, "metrics must be a dict by name"),
        ({"metrics": {"f1": FBeta}}, r"such as FBeta\(\)"),
        ({"metrics": {"loss": FBeta()}}, "another name"),
        ({"metrics": {"all": lambda logits, _: logits}}, r"one number, got ndarray of shape \(25"),
        ({"monitor": "drift"}, 'mode="min" or "max"'),
        ({"loss": without("targets")}, "returned only 'predictions'"),
        ({"loss": without("predictions", "targets")}, "metrics need the loss function to return"),
        ({"loss": lambda *x: classify(*x) | {"f1": 0}}, "'f1' is both in metrics and"),
        ({"callbacks": print}, "callbacks must be a list"),
        ({"eval_every": 0}, "eval_every must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=f"^Learner: .*{message}"):
        fit(learner(**options))


def test_evaluate_says_when_the_metrics_get_nothing():
    with pytest.raises(ValueError, match="metrics need the loss function to return"):
        learner(loss=without("predictions", "targets")).evaluate(loader(VALID))


def test_predictions_and_targets_may_be_texts(tmp_path):
    names = np.array(list("abcde"))

    def loss(model, batch):
        values = classify(model, batch)
        chosen = names[values["predictions"].argmax(-1).numpy()]
        return values | {"predictions": chosen, "targets": [[x] for x in names[batch[1].numpy()]]}

    def right(predictions, targets):
        return np.mean([[x] == tags for x, tags in zip(predictions, targets, strict=True)])

    for max_steps in (2, None):  # so that the texts go through a checkpoint
        run = learner(0.0, loss, metrics={"right": right}, folder=tmp_path)
        fit(run, 1, max_steps=max_steps)
    chosen = logits_of(run.model, TRAIN[0]).argmax(-1)
    assert run.history[-1]["train_right"] == sk.accuracy_score(TRAIN[1], chosen)
    assert run.predict(loader(TRAIN, shuffle=True)) == names[chosen].tolist()


def test_a_last_batch_that_lost_its_axis_is_not_taken_for_rows():
    with pytest.raises(ValueError, match=r"shape \(6, 5\), and another \(5,\); .* squeeze"):
        learner().predict(loader(VALID), function=lambda model, x: model(x[0]).numpy().squeeze())

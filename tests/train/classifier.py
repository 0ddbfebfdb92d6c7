"""A small classifier with every kind of metric, and what scikit-learn makes of its logits."""

import functools
import math

import numpy as np
from scipy.special import softmax
from sklearn import metrics as sk

from ruda import Autodiff, NumpyBackend, nn
from ruda.data import DataLoader
from ruda.distributed import replicate, shard
from ruda.optim import Sgd
from ruda.tensor.random import Stream, using
from ruda.train import Accuracy, Auroc, FBeta, Learner, Perplexity, Precision, Recall

CPU = Autodiff(NumpyBackend(float_dtype="float64"))


def points(count, seed=0):
    """Of the 5 classes, 3 is no target. 25 leave two of three ranks without a last batch."""
    random = np.random.RandomState(seed)
    targets = np.array([0, 1, 2, 4])[random.permutation(count) % 4]
    return random.randn(count, 5) + np.eye(5)[targets], targets


TRAIN, VALID = points(25), points(13, 1)


def classify(model, batch):
    logits = model(batch[0])
    return {"loss": nn.cross_entropy(logits, batch[1]), "predictions": logits, "targets": batch[1]}


def drift(predictions, targets):
    """It depends on the order of the samples."""
    return (predictions[:, 0] * np.arange(len(targets)) + targets).sum()


def metrics():
    shares = {"precision": Precision(), "recall": Recall("weighted"), "f1": FBeta()}
    others = {"auroc": Auroc(), "perplexity": Perplexity(), "drift": drift}
    return {"accuracy": Accuracy(), "top2": Accuracy(2), **shares, **others}


def expected(logits, targets, prefix=""):
    shares, chosen = softmax(logits, -1), logits.argmax(-1)
    areas = [sk.roc_auc_score(targets == at, shares[:, at]) for at in set(targets)]
    values = {
        "loss": (loss := sk.log_loss(targets, shares, labels=range(5))),
        "accuracy": sk.accuracy_score(targets, chosen),
        "top2": sk.top_k_accuracy_score(targets, logits, k=2, labels=range(5)),
        "precision": sk.precision_score(targets, chosen, average="macro", zero_division=0),
        "recall": sk.recall_score(targets, chosen, average="weighted", zero_division=0),
        "f1": sk.f1_score(targets, chosen, average="macro"),
        "auroc": np.mean(areas),
        "perplexity": math.exp(loss),
        "drift": drift(logits, targets),
    }
    return {prefix + name: value for name, value in values.items()}


def logits_of(model, x):
    record = model.into_record()
    return x @ record["weight"] + record["bias"]


def loader(data, collective=None, is_stream=False, **options):
    """A step has 6 samples on 1, 2 or 3 ranks."""
    data = functools.partial(zip, *data) if is_stream else data
    size = 6 // (collective.size if collective else 1)
    return DataLoader(data, size, seed=0, collective=collective, **options)


def learner(lr=0.3, loss=classify, collective=None, backend=CPU, is_sharded=False, **options):
    with using(Stream(0)):
        model = nn.Linear(5, 5, backend=backend)
    if collective:
        model = (shard if is_sharded else replicate)(model, collective)
    options = {"metrics": metrics(), "quiet": True} | options
    return Learner(model, Sgd().init(), lr, loss, collective=collective, **options)

"""The whole state of a run, a folder of checkpoints, metrics, and a loop that uses them."""

from .checkpoints import Checkpoints
from .learner import Learner
from .metrics import Accuracy, Auroc, FBeta, Metric, Perplexity, Precision, Recall, accuracy
from .record import TrainingRecord

__all__ = [
    "Accuracy",
    "Auroc",
    "Checkpoints",
    "FBeta",
    "Learner",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "TrainingRecord",
    "accuracy",
]

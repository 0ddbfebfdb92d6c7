"""Metrics over a whole data set, which are exact however it is cut into batches and ranks."""

from .accuracies import Accuracy, accuracy
from .auroc import Auroc
from .base import Metric
from .confusion import FBeta, Precision, Recall
from .function import FunctionMetric
from .perplexity import Perplexity

__all__ = [
    "Accuracy",
    "Auroc",
    "FBeta",
    "FunctionMetric",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "accuracy",
]

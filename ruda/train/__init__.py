"""The whole state of a run, a folder of checkpoints, and a training loop that uses them."""

from .checkpoints import Checkpoints
from .learner import Learner
from .metrics import accuracy
from .record import TrainingRecord

__all__ = ["Checkpoints", "Learner", "TrainingRecord", "accuracy"]

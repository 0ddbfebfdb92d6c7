"""The weights that the Learner evaluates and keeps, which need not be those that it trains."""

import copy
from typing import TypeVar

from ..module import Module
from ..optim import Optimizer, OptimizerAdaptor, OptimizerRecord
from ..optim.options.donation import kept
from .record import TrainingRecord

M = TypeVar("M", bound=Module)


def evaluated(model: M, optim: Optimizer) -> M:
    """A copy that later steps leave alone."""
    return optim.eval_module(model) if isinstance(optim, OptimizerAdaptor) else kept(model)


def saved_weights(record: TrainingRecord, model: M, optim: Optimizer) -> M:
    """`evaluated`, for the model and the optimizer as they were in one of the Learner's records."""
    model = model.load_record(record.model)
    if not isinstance(optim, OptimizerAdaptor) or not optim._groups.have_evaluation_weights:
        return model
    saved = OptimizerRecord.from_tree(record.to_tree()["parts"]["optim"])
    # Without its options' parts, a record changes nothing that the copy shares.
    return (
        copy.copy(optim).load_record(OptimizerRecord(saved, saved.groups), model).eval_module(model)
    )

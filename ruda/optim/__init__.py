"""Gradient containers, the optimizer adaptor, update rules, clipping and schedules."""

from .accumulator import GradientsAccumulator
from .adaptor import OptimizerAdaptor
from .average import ExponentialMovingAverage
from .base import ElementwiseRule, Optimizer, SimpleOptimizer
from .choice import BranchMismatchError, OptimizerChoice
from .clipping import GradientClipping
from .collective import Collective, CollectiveError, ReduceOperation
from .gradients import GradAdaptor, GradientsParams, MultiGradientsParams
from .gradients_record import GradientsParamsRecord
from .groups import ParamGroup
from .lbfgs import LBFGS
from .records import AdaptorRecord, AdaptorRecordV1, OptimizerChoiceState, OptimizerRecord
from .report import NonFiniteError, StepReport
from .rules import Adadelta, AdaGrad, Adam, Adamax, AdamW, Adan, Lion, NAdam, RAdam, RmsProp, Sgd
from .scaling import LossScaler
from .schedules import (
    ComposedLr,
    ConstantLr,
    CosineLr,
    ExponentialLr,
    LinearLr,
    LrScheduler,
    NoamLr,
    OneCycleLr,
    PlateauLr,
    SequentialLr,
    StepLr,
)
from .tensor_rules import Adafactor, Lamb, Muon

__all__ = [
    "LBFGS",
    "AdaGrad",
    "Adadelta",
    "Adafactor",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AdaptorRecord",
    "AdaptorRecordV1",
    "BranchMismatchError",
    "Collective",
    "CollectiveError",
    "ComposedLr",
    "ConstantLr",
    "CosineLr",
    "ElementwiseRule",
    "ExponentialLr",
    "ExponentialMovingAverage",
    "GradAdaptor",
    "GradientClipping",
    "GradientsAccumulator",
    "GradientsParams",
    "GradientsParamsRecord",
    "Lamb",
    "LinearLr",
    "Lion",
    "LossScaler",
    "LrScheduler",
    "MultiGradientsParams",
    "Muon",
    "NAdam",
    "NoamLr",
    "NonFiniteError",
    "OneCycleLr",
    "Optimizer",
    "OptimizerAdaptor",
    "OptimizerChoice",
    "OptimizerChoiceState",
    "OptimizerRecord",
    "ParamGroup",
    "PlateauLr",
    "RAdam",
    "ReduceOperation",
    "RmsProp",
    "SequentialLr",
    "Sgd",
    "SimpleOptimizer",
    "StepLr",
    "StepReport",
]

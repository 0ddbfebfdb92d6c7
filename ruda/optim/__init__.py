"""Gradient containers, the optimizer adaptor, update rules, clipping and schedules."""

from . import pickles
from .base import Optimizer
from .collective import Collective, CollectiveError, ReduceOperation
from .grad_accum import GradientsAccumulator
from .grad_clipping import GradientClipping
from .grads import GradientsParams, MultiGradientsParams
from .grads_record import GradientsParamsRecord
from .lr_scheduler import (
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
from .options.average import ExponentialMovingAverage
from .options.groups import ParamGroup
from .options.loss_scaler import LossScaler
from .options.norms import NonFiniteError, StepReport
from .rules.adagrad import Adadelta, Adafactor, AdaGrad, RmsProp
from .rules.adam import Adam, Adamax, AdamW, Adan, AdEMAMix, Lamb, NAdam, RAdam
from .rules.lbfgs import LBFGS
from .rules.lookahead import Lookahead
from .rules.schedule_free import ScheduleFreeAdamW
from .rules.sgd import Lars, Lion, Muon, Sgd
from .rules.soap import Soap
from .simple.adaptor import GradAdaptor, OptimizerAdaptor
from .simple.base import ElementwiseRule, SimpleOptimizer
from .simple.choice import OptimizerChoice
from .simple.record import (
    AdaptorRecord,
    AdaptorRecordV1,
    BranchMismatchError,
    OptimizerChoiceState,
    OptimizerRecord,
)

__all__ = [
    "LBFGS",
    "AdEMAMix",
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
    "Lars",
    "LinearLr",
    "Lion",
    "Lookahead",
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
    "ScheduleFreeAdamW",
    "SequentialLr",
    "Sgd",
    "SimpleOptimizer",
    "Soap",
    "StepLr",
    "StepReport",
]

pickles.register_old_files({name: globals()[name] for name in __all__})

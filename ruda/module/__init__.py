"""Modules, their parameters, and the visitors and mappers that walk them."""

from .module import Module
from .param import Param, ParamId, ParamMapper, RunningState
from .recompute import checkpoint
from .records import ForeignLayout, LoadReport, ModuleRecord
from .visitors import ModuleMapper, ModuleVisitor, list_param_ids

__all__ = [
    "ForeignLayout",
    "LoadReport",
    "Module",
    "ModuleMapper",
    "ModuleRecord",
    "ModuleVisitor",
    "Param",
    "ParamId",
    "ParamMapper",
    "RunningState",
    "checkpoint",
    "list_param_ids",
]

"""Data-parallel training over MPI and NCCL."""

from ..optim import Collective, CollectiveError, ReduceOperation
from .mpi import MpiCollective
from .nccl import NcclCollective
from .replication import replicate, shard

__all__ = [
    "Collective",
    "CollectiveError",
    "MpiCollective",
    "NcclCollective",
    "ReduceOperation",
    "replicate",
    "shard",
]
